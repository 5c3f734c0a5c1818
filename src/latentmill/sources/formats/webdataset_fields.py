"""Read the members of one WebDataset sample as cameras, columns, text and metadata, each by its suffix."""

import json
import pickle
from collections.abc import Callable, Collection, Mapping
from functools import partial

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode
from latentmill.core.errors import EpisodeError
from latentmill.sources import suffixes
from latentmill.sources.assemble import FRAME_NAMES
from latentmill.sources.columns import ACTIONS, REWARDS
from latentmill.sources.damage import explained
from latentmill.sources.embedded import Embedded, read_file
from latentmill.sources.filetypes import arrays, images, picture_names, video
from latentmill.sources.formats.side_files import SideData, lists_in
from latentmill.sources.formats.videos import with_side_data

_PICKLES = (".pkl", ".pyd", ".pth")
_NEEDS_TRUST = "It is a pickle, which can run any code. Set `source.trust_pickle: true` if you trust the source."
_UNKNOWN = "Its kind is not supported. Store columns as .npy, .npz or .json."


def episode_of(spec: SourceSpec, fields: Mapping[str, Embedded], where: str) -> Episode:
    """A field starts with its dot, as in `.wrist.mp4`."""
    named = (spec.cameras or {}).values()
    cameras, side = _cameras(fields, named), SideData()
    for field, file in fields.items():
        if not (field.endswith(suffixes.VIDEOS) or images.is_frame(field)):
            _add(side, field, file, spec.trust_pickle)
    first = next((opener for key, opener in cameras.items() if not named or key in named), None)
    return with_side_data(spec, cameras, first().count if first else _array_frames(side), side, where)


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
