"""Choose the episodes that the report plays."""

from collections.abc import Sequence

from latentmill.checking.sample import evenly_spaced
from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.report.audited_episodes import AuditedEpisode

PLAYED, MAX_NAMED = 4, 12


def named_episodes(values: Sequence[str], known: Sequence[str], uri: str) -> list[str]:
    """Read the values of `--episodes`. One that is an id stays whole, also if it has a comma."""
    ids = set(known)
    parts = (part for value in values for part in ([value] if value in ids else map(str.strip, value.split(","))))
    named = list(dict.fromkeys(filter(None, parts)))
    if unknown := [name for name in named if name not in ids]:
        raise JobError(f"{uri} has no episode {some(unknown)}. Give --episodes some of: {some(known)}.")
    if len(named) > MAX_NAMED:
        raise JobError(f"--episodes names {len(named):,}, and a report plays up to {MAX_NAMED}. Make several reports.")
    return named


def odd_and_typical(episodes: Sequence[AuditedEpisode]) -> dict[str, str]:
    """Return why each is played, by id. The oddest comes first, with a typical one beside it."""
    scored = sorted((each for each in episodes if each.outlier is not None), key=lambda each: -(each.outlier or 0))
    if len(scored) < 2:
        return {each.id: "" for each in evenly_spaced(episodes, PLAYED)}
    odd = min(max(PLAYED // 2, sum(bool(each.why) for each in scored)), PLAYED - 1, len(scored) - 1)
    median = scored[len(scored) // 2].outlier or 0
    typical = sorted(scored[odd:], key=lambda each: (bool(each.why or each.shift), abs((each.outlier or 0) - median)))
    oddest = [(each.id, "odd" if each.why else "among the oddest, but within the limits") for each in scored[:odd]]
    others = [(each.id, "odd" if each.why else "typical") for each in typical[: PLAYED - odd]]
    return dict([oddest[0], others[0], *oddest[1:], *others[1:]])
