"""Put the channels of a vector into one order by their names, since recordings of one robot may list them in any."""

from collections.abc import Sequence


def reordering(names: Sequence[str], order: Sequence[str]) -> list[int] | None:
    """The position in `names` of each name of `order`. None unless both have the same names, each once."""
    if list(names) == list(order):
        return list(range(len(names)))
    is_same_set = sorted(names) == sorted(set(order)) and len(names) == len(order)
    return [names.index(name) for name in order] if is_same_set else None
