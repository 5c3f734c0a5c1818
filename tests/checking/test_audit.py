"""The audit finds planted faults, and invents none."""

import csv
import json
import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

import av
import numpy as np
import pandas as pd
import pytest
import yaml
import zarr
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from latentmill.checking.alignment.episode_shifts import Peak, shifts_of
from latentmill.checking.audit import audit as auditing
from latentmill.checking.audit import grouping
from latentmill.checking.audit.audit import audit
from latentmill.checking.audit.idle import IdleRule
from latentmill.core.spreadsheet import from_cell
from latentmill.store.version import Version
from support.calls import LENIENT, command, job, run, save_job
from support.data import write_folder, write_folders
from support.models import Lambda
from support.planted import by_hand, drawn, paused, recompressed, rescaled, shifted, trimmed, with_value
from support.processes import unsupervised
from support.reports import THUMBNAIL


def every_fourth(weights):
    """A video model whose last step may hold fewer frames."""
    return Lambda(
        lambda video: video[:, :, [*range(0, video.shape[2] - 1, 4), -1], ::4, ::4].transpose(1, 2).flatten(2)
    )


def published(folder, episodes, dataset=THUMBNAIL, **source):
    for name, episode in episodes.items():
        write_folder(folder / "source" / name, episode)
    with unsupervised():
        report = run(job(folder / "source", folder / "out", dataset, **source))
    return Version.named(report.uri)


def rows_of(version, rule=None):
    return {row["id"]: row for row in audit(version, rule).table.to_pylist()}


def grouped(rows):
    return {name: row["group"] for name, row in rows.items() if row["group"] != name}


@lru_cache
def faulty():
    episodes = {f"ep_{seed}": by_hand(seed) for seed in range(8)}
    other = by_hand(14)
    return episodes | {
        "paused": paused(by_hand(10), 30, 20),
        "frozen": with_value(by_hand(11), "frames", slice(20, 50), by_hand(11)["frames"][20]),
        "spike": with_value(by_hand(12), "state", (33, 1), 3),
        "other_robot": other | {"state": other["state"] + 5},
        "late": shifted(by_hand(15), 2),
        "early": shifted(by_hand(16), -2),
        "same_actions": drawn(by_hand(3)["actions"], 17),
        "x_recompressed": recompressed(episodes["ep_0"]),
        "x_rescaled": rescaled(episodes["ep_1"]),
        "x_trimmed": recompressed(trimmed(episodes["ep_2"], 13, 71)),
    }


COPIES = {"x_recompressed": "ep_0", "x_rescaled": "ep_1", "x_trimmed": "ep_2"}


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    return published(tmp_path_factory.mktemp("audit"), faulty())


def test_planted_faults_are_found_and_no_others(version):
    rows = rows_of(version)
    assert {name: row["active"] for name, row in rows.items() if row["active"] != [[0, row["frames"]]]} == {
        "paused": [[0, 31], [51, 100]]
    }
    assert grouped(rows) == COPIES
    odd = {name: row["why"] for name, row in rows.items() if row["outlier"] >= 1}
    assert odd.pop("other_robot").startswith("state channel")
    assert odd == {
        "frozen": "camera frames is frozen from frame 20 to 49",
        "spike": "state channel 1 spikes to 3 at frame 33",
    }
    assert {name: row["shift"] for name, row in rows.items() if row["shift"] != 0} == {"late": 2, "early": -2}


