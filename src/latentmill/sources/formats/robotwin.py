"""RoboTwin 2.0, and its later XPolicyLab layout: an HDF5 file for each episode, with a JPEG in each row."""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.specs import Direction
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, Selection, is_image, usual_actions
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.filetypes.images import Pictures
from latentmill.sources.filetypes.tables import read_json
from latentmill.sources.formats.hdf5_layout import has_top_level
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

# Previews of the head camera, and what the collector needs to replay an episode.
_NOT_DATA = re.compile(r"(.*/)?(video/episode[^/]*\.mp4|_traj_data/[^/]*|seed\.txt|scene_info\.json)")
_JOINTS = "joint_action/vector"


class RoboTwin(Source):
    looks_for = "RoboTwin HDF5 files with `joint_action`"
    alignment: ClassVar[Direction] = "arriving"  # row t is the joint target that was reached at frame t
    _camera = re.compile("observation/([^/]+)/rgb|third_view_rgb")

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return has_top_level(tree, "joint_action", "observation")

    @staticmethod
    def yields_to_videos(spec: SourceSpec) -> bool:
        """Such a job reads the previews correctly, with the HDF5 files as their side files."""
        return Source.yields_to_videos(spec) or (bool(spec.actions) and spec.alignment == "arriving")

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        self.known_files.update(filter(_NOT_DATA.fullmatch, tree.files))
        for name, file in tree.named(*suffixes.HDF5).items():
            folder, own = posixpath.split(stem(name))
            wordings = tree.files.get(posixpath.join(posixpath.dirname(folder), "instructions", f"{own}.json"))
            yield EpisodeRef(stem(name), (file, wordings) if wordings else (file,))

    def read(self, ref: EpisodeRef) -> Episode:
        file = Hdf5File(ref.files[0])
        arrays, skipped = file.contents(depth=2)
        pictures = [key for key, array in arrays.items() if is_image(array.shape) or file.holds_pictures(key)]
        defaults = Defaults(
            cameras={match[1] or key: key for key in pictures if (match := self._camera.fullmatch(key))},
            actions=usual_actions(arrays) or {"actions": _JOINTS},
            rewards=None,
            columns=[key for key, array in arrays.items() if array.shape and array.size and key not in pictures],
            pictures=pictures,
            skipped=skipped,
        )
        selection = Selection.of(self.spec, defaults, arrays, file.info.uri, EpisodeError)
        stored = {name: file.frames(key) for name, key in selection.cameras.items()}
        # The writer gives RGB to OpenCV's encoder, which expects BGR.
        cameras = {
            name: replace(own, is_bgr=True) if isinstance(own, Pictures) else own for name, own in stored.items()
        }
        metadata = file.metadata() | (file.metadata("additional_info") if "additional_info" in file.root else {})
        task = _task(ref, metadata.pop("instructions", "[]"))
        return selection.episode(cameras, file.array, task, metadata=metadata)


class XPolicyLab(RoboTwin):
    looks_for = "XPolicyLab HDF5 files with `vision`"
    alignment = "leaving"
    _camera = re.compile("vision/([^/]+)/colors")

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return has_top_level(tree, "data_format_version", "vision")

    @staticmethod
    def yields_to_videos(spec: SourceSpec) -> bool:
        return Source.yields_to_videos(spec)


def _task(ref: EpisodeRef, inline: Any) -> str | None:
    """The first wording that training sees."""
    with explained(ref.files[-1]):
        wordings = read_json(ref.files[1])["seen"] if len(ref.files) > 1 else json.loads(inline)
        return str(wordings[0]) or None if wordings else None
