"""An index of the episodes of one or more caches: where each field is stored, and how its rows line up with steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, combinations
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from latentmill.cache.cache import Cache, origin_of
from latentmill.cache.disk_cache import DiskCache
from latentmill.core.errors import JobError
from latentmill.core.messages import some, suggest
from latentmill.core.uris import is_remote
from latentmill.store.records import TEXT_DTYPES, Field
from latentmill.store.table import channel_names, first_step_frames, slices_of
from latentmill.training.arguments import check_new_keys
from latentmill.training.frameworks import NumPy
from latentmill.training.windows.combining import channel_order, check_same_encoder, check_same_step
from latentmill.training.windows.series import Series
from latentmill.training.windows.shard_maps import ShardFile, ShardMaps

Kind = Literal["steps", "frames", "rows", "single"]  # what a field has a row for; or it has one for the whole episode


class UnusableFieldError(JobError):
    """A field cannot be cut into windows."""


class EpisodeIndex:
    def __init__(
        self, caches: Sequence[Cache], positions: np.ndarray, framework: NumPy, rename: Mapping[str, str]
    ) -> None:
        columns = dict.fromkeys(name for cache in caches for name in _columns(cache))
        for name in rename:
            if name not in columns:
                raise JobError(f"`rename` names `{name}`, which is not a column. {suggest(str(name), columns)}")
        self.caches, self.maps = caches, ShardMaps(framework)
        self.parts: list[CacheEpisodes] = []
        self.positions = positions  # of the chosen episodes, counted through all caches
        self.is_whole = len(positions) == sum(map(len, caches))  # whether `episodes` leaves none out
        for cache, first in zip(caches, accumulate(map(len, caches), initial=0), strict=False):
            own = positions[(positions >= first) & (positions < first + len(cache))] - first
            self.parts.append(CacheEpisodes(cache, own, rename))
        for first_part, other in combinations(self.parts, 2):
            check_same_encoder(first_part.version, other.version)
            check_same_step(first_part.version, other.version)
        self.version = self.parts[0].version  # its recipe stands for all
        self.fields = self.parts[0].fields
        self._file_numbers: dict[tuple[int, str], int] = {}
        self.cache_numbers = np.repeat(np.arange(len(caches)), [len(part.table) for part in self.parts])
        # A last step that was padded with repeated frames ends no transition.
        later_frames = self.column("length") - first_step_frames(self.version.table)
        self.transitions: np.ndarray = np.maximum(later_frames, 0) // self.column("time_stride")

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.table[name].to_numpy() for part in self.parts])

    def field(self, name: str) -> Field:
        for part in self.parts:
            cache, field = part.cache, part.fields.get(name)
            if field is None:
                raise UnusableFieldError(f"{cache.uri} has no field `{name}`. It has: {some(part.fields, 20)}.")
            if field.role != (role := self.fields[name].role):
                raise JobError(
                    f"`{name}` is stored as {field.role} in {cache.uri}, and as {role} in the first cache, so their "
                    "rows line up differently. Put a `Windows` for each in a `Mixture`."
                )
            if replace(field, camera=None) != replace(self.fields[name], camera=None):
                raise JobError(
                    f"`{name}` is {field.dtype} {field.shape} in {cache.uri}, unlike in the first cache. Set `fields`."
                )
        return self.fields[name]

    def kind(self, name: str, needed: np.ndarray) -> Kind:
        """Return whether the field has a row per latent step, per frame or per source row in the `needed` episodes."""
        field = self.field(name)
        if lacking := self.column("id")[needed & self._member(name, "file").is_null().to_numpy()].tolist():
            raise UnusableFieldError(f"The episodes {some(lacking)} have no `{name}`. Set `episodes` or `fields`.")
        if field.role in ("latent", "steps"):
            rows = self._member(name, "rows").fill_null(0).to_numpy()
            return "steps" if (rows > self.transitions)[needed].all() else "single"
        if field.made_by:  # an extra field comes whole
            return "single"
        follows = set(self._member(name, "follows").filter(pa.array(needed)).unique().to_pylist())
        if field.dtype in TEXT_DTYPES or 0 in field.shape or follows not in ({"frames"}, {"rows"}):
            raise UnusableFieldError(f"`{name}` is not numbers per frame or per transition. Read it as cache[i][name].")
        return follows.pop()

    def series(self, name: str) -> Series:
        def numbers(member: str) -> np.ndarray:
            return self._member(name, member).fill_null(0).to_numpy()

        checksums = self._member(name, "checksum").fill_null("").to_numpy().astype("S32")
        files = self._files(name)
        places = numbers("offset"), numbers("size"), checksums, numbers("first_row")
        orders = [(order, self.cache_numbers == n) for n, order in enumerate(self._orders(name)) if order is not None]
        return Series(self.field(name), self.maps, files, *places, orders)

    def stored_rows(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's first stored row of a field, and the row after its last."""
        first, rows = (self._member(name, member).fill_null(0).to_numpy() for member in ("first_row", "rows"))
        return first, first + rows

    def channels(self, name: str) -> list[str] | None:
        """The names of a field's channels in a window: those of the first cache that names them."""
        return next(filter(None, (part.channels(name) for part in self.parts)), None)

    def published(self, name: str) -> Iterator[dict[str, Any]]:
        """Each cache's published statistics, with the channels in the order of a window."""
        for part, order in zip(self.parts, self._orders(name), strict=True):
            own = part.stats(name)
            yield own if order is None else {key: own[key] if key == "count" else own[key][order] for key in own}

    def _orders(self, name: str) -> list[np.ndarray | None]:
        wanted = self.channels(name)
        return [channel_order(wanted, part.channels(name)) for part in self.parts]

    def _member(self, name: str, member: str) -> pa.ChunkedArray:
        return pa.chunked_array([part.member(name, member) for part in self.parts])

    def _files(self, name: str) -> np.ndarray:
        """Add the field's shard files to `maps`, and return each episode's file number, or -1 if it has none."""
        numbers = []
        for index, part in enumerate(self.parts):
            folder, version = part.version.folder, part.version.manifest.version
            files = part.member(name, "file").dictionary_encode()
            for file in (names := files.dictionary.to_pylist()):
                if (index, file) not in self._file_numbers:
                    self._file_numbers[index, file] = len(self.maps.files)
                    self.maps.files.append(ShardFile(folder, version, part.disk_cache, file))
            known = np.array([*(self._file_numbers[index, file] for file in names), -1])
            numbers.append(known[files.indices.fill_null(-1).to_numpy()])
        return np.concatenate(numbers)


