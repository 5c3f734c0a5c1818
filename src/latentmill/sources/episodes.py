"""A file or a folder for each episode: `.pt` files, or folders with `frames.npy`, `frames.pt` or pictures."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import ClassVar

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.job import Direction, SourceSpec
from latentmill.core.storage import FileInfo, absolute
from latentmill.core.text import some
from latentmill.sources import arrays, images
from latentmill.sources.assemble import assemble, read_folder, wanted_files
from latentmill.sources.source import Tree, stem

_FRAME_FILES = ("frames.npy", "frames.pt")
_FRAME_FOLDERS = ("frames", "images", "rgb")
_WHOLE_FILE = -1  # as `at`, which otherwise says how many folders below the episode's its first file lies


class Episodes:
    looks_for: ClassVar[str] = "a .pt file for each episode, or a folder with frames.npy, frames.pt or pictures"
    alignment: ClassVar[Direction] = "leaving"

    def __init__(self, spec: SourceSpec) -> None:
        self._spec = spec

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(".pt")) or any(map(_holds_frames, tree.files))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        controlled = {posixpath.dirname(name) for name in tree.files if _is_controls(name)}
        owners = {posixpath.dirname(name): _owner(name, controlled) for name in tree.files if _holds_frames(name)}
        owners |= {folder: folder for folder in owners.values()}
        folders: dict[str, dict[str, FileInfo]] = defaultdict(dict)
        for name, info in tree.files.items():
            folder = posixpath.dirname(name)
            if folder in owners:
                folders[owners[folder]][name.removeprefix(owners[folder]).lstrip("/")] = info
            elif folder in controlled:
                folders[folder][posixpath.basename(name)] = info  # its frames are missing, which must not pass unseen
            elif name.lower().endswith(".pt"):
                yield EpisodeRef(stem(name), (info,), at=(_WHOLE_FILE,))
        for folder, files in folders.items():
            pictures = [] if any(name.lower() in _FRAME_FILES for name in files) else filter(images.is_frame, files)
            used = [*sorted(wanted_files(files, self._spec)), *sorted(pictures)] or sorted(files)
            episode = folder or stem(posixpath.basename(absolute(self._spec.path)))
            yield EpisodeRef(episode, tuple(files[name] for name in used), at=(used[0].count("/"),))

    def read(self, ref: EpisodeRef) -> Episode:
        first = ref.files[0]
        if ref.at == (_WHOLE_FILE,):
            content = arrays.flatten(arrays.read_torch(first, self._spec.trust_pickle))
            return assemble(self._spec, {name or "frames": array for name, array in content.items()}, first.uri)
        folder = first.uri.rsplit("/", ref.at[0] + 1)[0]
        files = {file.uri.removeprefix(folder + "/"): file for file in ref.files}
        cameras = _picture_cameras({name: file for name, file in files.items() if images.is_frame(name)})
        if not self._spec.cameras and len({posixpath.dirname(file[0].uri) for file in cameras.values()}) < len(cameras):
            raise EpisodeError(f"{folder} holds several series of pictures: {some(cameras)}. Set `source.cameras`.")
        content = _as_minerl(read_folder(wanted_files(files, self._spec), self._spec))
        return assemble(self._spec, content, folder, cameras)

    def close(self) -> None:
        pass


def _holds_frames(name: str) -> bool:
    return posixpath.basename(name).lower() in _FRAME_FILES or images.is_frame(name)


def _is_controls(name: str) -> bool:
    return re.fullmatch(r"(action|reward)s?\.(npy|npz|pt)", posixpath.basename(name).lower()) is not None


def _owner(name: str, controlled: set[str]) -> str:
    """The episode's folder. Pictures may lie one level below it, in a folder for each camera."""
    folder = posixpath.dirname(name)
    parent, own_name = posixpath.split(folder)
    is_camera = (
        images.is_frame(name) and folder not in controlled and (parent in controlled or own_name in _FRAME_FOLDERS)
    )
    return parent if is_camera else folder


def _picture_cameras(files: Mapping[str, FileInfo]) -> dict[str, list[FileInfo]]:
    folders: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    for name, file in files.items():
        folders[posixpath.dirname(name)][posixpath.basename(name)] = file
    cameras = {}
    for folder, pictures in folders.items():
        found = images.series(pictures)
        for key, series in found.items():
            cameras[folder or "frames" if len(found) == 1 else posixpath.join(folder, key or "frames")] = series
    return cameras


def _as_minerl(content: dict[str, arrays.Array]) -> dict[str, arrays.Array]:
    """MineRL names its controls `action$<name>`, and starts its videos early: only the last S + 1 frames count."""
    controls = [array for name, array in content.items() if name.startswith("actions.action$")]
    steps = {array.shape[:1] for array in (*controls, *([content["rewards"]] if "rewards" in content else []))}
    if controls and "rewards" in content and len(steps) == 1 and "frames" in content:
        content["frames"] = content["frames"][-len(content["rewards"]) - 1 :]
    return {re.sub(r"\.(action|observation)\$", ".", name).replace("$", "."): array for name, array in content.items()}
