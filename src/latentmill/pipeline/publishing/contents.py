"""What the next version holds: the current one, less what is gone, plus what the receipts bring."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from latentmill.core.report import Failure
from latentmill.core.text import natural_key, some
from latentmill.pipeline.planning.plan import MISFIT, DatasetPlan, failure_stamp
from latentmill.store.records import EpisodeRecord, Field, Outcome
from latentmill.store.version import Version, by_episode


@dataclass
class Contents:
    episodes: dict[str, list[EpisodeRecord]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)  # of both
    fields: dict[str, Field] = field(default_factory=dict)

    @classmethod
    def of(cls, version: Version | None) -> "Contents":
        if version is None:
            return cls()
        failures = {failure["episode"]: failure for failure in version.manifest.failures}
        return cls(by_episode(version.rows), failures, version.stamps, version.manifest.fields)

    @property
    def rows(self) -> list[EpisodeRecord]:
        return [row for rows in self.episodes.values() for row in rows]

    def updated(self, plan: DatasetPlan, outcomes: Iterable[Outcome]) -> "Contents":
        new = Contents(dict(self.episodes), dict(self.failures), dict(self.stamps)) if plan.carries_over else Contents()
        for episode in plan.removed:
            new._forget(episode)
        arrived = set()
        for outcome in outcomes:
            if outcome.stamp is None:
                continue
            new._forget(outcome.episode)  # so an episode that now fails does not keep its stale latents
            if outcome.failure:
                new._fail(outcome.failure, failure_stamp(outcome.stamp))
                continue
            new.episodes[outcome.episode], new.stamps[outcome.episode] = outcome.rows, outcome.stamp
            if outcome.episode not in self.episodes:
                arrived.add(outcome.rows[0].content)
        for episode in plan.expired:
            if self.episodes[episode][0].content in arrived:  # renamed, not expired
                new._forget(episode)
        new.episodes = {name: new.episodes[name] for name in sorted(new.episodes, key=natural_key)}
        new._set_misfits_aside()
        new.failures = {name: new.failures[name] for name in sorted(new.failures, key=natural_key)}
        return new

    def _set_misfits_aside(self) -> None:
        """A field has one shape and dtype: that of most episodes. A column may be absent, but a camera may not."""
        kinds: dict[tuple[tuple[str, Field], ...], list[str]] = defaultdict(list)
        for episode, rows in self.episodes.items():
            kinds[tuple((name, stored.field) for name, stored in rows[0].slices.items())].append(episode)
        votes: dict[str, Counter[Field]] = defaultdict(Counter)
        latent_votes: Counter[frozenset[str]] = Counter()
        for kind, episodes in kinds.items():
            latent_votes[_latent_names(kind)] += len(episodes)
            for name, found in kind:
                votes[name][found] += len(episodes)
        usual = {name: counter.most_common(1)[0][0] for name, counter in votes.items()}
        for kind, episodes in kinds.items():
            if reason := _misfit(kind, usual, latent_votes.most_common(1)[0][0]):
                for episode in episodes:
                    self._forget(episode)
                    self._fail(Failure(episode=episode, stage="validate", reason=reason), MISFIT)
            else:
                self.fields |= dict(kind)

    def _forget(self, episode: str) -> None:
        for mapping in (self.episodes, self.failures, self.stamps):
            mapping.pop(episode, None)

    def _fail(self, failure: Failure, stamp: str) -> None:
        self.failures[failure["episode"]], self.stamps[failure["episode"]] = failure, stamp


def _latent_names(fields: Iterable[tuple[str, Field]]) -> frozenset[str]:
    return frozenset(name for name, found in fields if found.role == "latent")


def _misfit(kind: tuple[tuple[str, Field], ...], usual: dict[str, Field], latents: frozenset[str]) -> str | None:
    if (own := _latent_names(kind)) != latents:
        return f"It has {some(sorted(own))}, but most episodes have {some(sorted(latents))}. Set `source.cameras`."
    for name, found in kind:
        if found != (expected := usual[name]):
            fix = "Set `resize`" if found.role == "latent" else "Export it like the others, or leave that column out"
            return f"{name}: its rows are {_spelt(found)}, but those of most episodes are {_spelt(expected)}. {fix}."
    return None


def _spelt(found: Field) -> str:
    return f"{found.dtype} {found.shape}" + (f" on a grid of {found.grid}" if found.grid else "")