@pytest.mark.parametrize(
    ("dataset", "source"),
    [
        ({"clip": {"frames": 16, "hop": 10}}, {}),
        ({"clip": {"frames": 8}}, {"frame_stride": 3}),
        ({"augment": {"views": 1, "crop": 0.8}}, {}),
        ({"factory": "test_audit:every_fourth", "time_stride": 4}, {}),
    ],
    ids=["clips", "stride", "views", "video"],
)
def test_any_cut_gives_a_row_for_each_source_episode(tmp_path, dataset, source):
    episodes = {name: faulty()[name] for name in ("ep_0", "ep_1", "ep_2", "paused", "late", "x_trimmed")}
    rows = rows_of(published(tmp_path, episodes, THUMBNAIL | dataset, **source))
    assert rows.keys() == episodes.keys()
    np.testing.assert_allclose(rows["paused"]["active"], [[0, 31], [51, 100]], atol=2)
    assert grouped(rows) == {"x_trimmed": "ep_2"}
    assert [row["why"] for row in rows.values()] == [None] * len(rows)
    assert rows["late"]["shift"] in (2, None)


@pytest.mark.parametrize(("scale", "has_state"), [(1e-3, True), (1e3, True), (1, False)])
def test_a_constant_velocity_is_not_idle_but_a_noisy_rest_is(tmp_path, scale, has_state):
    episodes = {}
    for seed in range(3):
        velocities = np.random.default_rng(seed).normal(0, 0.02, (80, 2))
        velocities[10:25], velocities[50:70] = 0.015, 0
        episode = drawn(velocities, seed, start=0.4)
        state = scale * (episode.pop("state") + np.random.default_rng(seed).normal(0, 5e-4, (80, 2)))
        episodes[f"ep_{seed}"] = episode | {"actions": scale * velocities} | ({"state": state} if has_state else {})
    for row in rows_of(published(tmp_path, episodes)).values():
        np.testing.assert_allclose(row["active"], [[0, 51], [70, 80]], atol=2)


def droid_ranges(velocities):
    """openpi's rule, row by row."""
    is_idle = [False, *(np.abs(np.diff(velocities, axis=0)).max(1) < 1e-3)]
    pauses = [(idle, len(list(rows))) for idle, rows in groupby(is_idle)]
    is_kept = [not (idle and length >= 7) for idle, length in pauses for _ in range(length)]
    stretches = [list(rows) for kept, rows in groupby(range(len(is_kept)), is_kept.__getitem__) if kept]
    return [[rows[0], rows[-1] + 1 - 10] for rows in stretches if len(rows) >= 16]


def test_the_options_give_openpis_rule_for_droid(tmp_path):
    random, episodes = np.random.default_rng(0), {}
    for number in range(20):
        sizes = np.repeat(random.choice([0, 1e-3, 1.1e-3, 0.1], 40), random.integers(1, 12, 40))[:120, None]
        velocities = (sizes * random.uniform(-1, 1, (len(sizes), 3))).cumsum(0)
        episodes[f"ep_{number}"] = by_hand(number, len(sizes)) | {"velocity": velocities}
    rows = rows_of(published(tmp_path, episodes), IdleRule(("velocity",), 1e-3, 7, 16, 10))
    expected = {name: droid_ranges(episode["velocity"]) for name, episode in episodes.items()}
    assert {name: row["active"] for name, row in rows.items()} == expected
    assert {len(ranges) for ranges in expected.values()} >= {1, 2, 3}


@pytest.mark.parametrize("keys", [("frames", "actions", "state"), ("frames",)], ids=["columns", "only_video"])
def test_scripted_episodes_stay_apart(tmp_path, keys):
    turn = np.arange(60)[:, None] / 12
    script = 0.02 * np.hstack([np.cos(turn), np.sin(turn)])
    episodes = {f"scene_{seed}": drawn(script, seed, start=0.4) for seed in range(4)}
    if "actions" in keys:  # these look the same
        episodes |= {f"speed_{n}": drawn(script * (1 + n / 200), 0, start=0.4) for n in range(1, 4)}
    episodes["x_copy"] = rescaled(trimmed(episodes["scene_1"], 7, 55))
    chosen = {name: {key: episode[key] for key in keys} for name, episode in episodes.items()}
    assert grouped(rows_of(published(tmp_path, chosen))) == {"x_copy": "scene_1"}


