"""The read stage: open an episode, check its columns, and decode the frames that are to be encoded."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import Camera, Episode, EpisodeRef, FrameChunk
from latentmill.core.errors import EpisodeError, LeftOutError
from latentmill.core.hashing import Hasher, hash_bytes, hash_json, raw_bytes
from latentmill.core.machine import cores
from latentmill.core.metadata import matches, storable
from latentmill.core.uris import is_remote
from latentmill.pipeline.planning.jobs import options_of
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.background import in_background, in_turns
from latentmill.pipeline.worker.chunks import Chunk, Reading, in_step
from latentmill.pipeline.worker.memory import MemoryBudget
from latentmill.pipeline.worker.pixel_range import Pixels
from latentmill.pipeline.worker.reuse import Reusable
from latentmill.pipeline.worker.selection import common_length, frames_to_decode, select
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.readers.video_frames import VideoFrames
from latentmill.sources.registry import source_class
from latentmill.transforms.framing import Framed, each_framed, framed
from latentmill.validation.checks import checked_columns
from latentmill.validation.frozen_frames import FrozenFrames

HELD_BYTES = 128 * 2**20  # a longer episode that has to be hashed before it is encoded is read twice
_MOST_DECODER_THREADS = 4


class Reader:
    """Decodes each episode once, for all the datasets that need it. Several threads may each read an episode."""

    def __init__(self, plan: Plan, device_takes_yuv: Callable[[], bool], memory: MemoryBudget) -> None:
        self._plan, self._device_takes_yuv, self._memory = plan, device_takes_yuv, memory
        self._source = source_class(plan.format)(plan.job.source)
        self._reusable = {name: Reusable(dataset, plan.request.force) for name, dataset in plan.datasets.items()}
        self._encoder_columns = {name: options_of(spec).columns for name, spec in plan.job.datasets.items()}
        self._recipes = {name: dataset.recipe for name, dataset in plan.datasets.items()}
        self._where = plan.job.source.where or {}
        self._pixels = Pixels(plan.job.source, plan.format)
        self._opening = threading.Lock()
        # More decoders than cores evict each other's reference frames from the cache. Remote ones also wait for data.
        self._decoders = threading.Semaphore(cores() * (2 if is_remote(plan.job.source.path) else 1))

    def read(self, ref: EpisodeRef, episodes_at_once: int = 1) -> Iterator[Chunk | Reading]:
        reading = Reading(ref, [name for name, dataset in self._plan.datasets.items() if ref.id in dataset.to_read])
        try:
            with classifying_errors(ref):
                episode = self._open(reading, self._where)
            with closing(self._memory.reservation(len(reading.decoded), len(reading.cameras))) as reservation:
                for chunk in self._chunks_to_encode(reading, episode, episodes_at_once):
                    reservation.wait_for_room(chunk.frames[0].nbytes)
                    yield chunk
        except EpisodeError as error:
            reading.error = error
        yield reading

    def sample(self, ref: EpisodeRef, dataset: str, count: int, among_first: int) -> Framed:
        """`count` frames of a dataset's first camera, spread over the first frames, whatever `source.where` says."""
        recipe = self._recipes[dataset]
        with classifying_errors(ref):
            episode = self._open(reading := Reading(ref, [dataset]), where={})
            cameras = reading.selection_for(dataset).cameras[: None if recipe.tile else 1]
            wanted = np.unique(np.linspace(0, min(reading.source_frames, among_first) - 1, count).astype(int)).tolist()
            return framed(recipe, {camera: self._sample_camera(episode, camera, wanted) for camera in cameras})

    def first_frames(self, ref: EpisodeRef, dataset: str) -> list[Framed]:
        """One frame of each of a dataset's cameras."""
        with classifying_errors(ref):
            episode = self._open(reading := Reading(ref, [dataset]), self._where)
            chunks = {name: self._sample_camera(episode, name, [0]) for name in reading.selection_for(dataset).cameras}
        return list(each_framed(self._recipes[dataset], chunks).values())

    def close(self) -> None:
        self._source.close()

    def _sample_camera(self, episode: Episode, camera: str, wanted: Sequence[int]) -> FrameChunk:
        frames: list[np.ndarray] = []
        for chunk in self._select(episode, episode.cameras[camera], wanted, threads=1):
            frames += list(chunk.frames)
            if len(frames) == len(wanted):
                break
        return FrameChunk(np.stack(frames), chunk.yuv)

    def _open(self, reading: Reading, where: Mapping[str, Any]) -> Episode:
        if reading.ref.problem:
            raise EpisodeError(reading.ref.problem)
        with self._opening:
            episode = self._source.read(reading.ref)
        reading.metadata, unread_metadata = storable(episode.metadata)
        if not matches(reading.metadata, where):
            raise LeftOutError([key for key in where if key not in reading.metadata])
        for name in reading.datasets:
            try:
                reading.selections[name] = select(self._recipes[name], episode)
            except EpisodeError as error:
                reading.misfits[name] = error
        if not (selections := reading.selections.values()):
            return episode
        reading.cameras = [name for name in episode.cameras if any(name in each.cameras for each in selections)]
        reading.source_frames = common_length(episode, reading.cameras)
        # Without digests, the content is the hash of the decoded frames, and must not depend on other datasets.
        may_skip = _has_digests(episode) and all(self._recipes[name].has_own_timing for name in reading.selections)
        reading.decoded = frames_to_decode(selections, only_in_clips=may_skip)
        reading.columns = checked_columns(episode.columns, reading.source_frames, self._plan.alignment)
        reading.split, reading.unread = episode.split, {**episode.unread, **unread_metadata}
        if _has_digests(episode):
            digests = {name: dict.fromkeys(reading.selections, own.digest) for name, own in episode.cameras.items()}
            self._set_contents(reading, digests)
        return episode

    def _chunks_to_encode(self, reading: Reading, episode: Episode, episodes_at_once: int) -> Iterable[Chunk]:
        """No chunks, if every dataset already has latents for the same content."""
        if not reading.selections:
            return ()
        chunks = self._decode(reading, episode, episodes_at_once)
        if not any(self._reusable[name] or self._recipes[name].augment for name in reading.selections):
            return chunks  # nothing needs the content yet
        held = None if reading.contents else _hold(chunks)  # without digests, only the frames tell the content
        for name in reading.selections:
            if records := self._reusable[name].find(reading.ref.id, reading.contents[name]):
                reading.reused[name] = records
        if len(reading.reused) == len(reading.selections):
            return ()
        return held or self._decode(reading, episode, episodes_at_once)

    def _decode(self, reading: Reading, episode: Episode, episodes_at_once: int) -> Iterator[Chunk]:
        """Videos are decoded side by side. Other cameras may share an open file, and are read on one thread."""
        cameras, hashes = reading.cameras, dict[str, Mapping[str, object]]()
        at_once = len(cameras) if all(isinstance(episode.cameras[name], VideoFrames) for name in cameras) else 1
        # A decoder is most efficient on one thread, so it gets more only when cores would be idle.
        threads = max(1, min(cores() // (episodes_at_once * at_once), _MOST_DECODER_THREADS))

        def decode(camera: str) -> Generator[Chunk]:
            return self._decode_camera(reading, episode, camera, threads, hashes)

        with classifying_errors(reading.ref):
            if any(self._recipes[name].tile for name in reading.selections):
                yield from in_step(decode, cameras, has_own_threads=at_once > 1)
            elif at_once > 1:
                yield from in_background(decode, cameras, at_once, ahead=1)
            else:
                yield from (chunk for camera in cameras for chunk in decode(camera))
        if not _has_digests(episode):
            self._set_contents(reading, hashes)

    def _decode_camera(
        self, reading: Reading, episode: Episode, name: str, threads: int, hashes: dict[str, Mapping[str, object]]
    ) -> Generator[Chunk]:
        # A dataset's hash covers only its own frames. Datasets with the same frames share one.
        covered = {dataset: frozenset(each.frames) for dataset, each in reading.selections.items()}
        hashers = {frames: Hasher() for frames in covered.values()}
        watcher, first, start = FrozenFrames(), None, 0
        for chunk in in_turns(self._select(episode, episode.cameras[name], reading.decoded, threads), self._decoders):
            size = chunk.frames.shape[1:3]
            if (first := first or (size, chunk.yuv)) != (size, chunk.yuv):
                change = f"size, from {first[0]} to {size}" if first[1] == chunk.yuv else "their colour format"
                raise EpisodeError(f"{name}: its frames change {change}. Export the episode again.")
            for frames, hasher in () if _has_digests(episode) else hashers.items():
                is_own = [number in frames for number in reading.decoded[start : start + len(chunk.frames)]]
                if any(is_own):
                    hasher.update(raw_bytes(chunk.frames if all(is_own) else chunk.frames[is_own]))
            watcher.add(chunk)
            yield Chunk(reading, name, start, chunk.frames, chunk.yuv)
            start += len(chunk.frames)
        hashes[name] = {dataset: [first and first[0], hashers[own].hexdigest()] for dataset, own in covered.items()}
        if watcher.is_frozen or watcher.is_black:
            (reading.black if watcher.is_black else reading.frozen).add(name)

    def _select(self, episode: Episode, camera: Camera, wanted: Sequence[int], threads: int) -> Iterator[FrameChunk]:
        """RGB, or the decoder's planes if nothing on the host needs RGB."""
        spec = self._plan.job.source.pixels
        is_untouched = _has_digests(episode) and (spec.order, spec.flip) == ("rgb", "none")
        for chunk in camera.select(wanted, allow_yuv=is_untouched and self._device_takes_yuv()):
            yield chunk if chunk.yuv else FrameChunk(self._pixels.to_rgb(chunk.frames))

    def _set_contents(self, reading: Reading, hashes: Mapping[str, Mapping[str, object]]) -> None:
        """`hashes` has each camera's hash for each dataset."""
        for name, selection in reading.selections.items():
            if name not in reading.reused:
                own = {camera: hashes[camera][name] for camera in selection.cameras}
                columns = _hash_columns(reading.columns, self._encoder_columns[name])
                clips = [[list(clip.frames) for clip in selection.clips]] if self._recipes[name].has_own_timing else []
                reading.contents[name] = hash_json([own, columns, *clips])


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
