"""Read the topics of an MCAP recording in one pass.

A bag interleaves its topics, so reading each camera from it would fetch and decompress the whole bag again. Instead the
wanted messages are copied to a temporary file, and each is decoded only if a row takes it.
"""

import os
import struct
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import xxhash

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file
from latentmill.sources.damage import damaged, explained, unsupported
from latentmill.sources.limits import check_size
from latentmill.sources.read_errors import require

_MAGIC = b"\x89MCAP0\r\n"


class Topic:
    """The messages of one topic, numbered in the order in which they were logged."""

    def __init__(self, file: FileInfo, channel: Any, schema: Any, first: bytes, spool: "_Spool") -> None:
        self.file, self.name, self.type = file, channel.topic, schema.name if schema else "no schema"
        self._encoding, self._schema, self._first, self._spool = channel.message_encoding, schema, first, spool
        self.times = array("q")  # in nanoseconds: the stamp in the header, or else the time of logging
        self.logged = array("q")
        self.hashes = array("Q")
        self._spans = array("q")  # each message's offset and size in the spool

    @property
    def is_ros2(self) -> bool:
        return self._encoding == "cdr" and self._schema is not None and self._schema.encoding == "ros2msg"

    @cached_property
    def first(self) -> Any:
        return self._decoded(self._first)

    def add(self, data: bytes, log_time: int) -> None:
        # A header is the first field, after four bytes that give the byte order.
        seconds, nanoseconds = struct.unpack_from("><"[data[1] & 1] + "iI", data, 4) if self._has_header else (0, 0)
        self.times.append(seconds * 10**9 + nanoseconds or log_time)
        self.logged.append(log_time)
        self.hashes.append(xxhash.xxh3_64_intdigest(data))
        self._spans.extend((self._spool.append(data), len(data)))

    def message(self, number: int) -> Any:
        return self._decoded(self._spool.read(self._spans[2 * number], self._spans[2 * number + 1]))

    @cached_property
    def _has_header(self) -> bool:
        return self.first.__slots__[:1] == ["header"] and getattr(self.first.header, "__slots__", [])[:1] == ["stamp"]

    @cached_property
    def _decoder(self) -> Callable[[bytes], Any]:
        if not self.is_ros2:
            raise unsupported(f"{self.file.uri}: `{self.name}`", f"it is {self._encoding}, without a ros2msg schema")
        return require("mcap_ros2.decoder", "mcap", self.file.uri).DecoderFactory().decoder_for("cdr", self._schema)

    def _decoded(self, data: bytes) -> Any:
        with explained(self.file):
            return self._decoder(data)


class Recording:
    """`topics` has every topic with a message, but only those that `is_wanted` accepts keep their messages."""

    def __init__(self, files: Sequence[FileInfo], is_wanted: Callable[[Topic], bool]) -> None:
        self.topics: dict[str, Topic] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by the name of each metadata record
        self._is_wanted, self._wanted, self._spool = is_wanted, set[str](), _Spool()
        for file in files:
            with explained(file):
                self._read(file)
                self._spool.flush()

    def _read(self, file: FileInfo) -> None:
        for record, channel, schema in _messages(file, self.metadata):
            if channel.topic not in self.topics:
                topic = self.topics[channel.topic] = Topic(file, channel, schema, record.data, self._spool)
                self._wanted.update([topic.name] if self._is_wanted(topic) else [])
            if channel.topic in self._wanted:
                self.topics[channel.topic].add(record.data, record.log_time)


def topics_in(file: FileInfo) -> Iterator[Topic]:
    """Each topic with only its first message, as soon as that has been read."""
    seen = set()
    with explained(file):
        for record, channel, schema in _messages(file, {}):
            if channel.topic not in seen:
                seen.add(channel.topic)
                yield Topic(file, channel, schema, record.data, _Spool())


def _messages(file: FileInfo, metadata: dict[str, dict[str, str]]) -> Iterator[tuple[Any, Any, Any]]:
    """Each message with its channel and schema. Metadata records are added to `metadata`."""
    kinds, schemas, channels = require("mcap.records", "mcap", file.uri), dict[int, Any](), dict[int, Any]()
    for record in _records(file):
        if isinstance(record, kinds.Message):
            channel = channels[record.channel_id]
            yield record, channel, schemas.get(channel.schema_id)
        elif isinstance(record, kinds.Channel):
            channels[record.id] = record
        elif isinstance(record, kinds.Schema):
            schemas[record.id] = record
        elif isinstance(record, kinds.Metadata):
            metadata.setdefault(record.name, {}).update(record.metadata)


def _records(file: FileInfo) -> Iterator[Any]:
    """The file's records, with those inside its chunks. Each chunk's checksum is verified."""
    reader = require("mcap.stream_reader", "mcap", file.uri)
    with open_file(file) as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise damaged(file, "it does not start as an MCAP file does")
        stream.seek(file.size - len(_MAGIC))
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise EpisodeError(
                f"{file.uri} is truncated: it has no footer. Copy it again, or wait until it is complete. "
                "If its recorder was killed, repair it with `mcap recover`."
            )
        stream.seek(0)
        for record in reader.StreamReader(stream, emit_chunks=True, record_size_limit=file.size).records:
            if isinstance(record, reader.Chunk):
                check_size(record.uncompressed_size, f"{file.uri}: one chunk", file.size)
                yield from reader.breakup_chunk(record, validate_crc=True)
            else:
                yield record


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
