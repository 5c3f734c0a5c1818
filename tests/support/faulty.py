"""Sources and models that die, hang or stall. They keep their state in files, since they run in other processes."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch

from latentmill.plugin import Frames
from latentmill.sources.formats.array_files.per_episode import Episodes
from support.models import sums

HARMS = {
    "abort": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
    "hang": lambda: time.sleep(600),
}


class Harmful(Episodes):
    """Episode folders. A file `<id>.<harm>` beside the source makes that episode do the harm after two frames.

    `<id>.<harm>.once` does so one time, and `slow` slows all. Each reading is logged in `reads`, with its process.
    """

    def read(self, ref):
        folder, episode = Path(self.spec.path).parent, super().read(ref)
        with (folder / "reads").open("a") as log:
            print(ref.id, os.getpid(), file=log)

        def chunks():
            [frames] = episode.cameras["frames"].chunks()
            yield frames[:2]
            for marker in folder.glob(f"{ref.id}.*"):
                if marker.suffix == ".once":
                    marker.unlink()
                HARMS[marker.name.split(".")[1]]()
            for row in range(2, len(frames)):
                time.sleep(0.25 if (folder / "slow").exists() else 0)
                yield frames[row : row + 1]

        return replace(episode, cameras={"frames": Frames(episode.cameras["frames"].count, chunks)})


def reads_in(folder):
    """Each reading's episode and process."""
    return [tuple(line.split()) for line in (folder / "reads").read_text().splitlines()]


class _Harmful(torch.nn.Module):
    def __init__(self, harm, marker, always):
        super().__init__()
        self.harm, self.marker, self.always, self.sums = harm, marker, always, sums(None)

    def forward(self, frames):
        if self.always or (frames[:, 0, 0, 0] == 255).any():
            if self.marker:
                Path(self.marker).touch()
            HARMS[self.harm]()
        return self.sums(frames)


def harmful(weights, harm, marker=None, when="marked"):
    """The harm comes on a frame whose first byte is 255, on every frame, or on loading."""
    if when == "loading":
        HARMS[harm]()
    return _Harmful(harm, marker, when == "always")
