"""The stages between reading and writing. Each takes the items of the one before it, and keeps their order.

Frames and latents travel in chunks. An `EncodedEpisode` follows its last chunk, to say that the episode is complete.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.encoders.runtime.batching import MOST_BATCH_BYTES, Batch
from latentmill.pipeline.worker.chunks import Chunk, Reading
from latentmill.pipeline.worker.encoded_episode import EncodedEpisode
from latentmill.pipeline.worker.model import DatasetModel, dataset_of
from latentmill.pipeline.worker.part_encoding import ClipStream

if TYPE_CHECKING:
    from latentmill.encoders.runtime.outputs import Output, Results

_MOST_BYTES_IN_FLIGHT = 4 * MOST_BATCH_BYTES  # only batches of whole videos can reach this
_MOST_WAITING_BYTES = 16 * 2**20  # of columns, in the episodes that wait in one stage for their last batch


class ClipFrames(NamedTuple):
    stream: ClipStream
    frames: np.ndarray


class ClipLatents(NamedTuple):
    stream: ClipStream
    outputs: "dict[str, Output[np.ndarray]] | EpisodeError"


def select_frames(
    items: Iterable[Chunk | Reading], start: Callable[[str, Reading], EncodedEpisode]
) -> Iterator[ClipFrames | EncodedEpisode]:
    """Give each dataset the frames that it needs, clip by clip. `start` begins a dataset's work on an episode."""
    unfinished: dict[Reading, dict[str, EncodedEpisode]] = {}
    for item in items:
        reading = item.reading if isinstance(item, Chunk) else item
        if reading not in unfinished:
            unfinished[reading] = {name: start(name, reading) for name in reading.datasets}
        if isinstance(item, Reading):
            yield from unfinished.pop(reading).values()
            continue
        for key in item.datasets:
            if not (episode := unfinished[reading][dataset_of(key)]).error:
                yield from map(ClipFrames._make, episode.cut(key, item))


def make_batches(items: Iterable[ClipFrames | EncodedEpisode]) -> Iterator[Batch[ClipStream] | EncodedEpisode]:
    """Gather frames into batches."""
    models: set[DatasetModel] = set()
    waiting: list[EncodedEpisode] = []  # their last frames are in a batch that is not full yet
    waiting_bytes = 0
    for item in items:
        if isinstance(item, EncodedEpisode):
            if _has_frames_waiting(item):
                waiting.append(item)
                waiting_bytes += item.reading.column_bytes
            else:
                yield item
            if waiting_bytes > _MOST_WAITING_BYTES:
                yield from (batch for model in models for batch in model.runner.batcher.flush())
                yield from waiting
                waiting, waiting_bytes = [], 0
            continue
        models.add(model := item.stream.encoding.model)
        if batches := list(model.runner.batcher.add(item.stream, item.frames)):
            yield from batches
            yield from (episode for episode in waiting if not _has_frames_waiting(episode))
            waiting = list(filter(_has_frames_waiting, waiting))
            waiting_bytes = sum(episode.reading.column_bytes for episode in waiting)
    for model in models:
        yield from model.runner.batcher.flush()
    yield from waiting


def run_batches(items: Iterable[Batch[ClipStream] | EncodedEpisode]) -> Iterator[ClipLatents | EncodedEpisode]:
    """Keep a few batches on the device, and give out each one's latents as soon as those before it are out."""
    queue: deque[_Running | EncodedEpisode] = deque()
    running: deque[_Running] = deque()
    waiting_bytes = 0

    def take_first() -> Iterable[ClipLatents | EncodedEpisode]:
        nonlocal waiting_bytes
        if not isinstance(first := queue.popleft(), EncodedEpisode):
            return running.popleft().wait()
        waiting_bytes -= first.reading.column_bytes
        return [first]

    for item in items:
        if isinstance(item, EncodedEpisode):
            queue.append(item)
            waiting_bytes += item.reading.column_bytes
        else:
            running.append(_Running.start(item))
            queue.append(running[-1])
        while queue and (isinstance(queue[0], EncodedEpisode) or queue[0].results.done() or _is_too_much(running)):
            yield from take_first()
        while waiting_bytes > _MOST_WAITING_BYTES:
            yield from take_first()
    while queue:
        yield from take_first()


def collect_latents(items: Iterable[ClipLatents | EncodedEpisode]) -> Iterator[EncodedEpisode]:
    """Measure each chunk of latents, send a large episode's on to the store, and yield the complete episodes."""
    for item in items:
        if isinstance(item, ClipLatents):
            with item.stream.episode.model.clock("writing"):
                item.stream.episode.add(item.stream, item.outputs)
            continue
        item.complete()
        if item.encodings or item.error:
            item.model.note_outcome(item.reading.ref.id, item.error)
        yield item


class _Running(NamedTuple):
    model: DatasetModel
    streams: list[ClipStream]
    frame_bytes: int
    results: "Future[Results[np.ndarray]]"

    @classmethod
    def start(cls, batch: Batch[ClipStream]) -> "_Running":
        streams = list(batch.parts)
        model = streams[0].encoding.model
        return cls(model, streams, sum(chunk.nbytes for chunk in batch.chunks), model.runner.submit(batch))

    def wait(self) -> Iterator[ClipLatents]:
        with self.model.clock("model"):
            return map(ClipLatents, self.streams, self.results.result())


def _has_frames_waiting(episode: EncodedEpisode) -> bool:
    streams = (stream for encoding in episode.encodings for own in encoding.streams.values() for stream in own)
    return any(stream.encoding.model.runner.batcher.holds(stream) for stream in streams)


def _is_too_much(running: deque[_Running]) -> bool:
    if len(running) > running[-1].model.runner.executor.most_in_flight:
        return True
    return len(running) > 1 and sum(batch.frame_bytes for batch in running) > _MOST_BYTES_IN_FLIGHT
