"""Split a plan into an outline, which every child reads, and a part for each shard, which only its child reads."""

from dataclasses import dataclass, replace

from latentmill.fleet.sharding import Shard
from latentmill.pipeline.planning.plan import DatasetPlan, Plan


@dataclass
class Part:
    episodes: Shard
    stamps: dict[str, str]
    to_read: dict[str, dict[str, str]]  # by dataset

    @classmethod
    def of(cls, plan: Plan, shard: Shard) -> "Part":
        to_read = {
            name: {ref.id: dataset.to_read[ref.id] for ref in shard if ref.id in dataset.to_read}
            for name, dataset in plan.datasets.items()
        }
        return cls(shard, {ref.id: plan.stamps[ref.id] for ref in shard}, to_read)

    def add_to(self, outline: Plan) -> None:
        """Let a worker that was made from the outline encode these episodes."""
        outline.stamps.update(self.stamps)
        for name, reasons in self.to_read.items():
            outline.datasets[name].to_read.update(reasons)


def outline_of(plan: Plan) -> Plan:
    """The plan with only the few episodes on which a worker tries each dataset's settings."""
    sample = Part.of(plan, list(dict.fromkeys(ref for name in plan.datasets for ref in plan.sample(name))))

    def outlined(name: str, dataset: DatasetPlan) -> DatasetPlan:
        lists = replace(dataset, adopted={}, deferred={}, removed=[], expired=[], stranded=[], complete_files={})
        return replace(lists, to_read=sample.to_read[name], frames=plan.frames_to_read(name))

    datasets = {name: outlined(name, dataset) for name, dataset in plan.datasets.items()}
    return replace(plan, datasets=datasets, episodes=sample.episodes, stamps=sample.stamps)