def test_a_copy_joins_although_a_codec_moved_all_its_latents(tmp_path):
    """As in DINOv2's latents of PushT, where the actions tremble and the state follows them smoothly."""
    episodes = {}
    for seed in range(3):
        turn = np.arange(60)[:, None] / 12 + seed
        episode = drawn(0.02 * np.hstack([np.cos(turn), np.sin(turn)]), seed, start=0.4)
        episodes[f"ep_{seed}"] = episode | {"actions": episode["actions"] + by_hand(seed, 60)["actions"]}
    episodes["x_copy"] = episodes["ep_1"] | {"frames": episodes["ep_1"]["frames"] + np.uint8([30, 30, 60])}
    assert grouped(rows_of(published(tmp_path, episodes))) == {"x_copy": "ep_1"}


def test_the_printed_steps_lead_to_curated_windows_and_encode_no_frame(tmp_path):
    chosen = ("ep_0", "ep_1", "ep_2", "ep_3", "paused", "late", "x_recompressed", "x_rescaled", "x_trimmed")
    episodes = {name: episode for name, episode in faulty().items() if name in chosen}
    for name, episode in episodes.items():
        write_folder(tmp_path / "source" / name, episode)
    uri = run(save_job(tmp_path / "job.yaml", job("source", "out", THUMBNAIL))).uri
    printed = command("audit", uri, "--out", tmp_path / "audit.csv").stderr
    keys = yaml.safe_load(re.search(r"No frame is encoded.\n((?:  .*\n)+)", printed)[1])
    assert keys == {"annotations": "audit.csv", "shift_actions": "shift"}
    again = run(save_job(tmp_path / "job.yaml", job("source", "out", THUMBNAIL, **keys)))
    assert (again.published, again.frames) == (True, 0)

    line, cache = printed.splitlines()[-1].strip(), latentmill.open(again.uri)
    np.testing.assert_array_equal(cache["late"]["actions"][:70], by_hand(15)["actions"][:70])
    assert len(eval(line, names := {"latentmill": latentmill, "cache": cache})) > 0
    sides = (eval(line.replace('"train"', f'"{side}", val_fraction=0.5'), names) for side in ("train", "val"))
    train, val = (Counter(side.episode_ids[window["episode"]] for window in side) for side in sides)
    # A window of 4 transitions has 5 frames, and the pause parts its episode into 31 and 49 frames.
    # Moving the late actions back leaves 78 of them.
    whole = {name: len(own["frames"]) - 4 for name, own in episodes.items()}
    assert train + val == whole | {"paused": 27 + 45, "late": 78 - 3}
    assert val
    assert not train.keys() & val.keys()
    assert all((copy in train) == (original in train) for copy, original in COPIES.items())


def test_the_printed_steps_keep_a_labs_own_labels(tmp_path):
    write_folders(tmp_path / "source", [by_hand(0), by_hand(1)])
    (labels := tmp_path / "my labels.csv").write_text(text := "id,task,scene\nep_0,lift,kitchen\n")
    keys = {"annotations": labels.name}
    for _ in range(2):  # the second audit replaces the first
        uri = run(save_job(tmp_path / "job.yaml", job("source", "out", THUMBNAIL, **keys))).uri
        printed = command("audit", uri, "--out", tmp_path / "audit.csv").stderr
        keys = yaml.safe_load(re.search(r"No frame is encoded.\n((?:  .*\n)+)", printed)[1])
        assert keys == {"annotations": [labels.name, "audit.csv"]}
    assert latentmill.open(uri).episodes.loc[0, ["task", "scene", "group"]].tolist() == ["lift", "kitchen", "ep_0"]
    (tmp_path / "fixes.csv").write_text("id,active\nep_0,0:9\n")  # a correction has to stay behind the audit
    keys["annotations"].append("fixes.csv")
    uri = run(save_job(tmp_path / "job.yaml", job("source", "out", THUMBNAIL, **keys))).uri
    assert "audit.csv, fixes.csv]" in command("audit", uri, "--out", tmp_path / "audit.csv").stderr
    for target, message in ((labels, "would delete: task, scene"), (tmp_path / "job.yaml", "ends in .csv")):
        assert (result := command("audit", uri, "--out", target)).exit_code == 2
        assert message in result.stderr
    assert labels.read_text() == text


