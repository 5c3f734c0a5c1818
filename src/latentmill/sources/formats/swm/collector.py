"""The conventions of stable-worldmodel's collector, which all its layouts share."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from posixpath import dirname

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import incomplete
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
        raise incomplete(f"{info.uri} has {camera.count} frames for {rows} rows")
    return replace(camera, times=None)


def failing_overlaps(refs: Iterable[EpisodeRef], is_included: Callable[[str], bool]) -> list[EpisodeRef]:
    """Fail the episodes that share some rows: the files do not say which is wrong, and a split could separate them.

    Each `at` starts with a first row and a length, in the table that the id's folder names. Episodes with exactly the
    same rows are duplicates, and pass. Episodes that the job leaves out are ignored.
    """
    found = list(refs)
    tables: dict[str, dict[tuple[int, ...], str]] = defaultdict(dict)
    for ref in found:
        if ref.frames and is_included(ref.id):
            tables[dirname(ref.id)].setdefault(ref.at[:2], ref.id)
    rivals: dict[tuple[str, tuple[int, ...]], str] = {}
    for table, ids in tables.items():
        furthest: tuple[int, ...] = (0, 0)
        for span in sorted(ids):
            if span[0] < sum(furthest):
                rivals[table, span], rivals[table, furthest] = ids[furthest], ids[span]
            furthest = max(furthest, span, key=sum)

    def checked(ref: EpisodeRef) -> EpisodeRef:
        if ref.problem or (rival := rivals.get((dirname(ref.id), ref.at[:2]))) is None:
            return ref
        advice = "Correct `ep_offset` and `ep_len`, or list one of the two under `source.exclude`."
        return replace(ref, problem=f"The rows of episodes {ref.id} and {rival} overlap. {advice}")

    return list(map(checked, found))
