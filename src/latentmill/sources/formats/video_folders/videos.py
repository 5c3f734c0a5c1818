"""Folders of videos: a file for each episode, or a folder of cameras. Actions lie in side files, or there are none."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode, EpisodeRef, role_of
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.messages import natural_key, some
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.assemble import assemble
from latentmill.sources.columns import ACTIONS, REWARDS, below, is_image
from latentmill.sources.file_finder import as_written
from latentmill.sources.filetypes import images, video
from latentmill.sources.filetypes.arrays import Array, load
from latentmill.sources.formats.video_folders import minerl
from latentmill.sources.formats.video_folders.side_files import (
    ACTION_WORD,
    SideData,
    SideFiles,
    file_with_actions,
    read_side_files,
)
from latentmill.sources.instructions import instruction_keys
from latentmill.sources.source import Evidence, Source
from latentmill.sources.tree import Tree, by_folder, stem

Cameras = dict[str, FileInfo]

MOST_CAMERAS = 8
_CAMERA_WORD = re.compile("cam|wrist|hand|head|front|side|left|right|top|view|rgb|^recording$|^video$", re.IGNORECASE)
_EPISODE_WORD = re.compile(r"(ep|episode|clip|demo|traj|run|take|video|rollout)[-_ ]?\d", re.IGNORECASE)
_ACTIONS_ADVICE = "Name them in `source.actions`, or set `source.actions: none` for plain video."


class Videos(Source):
    looks_for = "a video for each episode"
    evidence = Evidence.LOOSE_VIDEOS

    @staticmethod
    def recognises(tree: Tree) -> bool:
        """False if the videos look like previews of frames that are stored as arrays or pictures."""
        videos = len(tree.ending(*suffixes.VIDEOS))
        has_arrays = any(posixpath.basename(name).lower() in ("frames.npy", "frames.pt") for name in tree.files)
        pictures = sum(map(images.is_frame, tree.files))
        return videos > 0 and not has_arrays and len(tree.ending(".pt")) <= videos and pictures <= 4 * videos

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        videos = tree.named(*suffixes.VIDEOS)
        return self._refs(tree, [(stem(name), {"frames": file}) for name, file in videos.items()], [], False)

    def read(self, ref: EpisodeRef) -> Episode:
        names = json.loads(ref.notes)
        side_files = ref.files[len(names) :]
        side = read_side_files(side_files, ref.id, self.spec)
        steps = minerl.steps(side.columns)
        last = None if steps is None else steps + 1
        named, cameras = (self.spec.cameras or {}).values(), dict[str, Camera]()
        for name, file in zip(names, ref.files, strict=False):
            cameras |= video.cameras_in(name, file, named, last)
        frames = min((camera.count for camera in cameras.values()), default=0)
        openers = {name: partial(cameras.__getitem__, name) for name in cameras}
        return with_side_data(self.spec, openers, frames, side, (side_files or ref.files)[0].uri)

    def _id(self, path: str) -> str:
        return path or stem(self._source_name)

    def _refs(
        self, tree: Tree, found: list[tuple[str, Cameras]], expected: list[str], are_folders: bool
    ) -> Iterator[EpisodeRef]:
        finder = SideFiles(tree, self.spec)
        side_files = {episode: finder.of(episode, are_folders) for episode, _ in found}
        if self.spec.actions is None and not self.spec.side_file:
            self._check_no_actions_are_missed(tree, side_files)
        has_one = [bool(files) for episode, files in side_files.items() if self._includes(self._id(episode))]
        is_needed = bool(self.spec.side_file) or (2 * sum(has_one) > len(has_one) and self.spec.actions != ())
        for episode, cameras in found:
            problem, first = None, next(iter(cameras.values())).uri
            if absent := [name for name in expected if name not in cameras]:
                problem = f"{posixpath.dirname(first)} has no video `{absent[0]}`. Restore it, or set `source.cameras`."
            elif is_needed and not side_files[episode]:
                lacking = tree.side_file_of(self.spec, episode) if self.spec.side_file else "unlike most other videos"
                problem = f"{first} has no side file, {as_written(lacking)}. Restore it, or check `source.side_file`."
            used = {name: cameras[name] for name in expected if name in cameras} or cameras
            beside = dict.fromkeys([*side_files[episode], *finder.caption_of(episode)])
            files, notes = (*used.values(), *beside), json.dumps(list(used))
            yield EpisodeRef(self._id(episode), files, problem=problem, notes=notes, files_missing=bool(problem))

    def _check_no_actions_are_missed(self, tree: Tree, side_files: Mapping[str, list[FileInfo]]) -> None:
        """Refuse to read plain video if the actions lie in a file that is not matched to any episode."""
        used, excludes = {file for files in side_files.values() for file in files}, self._includes.excludes
        matched = {name: file for name, file in tree.files.items() if file in used}
        others = {name: file for name, file in tree.files.items() if file not in used and not excludes(name)}
        if not (missed := file_with_actions(others, self.spec)):
            return
        if not (any(name.lower().endswith(".npy") for name in matched) or file_with_actions(matched, self.spec)):
            raise SourceError(
                f"{missed.uri} seems to hold actions, but its layout is not supported, so they cannot be matched to "
                "the videos. If each episode has such a file, name it with `source.side_file`. To encode the videos "
                "without actions, set `source.actions: none`."
            )


class CameraFolders(Videos):
    looks_for = "a folder for each episode, with a video for each camera"
    evidence = Evidence.CAMERA_FOLDERS

    @staticmethod
    def recognises(tree: Tree) -> bool:
        """True if the same video names recur in most folders, or if they are camera names such as `wrist`."""
        if tree.is_one_file or not Videos.recognises(tree):
            return False
        folders = _folders(tree)
        names = _usual_cameras(folders)
        if not 0 < len(names) <= MOST_CAMERAS or any(map(_EPISODE_WORD.search, names)):
            return False
        if all(name.isdecimal() for name in names):  # 17/0.mp4 is a camera, and train/0.mp4 an episode
            return all(re.search(r"\d", posixpath.basename(folder)) for folder in folders)
        return len(folders) > 1 or all(map(_CAMERA_WORD.search, names))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        folders = _folders(tree)
        included = {folder: cameras for folder, cameras in folders.items() if self._includes(self._id(folder))}
        present = {name for cameras in included.values() for name in cameras}
        named = dict.fromkeys(video.file_name_of(key, present) for key in (self.spec.cameras or {}).values())
        expected = list(named) or _usual_cameras(included)
        self.known_files.update(tree.ending(*suffixes.VIDEOS))
        unread = present - set(expected)
        if unread and expected and not self.spec.cameras:
            self.warnings.append(f"Few episodes have the videos {some(sorted(unread))}, so they are not read.")
        return self._refs(tree, list(folders.items()), expected, True)


def with_side_data(
    spec: SourceSpec, cameras: Mapping[str, Callable[[], Camera]], frames: int, side: SideData, where: str
) -> Episode:
    """Build an episode from its cameras, which have `frames` frames, and the content of its side files."""
    # Side files also hold short lists, such as the paths of the videos. Those are not columns.
    content = minerl.renamed(side.columns)
    asked = {*below(content, ACTIONS), *below(content, REWARDS), *(spec.actions or ()), *(spec.columns or ())}
    least_rows = max(frames - 1, 2)
    short = {key for key, array in content.items() if array.shape and len(array) < least_rows} - asked
    skipped = {key: "It has fewer rows than the video has frames." for key in short if _is_numeric(content[key])}
    rows = {key: array for key, array in content.items() if key not in short}
    lists = {key: items for key, items in side.lists.items() if len(items) < least_rows and key not in asked}
    wordings = {key: load(content[key]) for key in instruction_keys(short) if key not in skipped}
    metadata = ({"caption": side.caption} if side.caption else {}) | side.attributes | wordings | lists
    episode = assemble(spec, rows, where, cameras, skipped=side.skipped | skipped, metadata=metadata)
    episode = replace(episode, task=episode.task or side.caption)
    if side.starts_at_one and spec.alignment is None and frames - 1 in map(len, episode.columns.values()):
        raise EpisodeError(
            f"{where} is the first of {frames - 1} files for {frames} frames, so the file with the number 0 may be "
            "lost. Restore it, or say which row this one is with `source.alignment`."
        )
    if spec.actions is None and "actions" not in map(role_of, episode.columns):
        numeric = [key for key, array in rows.items() if _is_numeric(array) and (cameras or not is_image(array.shape))]
        episode = _without_actions(episode, numeric, where)
    return episode


def _is_numeric(array: Array) -> bool:
    return bool(array.shape) and array.dtype.kind in "biuf"


def _without_actions(episode: Episode, columns: list[str], where: str) -> Episode:
    """No column has a usual name for actions. Fail if one has a similar name, and warn if any could be the actions."""
    is_action_file = ACTION_WORD.fullmatch(stem(posixpath.basename(where)))
    if similar := columns if is_action_file else list(filter(ACTION_WORD.search, columns)):
        raise EpisodeError(f"{where} seems to hold actions in {some(similar)}. {_ACTIONS_ADVICE}")
    if not columns:
        return episode
    reason = f"The side file has columns, but none is called `action` or `actions`. {_ACTIONS_ADVICE}"
    return replace(episode, unread={**episode.unread, "actions": reason})


def _folders(tree: Tree) -> dict[str, Cameras]:
    folders = by_folder(tree.ending(*suffixes.VIDEOS))
    return {folder: {stem(name): file for name, file in files.items()} for folder, files in folders.items()}


def _usual_cameras(folders: Mapping[str, Cameras]) -> list[str]:
    """The names in more than half of the folders. Exactly half is enough if one folder has all the names."""
    times = Counter(name for cameras in folders.values() for name in cameras)
    is_nested = max(map(len, folders.values()), default=0) == len(times)
    usual = (name for name, n in times.items() if 2 * n > len(folders) or (is_nested and 2 * n == len(folders)))
    return sorted(usual, key=natural_key)
