"""The last stages: check complete episodes with pandera, write their shard files, and then their receipt."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from latentmill.core import RELEASE
from latentmill.core.errors import EpisodeError, LeftOutError, ModelError
from latentmill.core.machine import spare_threads
from latentmill.core.report import Failure
from latentmill.core.statistics import Moments
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Reading
from latentmill.pipeline.worker.drafts import Draft, column_summaries, drafts_of
from latentmill.pipeline.worker.encoded_episode import EncodedEpisode
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.sources.read_errors import changed_episodes
from latentmill.store import receipts
from latentmill.store.folder import Folder, encode_record
from latentmill.store.records import Field, Outcome, Receipt, Statistics
from latentmill.store.shards import write_shard
from latentmill.store.streaming import UploadPool
from latentmill.validation.checks import check_latents

# Small episodes share a shard file, which ends at whichever comes first. The time bounds what a crash can lose.
SHARD_SECONDS = 120.0
SHARD_BYTES = 64 * 2**20
COLUMN_WEIGHT = 4  # columns are cheap to read, so they fill files faster than these are written, and wait in memory
SHARD_EPISODES = 2048
MOST_WRITING_THREADS = 4


@dataclass
class _Group:
    """Episodes that can share shard files: a tensor has one shape and dtype."""

    fields: dict[str, Field] = field(default_factory=dict)
    drafts: dict[EncodedEpisode, list[Draft]] = field(default_factory=dict)


class ShardWriter:
    """For one dataset. It checks and writes on threads of its own."""

    def __init__(self, plan: Plan, model: DatasetModel, worker: str) -> None:
        self._plan, self._model, self._worker = plan, model, worker
        self._folder = Folder(plan.datasets[model.name].uri)
        self._threads = min(spare_threads(), MOST_WRITING_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "latentmill-writer")
        self._uploads = UploadPool(max(4, 2 * spare_threads()))
        self._writing: deque[Future[None]] = deque()
        self._incomplete: set[EncodedEpisode] = set()
        self._gathered: list[EncodedEpisode] = []
        self._gathered_bytes, self._gathering_since = 0, time.monotonic()

    def start(self, reading: Reading) -> EncodedEpisode:
        self._incomplete.add(episode := EncodedEpisode(self._plan, self._model, reading, self._folder, self._uploads))
        return episode

    def add(self, episode: EncodedEpisode) -> None:
        """Take a complete episode. Waits while the writing threads are behind."""
        self._incomplete.remove(episode)
        if episode.own_receipt:
            self._writing.append(self._pool.submit(self._check_and_write, [episode]))
        else:
            self._gathered.append(episode)
            self._gathered_bytes += sum(field.waiting_bytes for field in episode.fields)
            self._gathered_bytes += COLUMN_WEIGHT * episode.reading.column_bytes
        is_old = time.monotonic() - self._gathering_since >= SHARD_SECONDS
        if is_old or self._gathered_bytes >= SHARD_BYTES or len(self._gathered) >= SHARD_EPISODES:
            self._submit_gathered()
        self._wait(self._threads)

    def discard(self, episode: EncodedEpisode) -> None:
        self._incomplete.remove(episode)
        episode.discard_files()

    def submit(self) -> list[Future[None]]:
        """Start writing all complete episodes, and return the writes that are under way."""
        self._submit_gathered()
        return list(self._writing)

    def flush(self) -> None:
        """Write all complete episodes, and discard the others."""
        try:
            self._submit_gathered()
            self._wait(0)
        finally:
            while self._incomplete:
                self._incomplete.pop().discard_files()

    def close(self) -> None:
        self._pool.shutdown()
        self._uploads.close()

    def _submit_gathered(self) -> None:
        if self._gathered:
            self._writing.append(self._pool.submit(self._check_and_write, self._gathered))
        self._gathered, self._gathered_bytes, self._gathering_since = [], 0, time.monotonic()

    def _wait(self, backlog: int) -> None:
        while self._writing and (len(self._writing) > backlog or self._writing[0].done()):
            self._writing.popleft().result()

    def _check_and_write(self, episodes: Sequence[EncodedEpisode]) -> None:
        try:
            with self._model.clock("validating"):
                errors = check_latents(
                    [facts for episode in episodes if not episode.error for facts in episode.facts()]
                )
            for episode in episodes:
                if error := errors.get(episode.reading.ref.id):
                    episode.fail(error)
            for group in self._group(episodes):
                self._write(episodes[0].own_receipt or self._new_name(), group)
        finally:
            for episode in episodes:
                episode.discard_files()

    def _group(self, episodes: Sequence[EncodedEpisode]) -> list[_Group]:
        groups: list[_Group] = []
        for episode in episodes:
            try:
                drafts = [] if episode.error else drafts_of(episode, self._plan.alignment)
            except EpisodeError as error:
                drafts = []
                episode.fail(error)
            fields = {name: piece.field for draft in drafts for name, piece in (draft.latents | draft.columns).items()}
            fitting = (group for group in groups if all(group.fields.get(n, own) == own for n, own in fields.items()))
            if (group := next(fitting, None)) is None:
                groups.append(group := _Group())
            group.fields |= fields
            group.drafts[episode] = drafts
        return groups

    def _write(self, name: str, group: _Group) -> None:
        folder, drafts = self._folder, [draft for drafts in group.drafts.values() for draft in drafts]
        with self._model.clock("writing"):
            changed = changed_episodes(episode.reading.ref for episode in group.drafts)
            for episode in group.drafts:
                episode.finish_files()
            latents = write_shard(folder, receipts.shard_path(name, "latents"), [draft.latents for draft in drafts])
            columns = write_shard(folder, receipts.shard_path(name, "columns"), [draft.columns for draft in drafts])
        for draft, latent_slices, column_slices in zip(drafts, latents, columns, strict=True):
            draft.record = replace(draft.record, slices=draft.record.slices | latent_slices | column_slices)
        report = self._model.report
        receipt = Receipt(
            run=self._plan.run,
            release=RELEASE,
            recipe=self._model.recipe.hash,
            device=report["device"] if report else None,
            precision=report["precision"] if report else None,
            trials=report["trials"] if report else [],
            causal=self._model.causal,
            model_input=self._model.input_record,
            files=self._model.watch.files(),
            extra_files={str(part.made_by): own.watch.files() for part, own in self._model.extras.items()},
            parts=self._model.recipe.parts,
            worker=self._worker,
            outcomes=[self._outcome(episode, own, changed) for episode, own in group.drafts.items()],
            statistics=_statistics([episode for episode in group.drafts if not episode.error]),
            summaries=column_summaries(drafts, self._plan.alignment),
            seconds=self._model.clock.take(),
        )
        folder.write(receipts.receipt_path(name), encode_record(receipt))

    def _outcome(self, episode: EncodedEpisode, drafts: list[Draft], changed: set[str]) -> Outcome:
        name, error = episode.reading.ref.id, episode.error
        stamp = None if name in changed else self._plan.stamps[name]
        if isinstance(error, LeftOutError):
            return Outcome(episode=name, stamp=stamp, left_out=True, missing_keys=error.missing_keys)
        frames = max((encoding.encoded_frames for encoding in episode.encodings if drafts), default=0)
        return Outcome(
            episode=name,
            stamp=stamp,
            encoded_frames=frames,
            rows=[draft.record for draft in drafts],
            failure=Failure(episode=name, stage=error.stage, reason=str(error)) if error else None,
            model_failed=isinstance(error, ModelError),
        )

    def _new_name(self) -> str:
        return receipts.new_name(self._plan.run, self._plan.attempt, self._model.recipe.hash)


def _statistics(episodes: Sequence[EncodedEpisode]) -> dict[str, Statistics]:
    totals: dict[str, Moments] = {}
    for latents in (latents for episode in episodes for latents in episode.fields):
        if (moments := latents.moments) is not None and latents.field.has_statistics:
            totals[latents.name] = totals[latents.name] + moments if latents.name in totals else moments
    return {name: Statistics.of(moments) for name, moments in totals.items()}
