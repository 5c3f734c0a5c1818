"""From the source's rows to a window and back to the robot, under any mix of the job's keys and the windows' arguments.

Every frame and row holds its own number, so a window shows where each of its values came from.
"""

import csv
import random
from dataclasses import dataclass

import numpy as np
import pytest

import latentmill
from latentmill.core.errors import JobError
from support.calls import LENIENT, SUMS, publish
from support.data import write_folder

PIXELS = 16 * 16
RATES = [{}, {}, {"frame_stride": 2}, {"frame_stride": 3}, {"fps": 4, "recorded_fps": 10}]
CLIPS = [None, None, {"frames": 9, "starts": 2}, {"frames": 5, "stride": 2}, {"frames": 9, "hop": 4, "last": "pad"}]
OPTIONAL = {
    "ranges": "active",
    "goal": (1, 3),
    "pad": "repeat",
    "relative": {"actions": "state"},
    "normalize": ["actions"],
    "derive": {"states": lambda columns: columns["state"].copy(), "moves": lambda columns: columns["actions"].copy()},
}


@dataclass
class Episode:
    frames: int
    shift: int
    ranges: list

    @classmethod
    def draw(cls, draws, frames, is_shifted):
        cuts = sorted(draws.sample(range(frames + 1), draws.choice([2, 4])))
        ranges = draws.choice([[(0, frames)], list(zip(cuts[::2], cuts[1::2], strict=True))])
        return cls(frames, draws.choice([0, 1, 3, -1, -2]) * is_shifted, ranges)

    def arrays(self, number, rows_per_frame):
        frames = np.zeros((self.frames, 16, 16, 3), np.uint8)
        frames[..., 0], frames[..., 1] = np.arange(self.frames)[:, None, None], number + 1
        rows = np.arange(self.frames * rows_per_frame, dtype=np.float32)[:, None]
        return {"frames": frames, "actions": rows, "rewards": rows[:, 0] + 0.5, "state": rows[::rows_per_frame]}


def write_source(folder, episodes, rows_per_frame):
    with (folder / "labels.csv").open("w") as file:
        (table := csv.writer(file)).writerow(["id", "shift", "active"])
        for number, own in enumerate(episodes):
            write_folder(folder / f"source/{number}", own.arrays(number, rows_per_frame))
            table.writerow([number, own.shift, " ".join(f"{first}:{end}" for first, end in own.ranges)])


def real_rows(window, name, values):
    return values.ravel()[~window.get(f"{name}_is_pad", np.zeros(values.size, bool)).ravel()]


def assert_rows(window, processor, options, episodes, source):
    frames, per_frame = (window["latents"][:, 0] / PIXELS).astype(int), source["rows_per_frame"]
    episode = episodes[int(window["latents"][0, 1] / PIXELS) - 1]
    np.testing.assert_array_equal(window["state"][:, 0], frames * per_frame)
    if "ranges" in options:
        last = window.get("goal", window["latents"][-1])[0] / PIXELS
        assert any(first <= frames[0] <= frames[-1] <= last < end for first, end in episode.ranges)

    state = window["state"][0] if "relative" in options else None
    actions = processor.denormalize("actions", window["actions"], state)
    np.testing.assert_allclose(processor.normalize("actions", actions, state), window["actions"], atol=1e-3)
    rows = np.arange(frames[0] * per_frame, frames[-1] * per_frame + 1)
    transitions = rows[1:] if source["alignment"] == "arriving" else rows[:-1]
    np.testing.assert_allclose(real_rows(window, "actions", actions), transitions + episode.shift, atol=1e-3)
    np.testing.assert_array_equal(real_rows(window, "rewards", window["rewards"]), transitions + 0.5)
    if "derive" in options:
        np.testing.assert_array_equal(real_rows(window, "states", window["states"]), rows[::per_frame])
        moves, expected = real_rows(window, "moves", window["moves"]), rows + episode.shift
        # Padding stands in for a row that the source lacks.
        np.testing.assert_array_equal(moves, expected[np.isin(expected, moves)] if "pad" in options else expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(12))
def test_a_window_holds_the_rows_of_its_frames(tmp_path, out, seed):
    draws = random.Random(seed)
    source = {"rows_per_frame": draws.choice([1, 1, 2]), "alignment": draws.choice(["leaving", "arriving"])}
    source |= draws.choice(RATES) | {"annotations": str(tmp_path / "labels.csv"), "shift_actions": "shift"}
    episodes = [Episode.draw(draws, frames, is_shifted=seed % 2) for frames in (40, *draws.sample(range(3, 40), 2))]
    write_source(tmp_path, episodes, source["rows_per_frame"])
    dataset = SUMS | {"clip": draws.choice(CLIPS)}
    if stride := draws.choice([None, 1, 2, 4]):
        dataset |= {"factory": "support.models:video_sums", "time_stride": stride, "options": {"stride": stride}}
    cache, refusals = publish(tmp_path / "source", out, dataset, LENIENT, **source), []
    for _ in range(15):
        options = {"length": draws.randint(1, 3), "frameskip": draws.choice([1, 1, 2]), "hop": draws.choice([1, 2])}
        options |= {name: value for name, value in OPTIONAL.items() if draws.random() < 0.4}
        try:
            windows = latentmill.Windows(cache, framework="numpy", **options)
        except JobError as error:
            refusals.append(str(error))
            continue
        processor = windows.processor()
        for index in range(len(windows)):
            assert_rows(windows[index], processor, options, episodes, source)
    assert len(refusals) < 15
    assert all("Lower `length`" in message for message in refusals)
