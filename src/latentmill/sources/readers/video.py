"""Finding an episode's frames in a video file, and counting and hashing them from its packets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import Hasher, hash_json
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import damaged
from latentmill.sources.limits import check_frame_shape
from latentmill.sources.readers.video_frames import Excerpt, VideoFrames, open_video, seek

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
_LONGEST_LAST_FRAME = 1.5  # periods that may pass between the last frame and the stated end


class _Packet(NamedTuple):
    pts: int
    is_key: bool
    is_shown: bool  # an edit list hides some
    digest: str


@dataclass(frozen=True)
class Timing:
    """Which frames belong to an episode's rows: for each of `times`, the nearest."""

    times: np.ndarray  # float64 seconds
    period: float
    owns: tuple[float, float] | None = None  # a span that must hold these frames and no other


def all_frames(info: FileInfo, last: int | None = None) -> VideoFrames:
    """Every frame that a player shows, whatever its time; or only the `last` so many."""
    with open_video(info) as (container, stream):
        packets = list(_packets(container, stream))
        _check_whole(info, container, stream, packets)
        settings = _settings(stream)
    count = sum(packet.is_shown for packet in packets)
    skipped = 0 if last is None else count - last
    if skipped < 0:
        raise EpisodeError(f"{info.uri} has {count} frames, and its rows need {last}. Copy or record it again.")

    digest = hash_json([settings, skipped, [packet[2:] for packet in packets]])
    return VideoFrames(info, count - skipped, digest, skipped)


def frames_at(info: FileInfo, timing: Timing) -> VideoFrames:
    """Only this part of the file is read, from the key frame before it."""
    start, stop = timing.owns or (timing.times.min(), timing.times.max() + timing.period)
    with open_video(info) as (container, stream):
        tick, settings = float(stream.time_base), _settings(stream)
        for origin in (start, start - 2, 0):  # in an open GOP, the key frame found may be shown after `start`
            seek(container, stream, origin)
            packets = list(_packets(container, stream, until=(stop + timing.period) / tick))
            if packets and packets[0].pts * tick <= start + timing.period / 2:
                break
    wanted = _match(info, np.sort([packet.pts for packet in packets if packet.is_shown]), tick, timing)
    is_wanted = np.isin([packet.pts for packet in packets], wanted)
    keys = (index for index, packet in enumerate(packets) if packet.is_key and packet.pts <= wanted[0])
    first, last = max(keys, default=0), int(np.flatnonzero(is_wanted)[-1])

    used = [(packet.digest, bool(shown)) for packet, shown in zip(packets, is_wanted, strict=True)][first : last + 1]
    excerpt = Excerpt(origin, range(first, last + 1), frozenset(wanted.tolist()))
    return VideoFrames(info, len(wanted), hash_json([settings, used]), excerpt=excerpt)


def _match(info: FileInfo, shown: np.ndarray, tick: float, timing: Timing) -> np.ndarray:
    seconds, rows, half = shown * tick, len(timing.times), timing.period / 2
    fix = "The video is truncated or is not this episode's: copy it again, or list the episode under `source.exclude`."
    start, stop = timing.owns or (-math.inf, math.inf)
    inside = int(((seconds >= start - half) & (seconds < stop - half)).sum())
    if inside < rows or (timing.owns and inside != rows):
        where = f" from {start:.3f} s to {stop:.3f} s" if stop < math.inf else ""
        raise EpisodeError(f"{info.uri} has {inside} frames{where} for {rows} rows. {fix}")
    nearest = np.searchsorted((seconds[1:] + seconds[:-1]) / 2, timing.times)
    is_matched = (np.abs(seconds[nearest] - timing.times) < half) & (np.diff(nearest, prepend=-1) > 0)
    if not is_matched.all():
        row = int(np.argmin(is_matched))
        raise EpisodeError(
            f"{info.uri} has a frame for {is_matched.sum()} of {rows} rows, and none of its own for row {row}, at "
            f"{timing.times[row]:.3f} s. {fix}"
        )
    return shown[nearest]


def _packets(container: Any, stream: Any, until: float = math.inf) -> Iterator[_Packet]:
    """In decoding order, to the last that may be shown before `until`."""
    for packet in container.demux(stream):
        if packet.is_corrupt or (packet.dts or 0) > until:
            return
        if packet.size:
            pts = packet.dts or 0 if packet.pts is None else packet.pts
            yield _Packet(pts, packet.is_keyframe, not packet.is_discard, Hasher(packet).hexdigest())


def _settings(stream: Any) -> list[Any]:
    """What shapes the pixels, apart from the packets. Only a decoded frame tells its rotation."""
    codec = stream.codec_context
    seek(stream.container, stream, 0)
    first = next(stream.container.decode(stream), None)
    check_frame_shape((codec.height, codec.width), stream.container.name)
    turned = first and [first.rotation, int(first.colorspace), int(first.color_range)]
    return [codec.codec.id, (codec.extradata or b"").hex(), turned]


def _check_whole(info: FileInfo, container: Any, stream: Any, packets: list[_Packet]) -> None:
    """A file that is cut short demuxes without an error."""
    found, kind = len(packets), container.format.name
    announced = len(stream.index_entries) if "mp4" in kind else found
    if packets and stream.average_rate and "mp4" not in kind:
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))
        length = (hours * 60 + minutes) * 60 + seconds or float(stream.frames * stream.time_base)
        lacking = (length - float(max(packet.pts for packet in packets) * stream.time_base)) * stream.average_rate - 1
        announced = max(found + 1, round(length * stream.average_rate)) if lacking > _LONGEST_LAST_FRAME else found
    if found < announced:
        raise damaged(info, f"it holds {found} of its {announced} frames")
