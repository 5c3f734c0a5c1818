"""Episodes in .pt files, folders, stacked arrays and numbered shards, as people save them."""

import argparse
import io

import numpy as np
import pytest
import torch
from PIL import Image

import latentmill
from support.calls import IDENTITY, LENIENT, assert_holds, job, publish, run
from support.data import draw, draw_many, write_folder, write_folders

EPISODE = draw(12, size=(16, 20))
FRAMES, ACTIONS = EPISODE["frames"], EPISODE["actions"]
GREY = FRAMES[..., :1].repeat(3, axis=3)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def reasons(source, out, **keys):
    """Why each episode fails, beside one that is sound."""
    write_folder(source / "sound", EPISODE)
    return {failure["episode"]: failure["reason"] for failure in run(job(source, out, checks=LENIENT, **keys)).failed}


def save_pictures(folder, frames, name="{}.png", convert=lambda image: image):
    folder.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(frames):
        convert(Image.fromarray(frame)).save(folder / name.format(index))


def test_pt_files_hold_a_dict_or_a_list_of_transitions(source, out):
    tensors = {key: torch.from_numpy(values) for key, values in EPISODE.items()}
    torch.save(tensors | {"frames": tensors["frames"].permute(0, 3, 1, 2), "task": "push"}, source / "ep_1.pt")
    torch.save(EPISODE, source / "ep_2.PT", _use_new_zipfile_serialization=False)
    steps = [{"obs": f, "action": a, "state": s} for f, a, s in zip(*tensors.values(), strict=True)]
    torch.save(steps, source / "ep_10.pt")
    cache = publish(source, out)
    assert (cache.failures, cache.episode_ids) == ([], ["ep_1", "ep_2", "ep_10"])
    assert cache.episodes["task"][0] == "push"
    assert_holds(cache, [EPISODE] * 3)


def test_transitions_may_have_dict_actions_and_a_last_frame_without_one(source, out):
    steps = [
        {"frame": frame, "action": {"jump": index % 2, "turn": [0.5, 1]}, "reward": 1.5}
        for index, frame in enumerate(FRAMES)
    ]
    torch.save([*steps[:-1], {"frame": FRAMES[-1]}], source / "a.pt")
    episode = publish(source, out)[0]
    assert episode["actions.jump"].tolist() == [index % 2 for index in range(11)]
    assert episode["actions.turn"].tolist() == [[0.5, 1]] * 11
    assert episode["rewards"].tolist() == [1.5] * 11


def test_a_step_without_its_action_fails_the_episode(source, out):
    torch.save(
        [{"frame": frame} | ({} if index == 3 else {"action": 1}) for index, frame in enumerate(FRAMES)],
        source / "a.pt",
    )
    assert "`action` is missing from some of the 12 steps" in reasons(source, out)["a"]


def test_a_folder_s_arrays_may_be_npy_pt_or_npz(source, out):
    write_folder(source / "a", {"frames": np.asfortranarray(FRAMES), "state": EPISODE["state"]})
    np.savez_compressed(source / "a/actions.npz", ACTIONS)
    write_folder(source / "deep/er/b", {"state": EPISODE["state"]})
    torch.save(torch.from_numpy(FRAMES), source / "deep/er/b/Frames.pt")
    torch.save(torch.from_numpy(ACTIONS), source / "deep/er/b/actions.pt")
    assert_holds(publish(source, out), {"a": EPISODE, "deep/er/b": EPISODE})


def test_minerl_keeps_the_last_frames_and_its_text_actions(source, out):
    write_folder(source / "a", {"frames": FRAMES, "rewards": np.ones(8)})
    np.savez(
        source / "a/actions.npz", **{"action$camera": ACTIONS[:8], "action$craft": np.array(["none", "stick"] * 4)}
    )
    episode = publish(source, out, IDENTITY)[0]
    np.testing.assert_array_equal(episode["latents"], FRAMES[-9:])
    np.testing.assert_array_equal(episode["actions.camera"], ACTIONS[:8])
    assert episode["actions.craft"].tolist() == ["none", "stick"] * 4


def test_missing_actions_are_absent_and_said_to_be(source, out):
    report = run(job(write_folders(source, [{"frames": FRAMES, "actions": ACTIONS}, {"frames": FRAMES}]), out))
    assert list(latentmill.open(report.uri)["ep_1"]) == ["latents", "steps"]
    assert report.warnings[-1] == "`actions` is absent from 1 episode: ep_1."


