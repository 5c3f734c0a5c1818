"""What a run tells its caller."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from typing_extensions import TypedDict

from latentmill.core.precision import Precision, PrecisionTrial

Stage = Literal["read", "encode", "validate"]

NO_EPISODES = "`episodes` is empty, so no episode was looked at. Name some, or leave it unset to look at all."


@dataclass(frozen=True)
class Fix:
    """A setting that gets a run past an error. The command line and the flow each put it into their own words.

    Fixes with the same purpose are needed together, and those with another purpose are an alternative.
    """

    purpose: str  # starts the sentence, as in "To publish the others"
    key: str  # a job key with its dots, or one of the run's arguments `as_name` and `force`
    value: str | bool | None = None  # None if the user has to choose it

    @property
    def is_job_key(self) -> bool:
        return self.key not in ("as_name", "force")


def by_purpose(fixes: Iterable[Fix]) -> dict[str, list[Fix]]:
    groups: dict[str, list[Fix]] = {}
    for fix in fixes:
        groups.setdefault(fix.purpose, []).append(fix)
    return groups


def combined(fixes: Iterable[Fix]) -> list[Fix]:
    """Join the fixes of several checks, so that one run gets past all of them. Another name stays an alternative."""
    groups = by_purpose(fixes).values()
    renaming = [fix for group in groups if any(own.key == "as_name" for own in group) for fix in group]
    others = [fix for group in groups for fix in group if fix not in renaming]
    if len(by_purpose(others)) > 1:
        others = [replace(fix, purpose="To publish anyway") for fix in others]
    return list(dict.fromkeys(renaming + others))


class Failure(TypedDict):
    episode: str
    stage: Stage
    reason: str


class WorkerReport(TypedDict):
    device: str
    precision: Precision
    trials: list[PrecisionTrial]


@dataclass
class DatasetReport:
    uri: str  # pinned to `version`, if there is one
    version: int | None
    published: bool = False  # whether this run made that version
    encoded: int = 0  # episodes that the model encoded in this run
    reused: int = 0  # the version's other episodes
    removed: int = 0
    frames: int = 0  # frames that the model encoded in this run
    failed: list[Failure] = field(default_factory=list)  # every episode that is set aside, also from earlier runs
    deferred: dict[str, str] = field(default_factory=dict)  # episodes left for the next run, and why
    planned: dict[str, str] = field(default_factory=dict)  # in a dry run: episodes that would be read, and why
    warnings: list[str] = field(default_factory=list)
    blocked: str | None = None  # why nothing was published
    fixes: list[Fix] = field(default_factory=list)  # the settings that would get it past that
    seconds: dict[str, float] = field(default_factory=dict)  # where the workers' time went, added up
    workers: dict[str, WorkerReport] = field(default_factory=dict)  # those that ran the model, by name
    texts: int = 0  # distinct tasks that the text encoder encoded in this run, counting the empty one


@dataclass
class RunReport:
    datasets: dict[str, DatasetReport]
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """The object that `latentmill run --json` prints."""
        return asdict(self)
