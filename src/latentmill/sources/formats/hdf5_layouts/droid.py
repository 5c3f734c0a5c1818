"""Raw DROID: a folder for each episode, with `trajectory.h5`, `metadata_*.json` and `recordings/MP4/<serial>.mp4`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import Defaults, is_image, last_part, usual_actions
from latentmill.sources.damage import explained, incomplete
from latentmill.sources.filetypes import video
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.filetypes.tables import read_json
from latentmill.sources.filetypes.timing import Timing
from latentmill.sources.filetypes.video_frames import VideoFrames
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_ROWS = "trajectory.h5"
_OWN_FILE = re.compile(r"(?:(.*)/)?(trajectory\.h5|metadata_[^/]*\.json|recordings/(?:MP4|SVO)/[^/]+)")
_READ = re.compile(r"metadata_.*|recordings/MP4/(?!fused)[^-]+\.mp4")  # the others repeat the same cameras
_ROLES = ("wrist", "ext1", "ext2")
_CAMERA_TYPES = "observation/camera_type/"  # 0 is the wrist


class Droid(Source):
    looks_for = f"raw DROID folders with {_ROWS} and recordings/MP4"
    doubts = (
        "DROID stores several forms of each command. Choose with `source.actions`, such as "
        "[action/cartesian_velocity, action/gripper_velocity]. The task is the one that the operator was asked for, "
        "and not one of the released language annotations.",
    )

    @staticmethod
    def recognises(tree: Tree) -> bool:
        folders = _folders(tree) if tree.ending(_ROWS) else {}
        return any(_ROWS in files and "recordings/" in "".join(files) for files in folders.values())

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        for folder, files in _folders(tree).items():
            self.known_files.update(posixpath.join(folder, name) for name in files)
            used = [name for name in (_ROWS, *sorted(filter(_READ.fullmatch, files))) if name in files]
            problem, where = None, self._uri_of(folder)
            if _ROWS not in used:
                problem = f"{where} has no {_ROWS}. Restore it, or list the episode under `source.exclude`."
            elif not used[-1].endswith(".mp4"):
                problem = f"{where} has no video in recordings/MP4. Download them, or convert its SVO recordings."
            name, own = folder or self._source_name, tuple(files[name] for name in used or files)
            yield EpisodeRef(name, own, problem=problem, files_missing=bool(problem))

    def read(self, ref: EpisodeRef) -> Episode:
        with closing(Hdf5File(ref.files[0])) as file:
            metadata = file.metadata()
            for info in (info for info in ref.files if info.uri.endswith(".json")):
                with explained(info):
                    metadata |= read_json(info).items()
            return self._episode(ref, file, metadata)

    def _episode(self, ref: EpisodeRef, file: Hdf5File, metadata: dict[str, Any]) -> Episode:
        arrays, skipped = file.contents(depth=4)
        if not (commands := [key for key in arrays if posixpath.dirname(key) == "action"]):
            raise EpisodeError(f"{file.info.uri} has no actions, so it is no DROID trajectory. Copy it again.")
        serials = _serials(file, arrays, metadata)
        keys = {_with_roles(key, serials): key for key, array in arrays.items() if array.shape}
        pictures = [name for name, key in keys.items() if is_image(arrays[key].shape)]
        columns = [name for name in keys if name not in pictures]
        defaults = Defaults({role: role for role in serials}, usual_actions(commands), None, columns, pictures, skipped)
        chosen = defaults.choose(self.spec, [*columns, *serials], file.info.uri)

        rows = len(arrays[commands[0]])
        videos = {role: _video(ref, role, serials[role], rows) for role in chosen.cameras.values()}
        frames = min(camera.count for camera in videos.values())

        def column(name: str) -> np.ndarray:
            values = file.array(keys[name])
            return values[:frames] if len(values) == rows else values

        task = str(metadata.pop("current_task", None) or "")
        episode = chosen.episode(lambda role: _first_frames(videos[role], frames), column, task, metadata=metadata)
        clock = f"observation/timestamp/cameras/{next(iter(videos))}_frame_received"
        times = column(clock) / 1000 if self.spec.fps and clock in keys else None
        return replace(episode, times=times)


def _folders(tree: Tree) -> dict[str, dict[str, FileInfo]]:
    folders: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    for name, info in tree.files.items():
        if match := _OWN_FILE.fullmatch(name):
            folders[match[1] or ""][match[2]] = info
    return folders


def _serials(file: Hdf5File, arrays: dict[str, h5py.Dataset], metadata: dict[str, Any]) -> dict[str, str]:
    """The serial number of the camera in each role."""
    if named := {role: str(serial) for role in _ROLES if (serial := metadata.get(f"{role}_cam_serial"))}:
        return named
    is_wrist = {last_part(key): not file.array(key).any() for key in sorted(arrays) if key.startswith(_CAMERA_TYPES)}
    wrists, others = ([serial for serial in is_wrist if is_wrist[serial] == wanted] for wanted in (True, False))
    if len(wrists) > 1 or not is_wrist:
        raise EpisodeError(f"{file.info.uri} does not say which camera is which. Restore the metadata file beside it.")
    return dict(zip(["wrist"], wrists, strict=False)) | {f"ext{n}": serial for n, serial in enumerate(others, 1)}


def _with_roles(key: str, serials: dict[str, str]) -> str:
    """Put roles in place of serial numbers, so that the episodes of all robots have the same columns."""
    for role, serial in serials.items():
        key = re.sub(rf"(?<=/){re.escape(serial)}(?=_|$)", role, key)
    return key


def _video(ref: EpisodeRef, role: str, serial: str, rows: int) -> VideoFrames:
    if not (info := next((info for info in ref.files if stem(last_part(info.uri)) == serial), None)):
        uri = posixpath.join(posixpath.dirname(ref.files[0].uri), f"recordings/MP4/{serial}.mp4")
        raise EpisodeError(f"{uri}, the camera `{role}`, is missing. Restore it, or set `source.cameras`.")
    camera = video.all_frames(info)
    if not rows - 1 <= camera.count <= rows:  # the last frame is often lost
        raise incomplete(f"{info.uri} has {camera.count} frames for {rows} rows")
    return camera


def _first_frames(camera: VideoFrames, count: int) -> VideoFrames:
    """The result has no times, since the video claims 60 fps for frames that were recorded at about 15."""
    if count < camera.count and camera.times is not None:
        period = float(np.median(np.diff(camera.times)))
        camera = video.frames_at(camera.file, Timing(camera.times[:count], period))[0]
    return replace(camera, times=None)
