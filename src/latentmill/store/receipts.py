"""Receipts: how they and their shard files are named, and which of them a run may build on."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

from latentmill.core.batches import in_batches
from latentmill.core.errors import DamageError
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.store import log
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.records import Entry, EpisodeRecord, Receipt, Slice

_FINDINGS = ("precision", "causal", "model_input", "files", "extra_files", "parts")


def new_name(run: str, attempt: int, recipe_hash: str) -> str:
    """The name holds the run and the recipe, so that a listing is enough to find a run's receipts."""
    return f"{run}.{attempt}.{unique_name().rpartition('-')[2]}.{recipe_hash[:8]}"


def receipt_path(name: str) -> str:
    return f"receipts/{name}.json"


def shard_path(name: str, kind: str) -> str:
    return f"shards/{name}.{kind}.safetensors"


def receipt_of(shard: str) -> str:
    return receipt_path(shard.removeprefix("shards/").rsplit(".", 2)[0])


def is_from(path: str, run: str, attempt: int | None = None) -> bool:
    return path.startswith(f"receipts/{run}." + ("" if attempt is None else f"{attempt}."))


def may_have_recipe(path: str, recipe_hash: str) -> bool:
    return path.endswith(f".{recipe_hash[:8]}.json")


def write_without_files(folder: Folder, receipt: Receipt, attempt: int) -> None:
    """Write a receipt that has no shard files of its own."""
    folder.write(receipt_path(new_name(receipt.run, attempt, receipt.recipe)), encode_record(receipt))


def read_each(folder: Folder, paths: Iterable[str]) -> Iterator[tuple[str, Receipt]]:
    """In the order of their paths, and a few at a time. A run may have written more than fit in memory.

    Skips a receipt that is gone or damaged. Its episodes are then encoded again.
    """

    def read(path: str) -> Receipt | None:
        with suppress(DamageError):
            return folder.read_record(path, Receipt)
        return None

    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        for batch in in_batches(sorted(paths), CONCURRENT_REQUESTS):
            yield from ((path, own) for path, own in zip(batch, pool.map(read, batch), strict=True) if own)


def findings_of(receipt: Receipt) -> str:
    """What its worker found out about the models, as the JSON of a receipt with no outcomes. Most receipts agree."""
    findings = {key: getattr(receipt, key) for key in _FINDINGS}
    return Receipt(run="", release="", recipe=receipt.recipe, outcomes=[], **findings).model_dump_json()


def soundness_check(folder: Folder, entry: Entry) -> Callable[[Iterable[EpisodeRecord]], bool]:
    """A test that records use nothing that the log, up to `entry`, names as condemned or damaged."""
    condemned, damaged = log.condemned(folder, entry), set(entry.damaged)

    def is_sound(records: Iterable[EpisodeRecord]) -> bool:
        slices = (stored for record in records for stored in record.slices.values())
        return not (condemned or damaged) or not any(s.file in condemned or s.place in damaged for s in slices)

    return is_sound


def shard_sizes(folder: Folder) -> dict[str, int]:
    return {path: file.size for path, file in folder.list("shards").items()}


def needed_sizes(records: Iterable[EpisodeRecord], embeddings: Iterable[Slice] = ()) -> dict[str, int]:
    """The least size that each shard file of these records and text embeddings must have."""
    ends: dict[str, int] = {}
    for stored in chain(embeddings, (stored for record in records for stored in record.slices.values())):
        ends[stored.file] = max(ends.get(stored.file, 0), stored.offset + stored.size)
    return ends
