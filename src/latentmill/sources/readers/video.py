"""Find, count and hash an episode's frames in a video file from its packets, without decoding them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import Hasher, hash_json
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import damaged
from latentmill.sources.limits import check_frame_shape
from latentmill.sources.readers.timing import Timing, match_rows
from latentmill.sources.readers.video_file import VideoFile, explaining_ffmpeg
from latentmill.sources.readers.video_frames import Excerpt, VideoFrames

_LONGEST_LAST_FRAME = 1.5  # frame periods allowed between the last frame and the file's stated end


class _Packet(NamedTuple):
    pts: int
    is_key: bool
    is_shown: bool  # False for a packet that an edit list hides
    digest: str


def all_frames(info: FileInfo, last: int | None = None) -> VideoFrames:
    """All frames that a player would show, regardless of their timestamps. `last` keeps only that many at the end."""
    with explaining_ffmpeg(info):
        video = VideoFile(info)
        container, stream, packets = video.container, video.stream, list(_packets(video))
        _check_whole(info, container, stream, packets)
        tick, settings = float(stream.time_base), _settings(video)
        is_timed = _timestamps_give_the_order(container, stream, packets)
    count = sum(packet.is_shown for packet in packets)
    skipped = 0 if last is None else count - last
    if skipped < 0:
        raise EpisodeError(f"{info.uri} has {count} frames, and its rows need {last}. Copy or record it again.")

    digest = hash_json([settings, skipped, [packet[2:] for packet in packets]])
    ticks = np.sort([packet.pts for packet in packets if packet.is_shown])[skipped:]
    frames = VideoFrames(info, count - skipped, digest, skipped, times=ticks * tick, ticks=ticks if is_timed else None)
    return _with_packets(frames, video)


def frames_at(info: FileInfo, timing: Timing) -> tuple[VideoFrames, int]:
    """The frame of each row, and how many frames of the episode's span belong to no row.

    Only the episode's part of the file is read, starting at the key frame before it.
    """
    with explaining_ffmpeg(info):
        stream = (video := VideoFile(info)).stream
        tick, settings = float(stream.time_base), _settings(video)
        timing = timing.on_clock_of(info.uri, (stream.start_time or 0) * tick, (stream.duration or 0) * tick)
        start, stop = timing.span or (timing.times.min(), timing.times.max() + timing.period)
        for origin in (start, start - 2, 0):  # in an open GOP, the key frame found may be shown after `start`
            video.seek(origin)
            packets = list(_packets(video, until=(stop + timing.period) / tick))
            if packets and packets[0].pts * tick <= start + timing.period / 2:
                break
    ticks = np.sort([packet.pts for packet in packets if packet.is_shown])
    positions, spare = match_rows(info.uri, ticks * tick, timing)
    wanted = ticks[positions]
    is_wanted = np.isin([packet.pts for packet in packets], wanted)
    keys = (index for index, packet in enumerate(packets) if packet.is_key and packet.pts <= wanted[0])
    first, last = max(keys, default=0), int(np.flatnonzero(is_wanted)[-1])

    used = [(packet.digest, bool(shown)) for packet, shown in zip(packets, is_wanted, strict=True)][first : last + 1]
    excerpt = Excerpt(origin, range(first, last + 1))
    digest = hash_json([settings, used])
    frames = VideoFrames(info, len(wanted), digest, excerpt=excerpt, times=wanted * tick, ticks=wanted)
    return _with_packets(frames, video), spare


def _with_packets(frames: VideoFrames, video: VideoFile) -> VideoFrames:
    return frames if video.kept is None else replace(frames, demuxed=[video])


def _packets(video: VideoFile, until: float = np.inf) -> Iterator[_Packet]:
    for packet in video.demux(until):
        pts = packet.dts or 0 if packet.pts is None else packet.pts
        yield _Packet(pts, packet.is_keyframe, not packet.is_discard, Hasher(packet).hexdigest())


def _timestamps_give_the_order(container: Any, stream: Any, packets: list[_Packet]) -> bool:
    """AVI has none. A raw stream that was copied into a container has them in decoding order, even with B-frames."""
    codec, ticks = stream.codec_context, [packet.pts for packet in packets]
    if "avi" in container.format.name or codec.codec.canonical_name not in ("h264", "hevc", "av1"):
        return False
    return len(set(ticks)) == len(ticks) and (ticks != sorted(ticks) or not codec.has_b_frames)


def _settings(video: VideoFile) -> list[Any]:
    """The stream settings that affect the decoded pixels. One frame is decoded, since only a frame has the rotation."""
    codec, first = video.stream.codec_context, video.first_frame()
    check_frame_shape((codec.height, codec.width), video.container.name)
    turned = first and [first.rotation, int(first.colorspace), int(first.color_range)]
    return [codec.codec.id, (codec.extradata or b"").hex(), turned]


def _check_whole(info: FileInfo, container: Any, stream: Any, packets: list[_Packet]) -> None:
    """Detect a truncated file, for which FFmpeg raises no error."""
    found, kind = len(packets), container.format.name
    announced = _packets_in_index(info, stream, found) if "mp4" in kind else found
    if packets and stream.average_rate and "mp4" not in kind:
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))
        length = (hours * 60 + minutes) * 60 + seconds or float(stream.frames * stream.time_base)
        lacking = (length - float(max(packet.pts for packet in packets) * stream.time_base)) * stream.average_rate - 1
        announced = max(found + 1, round(length * stream.average_rate)) if lacking > _LONGEST_LAST_FRAME else found
    if found < announced:
        raise damaged(info, f"it holds {found} of its {announced} frames")


def _packets_in_index(info: FileInfo, stream: Any, found: int) -> int:
    """How many packets an MP4 should have yielded. Its edit list may leave out some that its header counts."""
    if hasattr(stream, "index_entries"):
        return len(stream.index_entries)
    if found == stream.frames:
        return found
    # Before PyAV 17 the index is hidden, so count what is lacking from the unedited file.
    unedited = VideoFile(info, ignore_editlist="1")
    are_cut = [packet.is_corrupt for packet in unedited.packets()]
    return found + max(unedited.stream.frames, len(are_cut)) - are_cut.count(False)
