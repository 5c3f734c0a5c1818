"""A version has a stamp for each source episode. That of a failed episode also says when to try it again."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core import RELEASE

_FAILED, _PROVISIONAL, _LEFT_OUT = " failed in ", " misfit", " left out"


def failure_stamp(stamp: str) -> str:
    """Tried again when its files change, or by a newer release, which may be able to read it."""
    return stamp + _FAILED + RELEASE


def provisional_stamp(stamp: str) -> str:
    """For a failure whose cause may lie outside the episode. Any run that has other work tries it again."""
    return stamp + _PROVISIONAL


def left_out_stamp(stamp: str) -> str:
    """For an episode that `source.where` leaves out. It is read again when its files or the job's keys change."""
    return stamp + _LEFT_OUT


def is_provisional(stamp: str) -> bool:
    return stamp.endswith(_PROVISIONAL.strip())  # older versions have the word alone


def is_published(stamp: str) -> bool:
    return not (_FAILED in stamp or is_provisional(stamp) or stamp.endswith(_LEFT_OUT))


def count_published(stamps: pa.ChunkedArray) -> int:
    is_not = pc.match_substring_regex(stamps, f"{_FAILED}|({_PROVISIONAL.strip()}|{_LEFT_OUT})$")
    return len(stamps) - pc.sum(is_not, min_count=0).as_py()


def are_provisional(stamps: pa.ChunkedArray) -> np.ndarray:
    return pc.ends_with(stamps, _PROVISIONAL.strip()).to_numpy()
