"""Decompressing a chunk straight into its place, without the interpreter's lock and never beyond its size."""

import zlib
from collections.abc import Callable

import numpy as np

Decoder = Callable[[memoryview, np.ndarray], None]  # into a flat array of bytes


def fills(decode: Decoder, data: memoryview, target: np.ndarray) -> bool:
    """Whether the data was sound, and held exactly the contiguous `target`."""
    try:
        decode(data, target.reshape(-1).view(np.uint8))
    except (ValueError, RuntimeError, OSError, zlib.error):
        return False
    return True


def copy(data: bytes | memoryview, target: np.ndarray) -> None:
    if len(data) != len(target):
        raise ValueError
    target[:] = np.frombuffer(data, np.uint8)


def inflate(data: memoryview, target: np.ndarray) -> None:
    stream = zlib.decompressobj()
    copy(stream.decompress(data, len(target) + 1), target)
    if not stream.eof:
        raise ValueError


def unblosc(data: memoryview, target: np.ndarray) -> None:
    from numcodecs import blosc

    # The library trusts both sizes in the header.
    if [int.from_bytes(data[at : at + 4], "little") for at in (4, 12)] != [len(target), len(data)]:
        raise ValueError
    blosc.decompress(data, target)


def unzstd(data: memoryview, target: np.ndarray) -> None:
    import pyarrow as pa

    stream = pa.CompressedInputStream(pa.BufferReader(data), "zstd")  # numcodecs would not say how much it wrote
    if stream.readinto(target) != len(target) or stream.read(1):
        raise ValueError
