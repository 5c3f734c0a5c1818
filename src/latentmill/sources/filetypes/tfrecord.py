"""Read TFRecord files of `tf.train.Example` messages without TensorFlow. Values are read on demand."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from latentmill.sources.limits import CHUNK_BYTES, check_size

HEADER_BYTES, FOOTER_BYTES = 12, 4
BYTES, FLOATS, INTEGERS = 1, 2, 3


class ByteRange(NamedTuple):
    start: int
    size: int

    def read(self, file: BinaryIO) -> bytes:
        check_size(self.size, "A feature")
        file.seek(self.start)
        return file.read(self.size)


class Feature(NamedTuple):
    kind: int
    values: list[ByteRange]  # each string, or each packed run of numbers


def payload_size(header: bytes) -> int:
    if len(header) < HEADER_BYTES or _masked(_crc(0, header[:8])) != header[8:]:
        raise ValueError("a record's length does not match its checksum")
    return int.from_bytes(header[:8], "little")


def features(file: BinaryIO, payload: ByteRange) -> dict[str, Feature]:
    """Verify a record's checksum, and return the position of each of its features."""
    crc = 0
    for start in range(0, payload.size, CHUNK_BYTES):
        crc = _crc(crc, ByteRange(payload.start + start, min(CHUNK_BYTES, payload.size - start)).read(file))
    if _masked(crc) != file.read(FOOTER_BYTES):
        raise ValueError("this episode's record does not match its checksum")
    found = {}
    for _, table in _fields(file, payload):
        for _, entry in _fields(file, table):
            parts = dict(_fields(file, entry))
            for kind, values in _fields(file, parts[2]):
                found[parts[1].read(file).decode()] = Feature(kind, [span for _, span in _fields(file, values)])
    return found


def numbers(file: BinaryIO, feature: Feature) -> np.ndarray:
    """Read a numeric feature as a flat float32 or int64 array."""
    data = b"".join(span.read(file) for span in feature.values)
    if feature.kind == FLOATS:
        return np.frombuffer(data, "<f4")
    # Varints: seven bits in each byte, lowest first, and the top bit set in all but the last.
    septets = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(np.concatenate([[True], septets < 128]))
    places = np.arange(len(septets)) - np.repeat(starts[:-1], np.diff(starts))
    shifted = (septets & 127).astype(np.uint64) << (7 * places).astype(np.uint64)
    return np.bitwise_or.reduceat(shifted, starts[:-1]).view(np.int64)


def _fields(file: BinaryIO, message: ByteRange) -> Iterator[tuple[int, ByteRange]]:
    """Yield the number and the position of each field of a protobuf message."""
    position, end = message.start, message.start + message.size
    while position < end:
        file.seek(position)
        number, wire_type = divmod(_varint(file), 8)
        start = file.tell()
        if wire_type == 2:
            size, start = _varint(file), file.tell()
        elif wire_type == 0:
            _varint(file)
            size = file.tell() - start
        elif wire_type == 5:
            size = 4
        else:
            raise ValueError("a record is not a tf.train.Example")
        position = start + size
        yield number, ByteRange(start, size)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _crc(crc: int, data: bytes) -> int:
    import google_crc32c

    return google_crc32c.extend(crc, data)


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
