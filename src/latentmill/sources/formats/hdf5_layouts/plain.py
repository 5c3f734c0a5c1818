"""An HDF5 file for each episode, whose arrays have the usual names: `frames`, `actions` and so on."""

from collections.abc import Iterator

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.sources import suffixes
from latentmill.sources.assemble import FRAME_NAMES
from latentmill.sources.columns import REWARDS, Defaults, below, usual_actions
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Group, Hdf5Source
from latentmill.sources.source import Evidence
from latentmill.sources.tree import Tree, stem


class PlainHdf5(Hdf5Source):
    looks_for = "an HDF5 file with `frames` for each episode"
    layout = "plain"

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        # The name is too common to win over another format, and beside videos the file may be a side file.
        is_alone = super().evidence_in(tree) and not tree.ending(*suffixes.VIDEOS)
        return Evidence.UNKNOWN_HDF5 if is_alone else Evidence.NONE

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        return (EpisodeRef(stem(name), (file,)) for name, file in tree.named(*suffixes.HDF5).items())

    def read(self, ref: EpisodeRef) -> Episode:
        group = Hdf5Group(Hdf5File(ref.files[0]), depth=2)
        cameras = {key: key for key in below(group.pictures, FRAME_NAMES)}
        rewards = below(group.arrays, REWARDS)
        defaults = Defaults(cameras, usual_actions(group.arrays), rewards[0] if len(rewards) == 1 else None)
        return group.choose(self.spec, defaults).episode(group.frames, group.column, metadata=group.metadata())
