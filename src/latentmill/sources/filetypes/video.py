"""Find, count and hash an episode's frames in a video file from its packets, without decoding them."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import Hasher, hash_json
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import damaged
from latentmill.sources.embedded import open_file
from latentmill.sources.filetypes.timing import Timing, match_rows
from latentmill.sources.filetypes.video_file import VideoFile, explaining_ffmpeg
from latentmill.sources.filetypes.video_frames import Excerpt, Mirror, VideoFrames
from latentmill.sources.limits import check_frame_shape

_LONGEST_LAST_FRAME = 1.5  # frame periods allowed between the last frame and the file's stated end


class _Packet(NamedTuple):
    pts: int
    is_key: bool
    is_shown: bool  # False for a packet that an edit list hides
    digest: str


def all_frames(info: FileInfo, last: int | None = None, number: int = 0) -> VideoFrames:
    """All frames that a player would show, regardless of their timestamps.

    `last` keeps only that many at the end. `number` chooses among the file's video streams.
    """
    with explaining_ffmpeg(info):
        video = VideoFile(info, number)
        container, stream, packets = video.container, video.stream, list(_packets(video))
        _check_whole(info, video, packets)
        tick, (settings, traits) = float(stream.time_base), _settings(video)
        is_timed = _timestamps_give_the_order(container, stream, packets)
    count = sum(packet.is_shown for packet in packets)
    skipped = 0 if last is None else count - last
    if skipped < 0:
        raise EpisodeError(f"{info.uri} has {count} frames, and its rows need {last}. Copy or record it again.")

    digest = hash_json([settings, skipped, [packet[2:] for packet in packets]])
    ticks = np.sort([packet.pts for packet in packets if packet.is_shown])[skipped:]
    frames = VideoFrames(info, count - skipped, digest, skipped, times=ticks * tick, ticks=ticks if is_timed else None)
    return _completed(frames, video, stream=number, **traits)


def cameras_in(name: str, info: FileInfo, named: Collection[str], last: int | None = None) -> dict[str, VideoFrames]:
    """A file's video streams, as `name`, `name.1` and so on. Unless `named`, a further one must match the first."""
    cameras = {name: (first := all_frames(info, last))}
    for number, key in ((n, f"{name}.{n}") for n in first.further_streams):
        if key in named:
            cameras[key] = all_frames(info, last, number)
        elif not named:
            with suppress(EpisodeError):  # it is then reported as unread
                if (other := all_frames(info, last, number)).count == first.count:
                    cameras[key] = other
    return cameras


def file_name_of(camera: str, names: Collection[str]) -> str:
    """`wrist` for the stream `wrist.1`, unless that is itself one of the `names` of files."""
    return camera if camera in names else re.sub(r"\.[1-9]$", "", camera)


def frames_at(info: FileInfo, timing: Timing) -> tuple[VideoFrames, int]:
    """The frame of each row, and how many frames of the episode's span belong to no row.

    Only the episode's part of the file is read, starting at the key frame before it.
    """
    with explaining_ffmpeg(info):
        stream = (video := VideoFile(info)).stream
        tick, (settings, traits) = float(stream.time_base), _settings(video)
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
    return _completed(frames, video, **traits), spare


def _completed(frames: VideoFrames, video: VideoFile, **traits: Any) -> VideoFrames:
    further = range(1, len(video.streams) if video.stream is video.streams[0] else 0)
    return replace(frames, demuxed=[] if video.kept is None else [video], further_streams=further, **traits)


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


def _settings(video: VideoFile) -> tuple[list[Any], dict[str, Any]]:
    """The stream settings that affect the decoded pixels, and the fields of VideoFrames that follow from them.

    One frame is decoded, since only a frame has the display matrix.
    """
    codec = video.stream.codec_context
    check_frame_shape((codec.height or 1, codec.width or 1), video.container.name)  # a codec may not know them yet
    first = video.first_frame()
    check_frame_shape((codec.height, codec.width), video.container.name)
    turned = first and [first.rotation, int(first.colorspace), int(first.color_range)]
    mirror = first and Mirror.of(first)
    is_deep_grey = bool(first and re.fullmatch(r"gray\d+[lb]e", first.format.name))
    settings = [codec.codec.id, (codec.extradata or b"").hex(), turned, *(mirror or ())]
    return settings, {"mirror": mirror, "is_deep_grey": is_deep_grey}


def _check_whole(info: FileInfo, video: VideoFile, packets: list[_Packet]) -> None:
    """Detect a truncated file, for which FFmpeg raises no error."""
    found, stream, kind = len(packets), video.stream, video.container.format.name
    # An MP4's edit list may leave out packets that its header counts, so its index decides.
    announced = len(stream.index_entries) if "mp4" in kind else found
    if packets and stream.average_rate and "mp4" not in kind:
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))
        length = (hours * 60 + minutes) * 60 + seconds or float(stream.frames * stream.time_base)
        lacking = (length - float(max(packet.pts for packet in packets) * stream.time_base)) * stream.average_rate - 1
        if lacking > _LONGEST_LAST_FRAME and not _has_its_stated_size(info):  # or else the last frame is held
            announced = max(found + 1, round(length * stream.average_rate))
    if found < announced:
        raise damaged(info, f"it holds {found} of its {announced} frames")


def _has_its_stated_size(info: FileInfo) -> bool:
    """Whether a Matroska or AVI file ends where its header says, and not in the zeros of an unfinished download."""
    with open_file(info) as file:
        head = file.read(256)
        file.seek(max(0, info.size - 64))
        if not any(file.read()):
            return False
    if head.startswith(b"RIFF"):
        return 8 + int.from_bytes(head[4:8], "little") == info.size
    # The segment's size follows its id. Its first set bit gives its width in bytes, and is not part of it.
    at = head.find(b"\x18\x53\x80\x67") + 4
    width = 9 - head[at].bit_length()
    return at + width + int.from_bytes(head[at : at + width]) - 2 ** (7 * width) == info.size
