"""NavDreams archives: `*images_labels.npz`, each with several episodes that end where `dones` is true."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import assemble
from latentmill.sources.filetypes.arrays import Array, load, read_arrays
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, numbered

_ENDING = "images_labels.npz"


class NavDreams(Source):
    looks_for = f"archives named *{_ENDING}"
    has_independent_files = True
    alignment = "arriving"  # a frame is recorded after its action

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._open: tuple[FileInfo, dict[str, np.ndarray]] | None = None

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(_ENDING))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        return tree.parts(tree.named(_ENDING), self._refs)

    def read(self, ref: EpisodeRef) -> Episode:
        info, (start, length) = ref.files[0], ref.at
        if self._open is None or self._open[0] != info:
            # A compressed array can only be read from its start, so it is loaded once for all its episodes.
            self._open = info, {key: load(array) for key, array in self._content(info).items() if array.shape}
        own = {key: values[start : start + length] for key, values in self._open[1].items()}
        return assemble(self.spec, own, info.uri, also_carried=("labels", "depths"))

    def close(self) -> None:
        self._open = None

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

    def _refs(self, info: FileInfo) -> list[EpisodeRef]:
        dones = load(self._content(info)["dones"])
        # The last episode ends with the file, even if its `dones` is false.
        ends = sorted({0, *(np.flatnonzero(dones) + 1).tolist(), len(dones)})
        return numbered(info, ((start, stop - start) for start, stop in pairwise(ends)))
