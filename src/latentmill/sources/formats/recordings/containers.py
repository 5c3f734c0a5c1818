"""The messages in an MCAP file, a ROS 1 bag or a ROS 2 SQLite bag, still encoded."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from latentmill.core.errors import EpisodeError, MachineError, describe
from latentmill.core.uris import FileInfo, is_remote
from latentmill.filesystems import open_file
from latentmill.sources.damage import damaged
from latentmill.sources.formats.recordings.message_decoders import STANDARD_TYPES, Schema
from latentmill.sources.limits import CHUNK_BYTES, check_size
from latentmill.sources.read_errors import require

_MCAP_MAGIC, _ROS1_MAGIC = b"\x89MCAP0\r\n", b"#ROSBAG V"


class Message(NamedTuple):
    topic: str
    schema: Schema
    logged: int  # in nanoseconds
    data: bytes


class Metadata(NamedTuple):
    name: str
    values: dict[str, str]


Container = Callable[[FileInfo], Iterator[Message | Metadata]]


def read_mcap(file: FileInfo) -> Iterator[Message | Metadata]:
    kinds = require("mcap.records", "mcap", file.uri)
    definitions = {0: ("no schema", "", b"")}
    channels: dict[int, tuple[str, Schema]] = {}
    for record in _mcap_records(file):
        if isinstance(record, kinds.Message):
            yield Message(*channels[record.channel_id], record.log_time, record.data)
        elif isinstance(record, kinds.Channel):
            definition = definitions.get(record.schema_id, definitions[0])
            channels[record.id] = record.topic, Schema(record.message_encoding, *definition)
        elif isinstance(record, kinds.Schema):
            definitions[record.id] = record.name, record.encoding, record.data
        elif isinstance(record, kinds.Metadata):
            yield Metadata(record.name, record.metadata)


def _mcap_records(file: FileInfo) -> Iterator[Any]:
    """The file's records, with those inside its chunks. Each chunk's checksum is verified."""
    reader = require("mcap.stream_reader", "mcap", file.uri)
    with open_file(file) as stream:
        if stream.read(len(_MCAP_MAGIC)) != _MCAP_MAGIC:
            raise damaged(file, "it does not start as an MCAP file does")
        stream.seek(file.size - len(_MCAP_MAGIC))
        if stream.read(len(_MCAP_MAGIC)) != _MCAP_MAGIC:
            raise _unfinished(file, "truncated: it has no footer", "mcap recover")
        stream.seek(0)
        for record in reader.StreamReader(stream, emit_chunks=True, record_size_limit=file.size).records:
            if isinstance(record, reader.Chunk):
                check_size(record.uncompressed_size, f"{file.uri}: one chunk", file.size)
                yield from reader.breakup_chunk(record, validate_crc=True)
            else:
                yield record


def read_ros1_bag(file: FileInfo) -> Iterator[Message]:
    rosbag1 = require("rosbags.rosbag1", "mcap", file.uri)
    with open_file(file) as stream:
        if stream.read(len(_ROS1_MAGIC)) != _ROS1_MAGIC:
            raise damaged(file, "it does not start as a ROS 1 bag does")
        stream.seek(0)
        reader = rosbag1.Reader(SimpleNamespace(exists=lambda: True, open=lambda mode: stream))  # in place of a path
        try:
            reader.open()
        except rosbag1.ReaderError as error:
            raise _unfinished(file, f"truncated or has no usable index: {describe(error)}", "rosbag reindex") from None
        schemas = {
            own.id: Schema("ros1", own.msgtype, "ros1msg", own.msgdef.data.encode()) for own in reader.connections
        }
        for connection, logged, data in reader.messages():
            yield Message(connection.topic, schemas[connection.id], logged, data)


def read_sqlite_bag(file: FileInfo) -> Iterator[Message]:
    with closing(_connect_to_copy(file) if is_remote(file.uri) else _connect(file.uri)) as database:
        pages, page_size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
        if file.size < pages * page_size:  # SQLite would read zeros for the rest of the last page
            raise damaged(file, f"it holds {file.size:,} of its {pages * page_size:,} bytes")
        definitions = {}
        if database.execute("PRAGMA table_info(message_definitions)").fetchall():  # since ROS 2 Iron
            rows = database.execute("SELECT topic_type, encoding, encoded_message_definition FROM message_definitions")
            definitions = {name: (language, text.encode()) for name, language, text in rows if text}
        topics = {
            number: (topic, Schema(encoding, name, *definitions.get(name, (STANDARD_TYPES, b""))))
            for number, topic, name, encoding in database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            )
        }
        for number, logged, data in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"):
            yield Message(*topics[number], logged, data)


def _connect(path: str) -> sqlite3.Connection:
    """As immutable, or SQLite would write its own files beside the bag."""
    return sqlite3.connect(f"{Path(path).absolute().as_uri()}?immutable=1", uri=True)


def _connect_to_copy(file: FileInfo) -> sqlite3.Connection:
    """SQLite reads only local files. The copy loses its name at once, so it is gone when the connection is."""
    if file.size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise MachineError(
            f"{file.uri} needs a local copy of {file.size / 2**30:,.1f} GiB, and {folder} has {free / 2**30:,.1f} GiB "
            "free. Set TMPDIR to a larger disk."
        )
    with tempfile.NamedTemporaryFile(suffix=".db3") as copy, open_file(file) as stream:
        shutil.copyfileobj(stream, copy, CHUNK_BYTES)
        copy.flush()
        return _connect(copy.name)


def _unfinished(file: FileInfo, problem: str, repair: str) -> EpisodeError:
    return EpisodeError(
        f"{file.uri} is {problem}. Copy it again, or wait until it is complete. "
        f"If its recorder was killed, repair it with `{repair}`."
    )
