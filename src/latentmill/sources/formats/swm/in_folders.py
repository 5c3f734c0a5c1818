"""stable-worldmodel's folder and video layouts: an .npz for each column, and a subfolder for each camera."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import assemble, wanted_files
from latentmill.sources.columns import is_image, last_part
from latentmill.sources.file_groups import FileGroup, named_group
from latentmill.sources.filetypes import arrays, images
from latentmill.sources.filetypes.arrays import Array
from latentmill.sources.formats.swm.collector import failing_overlaps, video_of_rows, with_rewards_leaving
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, by_folder, stem

_INDEX = ("ep_offset.npz", "ep_len.npz")
_FRAME_FILE = re.compile(r"(?:(.*)/)?([^/]+)/ep_([0-9]+)(?:_step_([0-9]+)\.(?:jpe?g|png)|\.mp4)", re.IGNORECASE)
_VIDEO = -1  # in place of a step

FrameFiles = dict[str, dict[tuple[int, int], FileInfo]]  # for each camera, by episode and step


class SwmFolder(Source):
    looks_for = "stable-worldmodel's ep_len.npz and ep_offset.npz"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(_roots(tree))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        frames: dict[str, FrameFiles] = defaultdict(lambda: defaultdict(dict))
        for match in filter(None, map(_FRAME_FILE.fullmatch, sorted(tree.files))):
            frames[match[1] or ""][match[2]][int(match[3]), int(match[4] or _VIDEO)] = tree.files[match[0]]
        archives = by_folder(tree.ending(".npz"))
        for root in _roots(tree):
            self.known_files.update(posixpath.join(root, name) for name in _INDEX)
            index = tuple(archives[root].pop(name) for name in _INDEX)
            list_refs = partial(self._refs, self._uri_of(root), index, archives[root], frames[root])
            others = chain(archives[root].values(), *(camera.values() for camera in frames[root].values()))
            yield named_group(root, index, list_refs, others).then(
                partial(failing_overlaps, is_included=self._includes)
            )

    def read(self, ref: EpisodeRef) -> Episode:
        (start, length, total), counts = ref.at, json.loads(ref.notes)
        files, openers = list(ref.files), {}
        for camera, count in counts.items():
            openers[camera], files = partial(_camera, files[:count], length), files[count:]
        columns, skipped = self._kept_open(files, partial(self._columns, rows=total))
        content = {key: array[start : start + length] for key, array in columns.items()}
        episode = assemble(self.spec, content, ref.files[0].uri.rsplit("/", 2)[0], openers, skipped=skipped)
        return with_rewards_leaving(episode)

    def _refs(
        self, where: str, index: tuple[FileInfo, ...], columns: Mapping[str, FileInfo], frames: FrameFiles
    ) -> Iterator[EpisodeRef]:
        offsets, lengths = map(_integers, index)
        if len(offsets) != len(lengths):
            raise EpisodeError(f"{where} has {len(offsets)} offsets for {len(lengths)} lengths. Write it again.")
        cameras = list(self.spec.cameras.values() if self.spec.cameras else frames)
        if not cameras or not frames.keys() >= set(cameras):
            raise EpisodeError(f"{where} has frames for these cameras: {some(frames)}. Check `source.cameras`.")
        total = max(map(sum, zip(offsets, lengths, strict=True)), default=0)
        column_files = list(wanted_files(columns, self.spec).values())
        for number, (start, length) in enumerate(zip(offsets, lengths, strict=True)):
            found = {camera: _files_of(frames[camera], number, length) for camera in cameras}
            ref = EpisodeRef(
                str(number),
                (*(file for files, _ in found.values() for file in files), *column_files) or index,
                (start, length, total),
                length,
                notes=json.dumps({camera: len(files) for camera, (files, _) in found.items()}),
            )
            if absent := [f"{where}/{camera}/{name}" for camera, (_, name) in found.items() if name]:
                ref = replace(ref, problem=f"{absent[0]} is missing. Restore it.", files_missing=True)
            yield ref if length else replace(ref, problem="It has no frames. List it under `source.exclude`.")

    def _columns(self, files: Sequence[FileInfo], rows: int) -> tuple[dict[str, Array], dict[str, str]]:
        """The columns of all episodes, and why any is not read. They are loaded whole, as seeking in a zip is slow."""
        columns, skipped = dict[str, Array](), {}
        for file, name in ((file, stem(last_part(file.uri))) for file in files):
            try:
                for key, array in arrays.read_arrays(file, name, self.spec.trust_pickle).items():
                    if array.shape[:1] == (rows,):
                        columns[key] = array if is_image(array.shape) else arrays.load(array)
                    else:
                        skipped[key] = f"{file.uri} does not have a row for each of the {rows} frames."
            except EpisodeError as error:
                skipped[name] = str(error)
        return columns, skipped


def _roots(tree: Tree) -> list[str]:
    folders = (posixpath.dirname(name) for name in tree.ending(_INDEX[0]) if last_part(name) == _INDEX[0])
    return [folder for folder in folders if posixpath.join(folder, _INDEX[1]) in tree.files]


def _integers(file: FileInfo) -> list[int]:
    found = [arrays.load(array).tolist() for array in arrays.read_arrays(file, "", trust_pickle=False).values()]
    if len(found) != 1 or not isinstance(found[0], list) or not all(isinstance(n, int) and n >= 0 for n in found[0]):
        raise EpisodeError(f"{file.uri} does not hold one whole number for each episode. Write it again.")
    return found[0]


def _files_of(camera: Mapping[tuple[int, int], FileInfo], episode: int, length: int) -> tuple[list[FileInfo], str]:
    """An episode's video or pictures, and the name of the first file that is missing, if one is."""
    if next(iter(camera))[1] == _VIDEO:
        return ([camera[episode, _VIDEO]], "") if (episode, _VIDEO) in camera else ([], f"ep_{episode}.mp4")
    files: list[FileInfo] = []
    for step in range(length):
        if (episode, step) not in camera:
            return files, f"ep_{episode}_step_{step}.jpeg"
        files.append(camera[episode, step])
    return files, ""


def _camera(files: Sequence[FileInfo], length: int) -> Camera:
    is_video = files[0].uri.lower().endswith(".mp4")
    return video_of_rows(files[0], length) if is_video else images.frames_of(files)
