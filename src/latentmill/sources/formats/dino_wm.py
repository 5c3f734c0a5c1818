"""DINO-WM's folders: a file of frames for each episode, and padded tensors of (episodes, steps, ...)."""

import pickle
import posixpath
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Allocate, Camera, Episode, EpisodeRef, FrameChunk
from latentmill.core.errors import EpisodeError, JobError
from latentmill.core.hashing import hash_json
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo, absolute
from latentmill.filesystems import read_file
from latentmill.sources.columns import REWARDS, Defaults, Selection, is_image
from latentmill.sources.damage import explained
from latentmill.sources.filetypes import arrays, video
from latentmill.sources.filetypes.arrays import Array
from latentmill.sources.filetypes.tensors import read_tensor
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_FRAMES = re.compile(r"(?P<root>(?:.*/)?)(?:obses/episode_([0-9]{3,})\.(?:mp4|pth)|([0-9]{6})/obses\.pth)")
_ACTIONS = ("actions", "rel_actions", "abs_actions")  # the first that exists is the default
_LENGTHS = "seq_lengths"
_LOADED_BYTES = 256 * 2**20  # a smaller tensor is loaded whole, which saves a request for each episode


class DinoWm(Source):
    looks_for = "DINO-WM's obses/episode_N files beside actions.pth"

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._open: tuple[tuple[FileInfo, ...], dict[str, Array]] = (), {}
        self._loading = threading.Lock()  # the settings of torch's safe loader are global

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(f"{root}{key}.pth" in tree.files for root in _frame_files(tree) for key in _ACTIONS)

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        for root, frames in _frame_files(tree).items():
            names = (name for name in tree.files if name.startswith(root) and "/" not in name.removeprefix(root))
            shared = [tree.files[name] for name in sorted(names) if name.endswith((".pth", f"{_LENGTHS}.pkl"))]
            for file in (file for file in shared if file.uri.endswith(".pkl") and not self.spec.trust_pickle):
                raise JobError(
                    f"{file.uri} has the episodes' lengths as a pickle, and unpickling can run any code. Set "
                    f"`source.trust_pickle: true` if you trust the source, or replace it with a tensor, {_LENGTHS}.pth."
                )
            where, numbers = posixpath.join(self.spec.path, root).rstrip("/"), set(frames.values())
            if absent := list(islice((str(n) for n in range(max(numbers)) if n not in numbers), 10)):
                self.warnings.append(f"{where} has no frames for the episodes {some(absent)}. Restore their files.")
            problem = None
            if not any(_key(file) in _ACTIONS for file in shared) and self.spec.actions is None:
                problem = f"{where} has no actions.pth. Restore it, or set `source.actions`."
            folder = posixpath.basename(absolute(where))
            for name, number in frames.items():
                yield EpisodeRef(
                    stem(name).removesuffix("/obses"),
                    (tree.files[name], *shared),
                    at=(number,),
                    problem=problem,
                    notes=folder if folder in ("train", "val") else "",
                    files_missing=bool(problem),
                )

    def read(self, ref: EpisodeRef) -> Episode:
        frames, number, tensors = ref.files[0], ref.at[0], self._tensors(ref.files[1:])
        own: dict[str, Array] = {key: x[number] for key, x in tensors.items() if x.shape and len(x) > number}
        rows = [key for key, array in own.items() if array.shape and key != _LENGTHS]
        actions = next((key for key in _ACTIONS if key in tensors), None)
        for key in (key for key in (_LENGTHS, actions) if key in tensors and key not in own):
            raise EpisodeError(
                f"{frames.uri} is episode {number}, but `{key}` is only {tensors[key].shape}. Check both."
            )
        defaults = Defaults(
            cameras={"frames": "obses"},
            actions={"actions": actions} if actions else {},
            rewards=next((key for key in REWARDS if key in rows), None),
            columns=[key for key in rows if not is_image(own[key].shape)],
            skipped=dict.fromkeys(tensors.keys() - own.keys(), "Its first axis is not the number of episodes.")
            | {key: "It holds pictures, and only `obses` is a camera." for key in rows if is_image(own[key].shape)},
        )
        selection = Selection.of(self.spec, defaults, ["obses", *rows], frames.uri, EpisodeError)
        if others := set(selection.cameras.values()) - {"obses"}:
            raise EpisodeError(f"`source.cameras` names {some(others)}, but the only camera is `obses`. Leave it out.")
        camera = self._camera(frames)
        padded = len(own[actions]) if actions in rows else camera.count
        length = int(arrays.load(own[_LENGTHS]).item()) if _LENGTHS in own else padded
        if not 0 < length <= camera.count:
            raise EpisodeError(
                f"{frames.uri} has {camera.count} frames, but its episode has {length} steps. Copy it again, and "
                f"check that the folder has its {_LENGTHS} file."
            )
        if length < camera.count:
            reason = "They lie past the episode's length, and DINO-WM does not read them either."
            camera = _FirstFrames(camera, length)
            selection = replace(selection, unread={**selection.unread, "last frames": reason})
        cameras = dict.fromkeys(selection.cameras, camera)
        metadata = {key: arrays.load(own[key]) for key in own if key not in (*rows, _LENGTHS)}
        return selection.episode(cameras, lambda key: arrays.load(own[key][:length]), None, ref.notes or None, metadata)

    def _camera(self, file: FileInfo) -> Camera:
        if file.uri.endswith(".mp4"):
            return video.all_frames(file)
        with self._loading:
            return arrays.frames_of(read_tensor(file, self.spec.trust_pickle), file.uri)

    def _tensors(self, files: tuple[FileInfo, ...]) -> dict[str, Array]:
        """All episodes of a folder share these files, so the last folder's stay open."""
        with self._loading:
            if self._open[0] != files:
                self._open = files, {_key(file): self._tensor(file) for file in files}
            return self._open[1]

    def _tensor(self, file: FileInfo) -> Array:
        if not (file.uri.endswith(".pkl") and self.spec.trust_pickle):
            tensor = read_tensor(file, self.spec.trust_pickle)
            return arrays.load(tensor) if file.size <= _LOADED_BYTES else tensor
        with explained(file):
            return np.array([int(length) for length in pickle.loads(read_file(file))])


@dataclass(frozen=True)
class _FirstFrames:
    camera: Camera
    count: int

    @property
    def digest(self) -> str | None:
        return self.camera.digest and hash_json([self.camera.digest, self.count])

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        return self.camera.select(wanted, allow_yuv=allow_yuv, into=into)


def _frame_files(tree: Tree) -> dict[str, dict[str, int]]:
    """Each folder's files of frames, and their episode numbers."""
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for name in tree.ending(".mp4", ".pth"):
        if match := _FRAMES.fullmatch(name):
            found[match["root"]][name] = int(match[2] or match[3])
    return found


def _key(file: FileInfo) -> str:
    return stem(posixpath.basename(file.uri))
