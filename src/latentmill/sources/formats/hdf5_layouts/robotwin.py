"""RoboTwin 2.0, and its later XPolicyLab layout: an HDF5 file for each episode, with a JPEG in each row."""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.specs import Direction
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, usual_actions
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.filetypes.images import EncodedPictures
from latentmill.sources.filetypes.tables import read_json
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Group, Hdf5Source
from latentmill.sources.tree import Tree, stem

# Previews of the head camera, and what the collector needs to replay an episode.
_NOT_DATA = re.compile(r"(.*/)?(video/episode[^/]*\.mp4|_traj_data/[^/]*|seed\.txt|scene_info\.json)")


class RoboTwin(Hdf5Source):
    looks_for = "RoboTwin HDF5 files with `joint_action`"
    layout = "robotwin"
    alignment: ClassVar[Direction] = "arriving"  # row t is the joint target that was reached at frame t
    _camera = re.compile("observation/([^/]+)/rgb|third_view_rgb")

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        self.known_files.update(filter(_NOT_DATA.fullmatch, tree.files))
        for name, file in tree.named(*suffixes.HDF5).items():
            folder, own = posixpath.split(stem(name))
            wordings = tree.files.get(posixpath.join(posixpath.dirname(folder), "instructions", f"{own}.json"))
            yield EpisodeRef(stem(name), (file, wordings) if wordings else (file,))

    def read(self, ref: EpisodeRef) -> Episode:
        file = Hdf5File(ref.files[0])
        group = Hdf5Group(file, depth=2)
        group.add_compressed_pictures()
        cameras = {match[1] or key: key for key in group.pictures if (match := self._camera.fullmatch(key))}
        defaults = Defaults(cameras, usual_actions(group.arrays) or {"actions": "joint_action/vector"})
        chosen = group.choose(self.spec, defaults, left_out=[key for key, own in group.arrays.items() if not own.size])

        def frames(key: str) -> Camera:
            camera = group.frames(key)  # the writer gives RGB to OpenCV's encoder, which expects BGR
            return replace(camera, is_bgr=True) if isinstance(camera, EncodedPictures) else camera

        metadata = group.metadata() | (file.metadata("additional_info") if "additional_info" in file.root else {})
        task = _task(ref, metadata.pop("instructions", "[]"))
        return chosen.episode(frames, group.column, task, metadata=metadata)


class XPolicyLab(RoboTwin):
    looks_for = "XPolicyLab HDF5 files with `vision`"
    layout = "xpolicylab"
    alignment = "leaving"
    _camera = re.compile("vision/([^/]+)/colors")


def _task(ref: EpisodeRef, inline: Any) -> str | None:
    """The first of the `seen` wordings, which are those that RoboTwin trains on."""
    with explained(ref.files[-1]):
        wordings = read_json(ref.files[1])["seen"] if len(ref.files) > 1 else json.loads(inline)
        return str(wordings[0]) or None if wordings else None
