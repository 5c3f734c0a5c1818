"""The work queue: one round of shards in the dataset's `plans` folder. Children claim them by create-if-absent."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

from pydantic import BaseModel, TypeAdapter

from latentmill.core import RELEASE
from latentmill.core.errors import DamageError, Error, JobError
from latentmill.core.hashing import hash_bytes
from latentmill.fleet.progress import Progress
from latentmill.fleet.sharding import Shard
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.store.folder import Folder
from latentmill.store.records import FileRef


@dataclass
class ShardPlan:
    """What only the child that claims a shard reads of the plan. Every child reads its outline."""

    episodes: Shard
    stamps: dict[str, str]
    to_read: dict[str, dict[str, str]]  # by dataset

    @classmethod
    def of(cls, plan: Plan, shard: Shard) -> "ShardPlan":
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


_PART, _PROGRESS = TypeAdapter(ShardPlan), TypeAdapter(Progress)


class Assignment(BaseModel):
    """What a child needs to find the work queue. It is a flow parameter, so it is small."""

    child: str
    dataset: str
    posting: FileRef
    release: str


@dataclass(frozen=True)
class Crew:
    children: int = 0  # how many start the round
    has_gpus: bool = False  # whether a child of an earlier round had one


@dataclass
class _Round:
    plan: Plan  # its outline
    parts: list[tuple[int, int, str]]  # the offset, size and checksum of each shard's part in the `parts` file
    is_retry: bool
    crew: Crew


class WorkQueue:
    def __init__(self, folder: Folder, file: FileRef, contents: _Round, shards: Sequence[Shard] = ()) -> None:
        self.plan, self.is_retry, self._parts = contents.plan, contents.is_retry, contents.parts
        self.has_gpus, self._children = contents.crew.has_gpus, contents.crew.children
        self.shards = shards  # only the parent has these. A child calls `load`
        self.owners: dict[int, str] = {}  # as of the last `refresh`, like `done`
        self.done: set[int] = set()
        self.progress: dict[int, Progress] = {}
        self.reports: dict[int, int] = {}  # the number of each shard's newest progress report
        self._folder, self._file = folder, file
        self._prefix = file.path.removesuffix("json")

    @classmethod
    def post(cls, plan: Plan, shards: list[Shard], number: int, crew: Crew) -> "WorkQueue":
        folder = Folder(next(iter(plan.datasets.values())).uri)
        prefix = f"plans/{plan.run}.{plan.attempt}.{'text-' if plan.texts else ''}{number}."
        parts = [_PART.dump_json(ShardPlan.of(plan, shard)) for shard in shards]
        offsets = accumulate(map(len, parts), initial=0)
        places = [(offset, len(part), hash_bytes(part)) for offset, part in zip(offsets, parts, strict=False)]
        contents = _Round(outline_of(plan), places, number > 0, crew)
        folder.write(f"{prefix}parts", b"".join(parts))
        return cls(folder, folder.write(f"{prefix}json", TypeAdapter(_Round).dump_json(contents)), contents, shards)

    @classmethod
    def find(cls, assignment: Assignment) -> "WorkQueue | None":
        """Open the queue that a child was assigned to. Return None if its round is already over."""
        if assignment.release != RELEASE:
            raise JobError(
                f"This worker has latentmill {RELEASE}, and the plan is from {assignment.release}. Install that."
            )
        folder = Folder(assignment.dataset)
        try:
            data = folder.read_checked(assignment.posting)
        except DamageError:
            if not folder.list("log"):
                raise JobError(
                    f"This worker cannot see {assignment.dataset}. Mount it, or use an s3:// store."
                ) from None
            if folder.has(assignment.posting.path):
                raise
            return None
        return cls(folder, assignment.posting, TypeAdapter(_Round).validate_json(data))

    def assignment(self, child: str) -> Assignment:
        return Assignment(child=child, dataset=self._folder.uri, posting=self._file, release=RELEASE)

    def answer_roll_call(self, child: str, has_gpu: bool) -> None:
        marker = "gpu" if has_gpu else f"{hash_bytes(child.encode())}.cpu"
        self._folder.create(self._marker("crew", marker), b"")
        self._remove_if_late("crew", marker)

    def is_roll_call_over(self) -> bool:
        """Whether a child has a GPU, or all have said that they have none. A retry goes by the earlier rounds."""
        listed = self._list()
        answers = sum(path.startswith(self._marker("crew", "")) for path in listed)
        return self.has_gpus or self.is_retry or answers >= self._children or self._file.path not in listed

    def look_for_gpus(self) -> None:
        with suppress(Error):  # the next look may get through
            self.has_gpus = self.has_gpus or self._folder.has(self._marker("crew", "gpu"))

    def claim(self, child: str, is_early: bool = False) -> int | None:
        """Claim the first free shard, and return its number. An early claim leaves one for each other child."""
        listed = self._list()
        free = [index for index in range(len(self._parts)) if self._marker(index, "claim") not in listed]
        if self._file.path not in listed or (is_early and len(free) < self._children):
            return None
        for index in free:
            if self._folder.create(self._marker(index, "claim"), child.encode()):
                return None if self._remove_if_late(index, "claim") else index
        return None

    def load(self, index: int) -> Shard | None:
        """Read a claimed shard's episodes, and add them to `plan`. None if the round has ended since the claim."""
        (offset, size, checksum), path = self._parts[index], f"{self._prefix}parts"
        try:
            data = self._folder.read(path, offset, size)
        except DamageError:
            if self._remove_if_late(index, "claim"):
                return None
            raise
        if hash_bytes(data) != checksum:
            raise self._folder.damage(path, "does not match its checksum")
        (part := _PART.validate_json(data)).add_to(self.plan)
        return part.episodes

    def report(self, index: int, progress: Progress) -> None:
        """Renew the claim. A file is written only once, so each report has a number, and replaces the last."""
        number = self.reports[index] = self.reports.get(index, 0) + 1
        with suppress(Error):  # the next one may get through
            self._folder.create(self._marker(index, f"{number}.progress"), _PROGRESS.dump_json(progress))
            self._folder.delete({self._marker(index, f"{number - 1}.progress")})
            self._remove_if_late(index, f"{number}.progress")

    def finish(self, index: int, progress: Progress) -> None:
        self._folder.create(self._marker(index, "done"), _PROGRESS.dump_json(progress))
        self._folder.delete({self._marker(index, f"{self.reports.get(index, 0)}.progress")})
        self._remove_if_late(index, "done")

    def refresh(self) -> None:
        listed = self._list()
        for index in self.unfinished():
            if index not in self.owners and self._marker(index, "claim") in listed:
                self.owners[index] = self._folder.read(self._marker(index, "claim")).decode()
            if index in self.owners and self._marker(index, "done") in listed:
                self.done.add(index)
                self._read_progress(index, "done")
        for path in listed:
            match = re.fullmatch(r"(\d+)\.(\d+)\.progress", path.removeprefix(self._prefix))
            if match and (index := int(match[1])) not in self.done and int(match[2]) > self.reports.get(index, 0):
                self.reports[index] = int(match[2])
                self._read_progress(index, f"{match[2]}.progress")

    def claims(self) -> dict[str, list[int]]:
        """The shards that each child has claimed."""
        claims: dict[str, list[int]] = {}
        for index, child in sorted(self.owners.items()):
            claims.setdefault(child, []).append(index)
        return claims

    def unfinished(self) -> Iterator[int]:
        return (index for index in range(len(self._parts)) if index not in self.done)

    def close(self) -> None:
        with suppress(Error):  # gc removes whatever is left
            self._folder.delete({self._file.path})  # first, or a late child would see the shards as unclaimed
            self._folder.delete({path for path in self._folder.list("plans") if path.startswith(self._prefix)})

    def _list(self) -> Collection[str]:
        listed = self._folder.list("plans")
        self.has_gpus = self.has_gpus or self._marker("crew", "gpu") in listed
        return listed

    def _read_progress(self, index: int, kind: str) -> None:
        with suppress(DamageError):  # a newer report may have replaced it
            self.progress[index] = _PROGRESS.validate_json(self._folder.read(self._marker(index, kind)))

    def _remove_if_late(self, index: int | str, kind: str) -> bool:
        """Take a marker back if the round has ended, since the parent has then cleared up already."""
        if is_late := not self._folder.has(self._file.path):
            self._folder.delete({self._marker(index, kind)})
        return is_late

    def _marker(self, index: int | str, kind: str) -> str:
        return f"{self._prefix}{index}.{kind}"


def outline_of(plan: Plan) -> Plan:
    """The plan with only the few episodes on which a worker tries each dataset's settings."""
    sample = ShardPlan.of(plan, list(dict.fromkeys(ref for name in plan.datasets for ref in plan.sample(name))))

    def outlined(name: str, dataset: DatasetPlan) -> DatasetPlan:
        lists = replace(dataset, adopted={}, deferred={}, removed=[], expired=[], stranded=[], complete_groups={})
        return replace(lists, to_read=sample.to_read[name], frames=plan.frames_to_read(name))

    datasets = {name: outlined(name, dataset) for name, dataset in plan.datasets.items()}
    return replace(plan, datasets=datasets, episodes=sample.episodes, stamps=sample.stamps)
