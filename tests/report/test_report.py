"""The report's warnings, parity, and the live encoder."""

import re

import numpy as np
import pytest
import torch

import latentmill
from latentmill.report.changes import changes_of
from latentmill.store.version import Version
from support.calls import LENIENT, SUMS, command, job, run, save_job
from support.data import draw_many, write_folder, write_folders
from support.reports import THUMBNAIL, findings, players_in, reported


def test_clean_data_raises_no_warning(tmp_path, discs):
    shown = findings(tmp_path, discs)
    assert (shown["warnings"], shown["alignment"]["best"]) == ([], 0)
    assert 'headline passed">No warnings.' in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("alignment", ["leaving", "arriving"])
@pytest.mark.parametrize(
    "columns",
    [
        lambda rows: {},
        lambda rows: {"actions": np.zeros((rows - 1, 2)), "state": np.full((rows, 2, 2), np.nan)},
        lambda rows: {"actions": np.arange(rows) % 3, "state": np.arange(rows, dtype=float)},
        lambda rows: {"actions": np.arange(rows) % 2 == 0} | ({"state": np.ones((rows, 2))} if rows > 1 else {}),
    ],
    ids=["no actions", "no last action", "discrete", "absent state"],
)
def test_short_episodes_and_odd_columns_have_a_report(tmp_path, columns, alignment):
    episodes = [{"frames": e["frames"]} | columns(len(e["frames"])) for e in draw_many(1, 2, 130)]
    assert findings(tmp_path, episodes, alignment=alignment)["alignment"]["best"] is None
    players = players_in(tmp_path / "a.html")
    assert [len(players[f"ep_{n}"]["screens"][0]["seen"]) for n in range(3)] == [1, 2, 130]
    assert "No warnings" not in (tmp_path / "a.html").read_text()


def test_failed_episodes_are_a_warning(tmp_path, out):
    source = write_folders(tmp_path / "source", [*draw_many(4), *[{"actions": np.zeros((4, 2))}] * 3])
    shown = reported(run(job(source, out, checks=LENIENT)).uri, page := tmp_path / "a.html")
    assert shown["warnings"] == ["3 of 4 episodes failed, and this version lacks them: ep_1, ep_2, ep_3."]
    assert "No warnings" not in page.read_text()
    assert re.findall("<h3>(.* failed to .*)</h3>", page.read_text()) == ["3 episodes failed to read"]


def test_a_dropped_camera_and_a_dropped_action_are_changes(tmp_path, out):
    episodes = [
        {"frames": e["frames"], "b": e["frames"][::-1], "move": e["actions"], "grip": e["state"]} for e in draw_many(4)
    ]
    source = write_folders(tmp_path / "source", episodes)
    run(job(source, out, cameras=["frames", "b"], actions=["move", "grip"]))
    _, changes = changes_of(Version.named(run(job(source, out, cameras=["frames"], actions=["move"])).uri))
    assert (changes["cameras removed"], changes["fields removed"]) == (["b"], ["latents.b"])
    assert changes["fields changed"] == ["actions from float64 (5,) to float32 (2,)"]
    assert "source.actions from [move, grip] to [move]" in changes["settings"]


def test_changes_name_the_episodes_and_the_values_of_settings(tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(4, 5))
    run(job(source, out))
    write_folder(source / "new", draw_many(6)[0])
    (labels := tmp_path / "labels.csv").write_text("id,success\nep_1,true\n")
    _, changes = changes_of(Version.named(run(job(source, out, SUMS | {"dtype": "float16"}, annotations=labels)).uri))
    assert changes["settings"] == [
        "dtype from float32 to float16",
        f"source.annotations from the default to [{labels}]",
    ]
    assert [changes[kind] for kind in ("episodes added", "metadata changed")] == [["new"], ["ep_1"]]


def test_frozen_cameras_duplicates_and_constant_actions_are_named(tmp_path, discs):
    discs[1]["frames"][:] = discs[1]["frames"][0]
    discs[2]["frames"][8:] = discs[2]["frames"][8] + np.random.default_rng(0).integers(0, 3, (22, 48, 48, 3), np.uint8)
    discs[3]["frames"] //= 50
    discs[5]["frames"] = discs[4]["frames"]
    for episode in discs:
        episode["actions"][:, 1] = 2.2689
    assert set(findings(tmp_path, discs)["warnings"]) == {
        "The camera `frames` is frozen, for half of the time or more, in 2 episodes: ep_1, ep_2.",
        "The camera `frames` is black in 1 episode: ep_3.",
        "The frames of 1 episode duplicate another's: ep_4 = ep_5.",
        "`actions` is constant in 1 column: 1 (always 2.2689).",
    }


def test_a_constant_encoder_blocks_the_publish_unless_the_frames_are_constant_too(tmp_path, out, discs):
    spec = job(write_folders(tmp_path / "source", discs[:2]), out, THUMBNAIL | {"factory": "support.models:constant"})
    for _ in range(2):  # the second run adopts the first's shards
        with pytest.raises(latentmill.Error, match="one and the same output for all 60 frames"):
            run(spec)
    write_folders(tmp_path / "still", [{"frames": discs[0]["frames"][:1].repeat(5, 0)}])
    assert run(job(tmp_path / "still", out, THUMBNAIL)).published


def test_parity_catches_replaced_weights_changed_frames_and_a_drifting_encoder(tmp_path, out, monkeypatch):
    (weights := tmp_path / "weights.txt").write_text("1")
    source = write_folders(tmp_path / "source", episodes := draw_many(4, 5, 6))
    spec = save_job(tmp_path / "job.yaml", job(source, out, SUMS | {"weights": weights, "dtype": "float16"}))
    uri = run(spec).uri

    def verify(*options):
        result = command("verify", uri, "--parity", 2, *options)
        return result.exit_code, result.stderr.splitlines()[1]

    assert verify()[0] == 2
    assert verify("--job", spec) == (
        0,
        "Parity holds: in 2 episodes encoded again, the largest error is 0.00%, and 2% is allowed.",
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "float", lambda self: self.to(torch.float32) + 200)
        assert re.search(
            r"1, 'Episode ep_0: `latents.frames` is off by .* Its frames are the same", str(verify("--job", spec))
        )
    write_folder(source / "ep_2", {"frames": episodes[2]["frames"][::-1]})
    assert re.search(r"1, 'Episode ep_2: .*Its source has changed", str(verify("--job", spec)))
    weights.write_text("2")
    assert re.search(r"1, 'The weights .*weights.txt were replaced", str(verify("--job", spec)))
    assert "were replaced" in reported(uri, tmp_path / "a.html")["warnings"][0]
    with pytest.raises(latentmill.Error, match="trust=True"):
        latentmill.open(uri).encoder()
    with pytest.raises(latentmill.Error, match="not those that encoded this version"):
        latentmill.open(uri).encoder(trust=True)
    (tmp_path / "copy.txt").write_text("1")
    live = latentmill.open(uri).encoder(tmp_path / "copy.txt", trust=True)(torch.from_numpy(episodes[0]["frames"]))
    np.testing.assert_array_equal(live["latents"], latentmill.open(uri)[0]["latents"], strict=True)
