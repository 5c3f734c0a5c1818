"""Receipts: how they and their shards are named, and which of them a run may build on."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from latentmill.core.errors import DamageError
from latentmill.storage.base import CONCURRENT_REQUESTS
from latentmill.store import log
from latentmill.store.folder import Folder, unique_name
from latentmill.store.records import Entry, EpisodeRecord, Receipt


def new_name(run: str, attempt: int, recipe_hash: str) -> str:
    """The name tells whose receipt it is, so that a listing is enough to pass over the others."""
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


def read_all(folder: Folder, paths: Iterable[str]) -> dict[str, Receipt]:
    """Those that can be read. A receipt that is gone or damaged only costs its work again."""

    def read(path: str) -> Receipt | None:
        with suppress(DamageError):
            return folder.read_record(path, Receipt)
        return None

    paths = sorted(paths)
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return {path: receipt for path, receipt in zip(paths, pool.map(read, paths), strict=True) if receipt}


def soundness_check(folder: Folder, entry: Entry) -> Callable[[Iterable[EpisodeRecord]], bool]:
    """A test of whether rows keep clear of all that the log, up to `entry`, names as condemned or damaged."""
    condemned, damaged = log.condemned(folder, entry), set(entry.damaged)

    def is_sound(rows: Iterable[EpisodeRecord]) -> bool:
        slices = (stored for row in rows for stored in row.slices.values())
        return not (condemned or damaged) or not any(s.file in condemned or s.place in damaged for s in slices)

    return is_sound
