"""ALOHA and ACT: an HDF5 file for each episode, whose cameras hold pixels or a JPEG in each row."""

from collections.abc import Iterator

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, last_part
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Group, Hdf5Source
from latentmill.sources.tree import Tree, stem


class Aloha(Hdf5Source):
    looks_for = "ALOHA HDF5 files with `observations/images`"
    layout = "aloha"
    doubts = (
        "ALOHA's recorder swaps red and blue in JPEG rows, and some converters do not. Look at the frames in "
        "`latentmill report`, and set `source.pixels.order: bgr` if their colours are wrong.",
    )

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        return (EpisodeRef(stem(name), (file,)) for name, file in tree.named(*suffixes.HDF5).items())

    def read(self, ref: EpisodeRef) -> Episode:
        group = Hdf5Group(Hdf5File(ref.files[0]), depth=2)
        group.pictures = [key for key in group.arrays if key.startswith("observations/images") or key in group.pictures]
        cameras = {last_part(key): key for key in group.pictures if key.startswith("observations/images/")}
        chosen = group.choose(self.spec, Defaults(cameras, {"actions": "action"}), left_out=["compress_len"])
        return chosen.episode(group.frames, group.column, metadata=group.metadata())
