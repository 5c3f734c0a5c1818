"""Encoding a plan's episodes on one device. Some threads read, the lanes compute, and one validates and writes."""

import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, Error, JobError
from latentmill.core.machine import spare_threads
from latentmill.core.report import Failure
from latentmill.encoders.weights.files import Weights
from latentmill.pipeline.encoding.background import in_background
from latentmill.pipeline.encoding.reader import Chunk, Feed, Reading, sample_frames
from latentmill.pipeline.encoding.records import RowMaker
from latentmill.pipeline.encoding.writer import Finished, ShardWriter
from latentmill.pipeline.planning.jobs import find_weights, options_of, recipe_of
from latentmill.pipeline.planning.plan import Plan

if TYPE_CHECKING:
    from latentmill.encoders.runtime.runner import Runner
    from latentmill.encoders.runtime.tracks import Track

USUAL_FRAMES = 100  # in an episode whose length the listing does not tell
READ_AHEAD = 4  # chunks
MOST_IN_MODEL = 256  # episodes
WRITE_BACKLOG = 4  # episodes


class Worker:
    """Loads each model at most once, and only when an episode needs it."""

    def __init__(self, plan: Plan, device: str | None = None, batch_size: int | None = None) -> None:
        self.plan = plan
        self.device = device
        self.batch_size = batch_size
        self.cleanup = ExitStack()
        self.refs: Sequence[EpisodeRef] = ()  # those in hand
        self._feed = self.cleanup.enter_context(closing(Feed(plan)))
        self._outputs = {name: _Output(self, name) for name in plan.datasets}

    def encode(self, refs: Sequence[EpisodeRef], observe: Callable[[Chunk | Reading], None] | None = None) -> None:
        """Leave a receipt for every episode. If interrupted, leave one for those that are finished."""
        self.refs = refs
        try:
            with closing(in_background(self._feed.read, refs, spare_threads(), READ_AHEAD)) as items:
                asked = time.perf_counter()
                for item in items:
                    waited = time.perf_counter() - asked
                    for name in (item.reading if isinstance(item, Chunk) else item).datasets:
                        self._outputs[name].take(item, waited)
                    if observe:
                        observe(item)
                    asked = time.perf_counter()
            for output in self._outputs.values():
                output.finish()
        except BaseException:
            for output in self._outputs.values():
                with suppress(Error):
                    output.save()
            raise

    def check(self) -> None:
        """Refuse the plan if this machine has other weights or code."""
        for output in self._outputs.values():
            output.weights  # noqa: B018

    def load(self) -> None:
        """Load the models now, so that a machine which dies of that has no episode in hand to blame."""
        for output in self._outputs.values():
            output.loaded  # noqa: B018

    def close(self) -> None:
        self.cleanup.close()


