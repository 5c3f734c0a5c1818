"""The hash used for stamps, content hashes and checksums: XXH3 with 128 bits, in hexadecimal."""

import json

import numpy as np
import xxhash

Hasher = xxhash.xxh3_128


def hash_bytes(data: bytes | np.ndarray) -> str:
    """Hash bytes, or an array's values in row-major order."""
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else raw_bytes(data))


def hash_json(value: object) -> str:
    return hash_bytes(json.dumps(value, sort_keys=True).encode())


def raw_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
