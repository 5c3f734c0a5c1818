"""Read whole source episodes back from their records, with the latents reduced to a few numbers for each step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from latentmill.checking.sample import state_names
from latentmill.core.errors import JobError
from latentmill.core.messages import suggest
from latentmill.store.records import TEXT_DTYPES, EpisodeRecord, Slice
from latentmill.store.shards import read_in_order, read_slice
from latentmill.store.table import slices_of, to_records
from latentmill.store.version import Version

SKETCH = 64  # numbers that stand for one camera's latent step
_BATCH_RECORDS = 2048
_BATCH_VALUES = 2**22  # of a latent field, converted to float32 at a time


@dataclass(frozen=True)
class WholeEpisode:
    id: str
    record: EpisodeRecord  # its first
    length: int  # in source frames, up to the last one that is stored
    values: np.ndarray  # [source rows, channels], with NaN for what is not stored
    frames: np.ndarray  # the source frame at which each latent step ends, ascending
    sketches: dict[str, np.ndarray]  # by camera, float32 [steps, SKETCH]. They roughly keep the latents' distances
    changes: dict[str, np.ndarray]  # by camera, each step's distance from the one before. NaN where a clip starts

    @cached_property
    def picture(self) -> np.ndarray:
        """One sketch of all cameras."""
        return sum(self.sketches.values(), np.zeros((len(self.frames), SKETCH), np.float32))


class _Wanted(NamedTuple):
    record: EpisodeRecord
    name: str
    stored: Slice


class WholeEpisodes:
    """A version's source episodes, by their place in its table. Augmented views only repeat them, and are not read."""

    def __init__(self, version: Version, more_fields: Sequence[str] = (), with_latents: bool = True) -> None:
        manifest, fields = version.manifest, version.manifest.fields
        self.alignment, self._folder = manifest.alignment, version.folder
        numeric = [
            name
            for name, field in fields.items()
            if field.role in ("actions", "column") and field.dtype not in TEXT_DTYPES and 0 not in field.shape
            if not field.camera and slices_of(version.table, name)["follows"].null_count < len(version.table)
        ]
        if wrong := [name for name in more_fields if name not in numeric]:
            raise JobError(
                f"{version.uri} has no column `{wrong[0]}` with numbers for each row. {suggest(wrong[0], numeric)}"
            )
        self.actions = [name for name in numeric if fields[name].role == "actions"]
        self.states = state_names({name: fields[name] for name in numeric})
        self.places: dict[str, slice] = {}  # of each column, among the channels
        self.channels: list[tuple[str, int]] = []
        for name in dict.fromkeys([*self.actions, *self.states, *more_fields]):
            width = math.prod(fields[name].shape)
            self.places[name] = slice(len(self.channels), len(self.channels) + width)
            self.channels += [(name, index) for index in range(width)]
        self.is_float = np.array([fields[name].dtype.startswith("float") for name, _ in self.channels], bool)
        self.latents: dict[str, str] = {}  # each camera's first latent field, which is `mu` for a VAE
        for name, field in fields.items():
            if with_latents and field.role == "latent" and not name.startswith(("logvar.", "condition.")):
                self.latents.setdefault(field.camera or "", name)
        self._fields = {name: fields[name] for name in ["steps", *self.places, *self.latents.values()]}
        unused = [f"field:{name}" for name in fields if name not in self._fields]
        self._table = version.table.drop_columns(unused).combine_chunks()
        sources = self._table["episode"].combine_chunks().dictionary_encode()
        self.ids: list[str] = sources.dictionary.to_pylist()
        owners = sources.indices.to_numpy()
        self._order = np.lexsort((self._table["first_frame"].to_numpy(), owners))
        self._starts = np.searchsorted(owners[self._order], np.arange(len(self.ids) + 1))

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[WholeEpisode]:
        batches = (self._order[start : start + _BATCH_RECORDS] for start in range(0, len(self._order), _BATCH_RECORDS))
        wanted = (each for batch in batches for each in self._wanted(batch))
        arrays = (pair for batch in read_in_order(self._folder, wanted) for pair in batch)
        return (self._joined(own) for _, own in groupby(arrays, lambda pair: pair[0].record.episode))

    def __getitem__(self, place: int) -> WholeEpisode:
        wanted = self._wanted(self._order[self._starts[place] : self._starts[place + 1]])
        return self._joined((each, read_slice(self._folder, each.stored)) for each in wanted)

    def mask(self, names: Sequence[str]) -> np.ndarray:
        """Which channels belong to these columns."""
        return np.array([name in names for name, _ in self.channels], bool)

    def first_record(self, place: int) -> EpisodeRecord:
        return to_records(self._table.slice(self._order[self._starts[place]], 1), self._fields)[0]

    def _wanted(self, positions: np.ndarray) -> Iterator[_Wanted]:
        for record in to_records(self._table.take(pa.array(positions)), self._fields):
            if not record.is_augmented:
                yield from (_Wanted(record, name, stored) for name, stored in record.slices.items())

    def _joined(self, arrays: Iterable[tuple[_Wanted, np.ndarray]]) -> WholeEpisode:
        rate, last = self.alignment.rows_per_frame, -1
        frames, columns, records = [], [], []
        parts: dict[str, list[Any]] = {camera: [] for camera in self.latents}
        for (record, name, stored), array in arrays:
            if name == "steps":  # a record's first field. Steps that an earlier clip has reached are left out
                own = record.first_frame + array // rate
                is_new = own > np.concatenate([[last], np.maximum(own[:-1], last)])
                frames.append(own[is_new])
                last = max(last, int(own[-1]))
                records.append(record)
            elif stored.field.role == "latent":
                sketch = _sketch(array, name)
                change = np.concatenate([[np.nan], np.linalg.norm(sketch[1:] - sketch[:-1], axis=1)])
                parts[stored.field.camera or ""].append((sketch[is_new], change[is_new]))
            elif stored.follows and len(array):
                gap = rate if stored.follows == "frames" else 1
                first = record.first_frame * rate + stored.first_row * gap
                columns.append((slice(first, first + (len(array) - 1) * gap + 1, gap), self.places[name], array))
        rows = max([last * rate + 1, *(span.stop for span, _, _ in columns)])
        values = np.full((rows, len(self.channels)), np.nan)
        for span, place, array in columns:
            values[span, place] = array.reshape(len(array), -1)
        values[np.isinf(values)] = np.nan
        seen = {camera: own for camera, own in parts.items() if own}
        sketches, changes = ({c: np.concatenate([part[n] for part in own]) for c, own in seen.items()} for n in (0, 1))
        # The worker saw from the pixels that these stand still for at least the second half, whatever a codec adds.
        for camera in set(changes).intersection(*(each.frozen for each in records)):
            changes[camera][len(changes[camera]) // 2 + 1 :] = 0
        length = -(-rows // rate)
        return WholeEpisode(records[0].episode, records[0], length, values, np.concatenate(frames), sketches, changes)


def _sketch(latents: np.ndarray, name: str) -> np.ndarray:
    """Add up each step's values in SKETCH bins, with random signs."""
    flat = latents.reshape(len(latents), -1)
    signs, codes = _randomness(name, flat.shape[1])
    steps, sketches = max(1, _BATCH_VALUES // signs.size), []
    for start in range(0, len(flat), steps):
        part = flat[start : start + steps]
        padded = np.zeros((len(part), signs.size), np.float32)
        # Token ids have no distance, so each stands for a random number.
        padded[:, : flat.shape[1]] = part if flat.dtype.kind == "f" else codes[part.astype(np.int64) % len(codes)]
        sketches.append(np.einsum("tnd,nd->td", padded.reshape(len(part), -1, SKETCH), signs))
    return np.concatenate(sketches)


@lru_cache(32)
def _randomness(name: str, width: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(list(name.encode()))
    signs = random.choice(np.array([-1, 1], np.float32), (-(-width // SKETCH), SKETCH))
    return signs, random.standard_normal(4096, np.float32)