@pytest.mark.parametrize(
    ("stored", "pixels", "expected"),
    [
        (FRAMES.transpose(0, 3, 1, 2), {}, FRAMES),
        (FRAMES.astype(np.float32) / 255, {}, FRAMES),
        ((FRAMES / 255).astype(np.float16), {}, FRAMES),
        (FRAMES.astype(np.float64), {}, FRAMES),
        (FRAMES.astype(np.int64), {}, FRAMES),
        (FRAMES[..., 0], {}, GREY),
        (FRAMES[:, None, :, :, 0], {}, GREY),
        (np.concatenate([FRAMES, FRAMES[..., :1]], 3), {}, FRAMES),
        (FRAMES[..., ::-1], {"order": "bgr"}, FRAMES),
        (FRAMES[:, ::-1], {"flip": "vertical"}, FRAMES),
        (FRAMES[:, ::-1, ::-1], {"flip": "both"}, FRAMES),
        (FRAMES[:, :3], {"channels": "last"}, FRAMES[:, :3]),
        ((FRAMES > 127).astype(np.float32), {"range": 1}, (FRAMES > 127) * 255),
    ],
)
def test_arrays_become_rgb_bytes(source, out, stored, pixels, expected):
    cache = publish(write_folders(source, [{"frames": stored}]), out, IDENTITY, pixels=pixels)
    np.testing.assert_array_equal(cache[0]["latents"], expected)


def test_a_dark_episode_takes_the_range_of_its_source(source, out):
    dark = np.random.default_rng(0).uniform(0, 0.9, FRAMES.shape)
    write_folders(source, [{"frames": dark}, {"frames": dark.round()}, {"frames": FRAMES / 1.0}])
    run(described := job(source, out, IDENTITY), limit_episodes=1)
    cache = latentmill.open(run(described).uri)
    np.testing.assert_array_equal([cache[0]["latents"], cache[1]["latents"]], [dark.round()] * 2)


@pytest.mark.parametrize(
    ("episodes", "key"),
    [
        ([np.random.default_rng(0).uniform(0, 0.9, FRAMES.shape)], "range"),
        ([np.ones(FRAMES.shape)] * 3, "range"),
        ([FRAMES / 255, FRAMES / 1.0], "range"),
        ([FRAMES / 127.5 - 1] * 2, "range"),
        ([FRAMES[:, :3]], "channels"),
    ],
)
def test_where_the_data_cannot_tell_the_message_names_the_key(source, out, episodes, key):
    write_folders(source, [{"frames": frames} for frames in episodes])
    with pytest.raises(latentmill.Error, match=f"`source.pixels.{key}`"):
        run(job(source, out, checks={"max_failed": 0}))


@pytest.mark.parametrize(
    ("name", "convert", "expected"),
    [
        ("{}.png", lambda image: image, FRAMES),
        ("frame_{:04d}.PNG", lambda image: image.convert("RGBA"), FRAMES),
        ("{}.png", lambda image: image.getchannel(0), GREY),
        ("{}.png", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257), GREY),
        ("{}.png", lambda image: image.getchannel(0).convert("P"), GREY),
    ],
)
def test_pictures_are_read_in_numeric_order_past_hidden_files(source, out, name, convert, expected):
    save_pictures(source / "a", FRAMES, name, convert)
    for stray in ("._0.png", ".DS_Store", "preview.png"):
        (source / "a" / stray).write_bytes(b"\0\5")
    save_pictures(source / ".trash", FRAMES)
    np.testing.assert_array_equal([episode["latents"] for episode in publish(source, out, IDENTITY)], [expected])


def test_jpegs_in_a_folder_for_each_camera(source, out):
    write_folder(source / "a", {"actions": ACTIONS})
    for camera in ("left", "right"):
        save_pictures(source / "a" / camera, FRAMES, "{}.JPG")
    cache = publish(source, out, IDENTITY)
    assert (cache.episode_ids, cache.cameras) == (["a"], ["left", "right"])
    np.testing.assert_array_equal(cache[0]["latents.right"][10], Image.open(source / "a/right/10.JPG"))
    (source / "a/right").rename(source / "a/wrist")
    with pytest.raises(latentmill.Error, match="has the camera `right`, and no episode would now"):
        publish(source, out, IDENTITY)
    assert publish(source, out, IDENTITY, cameras=["left", "wrist"]).cameras == ["left", "wrist"]


def test_a_stray_plot_beside_the_episodes_is_no_episode(source, out):
    torch.save(EPISODE, source / "a.pt")
    write_folder(source / "runs/b", EPISODE)
    for folder in (source, source / "runs", source / "runs/b", source / "runs/b/debug"):
        save_pictures(folder, FRAMES[:2], "plot_{}.png")
    assert_holds(cache := publish(source, out), {"a": EPISODE, "runs/b": EPISODE})
    assert not cache.failures


def test_a_source_that_is_one_episode_s_folder_is_named_after_it(source, out):
    save_pictures(source / "frames", FRAMES)
    np.testing.assert_array_equal(publish(source, out, IDENTITY)["source"]["latents"], FRAMES)


def test_two_series_in_one_folder_are_not_mixed(source, out):
    save_pictures(source / "a", FRAMES, "rgb_{}.png")
    save_pictures(source / "a", GREY, "depth_{}.png")
    with pytest.raises(latentmill.Error, match=r"several series of pictures: depth, rgb\. Set `source.cameras`"):
        run(job(source, out))
    np.testing.assert_array_equal(publish(source, out, IDENTITY, cameras="rgb")[0]["latents"], FRAMES)


