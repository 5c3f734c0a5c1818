"""Read the topics of a recording in one pass.

A bag interleaves its topics, so reading each camera from it would fetch and decompress the whole bag again. Instead the
wanted messages are copied to a temporary file, and are decoded from there.
"""

import os
import re
import struct
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import xxhash

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import explained, unsupported
from latentmill.sources.formats.recordings.containers import Container, Message, Metadata
from latentmill.sources.formats.recordings.message_decoders import STANDARD_TYPES, Fields, decoder_of

# The types that can hold a camera, by the last part of their names.
RAW_PICTURES, ENCODED_PICTURES = ("Image", "RawImage"), ("CompressedImage", "CompressedVideo", "FFMPEGPacket")
_TIME_FIELDS = (("sec", "nanosec"), ("sec", "nsec"), ("seconds", "nanos"))  # in ROS, Foxglove's JSON, and Protobuf


class Topic:
    """The messages of one topic, numbered in the order in which they were logged."""

    def __init__(self, file: FileInfo, first: Message, spool: "_Spool") -> None:
        self.file, self.name, self.schema, self._first, self._spool = file, first.topic, first.schema, first, spool
        self.kind = re.split("[./]", self.schema.name)[-1]  # such as `Image`, from whichever package
        self.where = f"{file.uri}: `{self.name}`"
        self.logged, self.hashes = array("q"), array("Q")
        self._offsets, self._sizes = array("q"), array("q")  # in the spool

    @property
    def is_readable(self) -> bool:
        with explained(self.file):
            return decoder_of(self.schema) is not None

    @cached_property
    def first(self) -> Fields:
        return self._decoded(self._first.data)

    def message(self, number: int) -> Fields:
        return self._decoded(self._spool.read(self._offsets[number], self._sizes[number]))

    def add(self, message: Message) -> None:
        self.logged.append(message.logged)
        self.hashes.append(xxhash.xxh3_64_intdigest(message.data))
        self._offsets.append(self._spool.append(message.data))
        self._sizes.append(len(message.data))

    def only(self, numbers: Iterable[int]) -> "Topic":
        """The topic with only these messages, numbered anew."""
        part = Topic(self.file, self._first, self._spool)
        for number in numbers:
            part.logged.append(self.logged[number])
            part.hashes.append(self.hashes[number])
            part._offsets.append(self._offsets[number])
            part._sizes.append(self._sizes[number])
        return part

    @cached_property
    def times(self) -> "array[int]":
        """In nanoseconds: each message's stamp, or else the time of logging."""
        with explained(self.file):
            return array("q", (self._stamp(number) or logged for number, logged in enumerate(self.logged)))

    @cached_property
    def stamp_path(self) -> tuple[str, ...]:
        """The field that holds the time of capture, if there is one."""
        paths = [("header", "stamp"), ("header", "timestamp"), ("timestamp",)]
        if self.schema.encoding == "cdr":  # the stamp must come first. Only Foxglove's cameras have it with no header
            paths = [("timestamp",)] * (self.kind in (*RAW_PICTURES, *ENCODED_PICTURES)) + [("header", "stamp")]
            paths = [path for path in paths if _is_first(self.first, path)]
        return next((path for path in paths if _time_at(self.first, path) is not None), ())

    def _stamp(self, number: int) -> int | None:
        if not self.stamp_path:
            return None
        if self.schema.encoding != "cdr":
            return _time_at(self.message(number), self.stamp_path)
        head = self._spool.read(self._offsets[number], 12)  # four bytes that give the byte order, and the stamp
        seconds, nanoseconds = struct.unpack_from("><"[head[1] & 1] + "iI", head, 4)
        return seconds * 10**9 + nanoseconds

    def _decoded(self, data: bytes) -> Fields:
        with explained(self.file):
            if decode := decoder_of(self.schema):
                return decode(data)
        if self.schema.language == STANDARD_TYPES:
            raise EpisodeError(
                f"{self.where} has the type {self.schema.name}, which the bag does not define. Convert the bag to "
                "MCAP with `ros2 bag convert`, in a workspace that has this type."
            )
        raise unsupported(self.where, f"it is {self.schema.encoding}, with {self.schema.language or 'no'} schema")


def _is_first(value: Any, path: Sequence[str]) -> bool:
    return not path or (isinstance(value, dict) and [*value][:1] == [path[0]] and _is_first(value[path[0]], path[1:]))


def _time_at(value: Any, path: Sequence[str]) -> int | None:
    """None unless the field has seconds and nanoseconds. A bare number does not tell its unit."""
    for name in path:
        if not isinstance(value := value.get(name), dict):
            return None
    parts = next(((value[whole], value[rest]) for whole, rest in _TIME_FIELDS if {whole, rest} <= value.keys()), None)
    return int(parts[0]) * 10**9 + int(parts[1]) if parts else None


class Recording:
    """`topics` has every topic with a message, but only those that `is_wanted` accepts keep their messages."""

    def __init__(self, files: Sequence[FileInfo], container: Container, is_wanted: Callable[[Topic], bool]) -> None:
        self.topics: dict[str, Topic] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by the name of each metadata record
        self._is_wanted, self._wanted, self._spool = is_wanted, set[str](), _Spool()
        for file in files:
            with explained(file):
                for record in container(file):
                    self._add(file, record)
                self._spool.flush()

    def _add(self, file: FileInfo, record: Message | Metadata) -> None:
        if isinstance(record, Metadata):
            self.metadata.setdefault(record.name, {}).update(record.values)
            return
        if record.topic not in self.topics:
            topic = self.topics[record.topic] = Topic(file, record, self._spool)
            self._wanted.update([topic.name] if self._is_wanted(topic) else [])
        if record.topic in self._wanted:
            self.topics[record.topic].add(record)


def topics_in(file: FileInfo, container: Container) -> Iterator[Topic]:
    """Each topic with only its first message, as soon as that has been read."""
    seen = set()
    with explained(file):
        for record in container(file):
            if isinstance(record, Message) and record.topic not in seen:
                seen.add(record.topic)
                yield Topic(file, record, _Spool())


class _Spool:
    """A temporary file that is written once, and then read from any thread. It is deleted when no topic needs it."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        self._size += self._file.write(data)
        return self._size - len(data)

    def flush(self) -> None:
        self._file.flush()

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)
