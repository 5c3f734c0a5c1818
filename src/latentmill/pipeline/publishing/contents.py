"""What the next version holds: the current one, less what is gone, plus what the receipts bring."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import natural_key
from latentmill.core.report import Failure
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.store.queries import has_field, is_among, records_at, starts_episode
from latentmill.store.records import EpisodeRecord, Field, Outcome
from latentmill.store.splicing import Spliced, splice
from latentmill.store.stamps import EpisodeStatus, Stamp
from latentmill.store.table import to_table
from latentmill.store.version import Version, by_episode


@dataclass(frozen=True)
class Untouched:
    """Counts of the published episodes that a run leaves alone. They stay in the Arrow table."""

    episodes: int = 0
    fields: dict[str, Field] = field(default_factory=dict)
    having: dict[str, int] = field(default_factory=dict)  # the episodes that have each field

    @classmethod
    def of(cls, version: Version, is_touched: np.ndarray) -> "Untouched":
        table, fields = version.table, version.manifest.fields
        counted = starts_episode(table) & ~is_touched
        having = {name: int((counted & has_field(table, name)).sum()) for name in fields}
        return cls(int(counted.sum()), {name: fields[name] for name in fields if having[name]}, having)


@dataclass
class Contents:
    """A version's failures, and the records and stamps of those episodes that the run touches."""

    episodes: dict[str, list[EpisodeRecord]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of both, and of those that `source.where` leaves out
    untouched: Untouched = field(default_factory=Untouched)
    set_aside: list[EpisodeRecord] = field(default_factory=list, compare=False)  # encoded, and refused by a schema

    @classmethod
    def of(cls, version: Version | None, touched: Collection[str] | None) -> "Contents":
        """Load the records and stamps of the `touched` episodes, or with None those of all."""
        if version is None:
            return cls()
        failures = {failure["episode"]: failure for failure in version.manifest.failures}
        if touched is None:
            return cls(by_episode(version.records), failures, version.stamp_table.outside())
        is_touched = is_among(version.table["episode"], touched)
        records = records_at(version.table, version.manifest.fields, np.flatnonzero(is_touched))
        return cls(by_episode(records), failures, version.stamp_table.of(touched), Untouched.of(version, is_touched))

    @property
    def size(self) -> int:
        """The source episodes in the whole version."""
        return len(self.episodes) + self.untouched.episodes

    @property
    def records(self) -> list[EpisodeRecord]:
        return [record for records in self.episodes.values() for record in records]

    @property
    def fields(self) -> dict[str, Field]:
        """The fields of the whole version."""
        own = {name: stored.field for records in self.episodes.values() for name, stored in records[0].slices.items()}
        return self.untouched.fields | own

    @property
    def sorted_failures(self) -> list[Failure]:
        return [self.failures[name] for name in sorted(self.failures, key=natural_key)]

    def updated(self, plan: DatasetPlan, outcomes: Iterable[Outcome]) -> "Contents":
        new = Contents()
        if plan.carries_over:
            new = Contents(dict(self.episodes), dict(self.failures), dict(self.stamps), self.untouched)
        for episode in plan.removed:
            new._forget(episode)
        arrived = set()
        for outcome in outcomes:
            if outcome.stamp is None:
                continue
            new._forget(outcome.episode)  # so that an episode which now fails does not keep its stale latents
            new.stamps[outcome.episode] = Stamp.of(outcome.stamp, _status_of(outcome))
            if outcome.failure:
                new.failures[outcome.episode] = outcome.failure
            elif not outcome.left_out:
                new.episodes[outcome.episode] = outcome.rows
                if outcome.episode not in self.episodes:
                    arrived.add(outcome.rows[0].content)
        for episode in self.episodes.keys() & plan.expired:
            if self.episodes[episode][0].content in arrived:  # it was renamed, and has not expired
                new._forget(episode)
        new.episodes = {name: new.episodes[name] for name in sorted(new.episodes, key=natural_key)}
        return new

    def reject(self, episode: str, error: EpisodeError) -> None:
        """Move an episode that was encoded to the failures."""
        if episode in self.episodes:
            self.set_aside += self.episodes.pop(episode)
            self.failures[episode] = Failure(episode=episode, stage=error.stage, reason=str(error))
            self.stamps[episode] = Stamp(self.stamps[episode].hash, EpisodeStatus.PROVISIONAL)

    def _forget(self, episode: str) -> None:
        for mapping in (self.episodes, self.failures, self.stamps):
            mapping.pop(episode, None)


def _status_of(outcome: Outcome) -> EpisodeStatus:
    if outcome.failure:
        return EpisodeStatus.PROVISIONAL if outcome.model_failed else EpisodeStatus.FAILED
    return EpisodeStatus.LEFT_OUT if outcome.left_out else EpisodeStatus.PUBLISHED


def touched_episodes(plan: DatasetPlan, current: Version | None, outcomes: list[Outcome]) -> set[str] | None:
    """The episodes that a run may change or has to check. None if that is all of them."""
    if current is None or not plan.carries_over or plan.has_new_schema or plan.base.needs_healing:
        return None
    touched = {*plan.removed, *(outcome.episode for outcome in outcomes)}
    if plan.expired:  # one of these may have been renamed
        has_same_content = is_among(current.table["content"], {own.rows[0].content for own in outcomes if own.rows})
        touched.update(current.table["episode"].filter(has_same_content).to_pylist())
    return touched


def next_table(current: Version | None, old: Contents, new: Contents) -> Spliced:
    dropped = {name for name, records in old.episodes.items() if new.episodes.get(name) != records}
    added = {name: records for name, records in new.episodes.items() if name in dropped or name not in old.episodes}
    return splice(current.table if current else to_table([], {}), dropped, added, new.fields)
