"""ManiSkill: an HDF5 file with a group `traj_N` for each episode, and a JSON file of the same name with metadata."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.messages import natural_key, some
from latentmill.core.uris import FileInfo, resolve
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, first_of, last_part, usual_actions
from latentmill.sources.damage import explained
from latentmill.sources.file_groups import FileGroup, named_group
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.filetypes.tables import read_json
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Group, Hdf5Source, open_hdf5
from latentmill.sources.tree import Tree, stem

_DEPTH = 6  # of the groups that are read
_REPLAY = "Replay it with `python -m mani_skill.trajectory.replay_trajectory --obs-mode rgb --save-traj`."


class ManiSkill(Hdf5Source):
    looks_for = "ManiSkill HDF5 files with `traj_N`"
    layout = "maniskill"

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        files = tree.named(*suffixes.HDF5)
        self.known_files.update(stem(name) + ".json" for name in files)
        self.known_files.update(name for name in tree.files if re.fullmatch(r"[0-9]+\.mp4", last_part(name)))
        by_uri = {resolve(info.uri): info for info in tree.files.values()} | tree.beside
        has_any_frames = cache(lambda: not all(map(self._lacks_frames, files.values())))
        blind: list[str] = []

        def refs(name: str, described: FileInfo | None) -> Iterable[EpisodeRef]:
            # A replay with cameras is saved beside the original, which has none.
            if self._lacks_frames(files[name]) and has_any_frames():
                blind.append(name)
                return []
            return self._refs(files[name], described)

        for name, info in files.items():
            described = by_uri.get(resolve(stem(info.uri) + ".json"))
            own_id, errors = "" if tree.is_one_file else stem(name), (EpisodeError, SourceError)
            yield named_group(own_id, (info,), partial(refs, name, described), filter(None, [described]), errors)
        if blind:
            self.warnings.append(f"Not read: {some(blind, 3)}. Such a file has no frames. {_REPLAY}")
            self.known_files.update(blind)

    def read(self, ref: EpisodeRef) -> Episode:
        group = Hdf5Group(self._kept_open(ref.files[0], Hdf5File), last_part(ref.id), depth=_DEPTH)
        defaults = Defaults(_cameras(group.pictures), usual_actions(group.arrays), first_of(["rewards"], group.arrays))
        chosen = group.choose(self.spec, defaults)
        return chosen.episode(group.frames, group.column, metadata=group.metadata() | json.loads(ref.notes))

    def _refs(self, info: FileInfo, described: FileInfo | None) -> Iterator[EpisodeRef]:
        with open_hdf5(info) as file:
            if not (groups := _trajectories(file)):
                raise EpisodeError(f"{info.uri} has no group `traj_N`, so it is no ManiSkill file. Move it elsewhere.")
        if self._lacks_frames(info):
            raise EpisodeError(f"{info.uri} has no frames. {_REPLAY}")
        if not described:
            self.warnings.append(f"{info.uri} has no .json file beside it, so its episodes have no metadata.")
        metadata = _metadata(described) if described else {}
        for group in groups:
            own = metadata.get(group, {})
            frames = steps + 1 if isinstance(steps := own.get("elapsed_steps"), int) else None
            yield EpisodeRef(group, (info,), frames=frames, notes=json.dumps(own))

    def _lacks_frames(self, info: FileInfo) -> bool:
        with suppress(EpisodeError), open_hdf5(info) as file:
            for group in _trajectories(file)[:1]:
                return not Hdf5Group(file, group, depth=_DEPTH).pictures
        return False


def _trajectories(file: Hdf5File) -> list[str]:
    return sorted((name for name in file.root if re.fullmatch("traj_[0-9]+", name)), key=natural_key)


def _cameras(pictures: list[str]) -> dict[str, str]:
    """`obs/sensor_data/base_camera/rgb` is the camera `base_camera`."""
    keys = [key for key in pictures if re.fullmatch("obs/(.*/)?rgb", key)]
    names = [last_part(posixpath.dirname(key)) for key in keys]
    return {name if names.count(name) == 1 else key: key for name, key in zip(names, keys, strict=True)}


def _metadata(info: FileInfo) -> dict[str, dict[str, Any]]:
    """Each trajectory's entry, with the name of the environment."""
    document = read_json(info)
    with explained(info):
        shared = {"env_id": document["env_info"]["env_id"]}
        return {f"traj_{entry['episode_id']}": shared | entry for entry in document["episodes"]}
