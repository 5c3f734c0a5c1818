"""The head of the report: what was checked, with which result, and what was not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from latentmill.checking.alignment.check import AlignmentCheck
from latentmill.checking.audit.audit_csv import RESULTS, findings
from latentmill.core.messages import count
from latentmill.report.audited_episodes import EpisodeList

State = Literal["passed", "note", "warning", "unknown"]
_AUDITED = {"outlier": "Odd episodes", "group": "Near-duplicates", "active": "Idle frames"}


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    result: str


def checks_of(alignment: AlignmentCheck, listed: EpisodeList) -> list[Check]:
    return [Check("Alignment", _alignment_state(alignment), alignment.verdict), *_audit_checks(listed)]


def headline(warnings: Sequence[str], checks: Sequence[Check]) -> tuple[State, str]:
    """It is `passed` only if every check could be made."""
    unknown = ", ".join(check.name.lower() for check in checks if check.state == "unknown")
    lacking = f" Not fully checked: {unknown}." * bool(unknown)
    if found := {*warnings, *(check.result for check in checks if check.state == "warning")}:
        return "warning", f"{count(len(found), 'finding')} to look at.{lacking}"
    return ("unknown", f"Nothing was found so far.{lacking}") if unknown else ("passed", "No warnings.")


def _alignment_state(alignment: AlignmentCheck) -> State:
    if alignment.best:
        return "warning"
    fits_frames = any(each.effect != "state" and each.best is not None for each in alignment.evidence)
    return "passed" if alignment.best == 0 and fits_frames else "unknown"


def _audit_checks(listed: EpisodeList) -> Iterator[Check]:
    if len(listed.audit.table) < len(listed.episodes):
        yield Check("Audit", "unknown", listed.origin)
    if not len(listed.audit.table):
        return
    found = findings(listed.audit)
    has_any = {"outlier": found["outliers"], "group": found["groups"], "active": found["idle_frames"]}
    for column, name in _AUDITED.items():
        if column in found["unchecked"]:
            yield Check(name, "unknown", f"Not checked: {found['unchecked'][column]}.")
        else:
            state: State = "passed" if not has_any[column] else "note" if column == "active" else "warning"
            yield Check(name, state, "\n".join(RESULTS[column](found)))
