"""Group a version's failed episodes by their cause."""

import re
from collections.abc import Iterable

from latentmill.core.report import Failure

_PARTICULAR = re.compile(r"\S*[/0-9]\S*")  # a path, a number, or a word with one


def by_cause(failures: Iterable[Failure]) -> list[list[Failure]]:
    """Reasons that differ only in ids, paths and numbers are one cause. The commonest comes first."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        reason = re.sub(rf"(?<!\w){re.escape(failure['episode'])}(?!\w)", "0", failure["reason"])
        groups.setdefault((failure["stage"], _PARTICULAR.sub("0", reason)), []).append(failure)
    return sorted(groups.values(), key=len, reverse=True)
