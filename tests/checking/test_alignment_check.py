"""The alignment check: planted shifts are found, and data that is aligned or tells nothing raises no alarm."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentmill.checking.alignment.check import check_alignment
from latentmill.checking.alignment.episode_shifts import EXACT, Timer, shifts_of
from latentmill.checking.origin import job_of
from latentmill.checking.sample import sample_of, state_names
from latentmill.core.alignment import Alignment
from latentmill.report.pictures import Pictures
from latentmill.store.records import Field
from latentmill.store.version import Version
from support.calls import LENIENT, job, run
from support.data import draw_many
from support.reports import MOVES, THUMBNAIL, findings, later, robot, sample_from

SEEDS = st.integers(0, 10**6)


def checked(episodes, rows=0, direction="leaving"):
    shifted = [episode | {"actions": later(episode["actions"], rows)} for episode in episodes]
    return check_alignment(sample_from(shifted), Alignment(direction), lambda record: None)


def simulated(episodes):
    actions = np.random.default_rng(0).normal(size=(episodes, 80, 2))
    return [{"actions": own, "state": own.cumsum(0) - own} for own in actions]


@pytest.mark.parametrize(
    ("rows", "text"), [(1, "1 row late.*alignment: arriving"), (-1, "1 row early"), (2, "2 rows late")]
)
def test_shifted_actions_are_named_without_a_state(tmp_path, discs, rows, text):
    shown = findings(tmp_path, [episode | {"actions": np.roll(episode["actions"], rows, 0)} for episode in discs])
    assert shown["alignment"]["best"] == rows
    assert re.search(text, shown["warnings"][0])


def test_without_a_state_a_long_delay_may_be_a_slow_robot(tmp_path, discs):
    found = findings(tmp_path, [e | {"actions": later(e["actions"], -4)} for e in discs])["alignment"]
    assert found["best"] is None
    assert "the frames follow 4 rows later" in found["verdict"]


def test_the_advice_fixes_late_actions(tmp_path, discs):
    late = [e | {"actions": np.roll(e["actions"], 1, 0), "state": e["actions"].cumsum(0) - e["actions"]} for e in discs]
    found = findings(tmp_path, late, alignment="arriving")["alignment"]
    assert [each["best"] for each in found["evidence"]] == [0, 0, 0]


def test_where_it_cannot_tell_it_says_what_is_missing(tmp_path):
    shown = findings(tmp_path, [{key: e[key] for key in ("frames", "actions")} for e in draw_many(*[30] * 20)])
    assert (shown["warnings"], shown["alignment"]["best"]) == ([], None)
    assert re.match(
        "Cannot tell.*a column named like `state`.*no sudden move.*almost none", shown["alignment"]["verdict"]
    )
    assert (
        "100 usable transitions, and the sample has 25"
        in checked([{k: x[:30] for k, x in robot(0, "walk")[0].items()}]).verdict
    )


@given(SEEDS, st.sampled_from(MOVES))
def test_unrelated_actions_tell_nothing(seed, moves):
    assert checked(robot(seed, moves, "unrelated")).best is None


@pytest.mark.parametrize("control", ["target", "relative", "correcting"])
def test_delay_inertia_noise_and_feedback_rarely_raise_an_alarm(control):
    checks = [checked(robot(seed, moves, control)) for seed in range(3) for moves in MOVES]
    # A noiseless robot that waits a row cannot be told from a simulator whose actions are a row early.
    alarms = [c for c in checks if c.best and not (c.best == -1 and c.evidence[0].scores[-1] >= EXACT)]
    assert len(alarms) <= 1
    assert sum(check.best == 0 for check in checks) >= 3


@given(SEEDS, st.sampled_from([-2, 2]))
def test_a_shift_of_two_rows_is_found_in_jittery_moves(seed, rows):
    assert checked(robot(seed, "jitter"), rows).best in (rows, rows - 1)  # the robot may add a row of its own


@pytest.mark.parametrize("rows", [-8, 8])
def test_a_long_shift_is_named_with_its_remedy(rows):
    found = checked(simulated(6), rows)
    assert found.best == rows
    assert f"Set `source.shift_actions: {rows}`." in found.verdict


def test_a_few_shifted_episodes_are_named():
    episodes = simulated(8)
    for number, rows in ((2, 2), (5, -8)):
        episodes[number]["actions"] = later(episodes[number]["actions"], rows)
    found = checked(episodes)
    assert (found.shifted, bool(found.best)) == ({"2": 2, "5": -8}, True)
    assert re.match(
        r".*2 \(2 rows late\), 5 \(8 rows early\).*shift_actions: shift.*8 episodes together", found.verdict
    )


@given(SEEDS, st.sampled_from(MOVES), st.sampled_from(["target", "relative", "correcting", "unrelated"]))
def test_an_episode_gets_its_own_shift_or_none(seed, moves, control):
    episodes = robot(seed, moves, control) * 2
    planted = [0] * (len(episodes) - 1) + [2 if seed % 2 else -2]
    actions = [later(each["actions"], rows).astype(float) for each, rows in zip(episodes, planted, strict=True)]
    states = [each["state"].astype(float) for each in episodes]
    timer = Timer.fit(actions, states)
    found = [None] * len(planted) if isinstance(timer, str) else shifts_of(list(map(timer.peak, actions, states)))
    assert all(own in (None, rows) for own, rows in zip(found, planted, strict=True))


@pytest.mark.parametrize("rows", [-2, 2])
def test_a_table_that_is_shifted_against_its_frames_is_named(tmp_path, discs, rows):
    tables = [{"actions": e["actions"], "state": e["actions"].cumsum(0) - e["actions"]} for e in discs]
    shifted = [e | {key: later(x, rows) for key, x in table.items()} for e, table in zip(discs, tables, strict=True)]
    [warning] = findings(tmp_path, shifted)["warnings"]
    assert warning.startswith(f"The state looks 2 rows {'late' if rows > 0 else 'early'}")


def test_only_measured_state_counts_as_state():
    def chosen(*names):
        return state_names(dict.fromkeys(names, Field("column", "float32", (3,))))

    assert chosen("state", "next_state", "target_pos", "timestamp", "qpos", "composite") == ["state", "qpos"]
    assert chosen("states", "obs/joint_states", "obs/last_action_pos") == ["obs/joint_states"]


def planted(source, out, **keys):
    """Returns a function that checks the published source with some of its columns shifted."""
    version = Version.named(run(job(source, out, THUMBNAIL, LENIENT, **keys)).uri)
    sample = sample_of(version)
    with closing(Pictures(version, job_of(version, None))) as pictures:
        motions = {episode.record.id: pictures.motion(episode.record) for episode in sample}

    def check(rows, roles=("actions",), shift=later):
        def shifted(episode):
            names = [name for name in episode.fields if episode.record.slices[name].field.role in roles]
            return replace(episode, fields=episode.fields | {name: shift(episode.fields[name], rows) for name in names})

        return check_alignment(list(map(shifted, sample)), version.manifest.alignment, lambda r: motions[r.id])

    return check


@pytest.mark.parametrize("shift", [later, lambda values, rows: np.roll(values, rows, 0)], ids=["padded", "rolled"])
def test_real_pusht(real, out, shift):
    check = planted(real / "zarr_pusht_3ep", out)
    assert check(0).verdict.startswith("The actions are aligned with the state and the frames. Checked: 3 episodes")
    assert check(8).best == 8
    assert [check(rows, shift=shift).best for rows in (-2, -1, 1, 2)] == [-2, -1, 1, 2]
    for rows in (-2, 2):  # the whole table against the frames
        found = check(rows, ("actions", "column"), shift)
        assert (found.best, found.verdict[:15]) == (rows, "The state looks")


@pytest.mark.parametrize(("name", "rows_per_frame"), [("lerobot_v21_g1_partial", 1), ("droid_mp4_3cam", 3)])
def test_real_robots_that_respond_a_row_later(real, out, name, rows_per_frame):
    check = planted(real / name, out, rows_per_frame=rows_per_frame)
    assert [check(rows).best for rows in (-2, 0, 2)] == [-3, 0, 1]
    assert "at least 1 row late" in check(2).verdict


def test_a_real_lerobot_table_without_video(real):
    table = pd.read_parquet(real / "lerobot_v30_no_video/data")
    episodes = [
        {"actions": np.stack(rows["action"]), "state": np.stack(rows["observation.state"])}
        for _, rows in table.groupby("episode_index")
    ]
    assert [checked(episodes, rows).best for rows in (-2, 0, 2)] == [-2, 0, 2]
