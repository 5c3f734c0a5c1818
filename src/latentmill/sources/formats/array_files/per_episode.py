"""A file or a folder for each episode: `.pt` or `.npz` files, or folders with frames in arrays or pictures."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import FRAME_NAMES, assemble, read_folder, usual_cameras, wanted_files
from latentmill.sources.file_finder import as_written
from latentmill.sources.filetypes import arrays, images, picture_names
from latentmill.sources.filetypes.arrays import Array
from latentmill.sources.formats.video_folders import minerl
from latentmill.sources.formats.video_folders.side_files import SideFiles, read_side_files
from latentmill.sources.formats.video_folders.videos import with_side_data
from latentmill.sources.source import Evidence, Source
from latentmill.sources.tree import Tree, by_folder, stem

_FRAME_FILES = ("frames.npy", "frames.pt")
_FRAME_FOLDERS = ("frames", "images", "rgb")
# For a folder, `EpisodeRef.at` is the depth of its first file below it. This value marks an episode that is one file.
_WHOLE_FILE = -1


class Episodes(Source):
    looks_for = "a .pt or .npz file for each episode, or a folder with frames.npy, frames.pt or pictures"
    evidence = Evidence.LOOSE_FILES

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(".pt", ".npz")) or any(
            _is_array_of_an_episode(name) or images.is_frame(name) for name in tree.files
        )

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        if not self.spec.side_file:
            return self._without_side_files(tree)
        finder = SideFiles(tree, self.spec)
        return (self._with_side_files(ref, finder.of(ref.id, True), tree) for ref in self._without_side_files(tree))

    def _with_side_files(self, ref: EpisodeRef, side_files: list[FileInfo], tree: Tree) -> EpisodeRef:
        """They come last, and `notes` says how many they are."""
        if not side_files:
            lacking = as_written(tree.side_file_of(self.spec, ref.id))
            problem = f"It has no side file, {lacking}. Restore it, or check `source.side_file`."
            return replace(ref, problem=ref.problem or problem, files_missing=True)
        return replace(ref, files=(*ref.files, *side_files), notes=str(len(side_files)))

    def _without_side_files(self, tree: Tree) -> Iterator[EpisodeRef]:
        with_arrays = {posixpath.dirname(name) for name in tree.files if _is_array_of_an_episode(name)}
        owners = {posixpath.dirname(name): _owner(name, with_arrays) for name in tree.files if images.is_frame(name)}
        whole_files = [name for name in tree.ending(".pt") if posixpath.dirname(name) not in with_arrays]
        if not (whole_files or with_arrays or owners):  # .npz files are episodes only if nothing else is
            whole_files = list(tree.ending(".npz"))
        yield from (EpisodeRef(stem(name), (tree.files[name],), at=(_WHOLE_FILE,)) for name in whole_files)

        # Pictures in a folder that holds other episodes, such as plot_1.png, are not frames.
        above = {parent for name in (*whole_files, *with_arrays, *owners.values()) for parent in _parents(name)}
        owners = {folder: owner for folder, owner in owners.items() if owner in with_arrays or owner not in above}
        owners |= {folder: folder for folder in (*with_arrays, *owners.values())}
        folders: dict[str, dict[str, FileInfo]] = defaultdict(dict)
        for name, info in tree.files.items():
            if (owner := owners.get(posixpath.dirname(name))) is not None:
                folders[owner][name.removeprefix(owner).lstrip("/")] = info
        for folder, files in folders.items():
            pictures = [] if any(name.lower() in _FRAME_FILES for name in files) else filter(images.is_frame, files)
            used = [*sorted(wanted_files(files, self.spec)), *sorted(pictures)] or sorted(files)
            episode = folder or stem(self._source_name)
            ref = EpisodeRef(episode, tuple(files[name] for name in used), at=(used[0].count("/"),))
            if not any(map(self._may_hold_frames, used)):
                where = self._uri_of(folder)
                problem = f"{where} has no frames. It has: {some(used)}. Restore them, or set `source.cameras`."
                ref = replace(ref, problem=problem, files_missing=True)
            yield ref

    def read(self, ref: EpisodeRef) -> Episode:
        side_files = ref.files[len(ref.files) - int(ref.notes or 0) :]
        content, where, pictures = self._contents(ref, frozenset(side_files))
        if not side_files:
            return assemble(self.spec, content, where, pictures)
        side = read_side_files(side_files, ref.id, self.spec)
        side.columns = content | side.columns
        lengths = [own().count for own in pictures.values()] or [len(content[key]) for key in usual_cameras(content)]
        return with_side_data(self.spec, pictures, min(lengths, default=0), side, side_files[0].uri)

    def _contents(
        self, ref: EpisodeRef, side_files: frozenset[FileInfo]
    ) -> tuple[dict[str, Array], str, Mapping[str, Callable[[], Camera]]]:
        """The episode's own arrays, where they lie, and its cameras of pictures."""
        first = ref.files[0]
        if ref.at == (_WHOLE_FILE,):
            content = arrays.read_arrays(first, "", self.spec.trust_pickle)
            return {name or "frames": array for name, array in content.items()}, first.uri, {}
        folder = first.uri.rsplit("/", ref.at[0] + 1)[0]
        files = {file.uri.removeprefix(folder + "/"): file for file in ref.files if file not in side_files}
        cameras = _picture_cameras({name: file for name, file in files.items() if images.is_frame(name)})
        if not self.spec.cameras and len({posixpath.dirname(file[0].uri) for file in cameras.values()}) < len(cameras):
            raise EpisodeError(f"{folder} holds several series of pictures: {some(cameras)}. Set `source.cameras`.")
        content = read_folder(wanted_files(files, self.spec), self.spec)
        if (steps := minerl.steps(content)) is not None and "frames" in content:
            content["frames"] = content["frames"][-steps - 1 :]
        pictures = {name: partial(images.frames_of, series) for name, series in cameras.items()}
        return minerl.renamed(content), folder, pictures

    def _may_hold_frames(self, name: str) -> bool:
        if images.is_frame(name) or name.split(".")[0].lower() in FRAME_NAMES:
            return True
        # Any .npz or .pt file may hold the array that the job names.
        return any(key in name or not name.lower().endswith(".npy") for key in (self.spec.cameras or {}).values())


def _is_array_of_an_episode(name: str) -> bool:
    """A folder with only actions also counts as an episode, so that its missing frames are reported."""
    pattern = r"frames\.(npy|pt)|(action|reward)s?\.(npy|npz|pt)"
    return re.fullmatch(pattern, posixpath.basename(name).lower()) is not None


def _parents(path: str) -> Iterator[str]:
    while path:
        path = posixpath.dirname(path)
        yield path


def _owner(name: str, with_arrays: set[str]) -> str:
    """The episode's folder for a picture, which may lie one level below it, in a folder for each camera."""
    folder = posixpath.dirname(name)
    parent, own_name = posixpath.split(folder)
    is_camera = folder not in with_arrays and (parent in with_arrays or own_name in _FRAME_FOLDERS)
    return parent if is_camera else folder


def _picture_cameras(files: Mapping[str, FileInfo]) -> dict[str, list[FileInfo]]:
    cameras = {}
    for folder, pictures in by_folder(files).items():
        found = picture_names.series(pictures)
        for key, series in found.items():
            cameras[folder or "frames" if len(found) == 1 else posixpath.join(folder, key or "frames")] = series
    return cameras
