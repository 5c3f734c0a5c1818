"""Replay buffers in `.npz` files: the episodes of dreamerv3-torch and DrQ-v2, and the linked chunks of dreamerv3."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from latentmill.core.episode import Camera, Episode, EpisodeRef, Frames
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import assemble
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes.arrays import Array, load, read_arrays
from latentmill.sources.instructions import task_in
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_EPISODE = re.compile(r"(.*/)?\d{8}T\w+-\w+-\d+\.npz")
_CHUNK = re.compile(r"(.*/)?\d{8}T\w+-(?P<own>\w+)-(?P<next>\w+)-(?P<length>\d+)\.npz")
_AGENT_STATE = "It is the agent's own state. Name it in `source.columns` to carry it."


class DreamerEpisodes(Source):
    looks_for = "Dreamer episodes named <time>-<id>-<length>.npz"
    alignment = "arriving"  # row 0 is the reset, with an action of zeros

    @staticmethod
    def recognises(tree: Tree) -> bool:
        names = sorted(tree.ending(".npz"))
        if any(map(_EPISODE.fullmatch, names)):
            return True
        for name in () if DreamerChunks.recognises(tree) else names[:3]:  # recognise renamed files by their keys
            with suppress(EpisodeError):
                return {"image", "action", "discount"} <= read_arrays(tree.files[name], "", False).keys()
        return False

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        for name, file in tree.ending(".npz").items():
            length = int(stem(name).rpartition("-")[2]) if _EPISODE.fullmatch(name) else None
            yield EpisodeRef(stem(name), (file,), frames=length or None)

    def read(self, ref: EpisodeRef) -> Episode:
        return assemble(self.spec, read_arrays(ref.files[0], "", self.spec.trust_pickle), ref.files[0].uri)


class DrqEpisodes(DreamerEpisodes):
    """DrQ-v2 and ExORL use other keys than Dreamer, but also start with the reset and an action of zeros."""

    looks_for = "DrQ-v2 episodes in .npz files"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        names = sorted(tree.ending(".npz"))
        for name in () if any(map(_EPISODE.fullmatch, names)) or DreamerChunks.recognises(tree) else names[:3]:
            with suppress(EpisodeError):
                content = read_arrays(tree.files[name], "", False)
                if "image" in content or not {"observation", "action", "reward", "discount"} <= content.keys():
                    return False
                has_frames = any(len(array.shape) == 4 for array in content.values())
                return has_frames and not np.atleast_1d(load(content["action"]))[:1].any()
        return False


class DreamerChunks(Source):
    looks_for = "Dreamer replay chunks named <time>-<id>-<next id>-<length>.npz"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(map(_CHUNK.fullmatch, tree.ending(".npz")))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        self.known_files.update(filter(_CHUNK.fullmatch, tree.files))  # including earlier, shorter saves of a chunk
        for names in _chains(tree):
            yield FileGroup(tuple(tree.files[name] for name in names), partial(self._refs, tree, names))

    def _refs(self, tree: Tree, names: list[str]) -> Iterator[EpisodeRef]:
        """An episode is named after the chunk and row where it starts. A chain may start or stop inside one."""
        episode: EpisodeRef | None = None
        for name in names:
            file = tree.files[name]
            try:
                is_first = load(self._content(file)["is_first"])
            except EpisodeError as error:
                yield from filter(None, [episode, EpisodeRef(stem(name), (file,), problem=str(error))])
                episode = None
                continue
            for start, stop in pairwise(sorted({0, *np.flatnonzero(is_first).tolist(), len(is_first)})):
                if episode and not is_first[start]:
                    episode = replace(episode, files=(*episode.files, file), frames=(episode.frames or 0) + stop)
                    continue
                yield from filter(None, [episode])
                episode = EpisodeRef(f"{name.rsplit('-', 2)[0]}/{start}", (file,), (start,), stop - start)
        yield from filter(None, [episode])

    def read(self, ref: EpisodeRef) -> Episode:
        parts, (start,), left = [], ref.at, ref.frames or 0
        for file in ref.files:
            content = self._content(file)
            # Keys with a slash hold the agent's own state.
            skipped = {key: _AGENT_STATE for key in content if "/" in key and key not in (self.spec.columns or ())}
            own = {key: array[start : start + left] for key, array in content.items() if key not in skipped}
            parts.append(assemble(self.spec, own, file.uri, skipped=skipped))
            start, left = 0, left - len(own["is_first"])
        cameras = {name: _joined([part.cameras[name] for part in parts]) for name in parts[0].cameras}
        columns = {key: np.concatenate([part.columns[key] for part in parts]) for key in parts[0].columns}
        return Episode(cameras, columns, task_in(columns, columns.__getitem__, {}), unread=parts[0].unread)

    def _content(self, file: FileInfo) -> dict[str, Array]:
        content = read_arrays(file, "", self.spec.trust_pickle)
        if "is_first" not in content:
            raise EpisodeError(
                f"{file.uri} has no `is_first`, so its episodes cannot be told apart. Move it elsewhere."
            )
        return {key: array for key, array in content.items() if array.shape}


def _chains(tree: Tree) -> Iterator[list[str]]:
    """Follow the links between chunks. If a chunk was saved several times as it grew, the longest save is used."""
    matches = sorted(filter(None, map(_CHUNK.fullmatch, tree.ending(".npz"))), key=lambda match: int(match["length"]))
    chunks = {(posixpath.dirname(match.string), match["own"]): match for match in matches}
    successors = {(folder, match["next"]) for (folder, _), match in chunks.items()}
    for folder, link in sorted(chunks, key=lambda key: (key in successors, key)):
        names = []
        while match := chunks.pop((folder, link), None):
            names.append(match.string)
            link = match["next"]
        yield names


def _joined(parts: list[Camera]) -> Frames:
    def chunks() -> Iterator[np.ndarray]:
        return (chunk.frames for part in parts for chunk in part.select(range(part.count)))

    return Frames(sum(part.count for part in parts), chunks)
