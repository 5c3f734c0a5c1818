"""Gathering finished episodes into shards, each followed by its receipt."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from latentmill.core import RELEASE
from latentmill.core.episode import EpisodeRef
from latentmill.core.report import Failure
from latentmill.core.specs import Precision
from latentmill.core.statistics import Moments
from latentmill.pipeline.encoding.clock import Clock
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.sources.read_errors import changed_episodes
from latentmill.store import receipts
from latentmill.store.folder import Folder, encode_record
from latentmill.store.records import EpisodeRecord, Field, Outcome, Receipt, Statistics
from latentmill.store.shards import Piece, write_shard
from latentmill.validation.schemas import check_shard

# A shard ends at whichever comes first. The time bounds what a crash can lose.
SHARD_SECONDS = 120.0
SHARD_BYTES = 64 * 2**20
SHARD_EPISODES = 2048


@dataclass
class DraftRow:
    """A row with the slices that it reuses, and the pieces that are yet to be written."""

    row: EpisodeRecord
    latents: dict[str, Piece] = field(default_factory=dict)
    columns: dict[str, Piece] = field(default_factory=dict)


@dataclass
class Finished:
    ref: EpisodeRef
    drafts: list[DraftRow] = field(default_factory=list)
    encoded_frames: int = 0
    failure: Failure | None = None


class ShardWriter:
    def __init__(self, plan: Plan, dataset: DatasetPlan) -> None:
        self.device: str | None = None
        self.precision: Precision | None = None
        self.clock = Clock()
        self._plan = plan
        self._recipe = dataset.recipe.hash
        self._folder = Folder(dataset.uri)
        self._start_shard()

    def add(self, episode: Finished) -> None:
        pieces = [item for draft in episode.drafts for item in (draft.latents | draft.columns).items()]
        if any(self._fields.get(name, piece.field) != piece.field for name, piece in pieces):
            self.flush()  # a tensor has one shape and dtype
        self._episodes.append(episode)
        self._fields |= {name: piece.field for name, piece in pieces}
        self._bytes += sum(piece.data.nbytes for _, piece in pieces)
        is_old = time.monotonic() - self._started >= SHARD_SECONDS
        if is_old or self._bytes >= SHARD_BYTES or len(self._episodes) >= SHARD_EPISODES:
            self.flush()

    def flush(self) -> None:
        episodes, fields = self._episodes, self._fields
        self._start_shard()
        if not episodes:
            return
        drafts = [draft for episode in episodes for draft in episode.drafts]
        with self.clock("validating"):
            statistics = _checked_statistics(drafts, fields)
        started = time.perf_counter()
        changed = changed_episodes(episode.ref for episode in episodes)
        name = receipts.new_name(self._plan.run, self._plan.attempt, self._recipe)
        latents = write_shard(self._folder, receipts.shard_path(name, "latents"), [draft.latents for draft in drafts])
        columns = write_shard(self._folder, receipts.shard_path(name, "columns"), [draft.columns for draft in drafts])
        for draft, latent_slices, column_slices in zip(drafts, latents, columns, strict=True):
            draft.row = replace(draft.row, slices=latent_slices | draft.row.slices | column_slices)
        outcomes = [
            Outcome(
                episode=episode.ref.id,
                stamp=None if episode.ref.id in changed else self._plan.stamps[episode.ref.id],
                encoded_frames=episode.encoded_frames,
                rows=[draft.row for draft in episode.drafts],
                failure=episode.failure,
            )
            for episode in episodes
        ]
        self.clock.add("writing", time.perf_counter() - started)
        receipt = Receipt(
            run=self._plan.run,
            release=RELEASE,
            recipe=self._recipe,
            device=self.device,
            precision=self.precision,
            outcomes=outcomes,
            statistics=statistics,
            seconds=self.clock.take(),
        )
        self._folder.write(receipts.receipt_path(name), encode_record(receipt))

    def _start_shard(self) -> None:
        self._episodes: list[Finished] = []
        self._fields: dict[str, Field] = {}
        self._bytes = 0
        self._started = time.monotonic()


def _checked_statistics(drafts: list[DraftRow], fields: dict[str, Field]) -> dict[str, Statistics]:
    """Pass the shard's tensors through pandera, and return the statistics of its latents."""
    statistics: dict[str, Statistics] = {}
    episodes = [draft.latents | draft.columns for draft in drafts]
    for name, kind in fields.items():
        if kind.role in ("latent", "actions", "rewards"):
            check_shard(name, values := np.concatenate([own[name].data for own in episodes if name in own]), kind)
            statistics |= {name: Statistics.of(Moments.of(values))} if kind.role == "latent" else {}
    return statistics
