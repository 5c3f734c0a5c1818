"""Fail episodes that claim the same rows. The files do not say which is wrong, and a split could separate them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from posixpath import dirname

from latentmill.core.episode import EpisodeRef


def failing_overlaps(refs: Iterable[EpisodeRef], is_included: Callable[[str], bool]) -> list[EpisodeRef]:
    """Each `at` starts with a first row and a length, in the table that the id's folder names.

    Episodes with exactly the same rows are duplicates, and those that the job leaves out claim none.
    """
    found = list(refs)
    tables: dict[str, dict[tuple[int, ...], str]] = defaultdict(dict)
    for ref in found:
        if ref.frames and is_included(ref.id):
            tables[dirname(ref.id)].setdefault(ref.at[:2], ref.id)
    rivals: dict[tuple[str, tuple[int, ...]], str] = {}
    for table, ids in tables.items():
        furthest: tuple[int, ...] = (0, 0)
        for span in sorted(ids):
            if span[0] < sum(furthest):
                rivals[table, span], rivals[table, furthest] = ids[furthest], ids[span]
            furthest = max(furthest, span, key=sum)

    def checked(ref: EpisodeRef) -> EpisodeRef:
        if ref.problem or (rival := rivals.get((dirname(ref.id), ref.at[:2]))) is None:
            return ref
        advice = "Correct `ep_offset` and `ep_len`, or list one of the two under `source.exclude`."
        return replace(ref, problem=f"The rows of episodes {ref.id} and {rival} overlap. {advice}")

    return list(map(checked, found))
