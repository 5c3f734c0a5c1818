"""WebDataset tars, read in place. A sample is an episode: the members whose names agree up to their first dot."""

import json
import pickle
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.assemble import FRAME_NAMES
from latentmill.sources.columns import ACTIONS, REWARDS
from latentmill.sources.damage import explained
from latentmill.sources.embedded import Embedded, read_file
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes import arrays, images, picture_names, video
from latentmill.sources.filetypes.tar_archive import Member, embedded, members
from latentmill.sources.formats.video_folders.side_files import SideData, lists_in
from latentmill.sources.formats.video_folders.videos import with_side_data
from latentmill.sources.source import Evidence, Source, outnumbers_loose_files
from latentmill.sources.tree import Tree

_PICKLES = (".pkl", ".pyd", ".pth")
_NEEDS_TRUST = "It is a pickle, which can run any code. Set `source.trust_pickle: true` if you trust the source."
_UNKNOWN = "Its kind is not supported. Store columns as .npy, .npz or .json."


class WebDataset(Source):
    looks_for = "WebDataset tars with a video, or other frames, in each sample"
    evidence = Evidence.CONTAINER
    lists_concurrently = True
    doubts = ("WebDataset does not say whether an action leaves its frame or led to it. Check `source.alignment`.",)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        tars = [file for _, file in sorted(tree.ending(".tar").items())[:3]]
        return outnumbers_loose_files(tree, ".tar") and any(map(_starts_with_episodes, tars))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        return tree.groups(tree.named(".tar"), _samples)

    def read(self, ref: EpisodeRef) -> Episode:
        own = [Member(*member) for member in json.loads(ref.notes)]
        fields = {_split(member.name)[1]: embedded(ref.files[0], member) for member in own}
        named = (self.spec.cameras or {}).values()
        cameras, side = _cameras(fields, named), SideData()
        for field, file in fields.items():
            if not (field.endswith(suffixes.VIDEOS) or images.is_frame(field)):
                _add(side, field, file, self.spec.trust_pickle)
        first = next((opener for key, opener in cameras.items() if not named or key in named), None)
        where = f"{ref.files[0].uri}/{_split(own[0].name)[0]}"
        return with_side_data(self.spec, cameras, first().count if first else _array_frames(side), side, where)


def _split(name: str) -> tuple[str, str]:
    """A member's key and its field, with the dot: `a/7` and `.wrist.mp4` for a/7.wrist.mp4."""
    folder, base = posixpath.split(name)
    key, dot, field = base.partition(".")
    return posixpath.join(folder, key), dot + field.lower()


def _is_field(member: Member) -> bool:
    """WebDataset skips the same members: hidden ones, those with no suffix, and its own `__meta__`."""
    return "." in (base := posixpath.basename(member.name)) and not base.startswith(".") and member.name[:2] != "__"


def _starts_with_episodes(tar: FileInfo) -> bool:
    """False for an ordinary archive of some other layout, and for a dataset with one picture in each sample."""
    has_frames: dict[str, bool] = defaultdict(bool)
    with suppress(EpisodeError):
        for key, field in (_split(member.name) for member in islice(filter(_is_field, members(tar)), 64)):
            is_array = field == ".npz" or (field.endswith((".npy", ".npz")) and field.split(".")[1] in FRAME_NAMES)
            has_frames[key] |= is_array or field.endswith(suffixes.VIDEOS) or images.is_frame(field)
    return any(has_frames.values()) and 2 * sum(has_frames.values()) >= len(has_frames)


def _samples(tar: FileInfo) -> Iterator[EpisodeRef]:
    samples: dict[str, list[Member]] = defaultdict(list)
    problems, key = {}, None
    try:
        for member in filter(_is_field, members(tar)):
            samples[key := _split(member.name)[0]].append(member)
    except EpisodeError as error:
        if key is None:
            raise
        problems[key] = str(error)  # the last sample may lack some of its members
    for key, own in samples.items():
        if len({_split(member.name)[1] for member in own}) < len(own):
            problems[key] = f"{tar.uri} has several samples with the key `{key}`. Give each its own key."
        for member in (member for member in own if member.is_link):
            problems[key] = f"{tar.uri}/{member.name} is a link or a sparse file. Write the tar with plain files."
        yield EpisodeRef(key, (tar,), problem=problems.get(key), notes=json.dumps(own))


def _cameras(fields: Mapping[str, Embedded], named: Collection[str]) -> dict[str, Callable[[], Camera]]:
    """`wrist.mp4` is the camera `wrist`, and so are `wrist.000.jpg` and the pictures that follow it."""
    pictures = picture_names.series({field[1:]: file for field, file in fields.items() if images.is_frame(field)})
    cameras: dict[str, Callable[[], Camera]] = {
        name or "frames": partial(images.frames_of, files) for name, files in sorted(pictures.items())
    }
    videos = {
        _name(field) or "frames": file for field, file in sorted(fields.items()) if field.endswith(suffixes.VIDEOS)
    }
    wanted = {video.file_name_of(key, videos) for key in named} if named else videos.keys()
    for name, file in videos.items():
        if name in wanted:  # only an open video shows its streams
            streams = video.cameras_in(name, file, named)
            cameras |= {key: partial(streams.__getitem__, key) for key in streams}
        else:
            cameras[name] = partial(video.all_frames, file)
    return cameras


def _array_frames(side: SideData) -> int:
    return max((len(array) for key, array in side.columns.items() if key in FRAME_NAMES and array.shape), default=0)


def _add(side: SideData, field: str, file: Embedded, trust_pickle: bool) -> None:
    """Add a member's columns or metadata. A bare array is named after its field, or is the actions if it has none."""
    name, suffix = _name(field), field[field.rfind(".") :]
    prefix = name if name in (*ACTIONS, *REWARDS) else ""
    with explained(file):
        if suffix in (".npy", ".npz"):
            found = arrays.read_arrays(file, prefix, trust_pickle)
        elif suffix in (".json", ".cls"):
            found = arrays.flatten(
                document := json.loads(read_file(file)), prefix if suffix == ".json" else name or "cls"
            )
            side.lists |= lists_in(document, prefix)
        elif suffix == ".txt":
            found = arrays.flatten(read_file(file).decode("utf-8-sig").strip(), name or "texts")
        elif suffix in _PICKLES and trust_pickle:
            found = arrays.flatten(_unpickled(file, suffix), prefix)
        else:
            side.skipped[prefix or field[1:]] = _NEEDS_TRUST if suffix in _PICKLES else _UNKNOWN
            return
    for key, array in ((key or name or "actions", array) for key, array in found.items()):
        if array.shape and key in side.columns:
            raise EpisodeError(f"{file.uri} holds `{key}`, and so does another member of its sample. Remove one.")
        side.columns[key] = array


def _unpickled(file: Embedded, suffix: str) -> object:
    with file.open() as stream:
        if suffix != ".pth":
            return pickle.load(stream)
        import torch

        return torch.load(stream, map_location="cpu", weights_only=False)


def _name(field: str) -> str:
    return field[1:].rpartition(".")[0]
