"""The progress bar: share done, frames per second and time left."""

import time

from tqdm import tqdm

from latentmill.fleet.progress import Progress


class Bar:
    def __init__(self, episodes: int, show: bool | None) -> None:
        """With `show` None, the bar appears only on a terminal."""
        self._episodes = episodes
        self._first: tuple[float, int] | None = None  # the rate counts from the first frames, which wait for the model
        self._bar = tqdm(
            total=1,
            disable=None if show is None else not show,
            bar_format="{percentage:3.0f}% |{bar}| {desc}, {remaining} left",
            desc=f"0/{episodes:,} episodes",
            dynamic_ncols=True,
            miniters=0,
            smoothing=0.05,
        )

    def show(self, progress: Progress) -> None:
        now, text = time.perf_counter(), f"{progress.episodes:,}/{self._episodes:,} episodes"
        if self._first and progress.frames > self._first[1]:
            text += f", {(progress.frames - self._first[1]) / (now - self._first[0]):,.0f} frames/s"
        elif progress.frames:
            self._first = now, progress.frames
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(max(0, progress.share - self._bar.n))

    def close(self) -> None:
        self._bar.close()
