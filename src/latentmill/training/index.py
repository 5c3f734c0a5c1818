"""An index of the episodes of one or more caches: where each field is stored, and how its rows line up with steps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal

import numpy as np
import pyarrow as pa
import xxhash

from latentmill.core.errors import JobError
from latentmill.core.text import some
from latentmill.core.uris import is_remote
from latentmill.reading.cache import Cache, origin_of
from latentmill.reading.disk_cache import DiskCache
from latentmill.store.records import TEXT_DTYPES, Field
from latentmill.store.table import first_step_frames, slices_of
from latentmill.store.version import Version
from latentmill.training.series import Series
from latentmill.training.shard_maps import ShardFile, ShardMaps

_MAY_DIFFER = {"pixels", "clip", "precision", "frame_stride"}  # recipe keys that combined caches need not share
Kind = Literal["steps", "frames", "rows"]


class UnusableFieldError(JobError):
    """A field cannot be cut into windows."""


class EpisodeIndex:
    def __init__(self, caches: Sequence[Cache], episodes: Sequence[str | int] | None) -> None:
        self.caches, self.maps = caches, ShardMaps()
        self._parts: list[_CacheEpisodes] = []
        self.ids = [name for cache in caches for name in cache.episode_ids]
        self.positions = np.arange(len(self.ids)) if episodes is None else self._positions_of(episodes)
        for cache, first in zip(caches, accumulate(map(len, caches), initial=0), strict=False):
            own = self.positions[(self.positions >= first) & (self.positions < first + len(cache))] - first
            self._parts.append(_CacheEpisodes(cache, own))
            _check_same_encoder(self._parts[0].version, self._parts[-1].version)
        self._file_numbers: dict[tuple[int, str], int] = {}

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.table[name].to_numpy() for part in self._parts])

    def transitions(self) -> np.ndarray:
        """Count each episode's transitions. A last step that was padded with repeated frames does not count."""
        later_frames = self.column("length") - first_step_frames(self._parts[0].version.table)
        return np.maximum(later_frames, 0) // self.column("time_stride")

    def is_validation(self, fraction: float) -> np.ndarray:
        """Split by a hash of the source episode's id, so that it and its clips stay in one split as the data grows."""
        return np.array(
            [xxhash.xxh3_64_intdigest(name.encode()) < fraction * 2**64 for name in self.column("episode")], bool
        )

    def field(self, name: str) -> Field:
        fields = [cache.fields.get(name) for cache in self.caches]
        for cache, field in zip(self.caches, fields, strict=True):
            if field is None:
                raise UnusableFieldError(f"{cache.uri} has no field `{name}`. It has: {some(cache.fields, 20)}.")
            if replace(field, camera=None) != replace(fields[0] or field, camera=None):
                raise JobError(
                    f"`{name}` is {field.dtype} {field.shape} in {cache.uri}, unlike in the first cache. Set `fields`."
                )
        return self.caches[0].fields[name]

    def kind(self, name: str, needed: np.ndarray) -> Kind:
        """Return whether the field has a row per latent step, per frame or per source row in the `needed` episodes."""
        field = self.field(name)
        if lacking := self.column("id")[needed & self._member(name, "file").is_null().to_numpy()].tolist():
            raise UnusableFieldError(f"The episodes {some(lacking)} have no `{name}`. Set `episodes` or `fields`.")
        if field.role in ("latent", "steps"):
            return "steps"
        follows = set(self._member(name, "follows").filter(pa.array(needed)).unique().to_pylist())
        if field.dtype in TEXT_DTYPES or 0 in field.shape or follows not in ({"frames"}, {"rows"}):
            raise UnusableFieldError(f"`{name}` is not numbers per frame or per transition. Read it as cache[i][name].")
        return follows.pop()

    def series(self, name: str, kind: Kind, length: int, frameskip: int) -> Series:
        rows_per_step, origins = [], []
        for part in self._parts:
            alignment, time_stride = part.version.manifest.alignment, part.version.table["time_stride"][0].as_py()
            leading = first_step_frames(part.version.table)
            first, second = alignment.steps(leading + time_stride, time_stride, leading).tolist()
            rows = alignment.transition(first, second)
            rows_per_step.append({"steps": 1, "frames": len(rows) // alignment.rows_per_frame, "rows": len(rows)}[kind])
            start = {"steps": 0, "frames": first // alignment.rows_per_frame, "rows": rows.start}[kind]
            origins.append(np.full(len(part.table), start))
        if len(set(rows_per_step)) > 1:
            spans = some(map(str, rows_per_step))
            raise JobError(f"A step spans {spans} rows of `{name}` in these caches. Leave it out of `fields`.")
        span = rows_per_step[0] * frameskip
        shape = (length + 1,) if kind != "rows" else (length, span) if span > 1 else (length,)

        def numbers(member: str) -> np.ndarray:
            return self._member(name, member).fill_null(0).to_numpy()

        checksums = self._member(name, "checksum").fill_null("").to_numpy().astype("S32")
        origin = np.concatenate(origins) - numbers("first_row")
        layout = (shape, 1 if kind == "rows" else span, rows_per_step[0])
        return Series(
            self.field(name), *layout, self._files(name), numbers("offset"), numbers("size"), checksums, origin
        )

    def _member(self, name: str, member: str) -> pa.ChunkedArray:
        return pa.chunked_array([part.member(name, member) for part in self._parts])

    def _files(self, name: str) -> np.ndarray:
        """Add the field's shard files to `maps`, and return each episode's file number, or -1 if it has none."""
        numbers = []
        for index, part in enumerate(self._parts):
            folder, version = part.version.folder, part.version.manifest.version
            files = part.member(name, "file").dictionary_encode()
            for file in (names := files.dictionary.to_pylist()):
                if (index, file) not in self._file_numbers:
                    self._file_numbers[index, file] = len(self.maps.files)
                    self.maps.files.append(ShardFile(folder, version, part.disk_cache, file))
            known = np.array([*(self._file_numbers[index, file] for file in names), -1])
            numbers.append(known[files.indices.fill_null(-1).to_numpy()])
        return np.concatenate(numbers)

    def _positions_of(self, episodes: Sequence[str | int]) -> np.ndarray:
        names = {episode for episode in episodes if isinstance(episode, str)}
        numbers = {int(episode) for episode in episodes if not isinstance(episode, str)}
        if unknown := [*(names - set(self.ids)), *(n for n in numbers if not 0 <= n < len(self.ids))]:
            raise JobError(f"There is no episode {some(map(repr, unknown))}. Choose from: {some(self.ids)}.")
        return np.array([n for n, name in enumerate(self.ids) if n in numbers or name in names], np.int64)


class _CacheEpisodes:
    """The chosen episodes of one cache."""

    def __init__(self, cache: Cache, positions: np.ndarray) -> None:
        self.version, disk_cache = origin_of(cache)
        self.disk_cache = disk_cache or (DiskCache() if is_remote(self.version.folder.uri) else None)
        self.table = self.version.table if len(positions) == len(cache) else self.version.table.take(positions)

    def member(self, name: str, member: str) -> pa.Array:
        return slices_of(self.table, self.version.manifest.stored_name(name))[member].combine_chunks()


def _check_same_encoder(first: Version, other: Version) -> None:
    if differing := set(other.manifest.recipe.differences(first.manifest.recipe)) - _MAY_DIFFER:
        raise JobError(f"{first.uri} and {other.uri} differ in their {some(sorted(differing))}. Use one encoder.")
