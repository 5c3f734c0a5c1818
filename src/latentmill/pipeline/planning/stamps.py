"""A version has a stamp for each source episode. That of a failed episode also says when to try it again."""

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
