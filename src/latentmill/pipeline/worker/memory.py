"""Keeping the episodes that a video model has open within the host's memory."""

from latentmill.core.errors import ModelError
from latentmill.core.machine import memory_bytes

MOST_OPEN_VIDEOS = 4  # episodes. A model that streams keeps state on the device for each of their cameras


def budget_bytes() -> int:
    """For all open episodes. One that is alone may take more."""
    return memory_bytes() // 4


def held_bytes(frames: int, frame_bytes: int, cameras: int) -> int:
    """An episode's part of the budget, if the model holds so many frames of each camera."""
    if not frames:
        return 0
    if (camera_bytes := frames * frame_bytes) > 2 * (budget := budget_bytes()):
        raise ModelError(
            f"The encoder takes {frames:,} frames at once. That is {camera_bytes / 1e9:,.1f} GB, and over half of "
            "this machine's memory. Set `clip`."
        )
    return max(camera_bytes * cameras, budget // MOST_OPEN_VIDEOS)
