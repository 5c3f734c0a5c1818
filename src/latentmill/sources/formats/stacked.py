"""Episodes of equal length stacked on a first axis: `frames.npy` is (E, T + 1, ...), `actions.npy` is (E, T)."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import assemble, read_folder, wanted_files
from latentmill.sources.filetypes.arrays import Array, read_arrays
from latentmill.sources.limits import MAX_EPISODES
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree


class Stacked(Source):
    looks_for = "a frames.npy of (episodes, frames, height, width, channels)"

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._open: tuple[tuple[FileInfo, ...], dict[str, Array]] | None = None

    @staticmethod
    def recognises(tree: Tree) -> bool:
        frames = sorted(name for name in tree.files if posixpath.basename(name).lower() == "frames.npy")
        for name in frames[:3]:
            with suppress(EpisodeError):
                return len(read_arrays(tree.files[name], "frames", False)["frames"].shape) == 5
        return False

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        if tree.is_one_file:
            raise SourceError(f"{self.spec.path} is read together with the arrays beside it. Name its folder instead.")
        folders: dict[str, dict[str, FileInfo]] = defaultdict(dict)
        for name, info in sorted(tree.ending(".npy", ".npz").items()):
            folders[posixpath.dirname(name)][posixpath.basename(name)] = info
        for folder, files in folders.items():
            if "frames.npy" not in map(str.lower, files):
                continue
            used = tuple(wanted_files(files, self.spec).values())
            try:
                episodes, frames = self._content(used)["frames"].shape[:2]
            except EpisodeError as error:
                if not folder:
                    raise SourceError(str(error)) from None
                yield EpisodeRef(folder, used, problem=str(error))
                continue
            for index in range(episodes):
                yield EpisodeRef(posixpath.join(folder, str(index)), used, at=(index,), frames=frames)

    def read(self, ref: EpisodeRef) -> Episode:
        content = self._content(ref.files)
        episodes = len(content["frames"])
        own = {key: array[ref.at[0]] for key, array in content.items() if array.shape[:1] == (episodes,)}
        others = (key for key, array in content.items() if array.shape and key not in own)
        skipped = dict.fromkeys(others, "Its first axis is not the number of episodes.")
        return assemble(self.spec, own, posixpath.dirname(ref.files[0].uri), skipped=skipped)

    def close(self) -> None:
        self._open = None

    def _content(self, files: tuple[FileInfo, ...]) -> dict[str, Array]:
        if self._open is None or self._open[0] != files:
            content = read_folder({posixpath.basename(file.uri): file for file in files}, self.spec)
            folder, shape = posixpath.dirname(files[0].uri), content["frames"].shape
            if len(shape) < 4 or 0 in shape[1:] or shape[0] > MAX_EPISODES:
                raise EpisodeError(f"{folder}/frames.npy is {shape}, not a stack of episodes. Check `source.format`.")
            for key, array in content.items():
                if key.startswith(("action", "reward")) and array.shape[:1] != shape[:1]:
                    raise EpisodeError(f"{folder}: `{key}` is {array.shape} for {shape[0]} episodes. Write it again.")
            self._open = files, content
        return self._open[1]
