"""Make rows from topics that each have their own clock. A row takes each topic's latest message at or before it."""

from collections.abc import Collection

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.sources.formats.recordings.topics import Topic

SECOND = 10**9  # all times are in nanoseconds


def spread_repeated_stamps(camera: Topic) -> None:
    """Time each new frame that repeats the stamp before it by the recorder's clock, so that no frame hides another."""
    stamps, logged = np.array(camera.times), camera.logged
    first = 0
    for n in (np.flatnonzero(np.diff(stamps) == 0) + 1).tolist():
        first = first if stamps[first] == stamps[n] else n - 1
        if camera.hashes[n] == camera.hashes[n - 1]:  # the same message again
            camera.times[n] = camera.times[n - 1]
            continue
        later = stamps[n:][stamps[n:] > stamps[n]]
        time = min([stamps[n] + logged[n] - logged[first], *(later[:1] - SECOND // 10**6)])
        camera.times[n] = max(time, camera.times[n - 1] + 1)


def row_times(camera: Topic, topics: Collection[Topic], fps: float | None, max_gap: float) -> tuple[np.ndarray, int]:
    """The time of each row, and how many of the camera's frames come before all topics have begun."""
    _check_clocks(topics, max_gap)
    frames, last_to_begin = np.sort(camera.times), max(topics, key=lambda topic: min(topic.times))
    early = int(np.searchsorted(frames, min(last_to_begin.times)))
    if early == len(frames):
        raise EpisodeError(
            f"{camera.file.uri}: `{last_to_begin.name}` begins after `{camera.name}` has ended. "
            "List the episode under `source.exclude`."
        )
    if fps is None:
        return frames[early:], early
    latest(camera, frames[early:], max_gap)  # a wild stamp must fail before it sets the number of rows
    ticks = np.arange(int((frames[-1] - frames[early] + 1) * fps / SECOND) + 1)
    return frames[early] + np.rint(ticks * SECOND / fps).astype(np.int64), early


def latest(topic: Topic, rows: np.ndarray, max_gap: float) -> np.ndarray:
    """The number of each row's message. Fail if the topic is silent for more than `max_gap` seconds."""
    order = np.argsort(topic.times, kind="stable")
    times = np.asarray(topic.times)[order]
    taken = np.searchsorted(times, rows, side="right") - 1
    during = np.append(times[taken[0] : taken[-1] + 1], rows[-1])
    if (gaps := np.diff(during) / SECOND).max() > max_gap:
        start = (during[gaps.argmax()] - rows[0]) / SECOND
        raise EpisodeError(
            f"{topic.file.uri}: `{topic.name}` has a gap of {gaps.max():.3f} s, from {start:.3f} s after the first "
            f"row, and `source.max_gap` is {max_gap:g} s. Raise that, or list the episode under `source.exclude`."
        )
    return order[taken]


def _check_clocks(topics: Collection[Topic], max_gap: float) -> None:
    """The recorder's clock is common to all topics, so it shows whether their stamps can be compared."""
    delays = {topic: float(np.median(np.subtract(topic.logged, topic.times))) / SECOND for topic in topics}
    ahead, behind = min(delays, key=delays.__getitem__), max(delays, key=delays.__getitem__)
    if (offset := delays[behind] - delays[ahead]) > max_gap:
        raise EpisodeError(
            f"{behind.file.uri}: the times of `{behind.name}` lie {offset:,.3f} s behind those of `{ahead.name}` that "
            "were logged with them, so they seem to be on different clocks. Record them on one clock. If that is "
            "only a delay, raise `source.max_gap`."
        )
