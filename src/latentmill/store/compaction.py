"""Compaction: publish the current version's values again, without mostly dead or tiny shard files."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa

from latentmill.core import RELEASE
from latentmill.core.errors import DamageError
from latentmill.core.messages import count
from latentmill.store import log, receipts
from latentmill.store.folder import Folder, unique_name
from latentmill.store.records import Entry, Field
from latentmill.store.repacking import Moves, repack, shard_files_of
from latentmill.store.table import read_table, slices_of, with_slices, write_parquet
from latentmill.store.version import Version, commit_manifest, select


@dataclass(frozen=True)
class Compacted:
    """Files and bytes are those of the shard files that the version uses."""

    version: int
    published: bool
    files_before: int
    files_after: int
    bytes_before: int
    bytes_after: int


def compact(folder: Folder) -> Compacted:
    """Safe beside runs and gc. After a lost race it compacts the winner's version, and uses what it has copied."""
    copied: list[Moves] = []

    def attempt(head: Entry) -> Compacted:
        log.check_features(folder, head)
        version = _whole_version(folder, head)
        original, sizes = _slices(version), receipts.shard_sizes(folder)
        slices, usable = dict(original), sizes.keys() - log.condemned(folder, head)
        for moves in copied:
            slices = {name: moves.apply(name, table, usable) for name, table in slices.items()}
        for kind, fields in _fields_by_kind(version).items():
            copied.append(moves := repack(folder, kind, fields, slices, sizes))
            slices = {name: moves.apply(name, table, moves.files) for name, table in slices.items()}
        before, after = shard_files_of(original), shard_files_of(slices)
        sizes |= receipts.shard_sizes(folder)
        if is_changed := before != after:
            _publish(version, head, slices, f"compacted {count(len(before), 'shard file')} into {len(after):,}")
        size_before, size_after = (sum(sizes.get(path, 0) for path in files) for files in (before, after))
        number = version.manifest.version + is_changed
        return Compacted(number, is_changed, len(before), len(after), size_before, size_after)

    return log.at_head(folder, attempt)


def _whole_version(folder: Folder, head: Entry) -> Version:
    number = select(folder, head, None)
    if head.needs_healing or (version := Version.current(folder, head)) is None:
        raise DamageError(f"{folder.uri}@v{number} is damaged. Run its job to publish a whole version, then compact.")
    return version


def _slices(version: Version) -> dict[str, pa.Table]:
    slices = {name: pa.table(slices_of(version.table, name)) for name in version.manifest.fields}
    return slices | {name: read_table(version.folder, text.table) for name, text in version.manifest.texts.items()}


def _fields_by_kind(version: Version) -> dict[str, dict[str, Field]]:
    """The kinds stay in separate files, so that relabelling rewrites no latents."""
    kinds: dict[str, dict[str, Field]] = {}
    for name, field in version.manifest.fields.items():
        kinds.setdefault("latents" if field.camera else "columns", {})[name] = field
    for name, text in version.manifest.texts.items():
        kinds.setdefault("text", {})[name] = text.field
    return kinds


def _publish(version: Version, head: Entry, slices: Mapping[str, pa.Table], note: str) -> None:
    """The stamps and the listing's hash stay as they are, so the next run finds nothing to do."""
    folder, old, commit = version.folder, version.manifest, unique_name()
    table = with_slices(version.table, {name: slices[name] for name in old.fields})
    changes = {
        "version": old.version + 1,
        "commit": commit,
        "created": datetime.now(UTC),
        "release": RELEASE,
        "table": write_parquet(folder, "episodes", table),
    }
    tables = {name: write_parquet(folder, "text", slices[name]) for name in old.texts}
    texts = {name: text.model_copy(update={"table": tables[name]}) for name, text in old.texts.items()}
    new = old.model_copy(update=changes | old.text_keys(texts))
    # Training that was told of the last version must not start again on the same values.
    announced = new.version if head.announced == old.version else head.announced
    commit_manifest(folder, head, new, commit, kind="publish", note=note, announced=announced)
