"""What becomes of the episodes that a dead child had in hand."""

from collections import Counter
from collections.abc import Iterator

from latentmill.core.episode import EpisodeRef
from latentmill.core.report import Failure
from latentmill.fleet.pools import Status
from latentmill.fleet.shards import Shard
from latentmill.pipeline.planning.plan import Plan
from latentmill.store import receipts
from latentmill.store.folder import Folder


class RetryTracker:
    """A first death is taken for the machine's. After a second, each episode runs alone, and two more condemn it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._deaths: Counter[str] = Counter()
        self._deaths_alone: Counter[str] = Counter()

    def next_shards(self, left: list[tuple[Shard, Status | None]]) -> list[Shard]:
        """`left` has each unfinished shard, and how its child ended."""
        saved = {name: self._saved(dataset.uri) for name, dataset in self._plan.datasets.items()}

        def lacking(ref: EpisodeRef) -> list[str]:
            datasets = self._plan.datasets.items()
            return [name for name, dataset in datasets if ref.id in dataset.to_read and ref.id not in saved[name]]

        shards: list[Shard] = []
        for shard, ending in left:
            if ending and ending.state == "killed":
                self._deaths.update(ref.id for ref in shard)
                self._deaths_alone[shard[0].id] += len(shard) == 1
                if self._deaths_alone[shard[0].id] == 2:
                    self._quarantine(shard[0], lacking(shard[0]), ending.message)
                    continue
            shards += self._parts([ref for ref in shard if lacking(ref)])
        return shards

    def _parts(self, shard: Shard) -> Iterator[Shard]:
        if any(self._deaths[ref.id] > 1 for ref in shard):
            yield from ([ref] for ref in shard)
        elif shard:
            yield shard

    def _saved(self, uri: str) -> set[str]:
        folder = Folder(uri)
        own = (path for path in folder.list("receipts") if receipts.is_from(path, self._plan.run, self._plan.attempt))
        return {outcome.episode for receipt in receipts.read_all(folder, own).values() for outcome in receipt.outcomes}

    def _quarantine(self, ref: EpisodeRef, datasets: list[str], how: str) -> None:
        from latentmill.pipeline.encoding.writer import Finished, ShardWriter

        reason = (
            f"It killed its process twice when encoded alone ({how.rstrip('.')}). Check {ref.files[0].uri}, "
            "give the workers more memory, or list the episode under `source.exclude`."
        )
        for name in datasets:
            writer = ShardWriter(self._plan, self._plan.datasets[name])
            writer.add(Finished(ref, failure=Failure(episode=ref.id, stage="encode", reason=reason)))
            writer.flush()
