"""Decompress an HDF5 chunk into a given array. The decoders release the GIL and never write past the array's end."""

import zlib
from collections.abc import Callable

import numpy as np

Decoder = Callable[[memoryview, np.ndarray], None]  # the target is a flat array of bytes


def try_decode(decode: Decoder, data: memoryview, target: np.ndarray) -> bool:
    """Decode into the contiguous `target`. Return False if the data is corrupt or has another size."""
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

    # Blosc does not check the two sizes in the header against the buffers.
    if [int.from_bytes(data[at : at + 4], "little") for at in (4, 12)] != [len(target), len(data)]:
        raise ValueError
    blosc.decompress(data, target)
