"""Encoding a plan's episodes on one device."""

import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import Error
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.background import in_background
from latentmill.pipeline.worker.chunks import Chunk, Reading
from latentmill.pipeline.worker.memory import MemoryBudget
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.pipeline.worker.preflight import check_fit
from latentmill.pipeline.worker.reader import Reader
from latentmill.pipeline.worker.stages import collect_latents, make_batches, run_batches, select_frames
from latentmill.pipeline.worker.writer import ShardWriter
from latentmill.sources.prefetch import Prefetcher
from latentmill.storage import pin
from latentmill.storage.blocks import block_cache

if TYPE_CHECKING:
    import torch

Observer = Callable[[Chunk | Reading], None]

READ_AHEAD = 2  # chunks for each reading thread
YUV_DEVICES = ("cuda",)  # a CPU gains nothing from converting colours in torch instead of FFmpeg


class Worker:
    def __init__(
        self, plan: Plan, device: str | None = None, batch_size: int | None = None, name: str | None = None
    ) -> None:
        self.plan = plan
        self.name = f"{name} on {socket.gethostname()}" if name else socket.gethostname()
        self.device = cache(partial(_choose_device, device))
        pin(plan.job.source.path, plan.commit)
        memory = MemoryBudget()
        self._reader = Reader(plan, lambda: self.device().type in YUV_DEVICES, memory)
        self._models = [DatasetModel(plan, dataset, self.device, batch_size, memory) for dataset in plan.datasets]
        self._writers = {model.name: ShardWriter(plan, model, self.name) for model in self._models}
        self._unchecked = list(self._models)

    def encode(self, refs: Sequence[EpisodeRef], observe: Observer | None = None) -> None:
        """Leave a receipt for every episode. If interrupted, leave one for those that are complete."""
        self._check_fit()
        with self._saving(), closing(self._read(refs, observe)) as chunks:
            frames = select_frames(chunks, lambda dataset, reading: self._writers[dataset].start(reading))
            batches = make_batches(frames, lambda model: model.prepare(self._reader, refs))
            latents = run_batches(batches)
            for episode in collect_latents(latents):
                self._writers[episode.model.name].add(episode)

    def check_weights(self) -> None:
        """Refuse the plan if this machine has other weights or code."""
        for model in self._models:
            model.weights  # noqa: B018

    def load_models(self) -> None:
        """Load them before taking any episode. If that kills the process, no episode is blamed for it."""
        for model in self._models:
            model.runner  # noqa: B018

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(block_cache().clear)
            stack.callback(self._reader.close)
            for model in self._models:
                stack.callback(model.close)
                stack.callback(self._writers[model.name].close)

    def _check_fit(self) -> None:
        for model in self._unchecked:
            check_fit(self.plan, model, self._reader)
        self._unchecked = []

    def _read(self, refs: Sequence[EpisodeRef], observe: Observer | None) -> Generator[Chunk | Reading]:
        threads, prefetcher = 1, Prefetcher()
        prefetcher.expect(refs)

        def read(ref: EpisodeRef) -> Iterator[Chunk | Reading]:
            prefetcher.advance()
            return self._reader.read(ref)

        with closing(in_background(read, refs, threads, READ_AHEAD * threads)) as items:
            for item in items:
                yield item
                if observe:
                    observe(item)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for writer in self._writers.values():
                with suppress(Error):
                    writer.flush()
            raise
        with ExitStack() as stack:
            for writer in self._writers.values():
                stack.callback(writer.flush)


def _choose_device(name: str | None) -> "torch.device":
    from latentmill.encoders.runtime.devices import choose_device

    return choose_device(name)
