"""What all of stable-worldmodel's layouts share."""

from dataclasses import replace

from latentmill.core.episode import Camera, Episode
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.filetypes import video


def with_rewards_leaving(episode: Episode) -> Episode:
    """The collector stores the reward of action t in row t + 1. Row 0 belongs to no stored action."""
    rewards, frames = episode.columns.get("rewards"), max(camera.count for camera in episode.cameras.values())
    if rewards is None or rewards.shape[:1] != (frames,):
        return episode
    return replace(episode, columns=episode.columns | {"rewards": rewards[1:]})


def video_of_rows(info: FileInfo, rows: int) -> Camera:
    """Frame k belongs to row k. The video's rate is only for playback, so the camera has no times."""
    camera = video.all_frames(info)
    if camera.count != rows:
        raise EpisodeError(
            f"{info.uri} has {camera.count} frames for {rows} rows. Copy it again, or list the episode under "
            "`source.exclude`."
        )
    return replace(camera, times=None)