class _Output:
    """One dataset's share of the work."""

    def __init__(self, worker: Worker, name: str) -> None:
        self._worker = worker
        self._name = name
        self._plan = worker.plan.datasets[name]
        self._rows = RowMaker(
            name, self._plan.recipe, worker.plan.alignment, options_of(worker.plan.job.datasets[name]).columns
        )
        self._writer = ShardWriter(worker.plan, self._plan)
        self._writing = worker.cleanup.enter_context(ThreadPoolExecutor(1, "latentmill-writer"))
        self._backlog: deque[Future[None]] = deque()
        self._clips: dict[str, list[dict[str, Track]]] = {}  # of the episodes that are being read, by camera
        self._in_model: deque[tuple[Reading, list[dict[str, Track]]]] = deque()

    def take(self, item: Chunk | Reading, waited: float) -> None:
        self._writer.clock.add("frames", waited)
        if isinstance(item, Reading):
            clips = self._clips.pop(item.ref.id, [])
            self._in_model.append((item, [] if item.error else clips))
            if len(self._in_model) >= MOST_IN_MODEL:  # behind a batch that reused episodes do not fill
                self._drain()
        elif self._name not in item.reading.reused:
            self._feed(item)
        self._hand_over()

    def finish(self) -> None:
        self._drain()
        self.save()

    def save(self) -> None:
        try:
            self._hand_over()
        finally:
            self._backlog.append(self._writing.submit(self._writer.flush))
            self._wait(0)

    @cached_property
    def weights(self) -> Weights | None:
        job = self._worker.plan.job
        spec = job.datasets[self._name].model_copy(update={"weights": self._plan.weights})
        weights = find_weights(spec)
        if recipe_of(spec, job, weights).hash != self._plan.recipe.hash:
            raise JobError(
                f"The weights or code of `{self._name}` on {socket.gethostname()} are not those that the run planned "
                "with. Give every machine the same files, and run again."
            )
        return weights

    @cached_property
    def loaded(self) -> "Runner":
        from latentmill.encoders.encoder import Model
        from latentmill.encoders.runtime.device import choose_device
        from latentmill.encoders.runtime.runner import Runner

        job, recipe = self._worker.plan.job, self._plan.recipe
        device = choose_device(self._worker.device)
        batch_size = self._worker.batch_size or getattr(job.datasets[self._name], "chunk_frames", None)
        runner = Runner(Model(recipe, self.weights, job.folder).load(), recipe, device, batch_size)
        runner.owns_frames = len(self._worker.plan.datasets) == 1 and not recipe.clip
        self._worker.cleanup.callback(runner.close)
        return runner

    @cached_property
    def _runner(self) -> "Runner":
        plan = self._worker.plan
        frames_to_come = sum(ref.frames or USUAL_FRAMES for ref in plan.episodes if ref.id in self._plan.to_read)
        with self._writer.clock("loading"):
            runner = self.loaded
            # Only on the episodes in hand: another one might kill this process, and these would be blamed.
            runner.calibrate(lambda: sample_frames(plan, self._worker.refs), frames_to_come)
        self._writer.device, self._writer.precision = str(runner.device), runner.precision
        return runner

    def _feed(self, chunk: Chunk) -> None:
        spans = self._rows.spans(chunk.reading)
        clips = self._clips.setdefault(chunk.reading.ref.id, [{} for _ in spans])
        for span, tracks in zip(spans, clips, strict=True):
            frames = chunk.frames[max(span.start - chunk.start, 0) : max(span.stop - chunk.start, 0)]
            if len(frames):
                if chunk.camera not in tracks:
                    tracks[chunk.camera] = self._runner.track(len(span), self._rows.beside_frames(chunk.reading, span))
                with self._writer.clock("model"):
                    tracks[chunk.camera].feed(frames)

    def _drain(self) -> None:
        if any(clips for _, clips in self._in_model):
            with self._writer.clock("model"):
                self._runner.flush()
        self._hand_over(everything=True)

    def _hand_over(self, everything: bool = False) -> None:
        """Pass the episodes that the model is done with to the writer."""
        while self._in_model:
            _, clips = self._in_model[0]
            if not (everything or all(track.is_done() for tracks in clips for track in tracks.values())):
                break
            self._backlog.append(self._writing.submit(self._write, *self._in_model.popleft()))
        self._wait(WRITE_BACKLOG)

    def _wait(self, backlog: int) -> None:
        while self._backlog and (len(self._backlog) > backlog or self._backlog[0].done()):
            self._backlog.popleft().result()

    def _write(self, reading: Reading, clips: list[dict[str, "Track"]]) -> None:
        finished = Finished(reading.ref)
        try:
            if reading.error:
                raise reading.error
            if self._name in reading.reused:
                finished.drafts = self._rows.reused(reading)
            else:
                with self._writer.clock("model"):
                    outputs = [{camera: track.result() for camera, track in tracks.items()} for tracks in clips]
                with self._writer.clock("validating"):
                    finished.drafts = self._rows.encoded(reading, outputs, self._runner.encoder)
                finished.encoded_frames = sum(draft.row.length for draft in finished.drafts) * len(clips[0])
        except EpisodeError as error:
            finished.failure = Failure(episode=reading.ref.id, stage=error.stage, reason=str(error))
        self._writer.add(finished)