class CacheEpisodes:
    """The chosen episodes of one cache. Its columns go by the names that `rename` gives them."""

    def __init__(self, cache: Cache, positions: np.ndarray, rename: Mapping[str, str]) -> None:
        self.cache, self.positions = cache, positions
        self.version, disk_cache = origin_of(cache)
        self.disk_cache = disk_cache or (DiskCache() if is_remote(self.version.folder.uri) else None)
        self.table = self.version.table if len(positions) == len(cache) else self.version.table.take(positions)
        renamed = {name: rename[name] for name in _columns(cache) if name in rename}
        check_new_keys("rename", renamed.values(), ())
        self._old_names = {new: old for old, new in renamed.items()}
        names = [renamed.get(name, name) for name in cache.fields]
        if twice := [name for name in self._old_names if names.count(name) > 1]:
            raise JobError(f"With `rename`, {cache.uri} has two fields called `{twice[0]}`. Rename the other one too.")
        self.fields = dict(zip(names, cache.fields.values(), strict=True)) if renamed else cache.fields

    def member(self, name: str, member: str) -> pa.Array:
        stored = self.version.manifest.stored_name(self._old_names.get(name, name))
        return slices_of(self.table, stored)[member].combine_chunks()

    def channels(self, name: str) -> list[str] | None:
        return channel_names(self.version.table, self._old_names.get(name, name))

    def stats(self, name: str) -> dict[str, Any]:
        return self.cache.stats[self._old_names.get(name, name)]


def _columns(cache: Cache) -> list[str]:
    return [name for name, field in cache.fields.items() if field.role not in ("latent", "steps")]
