"""A batch holds what the caller meant: these episodes, this scale, these axes and angles, and no future."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import latentmill
from latentmill import Windows
from support.calls import SUMS, joined, publish
from support.data import draw, draw_many, write_folders, write_hdf5
from support.models import Lambda, channel_sums
from support.vaes import as_grids, save_vae


def everything(windows):
    return {key: np.asarray(own) for key, own in next(windows.batches(len(windows), range(len(windows)))).items()}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meanings")
    return publish(write_hdf5(folder / "all.h5", draw_many(9, 4, 7, 5, 8)), folder)


def test_a_mask_goes_by_its_index(cache):
    table = cache.episodes
    for own in (table.sort_values("length"), table.set_index("id")[::-1], table[table.length != 5]):
        assert Windows(cache, 1, episodes=own.length > 7).episode_ids == ["0", "4"]
    both = pd.concat([table, table[:]])
    assert Windows([cache, cache], 1, episodes=both.length > 8).episode_ids == ["0", "0"]
    for caches, own in [
        (cache, table[1:].reset_index()),
        (cache, table.set_index("length", drop=False)),
        ([cache, cache], table),
        ([cache, cache], both.sort_values("length")),
    ]:
        with pytest.raises(latentmill.Error, match="its index does not say"):
            Windows(caches, 1, episodes=own.length > 7)


def test_a_number_that_is_an_id_and_no_position_is_told_apart(tmp_path, out):
    cache = publish(write_hdf5(tmp_path / "all.h5", draw_many(3, 3, 3)), out, exclude=["0"])
    with pytest.raises(latentmill.Error, match=r"no position 2\. Give 0 to 1, or ids as text, such as '2'"):
        Windows(cache, 1, episodes=[2])


def test_only_the_chosen_episodes_set_the_scale_and_that_is_said(cache):
    options = {"episodes": [1, 2], "normalize": {"actions": "quantile", "latents": "zscore"}}
    with pytest.warns(UserWarning, match="For a validation set, pass the training windows' `stats`"):
        stats = Windows(cache, 1, **options).stats
    actions, latents = (np.concatenate([cache[1][name], cache[2][name]]).astype(float) for name in options["normalize"])
    np.testing.assert_allclose(stats["actions"]["q99"], np.quantile(actions, 0.99, 0))
    np.testing.assert_allclose(stats["latents"]["std"], latents.std(0))
    with warnings.catch_warnings(action="error"):
        assert Windows(cache, 1, stats="own", **options).stats == stats
        assert Windows(cache, 1, stats=stats, **options | {"episodes": [0]}).stats == stats
        whole = Windows(cache, 1, stats=cache.stats, **options).stats
    np.testing.assert_allclose(whole["latents"]["mean"], joined(cache, "latents").mean(0, dtype=float))


def planes(weights, height, width, last=False):
    """Five channels, which lie 10 apart."""

    def encode(frames):
        values = frames[:, :1, :height, :width] + 10 * torch.arange(5.0).view(5, 1, 1)
        return values.permute(0, 2, 3, 1) if last else values

    return Lambda(encode)


@pytest.mark.parametrize(
    ("height", "width", "last", "is_clear"),
    [(6, 6, False, True), (24, 32, False, True), (24, 32, True, True), (5, 8, False, False), (6, 6, True, False)],
)
def test_normalize_goes_by_the_channels_wherever_they_are(tmp_path, out, height, width, last, is_clear):
    dataset = {"encoder": "python", "factory": f"{__name__}:planes", "dtype": "float32"}
    dataset["options"] = {"height": height, "width": width, "last": last}
    cache = publish(write_folders(tmp_path / "source", draw_many(4, 4, size=(24, 32))), out, dataset)
    options = {"normalize": {"latents": "minmax"}, "goal": (0, 0)}
    if not is_clear:
        with pytest.raises(latentmill.Error, match="pass channel_axis="):
            Windows(cache, 3, **options)
        options["channel_axis"] = {"latents": -1 if last else 0}
    batch, stored = everything(windows := Windows(cache, 3, **options)), joined(cache, "latents")
    low, high = (own(stored, (0, 1, 2) if last else (0, 2, 3), keepdims=True) for own in (np.min, np.max))
    expected = (2 * (stored - low) / (high - low) - 1).reshape(batch["latents"].shape)
    np.testing.assert_allclose(batch["latents"], expected, atol=1e-4)
    np.testing.assert_allclose(batch["goal"], expected[:, -1], atol=1e-4)
    np.testing.assert_allclose(windows.denormalize("latents", batch["latents"]).ravel(), stored.ravel(), atol=1e-4)


def moving(tmp_path, poses):
    """Each action is the next pose."""
    episode = draw(len(poses) - 1) | {"state": poses[:-1], "actions": poses[1:].astype(np.float32)}
    return publish(write_folders(tmp_path / "source", [episode]), tmp_path / "out")


@pytest.mark.parametrize(("turn", "lowest"), [(math.tau, -math.pi), (math.tau, 0), (360, -180)])
def test_a_relative_angle_takes_the_short_way_round(tmp_path, turn, lowest):
    """The first channel wraps. The second sweeps as far and does not, and the third jumps further than any angle."""
    time = np.arange(41)
    true = turn * np.stack([0.02 * np.sin(time) + lowest / turn, np.linspace(-0.45, 0.45, 41), time % 2 * 2.0], 1)
    poses = np.column_stack([(true[:, 0] - lowest) % turn + lowest, true[:, 1:]])
    windows = Windows(moving(tmp_path, poses), 30, relative={"actions": "state"}, normalize={"actions": "minmax"})
    expected = np.stack([true[start + 1 : start + 31] - true[start] for start in range(len(windows))])
    np.testing.assert_allclose(windows.denormalize("actions", everything(windows)["actions"]), expected, atol=1e-3)
    np.testing.assert_allclose(windows.stats["actions"]["max"], expected.max((0, 1)), atol=1e-3)


def test_a_single_heading_in_whole_degrees_wraps_too(tmp_path, out):
    episode = draw(5) | {"heading": np.array([357, 358, 359, 0, 1], np.int16)}
    cache = publish(write_folders(tmp_path / "source", [episode]), out)
    assert Windows(cache, 4, relative={"heading": "heading"})[0]["heading"].tolist() == [0, 1, 2, 3, 4]


def test_a_channel_that_may_be_an_angle_has_to_be_named(tmp_path):
    cache = moving(tmp_path, np.array([[0, 3.0], [0, -3.0]] * 3))
    with pytest.raises(latentmill.Error, match=r'angles=\{"actions": \{1: 2 \* math.pi\}\}'):
        Windows(cache, 1, relative={"actions": "state"})
    for options, move in [
        ({"angles": {"actions": {-1: math.tau}}}, math.tau - 6),
        ({"angles": {"actions": {}}}, -6),
        ({"absolute": {"actions": [1]}}, -3),
    ]:
        window = Windows(cache, 1, relative={"actions": "state"}, **options)[0]
        np.testing.assert_allclose(window["actions"], [[0, move]], atol=1e-6)


def video(weights, is_causal):
    """Each step holds the sum of all frames up to it, or from it on."""
    return Lambda(lambda x: channel_sums(x).cumsum(1) if is_causal else channel_sums(x).flip(1).cumsum(1).flip(1))


def test_windows_say_what_a_video_model_has_seen(tmp_path):
    def encoded(is_causal, **keys):
        dataset = SUMS | {"factory": f"{__name__}:video", "time_stride": 1, "options": {"is_causal": is_causal}}
        return publish(source, tmp_path / "out", dataset | keys)

    source = write_folders(tmp_path / "source", draw_many(8))
    leaking = encoded(False, clip={"frames": 4})
    for options in ({"length": 2}, {"offsets": {"latents": [-3, -2, -1, 0]}, "pad": "repeat"}):
        with pytest.raises(latentmill.Error, match=r"not causal.*allow_non_causal=True"):
            Windows(leaking, **options)
    with pytest.warns(UserWarning, match="not causal"):
        Windows(leaking, 3)
    with pytest.warns(UserWarning, match="not what that model gives for the same frames as a clip"):
        Windows(encoded(True), 3)
    clips, alone = encoded(True, clip={"frames": 4}), encoded(False, each_frame=True)
    with warnings.catch_warnings(action="error"):
        assert len(Windows(leaking, 2, allow_non_causal=True)) == len(Windows(leaking, 2, fields="actions")) == 4
        assert (len(Windows(clips, 3)), len(Windows(alone, 3))) == (2, 5)


def test_the_decoder_undoes_each_camera_s_normalize(tmp_path, out):
    tiny, vae = save_vae(tmp_path / "model", "flux")
    episodes = [own | {"wrist": own["frames"]} for own in tiny.episodes(2)]
    wanted = {"frames": {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}, "wrist": {"mean": 0, "std": 1}}
    keys = {"normalize": wanted["frames"], "cameras": {"frames": {}, "wrist": {"normalize": wanted["wrist"]}}}
    cache = publish(write_folders(tmp_path / "source", episodes), out, tiny.dataset | keys, cameras=list(wanted))
    decode = cache.decoder()
    for camera, own in wanted.items():
        latents = cache[0][f"mu.{camera}"]
        pixels = vae.decode(as_grids(latents, cache.fields[f"mu.{camera}"].grid)).sample.detach().permute(0, 2, 3, 1)
        expected = (pixels.numpy() * own["std"] + own["mean"]).clip(0, 1) * 255
        np.testing.assert_allclose(decode(latents, camera), expected, atol=0.51)
    with pytest.raises(latentmill.Error, match="Pass `camera`, from: frames, wrist"):
        decode(latents)
