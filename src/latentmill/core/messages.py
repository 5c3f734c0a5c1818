"""Small helpers for names and messages."""

import difflib
import re
from collections.abc import Iterable

_NUMBER = re.compile("0*([0-9]+)")


def natural_key(name: str) -> tuple[str, str]:
    """A sort key that puts `ep_2` before `ep_10`. Each number is written after its count of digits."""
    return _NUMBER.sub(lambda number: f"\0{chr(len(number[1]))}{number[1]}", name), name


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to the terminal that shows it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def well_formed(text: str) -> str:
    """Put U+FFFD in place of each half of a surrogate pair, as a browser does."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def some(names: Iterable[str], most: int = 8, total: int | None = None) -> str:
    """Join the first few names, and say how many more there are. With `total`, `names` may be only the first."""
    names = list(names)
    total = total or len(names)
    rest = f" and {total - most:,} more" if total > most else ""
    return (", ".join(names[:most]) or "none") + rest


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or lists them all if none is close."""
    known = list(known)
    if nearest := difflib.get_close_matches(wrong.lower(), known, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {some(known, 20)}."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
