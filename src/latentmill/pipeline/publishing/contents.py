"""What the next version holds: the current one, less what is gone, plus what the receipts bring."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from latentmill.core.errors import EpisodeError
from latentmill.core.report import Failure
from latentmill.core.text import natural_key
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.pipeline.planning.stamps import failure_stamp, left_out_stamp, provisional_stamp
from latentmill.store.records import EpisodeRecord, Field, Outcome
from latentmill.store.version import Version, by_episode


@dataclass
class Contents:
    episodes: dict[str, list[EpisodeRecord]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)  # of both, and of the episodes that `source.where` leaves out
    set_aside: list[EpisodeRecord] = field(default_factory=list, compare=False)  # encoded, and refused by a schema

    @classmethod
    def of(cls, version: Version | None) -> "Contents":
        if version is None:
            return cls()
        failures = {failure["episode"]: failure for failure in version.manifest.failures}
        return cls(by_episode(version.records), failures, version.stamps)

    @property
    def records(self) -> list[EpisodeRecord]:
        return [record for records in self.episodes.values() for record in records]

    @property
    def fields(self) -> dict[str, Field]:
        return {name: stored.field for records in self.episodes.values() for name, stored in records[0].slices.items()}

    @property
    def sorted_failures(self) -> list[Failure]:
        return [self.failures[name] for name in sorted(self.failures, key=natural_key)]

    def updated(self, plan: DatasetPlan, outcomes: Iterable[Outcome]) -> "Contents":
        new = Contents(dict(self.episodes), dict(self.failures), dict(self.stamps)) if plan.carries_over else Contents()
        for episode in plan.removed:
            new._forget(episode)
        arrived = set()
        for outcome in outcomes:
            if outcome.stamp is None:
                continue
            new._forget(outcome.episode)  # so that an episode which now fails does not keep its stale latents
            if outcome.left_out:
                new.stamps[outcome.episode] = left_out_stamp(outcome.stamp)
                continue
            if outcome.failure:
                new.failures[outcome.episode] = outcome.failure
                new.stamps[outcome.episode] = (provisional_stamp if outcome.model_failed else failure_stamp)(
                    outcome.stamp
                )
                continue
            new.episodes[outcome.episode], new.stamps[outcome.episode] = outcome.rows, outcome.stamp
            if outcome.episode not in self.episodes:
                arrived.add(outcome.rows[0].content)
        for episode in plan.expired:
            if self.episodes[episode][0].content in arrived:  # it was renamed, and has not expired
                new._forget(episode)
        new.episodes = {name: new.episodes[name] for name in sorted(new.episodes, key=natural_key)}
        return new

    def reject(self, episode: str, error: EpisodeError) -> None:
        """Move an episode that was encoded to the failures."""
        if episode in self.episodes:
            self.set_aside += self.episodes.pop(episode)
            self.failures[episode] = Failure(episode=episode, stage=error.stage, reason=str(error))
            self.stamps[episode] = provisional_stamp(self.stamps[episode])

    def _forget(self, episode: str) -> None:
        for mapping in (self.episodes, self.failures, self.stamps):
            mapping.pop(episode, None)
