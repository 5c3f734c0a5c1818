"""Open a published version by its URI, number or tag."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from latentmill.core.errors import DamageError, NotFoundError
from latentmill.core.messages import some
from latentmill.core.uris import resolve
from latentmill.store import log
from latentmill.store.folder import Folder, encode_record
from latentmill.store.queries import Names, each_episode, each_record, is_among
from latentmill.store.records import Embeddings, Entry, EpisodeRecord, Manifest
from latentmill.store.stamps import StampTable
from latentmill.store.table import read_table, read_text_table, to_records


@dataclass
class Version:
    folder: Folder
    manifest: Manifest

    @classmethod
    def at(cls, folder: Folder, entry: Entry, number: int) -> "Version":
        return cls(folder, folder.read_record(entry.versions[number], Manifest))

    @classmethod
    def current(cls, folder: Folder, entry: Entry) -> "Version | None":
        """Return the version that a run builds on. There is none if `verify` found its manifest or tables damaged."""
        if entry.current is None or entry.versions[entry.current] in entry.damaged:
            return None
        return cls.at(folder, entry, entry.current)

    @classmethod
    def newest(cls, folder: Folder) -> "Version | None":
        return cls.current(folder, log.head(folder))

    @classmethod
    def named(cls, uri: str | os.PathLike[str]) -> "Version":
        """Open `<dataset>`, `<dataset>@v7` or `<dataset>@<tag>`."""
        folder, selector = split_uri(uri)

        def attempt(head: Entry) -> "Version":
            version = cls.at(folder, head, select(folder, head, selector))
            version.table  # noqa: B018  (read it here, where losing a race with gc is retried)
            return version

        return log.at_head(folder, attempt)

    @property
    def uri(self) -> str:
        return f"{self.folder.uri}@v{self.manifest.version}"

    @cached_property
    def table(self) -> pa.Table:
        return read_table(self.folder, self.manifest.table)

    @cached_property
    def records(self) -> list[EpisodeRecord]:
        return to_records(self.table, self.manifest.fields)

    def each_episode(self, names: Names | None = None) -> Iterator[list[EpisodeRecord]]:
        """The records of these source episodes, or of all, in bounded memory."""
        table = self.table
        positions = np.arange(len(table)) if names is None else np.flatnonzero(is_among(table["episode"], names))
        return each_episode(each_record(table, self.manifest.fields, positions))

    @cached_property
    def stamp_table(self) -> StampTable:
        return StampTable.read(self.folder, self.manifest.stamps)

    @cached_property
    def stamps(self) -> dict[str, str]:
        """The hash in each source episode's stamp."""
        return {episode: stamp.hash for episode, stamp in self.stamp_table.outside().items()}

    @cached_property
    def embeddings(self) -> Embeddings:
        """Where each task's text embeddings lie."""
        tables = {name: read_text_table(self.folder, text) for name, text in self.manifest.texts.items()}
        return {(name, task): stored for name, table in tables.items() for task, stored in table.items()}


def commit_manifest(folder: Folder, base: Entry, manifest: Manifest, commit: str, **changes: Any) -> None:
    """Write the manifest, and then the log entry that makes it current. `changes` are that entry's other keys."""
    file = folder.write(f"versions/{commit}.json", encode_record(manifest))
    versions = base.versions | {manifest.version: file.path}
    log.append(folder, base, commit=commit, current=manifest.version, versions=versions, **changes)


def split_uri(uri: str | os.PathLike[str]) -> tuple[Folder, str | None]:
    uri = resolve(uri)
    if match := re.fullmatch(r"(.+)@([^/@]*)", uri):
        return Folder(match[1].rstrip("/")), match[2]
    return Folder(uri), None


@contextmanager
def unless_removed(folder: Folder, number: int) -> Iterator[None]:
    """Report a missing file as a removed version, and not as damage, if gc has removed version `number`."""
    try:
        yield
    except DamageError:
        select(folder, log.head(folder), f"v{number}")
        raise


def select(folder: Folder, entry: Entry, selector: str | None) -> int:
    """Return the number of the version that `selector` names: `v7`, a tag, or None for the current one."""
    if entry.current is None:
        raise NotFoundError(f"No dataset is published at {folder.uri}. Check the URI, or run its job first.")
    if selector is None:
        return entry.current
    number = int(selector[1:]) if re.fullmatch(r"v[0-9]+", selector) else entry.tags.get(selector)
    if number is not None and number in entry.versions:
        return number
    cause = "gc has removed it" if number and number < entry.current else "there is no such version or tag"
    choices = [*entry.tags, *(f"v{number}" for number in sorted(entry.versions, reverse=True))]
    raise NotFoundError(f"Cannot open {folder.uri}@{selector}: {cause}. Choose from: {some(choices)}.")


def by_episode(records: Iterable[EpisodeRecord]) -> dict[str, list[EpisodeRecord]]:
    """Group episode records by their source episode. An episode that was cut into clips has several."""
    groups: dict[str, list[EpisodeRecord]] = {}
    for record in records:
        groups.setdefault(record.episode, []).append(record)
    return groups
