import numpy as np
import pytest
import torch

from latentmill.store.version import Version
from support.calls import SUMS, command, files_below, job, run
from support.data import draw_many, flip_bit, sums_of, write_folders, write_hdf5

POSTERIOR = SUMS | {"factory": "support.models:faulty", "options": {"fault": "nan"}, "time_stride": 1}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "export"


def test_gapped_and_reordered_episodes_come_out_end_to_end(tmp_path, out, folder):
    episodes = draw_many(3, 5, 2)
    uri = run(job(write_hdf5(tmp_path / "a.h5", episodes, order=[2, 0, 1], gap=2), out)).uri
    command("export", uri, folder, "--layout", "lewm")
    latents, actions, offsets, lengths = (
        np.load(folder / f"{n}.npy") for n in ("latents", "actions", "ep_offset", "ep_len")
    )
    for episode, offset, length in zip(episodes, offsets, lengths, strict=True):
        np.testing.assert_array_equal(latents[offset : offset + length], sums_of(episode["frames"]).astype(np.float16))
        np.testing.assert_array_equal(actions[offset : offset + length], episode["actions"])


def test_arriving_actions_are_moved_to_the_frame_that_they_leave(tmp_path, out, folder):
    [episode] = draw_many(4)
    command(
        "export",
        run(job(write_hdf5(tmp_path / "a.h5", [episode]), out, alignment="arriving")).uri,
        folder,
        "--layout",
        "lewm",
    )
    np.testing.assert_array_equal(np.load(folder / "actions.npy")[:3], episode["actions"][1:])


def test_nothing_is_overwritten_without_force(tmp_path, out, folder):
    arguments = "export", run(job(write_hdf5(tmp_path / "a.h5", draw_many(3)), out)).uri, folder, "--layout", "lewm"
    folder.mkdir()
    (folder / "stats.json").write_text("mine")
    result = command(*arguments)
    assert (result.exit_code, "--force" in result.stderr) == (2, True)
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]
    assert command(*arguments, "--suffix", "v2").exit_code == 0
    assert command(*arguments, "--suffix", "../v2").exit_code == 2
    assert command(*arguments, "--force").exit_code == 0
    assert len(list(folder.iterdir())) == 10


@pytest.mark.parametrize("layout", ["lewm", "cosmos"])
def test_an_export_that_fails_half_way_leaves_no_file(tmp_path, out, folder, layout):
    uri = run(job(write_hdf5(tmp_path / "a.h5", draw_many(3, 4)), out)).uri
    stored = Version.named(uri).records[1].slices["actions"]
    flip_bit(out / "set" / stored.file, stored.offset)
    assert command("export", uri, folder, "--layout", layout).exit_code == 1
    assert not files_below(folder)


@pytest.mark.parametrize(("layout", "dataset"), [("lewm", SUMS), ("cosmos", SUMS), ("gaussian", POSTERIOR)])
def test_a_gap_left_by_a_failed_episode_is_refused(tmp_path, out, folder, layout, dataset):
    episodes = draw_many(4, 4, 4)
    episodes[1]["actions"][1] = np.nan
    result = command(
        "export", run(job(write_hdf5(tmp_path / "a.h5", episodes), out, dataset)).uri, folder, "--layout", layout
    )
    assert (result.exit_code, "lacks the failed episodes 1" in result.stderr) == (1, True)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("layout", "dataset", "keys", "complaint"),
    [
        ("gaussian", SUMS, {}, "needs `mu`"),
        ("gaussian", POSTERIOR, {}, "needs episodes of one length"),
        ("gaussian", POSTERIOR, {"exclude": "0"}, "episode 1 would be at 0"),
        ("lewm", SUMS, {"frame_stride": 2}, "one latent and one action for each frame"),
        ("lewm", SUMS, {"actions": "none"}, "needs `actions`"),
        ("navdreams", SUMS, {}, "from the `navdreams` encoder"),
    ],
)
def test_a_dataset_that_does_not_fit_the_layout_is_refused(tmp_path, out, folder, layout, dataset, keys, complaint):
    uri = run(job(write_hdf5(tmp_path / "a.h5", draw_many(3, 4)), out, dataset, **keys)).uri
    result = command("export", uri, folder, "--layout", layout)
    assert result.exit_code == 2
    assert complaint in result.stderr


def test_missing_actions_are_not_exported_as_zeros(tmp_path, out, folder):
    uri = run(job(write_folders(tmp_path / "source", [{"frames": draw_many(3)[0]["frames"]}]), out)).uri
    command("export", uri, folder, "--layout", "cosmos")
    assert {path.name for path in (folder / "episode_00000").iterdir()} == {"latents.pt", "info.pt"}
    assert torch.load(folder / "metadata.pt")["total_frames"] == 3
