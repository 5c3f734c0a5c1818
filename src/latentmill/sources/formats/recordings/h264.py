"""Notice that an H.264 stream lacks a frame that others depend on. FFmpeg would decode them wrongly, with no error.

Each slice's header counts the reference frames since the last key frame (`frame_num` in section 7.3.3 of the standard).
"""

import re
from collections.abc import Iterable, Iterator

_SLICE, _KEY_SLICE, _SETTINGS = 1, 5, 7  # the types of units
_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


def after_gaps(packets: Iterable[tuple[int, bytes]]) -> Iterator[int]:
    """The number of each packet that follows a lost reference frame."""
    width, expected = 0, None
    for number, data in packets:
        for start in re.finditer(rb"(?s)\0\0\x01(.)", data):
            kind, is_reference = start[1][0] & 31, bool(start[1][0] >> 5)
            if kind == _SETTINGS:
                width = _counter_width(_Bits(data[start.end() : start.end() + 1024]))
            elif kind in (_SLICE, _KEY_SLICE) and width:
                header = _Bits(data[start.end() : start.end() + 32])
                header.skip_numbers(3)
                counter = header.read(width)
                if kind == _SLICE and expected not in (None, counter):
                    yield number
                expected = (counter + is_reference) % 2**width
                break


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._bits = iter("".join(f"{byte:08b}" for byte in data.replace(b"\0\0\3", b"\0\0")))

    def read(self, count: int) -> int:
        return int("".join(next(self._bits, "1") for _ in range(count)) or "0", 2)

    def number(self) -> int:
        """In the exponential Golomb code."""
        zeros = 0
        while not self.read(1):
            zeros += 1
        return 2**zeros - 1 + self.read(zeros)

    def skip_numbers(self, count: int) -> None:
        for _ in range(count):
            self.number()


def _counter_width(settings: _Bits) -> int:
    """The bits of `frame_num`, from a sequence parameter set (section 7.3.2.1.1). 0 if that is not known."""
    profile = settings.read(24) >> 16
    settings.skip_numbers(1)
    if profile in _HIGH_PROFILES:
        if settings.number() == 3 and settings.read(1):  # colour planes are coded apart, and slices have another header
            return 0
        settings.skip_numbers(2)
        if settings.read(2) & 1:  # scaling matrices come first
            return 0
    return width if (width := settings.number() + 4) <= 16 else 0
