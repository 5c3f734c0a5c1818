"""Folders of videos: a file for each episode, or a folder of cameras. Actions lie in side files, or there are none."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.text import natural_key, some
from latentmill.core.uris import FileInfo, absolute
from latentmill.sources.assemble import assemble
from latentmill.sources.columns import ACTIONS, REWARDS, below
from latentmill.sources.formats import minerl
from latentmill.sources.formats.side_files import SideFiles, read_side_files, task_in
from latentmill.sources.readers import images, video
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

Cameras = dict[str, FileInfo]

MOST_CAMERAS = 8
_CAMERA_WORD = re.compile("cam|wrist|hand|head|front|side|left|right|top|view|rgb|^recording$|^video$", re.IGNORECASE)
_EPISODE_WORD = re.compile(r"(ep|episode|clip|demo|traj|run|take|video|rollout)[-_ ]?\d", re.IGNORECASE)


class Videos(Source):
    looks_for = "a video for each episode"
    reads_in_parallel = True

    @staticmethod
    def recognises(tree: Tree) -> bool:
        """Unless the videos only illustrate frames that are stored in another way."""
        videos = len(tree.ending(*video.VIDEO_SUFFIXES))
        has_arrays = any(posixpath.basename(name).lower() in ("frames.npy", "frames.pt") for name in tree.files)
        pictures = sum(map(images.is_frame, tree.files))
        return videos > 0 and not has_arrays and len(tree.ending(".pt")) <= videos and pictures <= 4 * videos

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        videos = tree.named(*video.VIDEO_SUFFIXES)
        return self._refs(tree, [(stem(name), {"frames": file}) for name, file in videos.items()], [], False)

    def read(self, ref: EpisodeRef) -> Episode:
        names = json.loads(ref.notes)
        side_files = ref.files[len(names) :]
        content = read_side_files(side_files, ref.id, self.spec)
        steps = minerl.steps(content)
        last = None if steps is None else steps + 1
        cameras = {name: video.all_frames(file, last) for name, file in zip(names, ref.files, strict=False)}
        # Side files also hold lists that have no row for each moment, such as the paths of the videos.
        content, least = minerl.renamed(content), min((frames.count for frames in cameras.values()), default=0) - 1
        asked = {
            *below(content, ACTIONS),
            *below(content, REWARDS),
            *(self.spec.actions or ()),
            *(self.spec.columns or ()),
        }
        rows = {key: array for key, array in content.items() if key in asked or array.shape[:1] >= (max(least, 2),)}
        where = (side_files or ref.files)[0].uri
        episode = assemble(self.spec, rows, where, {name: partial(cameras.__getitem__, name) for name in names})
        return replace(episode, task=task_in(content))

    def _refs(
        self, tree: Tree, found: list[tuple[str, Cameras]], expected: list[str], are_folders: bool
    ) -> Iterator[EpisodeRef]:
        finder = SideFiles(tree, self.spec)
        side_files = {episode: finder.of(episode, are_folders) for episode, _ in found}
        most_have_one = 2 * sum(map(bool, side_files.values())) > len(found)
        is_needed = bool(self.spec.side_file) or (most_have_one and self.spec.actions != ())
        for episode, cameras in found:
            problem, first = None, next(iter(cameras.values())).uri
            if absent := [name for name in expected if name not in cameras]:
                problem = f"{posixpath.dirname(first)} has no video `{absent[0]}`. Restore it, or set `source.cameras`."
            elif is_needed and not side_files[episode]:
                lacking = finder.named_by_job(episode) if self.spec.side_file else "as most others have"
                problem = f"{first} has no side file, {lacking}. Restore it, or check `source.side_file`."
            used = {name: cameras[name] for name in expected if name in cameras} or cameras
            name = episode or stem(posixpath.basename(absolute(self.spec.path)))
            yield EpisodeRef(
                name, (*used.values(), *side_files[episode]), problem=problem, notes=json.dumps(list(used))
            )


class CameraFolders(Videos):
    looks_for = "a folder for each episode, with a video for each camera"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        """By names that recur in most folders, or that speak of cameras. `source.format` settles any other case."""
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
        expected = list(self.spec.cameras.values()) if self.spec.cameras else _usual_cameras(folders)
        unread = {name for cameras in folders.values() for name in cameras} - set(expected)
        if unread and expected and not self.spec.cameras:
            self.warnings.append(f"Few episodes have the videos {some(sorted(unread))}, so they are not read.")
        return self._refs(tree, list(folders.items()), expected, True)


def _folders(tree: Tree) -> dict[str, Cameras]:
    folders: dict[str, Cameras] = defaultdict(dict)
    for name, file in sorted(tree.ending(*video.VIDEO_SUFFIXES).items()):
        folders[posixpath.dirname(name)][stem(posixpath.basename(name))] = file
    return folders


def _usual_cameras(folders: Mapping[str, Cameras]) -> list[str]:
    """Those in most folders. Of two folders, one is enough if the other has nothing else."""
    times = Counter(name for cameras in folders.values() for name in cameras)
    is_nested = max(map(len, folders.values()), default=0) == len(times)
    usual = (name for name, n in times.items() if 2 * n > len(folders) or (is_nested and 2 * n == len(folders)))
    return sorted(usual, key=natural_key)
