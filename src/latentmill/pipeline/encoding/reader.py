"""The read stage: open an episode, check its columns, and decode the frames that are to be encoded."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import Camera, Episode, EpisodeRef, FrameChunk, Yuv
from latentmill.core.errors import EpisodeError, LeftOutError
from latentmill.core.hashing import Hasher, hash_bytes, hash_json, raw_bytes
from latentmill.core.machine import cores
from latentmill.core.metadata import matches, storable
from latentmill.pipeline.encoding.background import in_background
from latentmill.pipeline.encoding.memory import MemoryBudget
from latentmill.pipeline.encoding.pixel_range import Pixels
from latentmill.pipeline.encoding.reuse import Reusable
from latentmill.pipeline.planning.jobs import options_of
from latentmill.pipeline.planning.plan import Plan
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.readers.video_frames import VideoFrames
from latentmill.sources.registry import source_class
from latentmill.store.records import EpisodeRecord
from latentmill.validation.checks import checked_columns
from latentmill.validation.frozen_frames import FrozenFrames

HELD_BYTES = 128 * 2**20  # a longer episode that has to be hashed before it is encoded is read twice
_MOST_DECODER_THREADS = 4


@dataclass(eq=False)
class Reading:
    """What is known of one episode. The reader yields it after the episode's last chunk."""

    ref: EpisodeRef
    datasets: list[str]  # that need it
    cameras: list[str] = field(default_factory=list)
    source_frames: int = 0
    frames: int = 0  # after `frame_stride`
    columns: dict[str, Column] = field(default_factory=dict)
    task: str | None = None
    split: str | None = None
    unread: Mapping[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # for each dataset, the hash of what its encoder reads
    reused: dict[str, list[EpisodeRecord]] = field(default_factory=dict)  # for the datasets that have its latents
    frozen: set[str] = field(default_factory=set)  # cameras
    black: set[str] = field(default_factory=set)
    error: EpisodeError | None = None


@dataclass(frozen=True)
class Chunk:
    """The next frames of one camera."""

    reading: Reading
    camera: str
    start: int  # the number of the first, among the frames that are encoded
    frames: np.ndarray  # RGB uint8 [n, H, W, 3], or YUV planes
    yuv: Yuv | None


class Reader:
    """Decodes each episode once, for all the datasets that need it. Several threads may each read an episode."""

    def __init__(self, plan: Plan, device_takes_yuv: Callable[[], bool], memory: MemoryBudget) -> None:
        self._plan, self._device_takes_yuv, self._memory = plan, device_takes_yuv, memory
        self._source = source_class(plan.format)(plan.job.source)
        self._reusable = {name: Reusable(dataset, plan.request.force) for name, dataset in plan.datasets.items()}
        self._encoder_columns = {name: options_of(spec).columns for name, spec in plan.job.datasets.items()}
        self._pixels = Pixels(plan.job.source, plan.format)
        self._opening = nullcontext() if self._source.reads_in_parallel else threading.Lock()

    def read(self, ref: EpisodeRef, episodes_at_once: int = 1) -> Iterator[Chunk | Reading]:
        reading = Reading(ref, [name for name, dataset in self._plan.datasets.items() if ref.id in dataset.to_read])
        try:
            with classifying_errors(ref):
                episode = self._open(reading)
            with closing(self._memory.reservation(reading.frames, len(reading.cameras))) as reservation:
                for chunk in self._chunks_to_encode(reading, episode, episodes_at_once):
                    reservation.wait_for_room(chunk.frames[0].nbytes)
                    yield chunk
        except EpisodeError as error:
            reading.error = error
        yield reading

    def sample(self, ref: EpisodeRef, count: int, among_first: int) -> FrameChunk:
        """`count` frames of the first camera, spread over the episode's first frames."""
        with classifying_errors(ref):
            episode = self._open(reading := Reading(ref, []))
            wanted = np.unique(np.linspace(0, min(reading.source_frames, among_first) - 1, count).astype(int)).tolist()
            frames: list[np.ndarray] = []
            for chunk in self._select(episode, episode.cameras[reading.cameras[0]], wanted, threads=1):
                frames += list(chunk.frames)
                if len(frames) == len(wanted):
                    break
        return FrameChunk(np.stack(frames), chunk.yuv)

    def close(self) -> None:
        self._source.close()

    def _open(self, reading: Reading) -> Episode:
        if reading.ref.problem:
            raise EpisodeError(reading.ref.problem)
        with self._opening:
            episode = self._source.read(reading.ref)
        reading.metadata, unread_metadata = storable(episode.metadata)
        where = self._plan.job.source.where or {}
        if reading.datasets and not matches(reading.metadata, where):  # a sample of frames may come from any episode
            raise LeftOutError([key for key in where if key not in reading.metadata])
        counts = {name: camera.count for name, camera in episode.cameras.items()}
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise EpisodeError(f"Its cameras differ in their frames: {lengths}. Choose with `source.cameras`.")
        reading.cameras, reading.source_frames = list(counts), next(iter(counts.values()))
        if not reading.source_frames:
            raise EpisodeError("It has no frames. List it under `source.exclude`.")
        reading.frames = self._plan.alignment.encoded_frames(reading.source_frames)
        reading.columns = checked_columns(episode.columns, reading.source_frames, self._plan.alignment)
        reading.task, reading.split, reading.unread = episode.task, episode.split, {**episode.unread, **unread_metadata}
        if _has_digests(episode):
            self._set_contents(reading, {name: camera.digest for name, camera in episode.cameras.items()})
        return episode

    def _chunks_to_encode(self, reading: Reading, episode: Episode, episodes_at_once: int) -> Iterable[Chunk]:
        """No chunks, if every dataset already has latents for the same content."""
        chunks = self._decode(reading, episode, episodes_at_once)
        if not any(self._reusable[name] for name in reading.datasets):
            return chunks
        held = None if reading.contents else _hold(chunks)  # without digests, only the frames tell the content
        for name in reading.datasets:
            if records := self._reusable[name].find(reading.ref.id, reading.contents[name]):
                reading.reused[name] = records
        if len(reading.reused) == len(reading.datasets):
            return ()
        return held or self._decode(reading, episode, episodes_at_once)

    def _decode(self, reading: Reading, episode: Episode, episodes_at_once: int) -> Iterator[Chunk]:
        """Videos are decoded side by side. Other cameras may share an open file, and are read in turn."""
        cameras, hashes = reading.cameras, dict[str, object]()
        at_once = len(cameras) if all(isinstance(each, VideoFrames) for each in episode.cameras.values()) else 1
        # A decoder is most efficient on one thread, so it gets more only when cores would be idle.
        threads = max(1, min(cores() // (episodes_at_once * at_once), _MOST_DECODER_THREADS))

        def decode(camera: str) -> Iterator[Chunk]:
            return self._decode_camera(reading, episode, camera, threads, hashes)

        with classifying_errors(reading.ref):
            if at_once > 1:
                yield from in_background(decode, cameras, at_once, ahead=1)
            else:
                yield from (chunk for camera in cameras for chunk in decode(camera))
        if not _has_digests(episode):
            self._set_contents(reading, hashes)

    def _decode_camera(
        self, reading: Reading, episode: Episode, name: str, threads: int, hashes: dict[str, object]
    ) -> Iterator[Chunk]:
        wanted = range(0, reading.source_frames, self._plan.alignment.frame_stride)
        hasher, watcher, first, start = Hasher(), FrozenFrames(), None, 0
        for chunk in self._select(episode, episode.cameras[name], wanted, threads):
            size = chunk.frames.shape[1:3]
            if (first := first or (size, chunk.yuv)) != (size, chunk.yuv):
                change = f"size, from {first[0]} to {size}" if first[1] == chunk.yuv else "their colour format"
                raise EpisodeError(f"{name}: its frames change {change}. Export the episode again.")
            if not _has_digests(episode):
                hasher.update(raw_bytes(chunk.frames))
            watcher.add(chunk)
            yield Chunk(reading, name, start, chunk.frames, chunk.yuv)
            start += len(chunk.frames)
        hashes[name] = [first and first[0], hasher.hexdigest()]
        if watcher.is_frozen or watcher.is_black:
            (reading.black if watcher.is_black else reading.frozen).add(name)

    def _select(self, episode: Episode, camera: Camera, wanted: Sequence[int], threads: int) -> Iterator[FrameChunk]:
        """RGB, or the decoder's planes if nothing on the host needs RGB."""
        spec = self._plan.job.source.pixels
        is_untouched = _has_digests(episode) and (spec.order, spec.flip) == ("rgb", "none")
        for chunk in camera.select(wanted, allow_yuv=is_untouched and self._device_takes_yuv(), threads=threads):
            yield chunk if chunk.yuv else FrameChunk(self._pixels.to_rgb(chunk.frames))

    def _set_contents(self, reading: Reading, hashes: Mapping[str, object]) -> None:
        for name in reading.datasets:
            if name not in reading.reused:
                columns = _hash_columns(reading.columns, self._encoder_columns[name])
                reading.contents[name] = hash_json([hashes, columns])


def _has_digests(episode: Episode) -> bool:
    return all(camera.digest for camera in episode.cameras.values())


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
