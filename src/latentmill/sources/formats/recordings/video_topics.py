"""A camera whose messages are the packets of a video stream. Each frame belongs to the message that holds it."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.sources.filetypes.video_frames import Mirror, VideoFrames
from latentmill.sources.formats.recordings import h264
from latentmill.sources.formats.recordings.picture_topics import data_of, format_of
from latentmill.sources.formats.recordings.topics import ENCODED_PICTURES, Topic
from latentmill.sources.limits import check_frame_shape

# FFmpeg's decoder for each name. A message may also name its encoder, as in `libx264` or `hevc_nvenc`.
_DECODERS = {r"[hx]\.?264": "h264", r"[hx]\.?265|hevc": "hevc", "av1": "libdav1d", "vp9": "vp9"}
# The start of a slice. A message without one holds only settings for the frames that follow.
_SLICES = {"h264": rb"\0\0\x01[\x01\x05\x21\x25\x41\x45\x61\x65]", "hevc": rb"\0\0\x01[\0-\x3f]"}


def codec_of(topic: Topic) -> str | None:
    """The name of the decoder, if the topic is a video."""
    if topic.kind not in ENCODED_PICTURES or not topic.is_readable:
        return None
    if data_of(topic.first).startswith((b"\xff\xd8", b"\x89PNG")):
        return None
    return next((name for pattern, name in _DECODERS.items() if re.search(pattern, format_of(topic).lower())), None)


class VideoTopic:
    """`frames` is the topic with only the messages that give a frame. `lost` counts those that lack their key frame."""

    def __init__(self, topic: Topic, codec: str) -> None:
        self._topic, self._codec = topic, codec
        if (first := next(self._decoded(), None)) is None:
            raise EpisodeError(
                f"{topic.where} has no key frame that decodes. Each key frame must come with the stream's settings, "
                "and H.264 and H.265 must be in Annex B form. Record it again, or list the episode under "
                "`source.exclude`."
            )
        check_frame_shape((first.height, first.width), topic.where)
        self._mirror, self._is_deep_grey = Mirror.of(first), bool(re.fullmatch(r"gray\d+[lb]e", first.format.name))
        for number in h264.after_gaps(self._packets()) if codec == "h264" else ():
            if number > first.pts:
                raise self._undecodable(number)
        numbers = [number for number, _ in self._packets()]
        # B-frames that follow the key frame and are shown before it need the frames before it too.
        self._numbers = [n for n in numbers if n >= first.pts and topic.times[n] >= topic.times[first.pts]]
        self.frames, self.lost = topic.only(self._numbers), len(numbers) - len(self._numbers)

    def camera(self, taken: np.ndarray) -> VideoFrames:
        """`taken` has the number of each row's message in `frames`."""
        messages = np.asarray(self._numbers)[taken]
        digest = hash_json([hash_bytes(np.asarray(self._topic.hashes)), hash_bytes(messages)])
        traits: dict[str, Any] = {"mirror": self._mirror, "is_deep_grey": self._is_deep_grey}
        return _Camera(self._topic.file, len(messages), digest, video=self, messages=messages, **traits)

    def frames_of(self, messages: Sequence[int]) -> Iterator[Any]:
        """The frame of each of these messages, which are in the order of their times. A number may repeat."""
        left, times, latest = deque(messages), self._topic.times, 0
        for frame in self._decoded() if left else ():
            if times[frame.pts] < latest:
                raise EpisodeError(
                    f"{self._topic.where} shows its frames in another order than that of their stamps. Record it "
                    "without B-frames, or give each message the stamp of its own frame."
                )
            latest = times[frame.pts]
            while frame.pts == left[0]:
                yield frame
                left.popleft()
                if not left:
                    return
        if left:
            raise self._undecodable(left[0])

    def _packets(self) -> Iterator[tuple[int, bytes]]:
        """Each frame's message number and data."""
        settings, start = b"", re.compile(_SLICES.get(self._codec, rb"(?s)."))
        for number in range(len(self._topic.logged)):
            if start.search(data := data_of(self._topic.message(number))):
                yield number, settings + data
                settings = b""
            elif data.startswith((b"\0\0\1", b"\0\0\0\1")):
                settings += data

    def _decoded(self) -> Iterator[Any]:
        """The frames from the first key frame on, in the order of showing. A frame's `pts` is its message's number."""
        import av

        codec: Any = av.CodecContext.create(self._codec, "r")
        codec.thread_count = 1  # with more, an error is raised for a later packet than the one that caused it
        has_begun, last = False, len(self._topic.logged) - 1
        for number, data in chain(self._packets(), [(last, b"")]):  # an empty packet flushes the decoder
            if (packet := av.Packet(len(data)) if data else None) is not None:
                packet.update(data)
                packet.pts = number
            try:
                frames = codec.decode(packet)
            except av.FFmpegError:
                if has_begun:
                    raise self._undecodable(number) from None
                continue
            for frame in frames:
                # H.264 may refresh its picture gradually, with no key frame. Its decoder waits until that is done.
                has_begun = has_begun or (not frame.is_corrupt and (frame.key_frame or self._codec == "h264"))
                if has_begun and frame.is_corrupt:
                    raise self._undecodable(frame.pts)
                if has_begun:
                    yield frame

    def _undecodable(self, number: int) -> EpisodeError:
        return EpisodeError(
            f"{self._topic.where}: the frame of message {number} does not decode. It is damaged, or the recorder lost "
            "a message before it. List the episode under `source.exclude`."
        )


@dataclass(frozen=True, kw_only=True)
class _Camera(VideoFrames):
    """Its frames get their colours as those of a video file do."""

    video: VideoTopic
    messages: np.ndarray = field(compare=False)  # the number of each row's message

    def _decode(self, wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
        return zip(wanted, self.video.frames_of(self.messages[list(wanted)].tolist()), strict=True)
