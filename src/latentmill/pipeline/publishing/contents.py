"""What the next version holds: the current one, less what is gone, plus what the receipts bring."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import natural_key
from latentmill.core.report import Failure
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.pipeline.publishing.gathering import Gathered
from latentmill.pipeline.publishing.record_table import RecordTable
from latentmill.store.queries import Names, each_episode, each_record, has_field, is_among, starts_episode, taken
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.splicing import Spliced, splice
from latentmill.store.stamps import EpisodeStatus, Stamp, StampTable
from latentmill.store.table import shard_files, to_table
from latentmill.store.version import Version


class Contents:
    """The next version, as a change to the last. Records stay in Arrow, and are Python objects a batch at a time."""

    def __init__(self, current: Version | None, plan: DatasetPlan, gathered: Gathered, kept: Collection[str]) -> None:
        """It takes over `gathered.records`. The `kept` episodes stay as they were published, whatever their outcome."""
        self.last: pa.Table = current.table if current else to_table([], {})
        self.last_fields = current.manifest.fields if current else {}
        self.last_failures = {own["episode"]: own for own in (current.manifest.failures if current else ())}
        self.last_stamps = current.stamp_table if current else StampTable()
        self._is_first = starts_episode(self.last)

        self.stays = np.full(len(self.last), plan.carries_over)  # for each record of `last`
        self.added: RecordTable = gathered.records
        self.failures = dict(self.last_failures) if plan.carries_over else {}
        self.stamps = self.last_stamps if plan.carries_over else StampTable()
        self.set_aside: set[str] = set()  # the shard files of the episodes that a schema refused

        self.added.keep(~is_among(self.added.table["episode"], kept))
        self._forget([*plan.removed, *self._renamed(plan.expired)])
        # An episode that was read again leaves, so that one which now fails does not keep its stale latents.
        stamps = gathered.stamps.without(kept)
        self.stays &= ~is_among(self.last["episode"], stamps.table["episode"])
        self.stamps = self.stamps.updated(stamps)
        for episode in stamps.of(self.failures):
            del self.failures[episode]
        failed = (own for own in gathered.failed if own.stamp and own.episode not in kept)
        self.failures |= {own.episode: own.failure for own in failed if own.failure}

    @property
    def last_size(self) -> int:
        return int(self._is_first.sum())

    @property
    def size(self) -> int:
        """The source episodes in the whole version."""
        return int((self._is_first & self.stays).sum() + starts_episode(self.added.table).sum())

    @property
    def fields(self) -> dict[str, Field]:
        """The fields of the whole version."""
        fields = {name: own for name, own in self.last_fields.items() if len(self.staying_with(name))}
        for layout, _ in self.added.by_layout():
            fields |= {name: own for name, own in layout if name not in fields}
        return fields

    @property
    def sorted_failures(self) -> list[Failure]:
        return [self.failures[name] for name in sorted(self.failures, key=natural_key)]

    @property
    def dropped(self) -> pa.Table:
        """The `episode` and `content` of each published episode that leaves or is replaced."""
        return self.last.select(["episode", "content"]).filter(self._is_first & ~self.stays)

    @property
    def left(self) -> pa.Table:
        """Those of the `dropped` that are not replaced."""
        dropped = self.dropped
        return dropped.filter(~is_among(dropped["episode"], self.added.table["episode"]))

    @property
    def arrived(self) -> pa.ChunkedArray:
        """The contents of the episodes that the last version lacks."""
        added = self.added.table
        published = self.last["episode"].filter(is_among(self.last["episode"], added["episode"]))
        return added["content"].filter(~is_among(added["episode"], published))

    def staying_with(self, field: str | None) -> pa.ChunkedArray:
        """The published episodes that stay and have a field."""
        return self.last["episode"].filter(self._is_first & self.stays & (not field or has_field(self.last, field)))

    def last_records(self, is_wanted: np.ndarray) -> Iterator[EpisodeRecord]:
        return each_record(self.last, self.last_fields, np.flatnonzero(is_wanted))

    def records(self, episodes: Names | None = None) -> Iterator[EpisodeRecord]:
        """Those of some episodes, or of the whole version."""
        if episodes is None:
            return chain(self.last_records(self.stays), self.added.records())
        staying = self.last_records(self.stays & is_among(self.last["episode"], episodes))
        return chain(staying, self.added.records(is_among(self.added.table["episode"], episodes)))

    def replace(self, episodes: Names, records: Iterator[EpisodeRecord]) -> None:
        """Give these episodes other records, which may be made from the present ones."""
        others = RecordTable()
        others.add(records)
        self._drop(episodes)
        self.added.add(others.records())

    def keep_unchanged(self) -> None:
        """Let a published episode stay if reading it again gave the same records."""
        added = self.added.table.select(["episode"])
        is_again = is_among(self.last["episode"], added["episode"])
        new = self.added.records(is_among(added["episode"], self.last["episode"].filter(is_again)))
        pairs = zip(each_episode(self.last_records(is_again)), each_episode(new), strict=True)
        same = pa.array((before[0].episode for before, after in pairs if before == after), pa.string())
        self.stays |= is_among(self.last["episode"], same)
        self.added.keep(~is_among(added["episode"], same))

    def reject(self, errors: Mapping[str, EpisodeError]) -> None:
        """Move episodes that were encoded to the failures."""
        if not errors:
            return
        for table in (self.last, self.added.table):
            parts = taken(table, np.flatnonzero(is_among(table["episode"], errors)))
            self.set_aside.update(path for part in parts for path in shard_files(part))
        self._drop(errors)
        self.failures |= {name: Failure(episode=name, stage=own.stage, reason=str(own)) for name, own in errors.items()}
        stamps = {name: Stamp(own.hash, EpisodeStatus.PROVISIONAL) for name, own in self.stamps.of(errors).items()}
        self.stamps = self.stamps.updated(StampTable.holding(stamps))

    def spliced(self) -> Spliced:
        return splice(self.last, self.stays, self.added.table, self.fields)

    def _renamed(self, expired: Collection[str]) -> list[str]:
        """Those that have not expired after all, since their content has arrived under another id."""
        if not expired:
            return []
        is_renamed = is_among(self.last["episode"], expired) & is_among(self.last["content"], self.arrived)
        return list(self.last["episode"].filter(is_renamed).unique().to_pylist())

    def _drop(self, episodes: Names) -> None:
        self.stays &= ~is_among(self.last["episode"], episodes)
        self.added.keep(~is_among(self.added.table["episode"], episodes))

    def _forget(self, episodes: list[str]) -> None:
        self._drop(episodes)
        self.stamps = self.stamps.without(episodes)
        for episode in episodes:
            self.failures.pop(episode, None)
