"""Keeping the episodes that a video model has open within the host's memory."""

import threading

from latentmill.core.errors import ModelError
from latentmill.core.machine import memory_bytes

MOST_OPEN_VIDEOS = 4  # episodes. A model that streams keeps state on the device for each of their cameras


class MemoryBudget:
    """A quarter of the host's memory. It limits nothing until a video model is loaded."""

    def __init__(self) -> None:
        self.total = memory_bytes() // 4
        self.held_frames: float | None = None
        self._used = 0
        self._changed = threading.Condition()

    def add_video_model(self, frames_at_once: float) -> None:
        """`frames_at_once` is infinite for a model that takes whole episodes."""
        self.held_frames = max(self.held_frames or 0, frames_at_once)

    def reservation(self, frames: int, cameras: int) -> "Reservation":
        return Reservation(self, frames, cameras)

    def take(self, size: int) -> None:
        """Wait for room. An episode that is alone may take more than the budget."""
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= self.total)
            self._used += size

    def give_back(self, size: int) -> None:
        with self._changed:
            self._used -= size
            self._changed.notify_all()


class Reservation:
    """One episode's part of the budget, held while it is read."""

    def __init__(self, budget: MemoryBudget, frames: int, cameras: int) -> None:
        self._budget, self._frames, self._cameras = budget, frames, cameras
        self._size = 0

    def wait_for_room(self, frame_bytes: int) -> None:
        budget = self._budget
        if self._size or budget.held_frames is None:
            return
        frames = int(min(self._frames, budget.held_frames))
        if (camera_bytes := frames * frame_bytes) > 2 * budget.total:
            raise ModelError(
                f"The encoder takes {frames:,} frames at once. That is {camera_bytes / 1e9:,.1f} GB, and over half of "
                "this machine's memory. Set `clip`."
            )
        size = max(camera_bytes * self._cameras, budget.total // MOST_OPEN_VIDEOS)
        budget.take(size)
        self._size = size

    def close(self) -> None:
        if self._size:
            self._budget.give_back(self._size)
