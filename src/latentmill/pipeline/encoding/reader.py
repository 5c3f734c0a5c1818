"""Reading episodes ahead of the model: decoded once for all datasets, hashed, and their columns checked."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import Hasher, hash_bytes, hash_json, raw_bytes
from latentmill.pipeline.encoding.pixel_range import Pixels
from latentmill.pipeline.encoding.reuse import Reusable
from latentmill.pipeline.planning.jobs import options_of
from latentmill.pipeline.planning.plan import Plan
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.registry import source_class
from latentmill.store.records import EpisodeRecord
from latentmill.validation.frozen_frames import FrozenFrames
from latentmill.validation.schemas import checked_columns

HELD_BYTES = 128 * 2**20  # a longer episode that has to be hashed before it is encoded is read twice


@dataclass
class Reading:
    """One episode as it is read. It follows its last chunk down the feed."""

    ref: EpisodeRef
    datasets: list[str]  # that need it
    source_frames: int = 0
    frames: int = 0  # after `frame_stride`
    columns: dict[str, Column] = field(default_factory=dict)
    task: str | None = None
    split: str | None = None
    contents: dict[str, str] = field(default_factory=dict)  # for each dataset, the hash of what its encoder reads
    reused: dict[str, list[EpisodeRecord]] = field(default_factory=dict)
    stillness: dict[str, FrozenFrames] = field(default_factory=dict)  # of each camera
    error: EpisodeError | None = None


@dataclass(frozen=True)
class Chunk:
    reading: Reading
    camera: str
    start: int
    frames: np.ndarray  # RGB uint8 [n, H, W, 3]


class Feed:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._source = source_class(plan.format)(plan.job.source)
        self._reusable = {name: Reusable(dataset, plan.request.force) for name, dataset in plan.datasets.items()}
        self._encoder_columns = {name: options_of(spec).columns for name, spec in plan.job.datasets.items()}
        self._pixels = Pixels(plan.job.source, plan.format)
        self._opening = nullcontext() if self._source.reads_in_parallel else threading.Lock()

    def read(self, ref: EpisodeRef) -> Iterator[Chunk | Reading]:
        """Several threads may each read an episode."""
        reading = Reading(ref, [name for name, dataset in self._plan.datasets.items() if ref.id in dataset.to_read])
        try:
            yield from self._read(reading)
        except EpisodeError as error:
            reading.error = error
        yield reading

    def close(self) -> None:
        self._source.close()

    def _read(self, reading: Reading) -> Iterator[Chunk]:
        with classifying_errors(reading.ref):
            episode = self._open(reading)
        chunks = self._chunks(reading, episode)
        if any(self._reusable[name] for name in reading.datasets):
            held = None if reading.contents else _hold(chunks)
            for name in reading.datasets:
                if rows := self._reusable[name].find(reading.ref.id, reading.contents[name]):
                    reading.reused[name] = rows
            if len(reading.reused) == len(reading.datasets):
                return
            chunks = iter(held) if held else self._chunks(reading, episode)
        yield from chunks

    def _open(self, reading: Reading) -> Episode:
        if reading.ref.problem:
            raise EpisodeError(reading.ref.problem)
        with self._opening:
            episode = self._source.read(reading.ref)
        counts = {camera: frames.count for camera, frames in episode.cameras.items()}
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"{camera} has {count}" for camera, count in counts.items())
            raise EpisodeError(f"Its cameras differ in their frames: {lengths}. Choose with `source.cameras`.")
        reading.source_frames = next(iter(counts.values()))
        if not reading.source_frames:
            raise EpisodeError("It has no frames. List it under `source.exclude`.")
        reading.frames = self._plan.alignment.encoded_frames(reading.source_frames)
        reading.columns = checked_columns(episode.columns, reading.source_frames, self._plan.alignment)
        reading.task, reading.split = episode.task, episode.split
        digests = {camera: frames.digest for camera, frames in episode.cameras.items()}
        if all(digests.values()):
            self._set_contents(reading, digests)
        return episode

    def _chunks(self, reading: Reading, episode: Episode) -> Iterator[Chunk]:
        """The frames to encode. Once they are through, `reading.contents` has their hash."""
        stride = self._plan.alignment.frame_stride
        hashes, has_digests = {}, all(frames.digest for frames in episode.cameras.values())
        with classifying_errors(reading.ref):
            for camera, frames in episode.cameras.items():
                hasher, size, seen = Hasher(), None, 0
                reading.stillness[camera] = stillness = FrozenFrames()
                for kept, _ in frames.select(range(0, frames.count, stride)):
                    rgb = self._pixels.to_rgb(kept)
                    if (size := size or rgb.shape[1:3]) != rgb.shape[1:3]:
                        raise EpisodeError(f"{camera}: its frames change size, from {size} to {rgb.shape[1:3]}.")
                    hasher.update(b"" if has_digests else raw_bytes(rgb))
                    stillness.add(rgb)
                    yield Chunk(reading, camera, seen, rgb)
                    seen += len(rgb)
                hashes[camera] = [size, hasher.hexdigest()]
        if not has_digests:
            self._set_contents(reading, hashes)

    def _set_contents(self, reading: Reading, hashes: Mapping[str, object]) -> None:
        for name in reading.datasets:
            if name not in reading.reused:
                reading.contents[name] = hash_json(
                    [hashes, _hash_columns(reading.columns, self._encoder_columns[name])]
                )


def sample_frames(plan: Plan, refs: Sequence[EpisodeRef], most: int = 32) -> np.ndarray | None:
    """A few real frames of one size, from episodes far apart, so that they vary as the data does."""
    samples: list[np.ndarray] = []
    pixels = Pixels(plan.job.source, plan.format)
    with closing(source_class(plan.format)(plan.job.source)) as source:
        for ref in refs[:: max(1, len(refs) // 4)][:4]:
            with suppress(EpisodeError), classifying_errors(ref):  # the feed will report it
                camera = next(iter(source.read(ref).cameras.values()))
                chunk = next(camera.select(range(camera.count))).frames
                samples.append(pixels.to_rgb(chunk[:: max(1, 4 * len(chunk) // most)][: most // 4]))
    return np.concatenate([s for s in samples if s.shape[1:] == samples[0].shape[1:]]) if samples else None


def _hold(chunks: Iterator[Chunk]) -> list[Chunk] | None:
    """Read to the end, and return the chunks if they are few enough to keep."""
    held, size = [], 0
    for chunk in chunks:
        size += chunk.frames.nbytes
        if size <= HELD_BYTES:
            held.append(chunk)
    return held if size <= HELD_BYTES else None


def _hash_columns(columns: Mapping[str, Column], names: Iterable[str]) -> list[object]:
    read = (columns[name] for name in names if name in columns)
    return [[c.first_row, c.values.dtype.str, c.values.shape, hash_bytes(c.values)] for c in read]
