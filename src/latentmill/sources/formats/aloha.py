"""ALOHA and ACT: an HDF5 file for each episode, whose cameras hold pixels or a JPEG in each row."""

from collections.abc import Iterator

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, Selection, is_image, last_part
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.formats.hdf5_layout import layout_of
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem


class Aloha(Source):
    looks_for = "ALOHA HDF5 files with `observations/images`"
    doubts = (
        "ALOHA's recorder swaps red and blue in JPEG rows, and some converters do not. Look at the frames in "
        "`latentmill report`, and set `source.pixels.order: bgr` if their colours are wrong.",
    )

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return layout_of(tree) == "aloha"

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        return (EpisodeRef(stem(name), (file,)) for name, file in tree.named(*suffixes.HDF5).items())

    def read(self, ref: EpisodeRef) -> Episode:
        file = Hdf5File(ref.files[0])
        arrays, skipped = file.contents(depth=2)
        pictures = [key for key in arrays if key.startswith("observations/images") or is_image(arrays[key].shape)]
        defaults = Defaults(
            cameras={last_part(key): key for key in pictures if key.startswith("observations/images/")},
            actions={"actions": "action"},
            rewards=None,
            columns=[key for key in arrays if arrays[key].shape and key not in (*pictures, "compress_len")],
            pictures=pictures,
            skipped=skipped,
        )
        selection = Selection.of(self.spec, defaults, arrays, file.info.uri, EpisodeError)
        cameras = {name: file.frames(key) for name, key in selection.cameras.items()}
        return selection.episode(cameras, file.array, metadata=file.metadata())
