"""The read stage: open an episode, check its columns, and decode the frames that are to be encoded."""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import Allocate, Camera, Episode, EpisodeRef, FrameChunk
from latentmill.core.errors import EpisodeError, LeftOutError, MisfitError
from latentmill.core.hashing import Hasher, hash_bytes, hash_json, raw_bytes
from latentmill.core.metadata import matches, storable
from latentmill.core.parts import chosen_frames
from latentmill.core.recipe import Recipe
from latentmill.pipeline.planning.jobs import options_of
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Ask, Chunk, Feeds, Reading
from latentmill.pipeline.worker.memory import held_bytes
from latentmill.pipeline.worker.pixel_range import Pixels
from latentmill.pipeline.worker.selection import common_length, frames_to_decode, select
from latentmill.sources.action_shift import with_shifted_actions
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.registry import source_class
from latentmill.transforms.framing import Framed, each_framed, framed
from latentmill.transforms.pixel_steps import PixelSteps, run_on_host
from latentmill.validation.checks import checked_columns
from latentmill.validation.frozen_frames import FrozenFrames

HELD_BYTES = 128 * 2**20  # a longer episode that has to be hashed before it is encoded is read twice


class _Part(NamedTuple):
    """The next frames of one camera, at the source's size."""

    camera: str
    start: int
    chunk: FrameChunk


class Reader:
    """Decodes each episode once, for all the datasets that need it. It starts no thread or process."""

    def __init__(self, plan: Plan, may_reuse: Collection[str] = (), pixels: Pixels | None = None) -> None:
        """`may_reuse` are the datasets that may have latents for an episode's content already."""
        self._plan, self._source = plan, source_class(plan.format)(plan.job.source)
        self._encoder_columns = {name: options_of(spec).columns for name, spec in plan.job.datasets.items()}
        self._recipes = {name: dataset.recipe for name, dataset in plan.datasets.items()}
        self._hashed_first = {
            name for name, recipe in self._recipes.items() if name in may_reuse or recipe.augment or _draws(recipe)
        }
        self._where = plan.job.source.where or {}
        self._pixels = pixels or Pixels(plan.job.source, plan.format)

    def read(self, reading: Reading, ask: Ask, into: Allocate | None = None) -> Iterator[Chunk | None]:
        """Fill in the `reading`, and yield the frames of the datasets that `ask` names. An episode's fault ends it.

        None is a sign of life while the frames are only hashed.
        """
        try:
            with classifying_errors(reading.ref):
                episode = self._open(reading, self._where)
            if not reading.selections:
                return
            parts: Iterable[_Part] | None = None
            if not reading.contents and self._hashed_first & reading.selections.keys():
                # Only the frames tell the content.
                parts = yield from _hold(self._decode(reading, episode, reading.selections))
            if not (feeds := ask(reading)):
                return
            takes_yuv = all(feed.takes_yuv for feed in feeds.values())
            into = None if any(feed.preprocessing for feed in feeds.values()) else into
            datasets = {feed.dataset for feed in feeds.values()}
            yield from _chunks_for(feeds, reading, parts or self._decode(reading, episode, datasets, takes_yuv, into))
        except EpisodeError as error:
            reading.error = error

    def content(self, ref: EpisodeRef, dataset: str) -> str:
        """The hash of what the dataset's encoder reads. A video is not decoded for it."""
        with classifying_errors(ref):
            episode = self._open(reading := Reading(ref, [dataset]), self._where)
        reading.selection_for(dataset)
        for _ in () if reading.contents else self._decode(reading, episode, [dataset]):
            pass
        return reading.contents[dataset]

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

    def another(self) -> "Reader":
        """For another thread, since a source is used by only one."""
        return Reader(self._plan, pixels=self._pixels)

    def close(self) -> None:
        self._source.close()

    def _sample_camera(self, episode: Episode, camera: str, wanted: Sequence[int]) -> FrameChunk:
        frames: list[np.ndarray] = []
        for chunk in self._select(episode, episode.cameras[camera], wanted):
            frames += list(chunk.frames)
            if len(frames) == len(wanted):
                break
        return FrameChunk(np.stack(frames))

    def _open(self, reading: Reading, where: Mapping[str, Any]) -> Episode:
        if reading.ref.problem:
            raise EpisodeError(reading.ref.problem)
        episode = self._source.read_annotated(reading.ref)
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
        columns = checked_columns(episode.columns, reading.source_frames, self._plan.alignment)
        reading.columns = with_shifted_actions(columns, reading.source_frames, reading.metadata, self._plan.job.source)
        reading.split, reading.unread = episode.split, {**episode.unread, **unread_metadata}
        for name in reading.selections if _has_digests(episode) else ():
            self._set_content(reading, episode, name, {camera: own.digest for camera, own in episode.cameras.items()})
        # Without digests, the content is the hash of the decoded frames, and must not depend on other datasets.
        may_skip = _has_digests(episode) and all(self._recipes[name].has_own_timing for name in reading.selections)
        reading.decoded = frames_to_decode(selections, only_in_clips=may_skip)
        return episode

    def _decode(
        self,
        reading: Reading,
        episode: Episode,
        datasets: Collection[str],
        allow_yuv: bool = False,
        into: Allocate | None = None,
    ) -> Iterator[_Part]:
        """One camera after another, or all in step for `tile`. Without digests, this also hashes the content."""
        hashes: dict[str, dict[str, object]] = {} if _has_digests(episode) else {name: {} for name in datasets}
        cameras = [
            _watched(
                reading, name, self._select(episode, episode.cameras[name], reading.decoded, allow_yuv, into), hashes
            )
            for name in reading.cameras
        ]
        with classifying_errors(reading.ref):
            if any(self._recipes[name].tile for name in datasets):
                yield from _in_step(cameras)
            else:
                yield from (part for parts in cameras for part in parts)
        for name, own in hashes.items():
            self._set_content(reading, episode, name, own)

    def _select(
        self,
        episode: Episode,
        camera: Camera,
        wanted: Sequence[int],
        allow_yuv: bool = False,
        into: Allocate | None = None,
    ) -> Iterator[FrameChunk]:
        """RGB, or the decoder's planes if nothing on the host needs RGB."""
        spec = self._plan.job.source.pixels
        is_untouched = _has_digests(episode) and (spec.order, spec.flip) == ("rgb", "none")
        for chunk in camera.select(wanted, allow_yuv=allow_yuv and is_untouched, into=into):
            yield chunk if chunk.yuv else FrameChunk(self._pixels.to_rgb(chunk.frames))

    def _set_content(self, reading: Reading, episode: Episode, name: str, hashes: Mapping[str, object]) -> None:
        """`hashes` has one for each camera. Drawn clips follow from the content, and so are no part of it."""
        recipe = self._recipes[name]
        selection = select(recipe, episode) if _draws(recipe) else reading.selections[name]
        own = {camera: hashes[camera] for camera in selection.cameras}
        columns = _hash_columns(reading.columns, self._encoder_columns[name])
        clips = [[list(clip.frames) for clip in selection.clips]] if recipe.has_own_timing else []
        reading.contents[name] = hash_json([own, columns, *clips])
        if _draws(recipe):
            reading.selections[name] = select(recipe, episode, reading.contents[name])


