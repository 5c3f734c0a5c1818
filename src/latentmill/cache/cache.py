"""A published version, as training code sees it."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import numpy as np

from latentmill.cache.disk_cache import DiskCache, read_stored
from latentmill.cache.task_embeddings import TaskEmbeddings
from latentmill.cache.used_models import MovedWeights, UsedModel
from latentmill.core.messages import some
from latentmill.core.report import Failure
from latentmill.core.uris import is_remote
from latentmill.store.records import EpisodeRecord, Field, Slice, Statistics
from latentmill.store.table import metadata_of, to_records
from latentmill.store.version import Version

if TYPE_CHECKING:
    import pandas as pd

    from latentmill.cache.decoder import Decoder
    from latentmill.cache.live import LiveFields

T = TypeVar("T")


class ByField(Mapping[str, T]):
    """Values by field name, each loaded when it is first asked for. `<name>.<camera>` works as a key too."""

    def __init__(self, stored_names: Mapping[str, str], load: Callable[[str], T]) -> None:
        self._stored_names = stored_names
        self._load = load
        self._loaded: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise KeyError(f"There is no field {name!r}. Choose from: {some(self, 20)}.")
        stored = self._stored_names.get(name, name)
        if stored not in self._loaded:
            self._loaded[stored] = self._load(stored)
        return self._loaded[stored]

    def __contains__(self, name: object) -> bool:
        return name in self._stored_names or name in self._stored_names.values()

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __len__(self) -> int:
        return len(self._stored_names)

    def __reduce__(self) -> tuple[Any, ...]:
        loaded = {stored: self[name] for name, stored in self._stored_names.items()}
        return ByField, (self._stored_names, loaded.__getitem__)

    def __repr__(self) -> str:
        return f"<fields {', '.join(self)}>"


class Cache:
    """One version of a dataset. `cache[0]` or `cache["17"]` maps an episode's field names to NumPy arrays."""

    def __init__(self, version: Version, disk_cache: DiskCache | None = None) -> None:
        self._version = version
        self._disk_cache = disk_cache
        self._manifest = version.manifest
        self._table = version.table
        self._texts = {
            name: TaskEmbeddings(version.folder, self.version, text, disk_cache)
            for name, text in self._manifest.texts.items()
        }

    @property
    def uri(self) -> str:
        """The dataset's URI, pinned to this version."""
        return self._version.uri

    @property
    def version(self) -> int:
        return self._manifest.version

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that shaped the latents, their `hash`, a VAE's `scaling`, and whether they are `causal`.

        `causal` is None for a video model that has not been probed.
        """
        recipe = self._manifest.recipe
        return recipe.model_dump(mode="json", exclude={"full_scaling", "files_hash", "model_input"}) | {
            "scaling": recipe.full_scaling or recipe.scaling,
            "causal": recipe.causal if is_video(self._version) else True,
            "hash": recipe.hash,
        }

    @property
    def failures(self) -> list[Failure]:
        """The source's episodes that are not in this version, each with its `stage` and `reason`."""
        return [failure.copy() for failure in self._manifest.failures]

    @property
    def cameras(self) -> list[str]:
        latents = (field for field in self._manifest.fields.values() if field.role == "latent")
        return list(dict.fromkeys(field.camera for field in latents if field.camera))

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's `dtype`, the `shape` of one row, and the height and width of its `grid`, if it has one."""
        return self._by_field(self._manifest.fields, self._manifest.fields.__getitem__)

    @property
    def stats(self) -> Mapping[str, dict[str, Any]]:
        """Each numeric field's `mean`, `std`, `min`, `max`, `nan` and `count`; columns add `q01` and `q99`."""
        statistics, fields = self._manifest.statistics, self._manifest.fields
        names = [name for name in fields if name in statistics]
        return self._by_field(names, lambda name: _as_arrays(statistics[name], fields[name]))

    @property
    def episode_ids(self) -> list[str]:
        return list(self._positions)

    @property
    def episodes(self) -> "pd.DataFrame":
        """A row for each episode: its `id`, `length` in frames, `task` and `split`, and where a clip came from.

        The source's metadata follows, with a column for each key. A key named like one of these is `metadata.<key>`.
        """
        import pandas as pd

        own = self._table.select(["id", "length", "task", "split", "episode", "first_frame"]).to_pandas()
        metadata = pd.DataFrame(metadata_of(self._table), index=own.index)
        return own.join(metadata.rename(columns={name: f"metadata.{name}" for name in own.columns}))

    def encoder(self, weights: MovedWeights = None, device: str | None = None, trust: bool = False) -> "LiveFields":
        """The model that made these latents, with their preprocessing: uint8 (T, H, W, 3) to a dict of fields.

        Pass `weights` if they have moved: a path, or `{field: path}` with extra fields. `trust` allows a `python`
        factory to be imported, and pickles to load.
        """
        from latentmill.cache.live import LiveFields

        return LiveFields(UsedModel.of(self._manifest), weights, device, trust)

    def decoder(self, weights: str | os.PathLike[str] | None = None, device: str | None = None) -> "Decoder":
        """The VAE's decoder, from unscaled latents such as `cache[0]["mu"]` to frames, uint8 (T, H, W, 3).

        Pass `weights` if they have moved.
        """
        from latentmill.cache.decoder import Decoder

        return Decoder(self._manifest, weights, device)

    def __len__(self) -> int:
        return self._manifest.episodes

    def __iter__(self) -> Iterator[Mapping[str, np.ndarray]]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, episode: object) -> bool:
        return episode in self._positions

    def __getitem__(self, episode: SupportsIndex | str) -> Mapping[str, np.ndarray]:
        record, texts = self._record(episode), self._texts

        def load(name: str) -> np.ndarray:
            return texts[name].embedding(record.task) if name in texts else self._read(record.slices[name])

        return self._by_field([*record.slices, *texts], load)

    def __repr__(self) -> str:
        return f"<Cache {self.uri}: {len(self):,} episodes, {self._manifest.frames:,} frames>"

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {episode: position for position, episode in enumerate(self._table["id"].to_pylist())}

    def _read(self, stored: Slice) -> np.ndarray:
        return read_stored(self._version.folder, self.version, self._disk_cache, stored)

    def _record(self, episode: SupportsIndex | str) -> EpisodeRecord:
        if isinstance(episode, str):
            if episode not in self._positions:
                reasons = [failure["reason"] for failure in self._manifest.failures if failure["episode"] == episode]
                hint = f"It failed: {reasons[0]}" if reasons else f"Choose from: {some(self._positions)}."
                raise KeyError(f"{self.uri} has no episode {episode!r}. {hint}")
            episode = self._positions[episode]
        if not -len(self) <= (position := operator.index(episode)) < len(self):
            raise IndexError(f"{self.uri} has {len(self):,} episodes, so position {position} is out of range.")
        return to_records(self._table.slice(position % len(self), 1), self._manifest.fields)[0]

    def _by_field(self, names: Iterable[str], load: Callable[[str], T]) -> ByField[T]:
        cameras, fields = self.cameras, self._manifest.fields
        of_only_camera = (name for name in names if name in fields and fields[name].camera and len(cameras) == 1)
        bare = {name: name.removesuffix(f".{cameras[0]}") for name in of_only_camera}
        return ByField({name if bare.get(name) in fields else bare.get(name, name): name for name in names}, load)


