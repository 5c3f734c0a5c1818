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

from latentmill.core.episode import Allocate, Camera, Episode, EpisodeRef, FrameChunk
from latentmill.core.errors import EpisodeError, JobError
from latentmill.core.hashing import hash_json
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo, absolute
from latentmill.filesystems import read_file
from latentmill.sources.columns import REWARDS, Defaults, first_of, is_image
from latentmill.sources.damage import explained
from latentmill.sources.filetypes import arrays, video
from latentmill.sources.filetypes.arrays import Array, read_tensor
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_FRAMES = re.compile(r"(?P<root>(?:.*/)?)(?:obses/episode_([0-9]{3,})\.(?:mp4|pth)|([0-9]{6})/obses\.pth)")
_ACTIONS = ("actions", "rel_actions", "abs_actions")  # the first that exists is the default
_LENGTHS = "seq_lengths"
_LOADED_BYTES = 256 * 2**20  # a smaller tensor is loaded whole, which saves a request for each episode
_LOADING = threading.Lock()  # the settings of torch's safe loader are global


class DinoWm(Source):
    looks_for = "DINO-WM's obses/episode_N files beside actions.pth"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(f"{root}{key}.pth" in tree.files for root in _frame_files(tree) for key in _ACTIONS)

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        for root, frames in _frame_files(tree).items():
            names = (name for name in tree.starting(root) if "/" not in name.removeprefix(root))
            shared = [tree.files[name] for name in sorted(names) if name.endswith((".pth", f"{_LENGTHS}.pkl"))]
            for file in (file for file in shared if file.uri.endswith(".pkl") and not self.spec.trust_pickle):
                raise JobError(
                    f"{file.uri} has the episodes' lengths as a pickle, and unpickling can run any code. Set "
                    f"`source.trust_pickle: true` if you trust the source, or replace it with a tensor, {_LENGTHS}.pth."
                )
            where, numbers = self._uri_of(root), set(frames.values())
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
        frames, number, tensors = ref.files[0], ref.at[0], self._kept_open(ref.files[1:], self._tensors)
        own: dict[str, Array] = {key: x[number] for key, x in tensors.items() if x.shape and len(x) > number}
        rows = [key for key, array in own.items() if array.shape and key != _LENGTHS]
        actions = first_of(_ACTIONS, tensors)
        for key in (key for key in (_LENGTHS, actions) if key in tensors and key not in own):
            raise EpisodeError(
                f"{frames.uri} is episode {number}, but `{key}` is only {tensors[key].shape}. Check both."
            )
        defaults = Defaults(
            cameras={"frames": "obses"},
            actions={"actions": actions} if actions else {},
            rewards=first_of(REWARDS, rows),
            columns=[key for key in rows if not is_image(own[key].shape)],
            skipped=dict.fromkeys(tensors.keys() - own.keys(), "Its first axis is not the number of episodes.")
            | {key: "It holds pictures, and only `obses` is a camera." for key in rows if is_image(own[key].shape)},
        )
        chosen = defaults.choose(self.spec, ["obses", *rows], frames.uri)
        if others := set(chosen.cameras.values()) - {"obses"}:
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
            chosen = replace(chosen, unread={**chosen.unread, "last frames": reason})
        metadata = {key: arrays.load(own[key]) for key in own if key not in (*rows, _LENGTHS)}
        split = ref.notes or None
        return chosen.episode(lambda _: camera, lambda key: arrays.load(own[key][:length]), None, split, metadata)

    def _camera(self, file: FileInfo) -> Camera:
        if file.uri.endswith(".mp4"):
            return video.all_frames(file)
        with _LOADING:
            return arrays.frames_of(read_tensor(file, self.spec.trust_pickle), file.uri)

    def _tensors(self, files: tuple[FileInfo, ...]) -> dict[str, Array]:
        with _LOADING:
            return {_key(file): self._tensor(file) for file in files}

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
