"""NavDreams archives: `*images_labels.npz`, each with several episodes that end where `dones` is true."""

from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

import numpy as np

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.job import Direction, SourceSpec
from latentmill.core.storage import FileInfo
from latentmill.sources.arrays import Array, load, read_arrays
from latentmill.sources.assemble import assemble
from latentmill.sources.source import Tree

_ENDING = "images_labels.npz"


class NavDreams:
    looks_for: ClassVar[str] = f"archives named *{_ENDING}"
    alignment: ClassVar[Direction] = "arriving"  # a frame is recorded after its action

    def __init__(self, spec: SourceSpec) -> None:
        self._spec = spec
        self._open: tuple[FileInfo, dict[str, np.ndarray]] | None = None

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(_ENDING))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        return tree.parts(tree.files if tree.is_one_file else tree.ending(_ENDING), self._spans)

    def read(self, ref: EpisodeRef) -> Episode:
        info, (start, length) = ref.files[0], ref.at
        if self._open is None or self._open[0] != info:
            # A compressed array cannot be entered in the middle, so it is read once for all its episodes.
            self._open = info, {key: load(array) for key, array in self._content(info).items() if array.shape}
        own = {key: values[start : start + length] for key, values in self._open[1].items()}
        return assemble(self._spec, own, info.uri, also_carried=("labels", "depths"))

    def close(self) -> None:
        self._open = None

    def _content(self, info: FileInfo) -> dict[str, Array]:
        content = read_arrays(info, "", self._spec.trust_pickle)
        for key in ("images", "dones"):
            if key not in content or not content[key].shape:
                raise EpisodeError(f"{info.uri} has no array `{key}`. Record it again.")
        frames = len(content["images"])
        for key, array in content.items():
            if array.shape and len(array) != frames:
                raise EpisodeError(f"{info.uri}: `{key}` has {len(array)} rows for {frames} frames. Record it again.")
        return content

    def _spans(self, info: FileInfo) -> list[tuple[int, int]]:
        dones = load(self._content(info)["dones"])
        # The file's end closes an episode too, whatever the flag says.
        ends = sorted({0, *(np.flatnonzero(dones) + 1).tolist(), len(dones)})
        return [(start, stop - start) for start, stop in pairwise(ends)]