def open(
    uri: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None, cache_size: int | str | None = None
) -> Cache:
    """Open `<store>/<name>`, optionally with `@v7` or `@tag`. The result stays on that version.

    Shard files are copied into `cache_dir` as they are needed, up to `cache_size`: bytes, or text such as "200GB".
    """
    version = Version.named(uri)
    is_wanted = cache_dir is not None or (cache_size is not None and is_remote(version.folder.uri))
    return Cache(version, DiskCache(cache_dir, cache_size) if is_wanted else None)


def origin_of(cache: Cache) -> tuple[Version, DiskCache | None]:
    """A cache's version and disk cache, for internal use. As attributes they would be public."""
    return cache._version, cache._disk_cache


def is_video(version: Version) -> bool:
    """Whether a latent step has seen other frames than its own."""
    recipe = version.manifest.recipe
    return not recipe.each_frame and bool(
        recipe.options.get("time_stride") or version.table["time_stride"][0].as_py() > 1
    )


def _as_arrays(statistics: Statistics, field: Field) -> dict[str, Any]:
    lists = statistics.model_dump(exclude={"count"}, exclude_none=True)
    arrays = {key: np.array(values, np.int64 if key == "nan" else np.float64) for key, values in lists.items()}
    return {key: array.reshape(field.shape[-1:]) for key, array in arrays.items()} | {"count": statistics.count}
