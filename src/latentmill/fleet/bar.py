"""The progress bar: share done, frames per second and time left."""

import time

from tqdm import tqdm

from latentmill.fleet.progress import Progress


class Bar:
    def __init__(self, episodes: int, show: bool | None) -> None:
        """With `show` None, the bar appears only on a terminal."""
        self._episodes = episodes
        self._started = time.perf_counter()  # the last report with no frames, which comes once the model is loaded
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
        if not progress.frames:
            self._started = now
        else:
            text += f", {progress.frames / (now - self._started):,.0f} frames/s"
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(max(0, progress.share - self._bar.n))

    def close(self) -> None:
        self._bar.close()