def test_a_group_keeps_its_id_when_a_copy_arrives(tmp_path, monkeypatch):
    published(tmp_path, {"b": by_hand(0), "c": by_hand(1)})
    version = published(tmp_path, {"a": rescaled(by_hand(0))})
    first_record = auditing.WholeEpisodes.first_record

    def a_day_later(episodes, place):  # the two runs may have shared a second
        record = first_record(episodes, place)
        slices = {name: replace(own, file="shards/3") for name, own in record.slices.items()}
        return replace(record, slices=slices) if record.id == "a" else record

    monkeypatch.setattr(auditing.WholeEpisodes, "first_record", a_day_later)
    assert grouped(rows_of(version)) == {"a": "b"}


def test_a_copy_keeps_its_group_when_the_original_is_excluded(tmp_path):
    version = published(tmp_path, {"a": by_hand(0), "b": rescaled(by_hand(0)), "c": by_hand(1)})
    command("audit", version.uri, "--out", table := tmp_path / "audit.csv")
    assert grouped(rows_of(published(tmp_path, {}, annotations=table, exclude="a"))) == {"b": "a"}
    table.write_text("id,group\nb,kitchen\nc,kitchen\n")
    assert grouped(rows_of(published(tmp_path, {}, annotations=table, exclude="a"))) == {}


@given(st.lists(st.sampled_from([-3, -2, 2, 3, None]), max_size=5), st.sampled_from([0, -1]))
def test_a_robots_delay_is_no_shift(planted, delay):
    planted = [0] * 6 + planted
    assert shifts_of([None if rows is None else Peak(rows + delay, 0.5) for rows in planted]) == planted


@pytest.mark.parametrize("peaks", [[-3, -3, -3, -1], [1, 1, 1]], ids=["slow", "all_late"])
def test_without_aligned_episodes_a_real_robots_shift_is_left_empty(peaks):
    assert shifts_of([Peak(shift, 0.5) for shift in peaks]) == [None] * len(peaks)


