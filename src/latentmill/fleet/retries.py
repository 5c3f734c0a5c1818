"""Retry the episodes of a crashed or hung worker, and quarantine one that crashes or hangs it repeatedly."""

from collections import Counter
from collections.abc import Iterator

from latentmill.core import RELEASE
from latentmill.core.episode import EpisodeRef
from latentmill.core.report import Failure
from latentmill.fleet.pools import Status
from latentmill.fleet.sharding import Shard
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Outcome, Receipt

CRASHES_BEFORE_ISOLATING = 2  # these may be preemptions, even if the shard has only one episode
CRASHES_ALONE = 2
_HARMS = {"killed": ("killed", "give the workers more memory"), "hung": ("hung", "raise `deploy.claim_timeout`")}


class RetryTracker:
    """After two crashes, each episode of a shard runs alone. After two more, that episode is quarantined."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._crashes: Counter[str] = Counter()

    def next_shards(self, unfinished: list[tuple[Shard, Status | None]]) -> list[Shard]:
        """Takes each unfinished shard with the way its child ended, and returns the shards to run next."""
        if self._plan.texts:  # the worker itself skips the tasks that have a receipt
            return [shard for shard, _ in unfinished]
        saved = {name: self._saved(dataset.uri) for name, dataset in self._plan.datasets.items()}

        def lacking(ref: EpisodeRef) -> list[DatasetPlan]:
            datasets = self._plan.datasets.items()
            return [dataset for name, dataset in datasets if ref.id in dataset.to_read and ref.id not in saved[name]]

        shards: list[Shard] = []
        for shard, ending in unfinished:
            if ending and ending.may_blame_episode:
                self._crashes.update(ref.id for ref in shard)
                if self._crashes[shard[0].id] == CRASHES_BEFORE_ISOLATING + CRASHES_ALONE:
                    self._quarantine(shard[0], lacking(shard[0]), ending)
                    continue
            shards += self._split([ref for ref in shard if lacking(ref)])
        return shards

    def crashes(self, shard: Shard) -> int:
        return max((self._crashes[ref.id] for ref in shard), default=0)

    def _split(self, shard: Shard) -> Iterator[Shard]:
        if self.crashes(shard) >= CRASHES_BEFORE_ISOLATING:
            yield from ([ref] for ref in shard)
        elif shard:
            yield shard

    def _saved(self, uri: str) -> set[str]:
        folder = Folder(uri)
        own = (path for path in folder.list("receipts") if receipts.is_from(path, self._plan.run, self._plan.attempt))
        return {outcome.episode for _, receipt in receipts.read_each(folder, own) for outcome in receipt.outcomes}

    def _quarantine(self, ref: EpisodeRef, datasets: list[DatasetPlan], ending: Status) -> None:
        """Write the receipt that the episode's worker could not."""
        plan = self._plan
        harm, remedy = _HARMS[ending.state]
        reason = (
            f"It {harm} its process twice when encoded alone ({ending.message.rstrip('.')}). Check "
            f"{ref.files[0].uri}, {remedy}, or list the episode under `source.exclude`."
        )
        failure = Failure(episode=ref.id, stage="encode", reason=reason)
        outcome = Outcome(episode=ref.id, stamp=plan.stamps[ref.id], failure=failure)
        for dataset in datasets:
            receipt = Receipt(run=plan.run, release=RELEASE, recipe=dataset.recipe.hash, outcomes=[outcome])
            receipts.write_without_files(Folder(dataset.uri), receipt, plan.attempt)