def _draws(recipe: Recipe) -> bool:
    return bool(recipe.clip and recipe.clip.starts)


def _watched(
    reading: Reading, camera: str, chunks: Iterator[FrameChunk], hashes: Mapping[str, dict[str, object]]
) -> Iterator[_Part]:
    """Notice a camera that is frozen or changes its size, and add its hash to each dataset's `hashes`."""
    # A dataset's hash covers only its own frames. Datasets with the same frames share one.
    covered = {dataset: frozenset(reading.selections[dataset].frames) for dataset in hashes}
    hashers = {frames: Hasher() for frames in covered.values()}
    watcher, first, start = FrozenFrames(), None, 0
    for chunk in chunks:
        size = chunk.frames.shape[1:3]
        if (first := first or (size, chunk.yuv)) != (size, chunk.yuv):
            change = f"size, from {first[0]} to {size}" if first[1] == chunk.yuv else "their colour format"
            raise EpisodeError(f"{camera}: its frames change {change}. Export the episode again.")
        for frames, hasher in hashers.items():
            is_own = [number in frames for number in reading.decoded[start : start + len(chunk.frames)]]
            if any(is_own):
                hasher.update(raw_bytes(chunk.frames if all(is_own) else chunk.frames[is_own]))
        watcher.add(chunk)
        yield _Part(camera, start, chunk)
        start += len(chunk.frames)
    for dataset, own in covered.items():
        hashes[dataset][camera] = [first and first[0], hashers[own].hexdigest()]
    if watcher.is_frozen or watcher.is_black:
        (reading.black if watcher.is_black else reading.frozen).add(camera)


def _in_step(cameras: Sequence[Iterator[_Part]]) -> Iterator[_Part]:
    """Always the next frames of the camera that is furthest behind, so that tiling holds back only a chunk of each."""
    positions = dict.fromkeys(cameras, 0)
    while positions:
        behind = min(positions, key=positions.__getitem__)
        if part := next(behind, None):
            positions[behind] += len(part.chunk.frames)
            yield part
        else:
            del positions[behind]


def _chunks_for(feeds: Feeds, reading: Reading, parts: Iterable[_Part]) -> Iterator[Chunk]:
    """Resize the frames for the models that want that. Datasets that resize alike, or not at all, share a chunk."""
    held_frames = int(min(len(reading.decoded), max(feed.held_frames for feed in feeds.values())))
    wanted = {
        key: {frame for clip in reading.selections[feed.dataset].clips for frame in chosen_frames(clip.frames, chosen)}
        for key, feed in feeds.items()
        if (chosen := feed.frames)
    }
    for camera, start, (frames, yuv) in parts:
        groups: dict[PixelSteps, list[str]] = defaultdict(list)
        for key, feed in feeds.items():
            if key in wanted and wanted[key].isdisjoint(reading.decoded[start : start + len(frames)]):
                continue
            cameras = feed.cameras or reading.selections[feed.dataset].cameras
            if camera in cameras and feed.dataset not in reading.misfits:
                groups[feed.preprocessing.sizing(camera) if feed.preprocessing else ()].append(key)
        for steps, names in groups.items():
            try:
                own = run_on_host(steps, frames)
            except MisfitError as error:
                reading.misfits |= {feeds[key].dataset: error for key in names}
                continue
            held = held_bytes(held_frames, own[0].nbytes, len(reading.cameras))
            yield Chunk(reading, tuple(names), camera, start, own, yuv, held)


def _has_digests(episode: Episode) -> bool:
    return all(camera.digest for camera in episode.cameras.values())


def _hold(parts: Iterator[_Part]) -> Generator[None, None, list[_Part] | None]:
    """Read to the end, and return the parts if they are few enough to keep."""
    held, size = [], 0
    for part in parts:
        size += part.chunk.frames.nbytes
        if size <= HELD_BYTES:
            held.append(part)
        yield
    return held if size <= HELD_BYTES else None


def _hash_columns(columns: Mapping[str, Column], names: Iterable[str]) -> list[object]:
    read = (columns[name] for name in names if name in columns)
    return [[c.first_row, c.values.dtype.str, c.values.shape, hash_bytes(c.values)] for c in read]
