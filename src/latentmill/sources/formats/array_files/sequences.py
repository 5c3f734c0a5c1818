"""Formats that store a sequence of episodes in NumPy files: stacked, in numbered shards, or end to end."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import assemble, read_folder, wanted_files
from latentmill.sources.file_groups import FileGroup, named_group
from latentmill.sources.filetypes.arrays import Array, load, read_arrays
from latentmill.sources.limits import MAX_EPISODES
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, by_folder, stem

_SHARD = re.compile(r"(?P<key>.+)_(?P<number>[0-9]+)\.npy", re.IGNORECASE)
_NAVDREAMS = "images_labels.npz"


class Stacked(Source):
    """Episodes of equal length on a first axis: `frames.npy` is (E, T + 1, ...), and `actions.npy` is (E, T)."""

    looks_for = "a frames.npy of (episodes, frames, height, width, channels)"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        frames = sorted(name for name in tree.files if posixpath.basename(name).lower() == "frames.npy")
        for name in frames[:3]:
            with suppress(EpisodeError):
                return len(read_arrays(tree.files[name], "frames", False)["frames"].shape) == 5
        return False

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        if tree.is_one_file:
            raise SourceError(f"{self.spec.path} is read together with the arrays beside it. Name its folder instead.")
        for folder, files in by_folder(tree.ending(".npy", ".npz")).items():
            if "frames.npy" in map(str.lower, files):
                used = tuple(wanted_files(files, self.spec).values())
                yield named_group(folder, used, partial(self._refs, used))

    def read(self, ref: EpisodeRef) -> Episode:
        content = self._kept_open(ref.files, self._content)
        episodes = len(content["frames"])
        own = {key: array[ref.at[0]] for key, array in content.items() if array.shape[:1] == (episodes,)}
        others = (key for key, array in content.items() if array.shape and key not in own)
        skipped = dict.fromkeys(others, "Its first axis is not the number of episodes.")
        return assemble(self.spec, own, posixpath.dirname(ref.files[0].uri), skipped=skipped)

    def _refs(self, files: tuple[FileInfo, ...]) -> list[EpisodeRef]:
        episodes, frames = self._content(files)["frames"].shape[:2]
        return [EpisodeRef(str(index), files, (index,), frames) for index in range(episodes)]

    def _content(self, files: tuple[FileInfo, ...]) -> dict[str, Array]:
        content = read_folder({posixpath.basename(file.uri): file for file in files}, self.spec)
        folder, shape = posixpath.dirname(files[0].uri), content["frames"].shape
        if len(shape) < 4 or 0 in shape[1:] or shape[0] > MAX_EPISODES:
            raise EpisodeError(f"{folder}/frames.npy is {shape}, not a stack of episodes. Check `source.format`.")
        for key, array in content.items():
            if key.startswith(("action", "reward")) and array.shape[:1] != shape[:1]:
                raise EpisodeError(f"{folder}: `{key}` is {array.shape} for {shape[0]} episodes. Write it again.")
        return content


class Numbered(Source):
    """Numbered shards of one stream: `frames_N.npy` with `actions_N.npy`. Each shard is an episode."""

    looks_for = "shards named frames_N.npy"
    alignment = "arriving"  # action t is the prompt for frame t

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(re.search(r"(^|/)frames_[0-9]+\.npy$", name.lower()) for name in tree.files)

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        # Pair the files by number. If they were paired by position, one lost file would shift all later ones.
        shards: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        for name in sorted(tree.files):
            if match := _SHARD.fullmatch(posixpath.basename(name)):
                shard = shards[posixpath.dirname(name), int(match["number"])]
                if (other := shard.setdefault(_plain_name(name), name)) != name:
                    raise SourceError(f"{self.spec.path}: {other} and {name} have the same number. Remove one.")
        ids = {
            (folder, number): stem(shard.get("frames.npy", posixpath.join(folder, f"frames_{number}.npy")))
            for (folder, number), shard in shards.items()
        }
        with_actions = {key[0] for key, own in shards.items() if "actions.npy" in own and self._includes(ids[key])}
        for (folder, number), shard in shards.items():
            files = wanted_files({plain: tree.files[name] for plain, name in shard.items()}, self.spec)
            needed = ["frames", *(["actions"] if folder in with_actions and self.spec.actions is None else [])]
            absent = [f"{key}_{number}.npy" for key in needed if f"{key}.npy" not in files]
            if len(absent) < len(needed):
                first = next(iter(files.values())).uri
                problem = f"{first} has no {absent[0]} beside it. Restore that file." if absent else None
                yield EpisodeRef(
                    ids[folder, number], tuple(files.values()), problem=problem, files_missing=bool(absent)
                )

    def read(self, ref: EpisodeRef) -> Episode:
        files: dict[str, FileInfo] = {_plain_name(file.uri): file for file in ref.files}
        return assemble(self.spec, read_folder(files, self.spec), files["frames.npy"].uri)


def _plain_name(path: str) -> str:
    return _SHARD.sub(r"\g<key>.npy", posixpath.basename(path)).lower()


class NavDreams(Source):
    """Archives with several episodes, each of which ends where `dones` is true."""

    looks_for = f"archives named *{_NAVDREAMS}"
    alignment = "arriving"  # a frame is recorded after its action

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(_NAVDREAMS))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        return tree.groups(tree.named(_NAVDREAMS), self._refs)

    def read(self, ref: EpisodeRef) -> Episode:
        info, (start, length) = ref.files[0], ref.at
        own = {key: values[start : start + length] for key, values in self._kept_open(info, self._loaded).items()}
        return assemble(self.spec, own, info.uri, also_carried=("labels", "depths"))

    def _loaded(self, info: FileInfo) -> dict[str, np.ndarray]:
        """A compressed array can only be read from its start, so it is loaded once for all its episodes."""
        return {key: load(array) for key, array in self._content(info).items() if array.shape}

    def _content(self, info: FileInfo) -> dict[str, Array]:
        content = read_arrays(info, "", self.spec.trust_pickle)
        for key in ("images", "dones"):
            if key not in content or not content[key].shape:
                raise EpisodeError(f"{info.uri} has no array `{key}`. Record it again.")
        frames = len(content["images"])
        for key, array in content.items():
            if array.shape and len(array) != frames:
                raise EpisodeError(f"{info.uri}: `{key}` has {len(array)} rows for {frames} frames. Record it again.")
        return content

    def _refs(self, info: FileInfo) -> Iterator[EpisodeRef]:
        dones = load(self._content(info)["dones"])
        # The last episode ends with the file, even if its `dones` is false.
        ends = sorted({0, *(np.flatnonzero(dones) + 1).tolist(), len(dones)})
        for index, (start, stop) in enumerate(pairwise(ends)):
            yield EpisodeRef(str(index), (info,), (start, stop - start), stop - start)