def test_the_command_writes_text_as_text_and_says_what_to_do(tmp_path):
    still = paused(trimmed(by_hand(3), 0, 1), 0, 30)
    episodes = {"007": by_hand(0), "=1+1": shifted(by_hand(1), 2), "ok": by_hand(2), "still": still}
    result = command("audit", published(tmp_path, episodes).uri, "--out", tmp_path / "audit.csv", "--json")
    with open(tmp_path / "audit.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["id", "active", "group", "outlier", "why", "shift"]
    assert {row["id"]: (from_cell(row["active"]), row["shift"]) for row in rows} == {
        "'007": ("0:80", "0"),
        "'=1+1": ("0:80", "2"),
        "ok": ("0:80", "0"),
        "still": ("0:0", ""),
    }
    assert json.loads(result.stdout)["shifted"] == {"=1+1": 2}
    assert "audit.csv\n  shift_actions: shift\n" in result.stderr


def test_a_mended_shift_stays_in_the_file(version, tmp_path, monkeypatch):
    mended = version.manifest.model_copy(update={"source_settings": {"shift_actions": 3}})
    monkeypatch.setattr(Version, "named", lambda uri: Version(version.folder, mended))
    command("audit", version.uri, "--out", tmp_path / "audit.csv")
    assert pd.read_csv(tmp_path / "audit.csv", index_col="id")["shift"][["ep_0", "late"]].tolist() == [3, 5]


def test_what_is_missing_is_named(version, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "find_spec", lambda name: None)
    shown = command("audit", version.uri, "--out", tmp_path / "audit.csv").stderr
    assert "group: NOT CHECKED: faiss is not installed" in shown
    wrong = command("audit", version.uri, "--out", tmp_path / "audit.csv", "--idle-field", "stat")
    assert (wrong.exit_code, "Did you mean `state`?" in wrong.stderr) == (2, True)
    assert "Choose another --out" in command("audit", version.uri, "--out", tmp_path / "audit.csv/a.csv").stderr


def pusht(real):
    store = zarr.open_group(next((real / "zarr_pusht_3ep").rglob("meta")).parent, mode="r")
    arrays = {"frames": store["data/img"][:].astype("u1"), "actions": store["data/action"][:]}
    ends = [0, *store["meta/episode_ends"][:]]
    return [trimmed(arrays | {"state": store["data/state"][:]}, *ends[n : n + 2]) for n in range(3)]


def g1(real):
    root, episodes = real / "lerobot_v21_g1_partial", []
    for table, video in zip(sorted(root.rglob("episode_*.parquet")), sorted(root.rglob("*.mp4")), strict=True):
        with av.open(video) as file:
            frames = [frame.to_ndarray(width=96, height=96, format="rgb24") for frame in file.decode(video=0)]
        rows = pd.read_parquet(table)
        columns = {"actions": np.stack(rows["action"]), "state": np.stack(rows["observation.state"])}
        episodes.append({"frames": np.stack(frames)} | columns)
    return episodes


def test_faults_planted_in_real_episodes(real, tmp_path):
    samples = {"pusht": pusht(real), "g1": g1(real)}
    for (name, own), other in zip(samples.items(), reversed(samples.values()), strict=True):
        a, b = own[:2]
        columns = {
            key: np.resize(other[0][key].T, (a[key].shape[1], len(other[0][key]))).T for key in a.keys() - {"frames"}
        }
        episodes = {f"ep_{number}": episode for number, episode in enumerate(own)} | {
            "x_recompressed": recompressed(a),
            "x_rescaled": rescaled(b),
            "x_trimmed": recompressed(trimmed(a, 17, -20)),
            "paused": paused(b, 60, 25),
            "frozen": with_value(b, "frames", slice(40, None), b["frames"][40]),
            "spike": with_value(a, "actions", (70, 1), a["actions"][70, 1] + 20 * a["actions"][:, 1].std()),
            "other_robot": other[0] | columns,
            "late": shifted(a, 2),
            "early": shifted(b, -2),
        }
        rows = rows_of(published(tmp_path / name, episodes))
        np.testing.assert_allclose(rows["paused"]["active"], [[0, 61], [86, len(b["frames"]) + 25]], atol=2)
        assert [rows[copy]["group"] for copy in COPIES] == ["ep_0", "ep_1", "ep_0"]
        assert all(row["group"] == key for key, row in rows.items() if key.startswith(("ep_", "other")))
        assert {key for key, row in rows.items() if row["why"]} == {"frozen", "spike", "other_robot"}
        assert {key: row["shift"] for key, row in rows.items() if row["shift"]} == {"late": 2, "early": -2}


@pytest.mark.parametrize(
    ("name", "keys"),
    [("zarr_pusht_3ep", {}), ("droid_mp4_3cam", {"rows_per_frame": 3}), ("rlds_bridge_debug", {})],
)
def test_untouched_samples_have_no_faults(real, out, name, keys):
    rows = rows_of(Version.named(run(job(real / name, out, THUMBNAIL, LENIENT, **keys)).uri))
    assert not any(row["why"] or row["shift"] or row["group"] != key for key, row in rows.items())
    idle = {key: row["active"] for key, row in rows.items() if row["active"] != [[0, row["frames"]]]}
    assert idle == ({"videos/val/1799": [[5, 41]]} if "droid" in name else {})  # that robot waits a second to start