def test_each_broken_episode_fails_with_its_file_and_cause(source, out):
    for name in ("gap", "torn", "resized"):
        save_pictures(source / name, FRAMES)
    (source / "gap/5.png").unlink()
    (source / "torn/5.png").write_bytes((source / "torn/5.png").read_bytes()[:200])
    Image.new("RGB", (8, 8)).save(source / "resized/5.png")
    for name in ("short", "pointer", "twice", "huge"):
        write_folder(source / name, EPISODE)
    (source / "short/frames.npy").write_bytes((source / "short/frames.npy").read_bytes()[:-1])
    (source / "pointer/frames.npy").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save(ACTIONS, source / "twice/actions.pt")
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    )
    (source / "huge/actions.npy").write_bytes(header.getvalue())
    write_folder(source / "unfilmed", {"actions": ACTIONS})
    write_folder(source / "empty", {"frames": FRAMES[:0]})
    write_folder(source / "wide", {"frames": np.zeros((1, 2, 16_385, 3), np.uint8)})
    (source / "text.pt").write_text("not a checkpoint")
    expected = {
        "gap": "Frame 5 is missing after",
        "torn": "torn/5.png is truncated or damaged",
        "resized": "resized/5.png is (8, 8) at frame 5, but earlier frames are (16, 20)",
        "short": "short/frames.npy is truncated",
        "pointer": "pointer/frames.npy is a Git LFS pointer",
        "twice": "both hold `actions`",
        "huge": "it claims float64 (1000000000000000,)",
        "unfilmed": "unfilmed has no frames",
        "empty": "no frames",
        "wide": "each side must be from 1 to 16,384",
        "text": "text.pt is truncated or damaged",
    }
    found = reasons(source, out)
    assert found.keys() == expected.keys()
    for name, reason in expected.items():
        assert reason in found[name]


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled_unless_the_job_opts_in(source, out, tmp_path):
    torch.save(EPISODE | {"info": Tripwire(tmp_path / "ran"), "args": argparse.Namespace()}, source / "a.pt")
    write_folder(source / "b", {"frames": FRAMES})
    np.save(source / "b/actions.npy", {"turn": ACTIONS, "info": Tripwire(tmp_path / "ran")})
    found = reasons(source, out)
    assert found.keys() == {"a", "b"}
    assert all("`source.trust_pickle: true`" in reason for reason in found.values())
    assert not (tmp_path / "ran").exists()
    np.testing.assert_array_equal(publish(source, out, trust_pickle=True)["b"]["actions.turn"], ACTIONS)


def test_stacked_arrays_in_several_roots(source, out):
    episodes = [episode | {"actions": episode["actions"][:-1]} for episode in draw_many(5, 5, 5)]
    for root, part in (("train", episodes[:2]), ("val", episodes[2:])):
        write_folder(source / root, {key: np.stack([episode[key] for episode in part]) for key in EPISODE})
    assert_holds(publish(source, out), dict(zip(("train/0", "train/1", "val/0"), episodes, strict=True)))
    np.save(source / "val/actions.npy", np.zeros((2, 4)))
    with pytest.raises(latentmill.Error, match=r"`actions` is \(2, 4\) for 1 episodes"):
        run(job(source / "val", out))


def test_numbered_shards_are_paired_by_number(source, out):
    episodes = dict(enumerate(draw_many(*[3] * 12)))
    for number, episode in episodes.items():
        write_folder(source, {f"{key}_{number}": values for key, values in episode.items()})
    (source / "actions_2.npy").unlink()
    (source / "frames_4.npy").unlink()
    cache = publish(source, out, checks=LENIENT, alignment="leaving")  # so that the statistics cover every row
    assert cache.episode_ids[-3:] == ["frames_9", "frames_10", "frames_11"]
    assert_holds(cache, {f"frames_{number}": episode for number, episode in episodes.items() if number not in (2, 4)})
    assert "has no actions_2.npy" in cache.failures[0]["reason"]
    assert "has no frames_4.npy" in cache.failures[1]["reason"]


def test_every_kind_of_file_is_read_from_s3(source, moto, monkeypatch):
    write_folder(source / "a", {"frames": FRAMES, "state": EPISODE["state"]})
    np.savez_compressed(source / "a/actions.npz", ACTIONS)
    torch.save(EPISODE, source / "b.pt")
    save_pictures(source / "c", FRAMES)
    write_folder(source / "c", {"actions": ACTIONS, "state": EPISODE["state"]})
    prefix = moto.new_prefix(monkeypatch)
    assert_holds(publish(moto.upload(source, f"{prefix}/source"), f"{prefix}/out"), [EPISODE] * 3)


def test_linked_folders_are_followed_but_not_in_circles(source, out, tmp_path):
    write_folder(tmp_path / "elsewhere", EPISODE)
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    (source / "again").symlink_to(source)
    assert_holds(publish(source, out), {"linked": EPISODE})


def test_an_npz_episode_s_task_is_read(tmp_path, out):
    np.savez(tmp_path / "ep_0.npz", task="Pick up the cup", **draw(3))
    assert publish(tmp_path, out).episodes["task"].tolist() == ["Pick up the cup"]
