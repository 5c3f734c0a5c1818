"""Encoding a plan's episodes on one device."""

import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import Error
from latentmill.filesystems import pin
from latentmill.filesystems.blocks import block_cache
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Chunk, Feeds, Reading
from latentmill.pipeline.worker.decoders import Decoders, are_worth_starting
from latentmill.pipeline.worker.encoded_episode import EncodedEpisode
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.pipeline.worker.reader import Reader
from latentmill.pipeline.worker.reuse import Reusable, missing_clips
from latentmill.pipeline.worker.stages import collect_latents, make_batches, run_batches, select_frames
from latentmill.pipeline.worker.writer import ShardWriter
from latentmill.sources.prefetch import Prefetcher

if TYPE_CHECKING:
    import torch

Observer = Callable[[Chunk | Reading | None], None]  # None only says that the work goes on
Upcoming = Callable[[], Sequence[EpisodeRef] | None]


@dataclass
class _Shard:
    refs: Sequence[EpisodeRef]
    left: set[tuple[str, str]]  # each episode and dataset that has not reached its writer
    writes: list[Future[None]] = field(default_factory=list)  # once none is left

    @property
    def is_written(self) -> bool:
        return not self.left and all(write.done() for write in self.writes)


class Worker:
    def __init__(
        self,
        plan: Plan,
        device: str | None = None,
        batch_size: int | None = None,
        name: str | None = None,
        observe: Observer = lambda item: None,
        upcoming: Upcoming = lambda: None,
    ) -> None:
        """`upcoming` may name the shard that the next call of `encode` will bring. It is read ahead."""
        self.plan = plan
        self.name = f"{name} on {socket.gethostname()}" if name else socket.gethostname()
        self.device = cache(partial(device_for, plan, device))
        self._observe, self._upcoming = observe, upcoming
        pin(plan.job.source.path, plan.commit)
        self._models = {dataset: DatasetModel(plan, dataset, self.device, batch_size) for dataset in plan.datasets}
        self._writers = {dataset: ShardWriter(plan, model, self.name) for dataset, model in self._models.items()}
        self._all_models = {own.key: own for model in self._models.values() for own in model.makers.values()}
        reusable = {dataset: Reusable(own, plan.request.force) for dataset, own in plan.datasets.items()}
        self._reusable = {dataset: own for dataset, own in reusable.items() if own}
        self._reader, self._prefetcher = Reader(plan, self._reusable.keys()), Prefetcher()  # for small jobs
        self._decoders: Decoders | None = None
        self._unchecked = list(self._all_models.values())
        self._shards: deque[_Shard] = deque()  # the one that is being encoded, and perhaps the next
        self._waiting: deque[Reading] = deque()
        self._may_look_ahead = False
        self._loaded_at = 0.0
        self._encoded = self._stages()

    def encode(self, refs: Sequence[EpisodeRef]) -> None:
        """Leave a receipt for every episode. If interrupted, leave one for those that are complete."""
        while self._unchecked:
            with (model := self._unchecked.pop(0)).own_reader(self._reader) as reader:
                model.check_fit(reader)
        with self._saving():
            shard, self._may_look_ahead = self._shards[0] if self._shards else self._begin(refs), True
            while not shard.is_written:
                if episode := next(self._encoded, None):
                    self._write(episode)
                else:
                    self._encoded = self._stages()
                    wait(shard.writes)
            for write in self._shards.popleft().writes:
                write.result()

    def check_weights(self) -> None:
        """Refuse the plan if this machine has other weights or code."""
        for model in self._all_models.values():
            model.weights  # noqa: B018

    def prepare_for_retry(self) -> None:
        """From here on, only a shard's own episodes are read and nothing is loaded. So a death is one of theirs."""
        self._unchecked = []
        for model in self._all_models.values():
            model.runner  # noqa: B018

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(block_cache().clear)
            stack.callback(self._reader.close)
            if self._decoders:
                stack.callback(self._decoders.close)
            for model in self._all_models.values():
                stack.callback(model.close)
            for writer in self._writers.values():
                stack.callback(writer.close)

    def _stages(self) -> Iterator[EncodedEpisode]:
        """A frame's way from its file to the writer. It runs on from shard to shard, until no episode is waiting."""
        chunks = self._observed(self._read())
        frames = select_frames(chunks, lambda dataset, reading: self._writers[dataset].start(reading))
        return collect_latents(run_batches(make_batches(frames)))

    def _read(self) -> Iterator[Chunk | Reading | None]:
        while self._waiting and not self._decoders:
            self._prefetcher.advance()
            yield from self._reader.read(reading := self._waiting.popleft(), self._feeds_for)
            yield reading
            if not self._waiting:
                self._look_ahead()
        if self._decoders:
            yield from self._decoders.read(self._waiting, self._look_ahead)

    def _observed(self, items: Iterator[Chunk | Reading | None]) -> Iterator[Chunk | Reading]:
        asked = time.perf_counter()
        for item in items:
            self._observe(item)
            if item is None:
                continue
            waited = time.perf_counter() - max(asked, self._loaded_at)
            for dataset in item.datasets:
                self._all_models[dataset].clock.add("frames", waited)
            yield item
            asked = time.perf_counter()

    def _begin(self, refs: Sequence[EpisodeRef]) -> _Shard:
        datasets = self.plan.datasets.items()
        readings = [Reading(ref, [name for name, own in datasets if ref.id in own.to_read]) for ref in refs]
        self._waiting += readings
        self._shards.append(_Shard(refs, {(each.ref.id, name) for each in readings for name in each.datasets}))
        if not self._decoders and are_worth_starting(readings):
            if len(self._reusable) < len(self._models):  # a model will be loaded, so let all share one copy of torch
                import_module("latentmill.encoders.runtime.runner")
            self._decoders = Decoders(self.plan, set(self._reusable), self._feeds_for, self._pin)
        if not self._decoders:
            self._prefetcher.expect(refs)
        return self._shards[-1]

    def _look_ahead(self) -> None:
        may_look_ahead, self._may_look_ahead = self._may_look_ahead, False
        if may_look_ahead and (refs := self._upcoming()):
            self._begin(refs)

    def _feeds_for(self, reading: Reading) -> Feeds:
        """Look for the parts of the episode's content, and load the models of those that are missing."""
        feeds = {}
        for name, selection in reading.selections.items():
            reusable, clips = self._reusable.get(name), selection.clips
            if kept := reusable.find(reading.ref.id, reading.contents[name], clips) if reusable else None:
                reading.kept[name] = kept
            for part, model in self._models[name].makers.items():
                if missing_clips(kept, len(clips), part):
                    feeds[model.key] = self._prepared(model).feed
        return feeds

    def _prepared(self, model: DatasetModel) -> DatasetModel:
        if not model.report:
            with model.own_reader(self._reader) as reader:
                model.prepare(reader, self._shards[0].refs)
            self._loaded_at = time.perf_counter()
            self._observe(None)
        if self._decoders:
            model.runner.share_cores()
        return model

    def _pin(self, memory: np.ndarray) -> Callable[[], None]:
        from latentmill.encoders.runtime import cuda

        return cuda.pin(memory, self.device()) if self.device().type == "cuda" else lambda: None

    def _write(self, episode: EncodedEpisode) -> None:
        writer, key = self._writers[episode.model.name], (episode.reading.ref.id, episode.model.name)
        if episode.reading.will_retry:
            writer.discard(episode)
            return
        writer.add(episode)
        shard = next(shard for shard in self._shards if key in shard.left)
        shard.left.remove(key)
        if not shard.left:
            shard.writes = [write for each in self._writers.values() for write in each.submit()]

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for writer in self._writers.values():
                with suppress(Error):
                    writer.flush()
            raise


def device_for(plan: Plan, name: str | None) -> "torch.device":
    from latentmill.encoders.runtime.devices import choose_device

    return choose_device(name or ("cpu" if plan.job.deploy.device == "cpu" else None))
