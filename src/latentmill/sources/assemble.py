"""Build an episode from named arrays, by their usual names: `frames`, `actions`, `rewards` and so on."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.columns import ACTIONS, REWARDS, Defaults, below, is_image, unsupported_type, usual_actions
from latentmill.sources.filetypes import arrays
from latentmill.sources.filetypes.arrays import Array
from latentmill.sources.tree import stem

FRAME_NAMES = ("frames", "frame", "images", "image", "pixels", "obs", "observation", "observations")
_SYNONYMS = ("frame", "image", "obs", "observation", "observations")  # the camera is stored as `frames`
_OUTPUTS = re.compile(r"(mu|logvar|latents|tokens)(_.*)?")  # exported latents are not read back as columns


def wanted_files(files: Mapping[str, FileInfo], spec: SourceSpec) -> dict[str, FileInfo]:
    """The array files in a folder that the job reads."""
    named = {
        key.split(".")[0] for key in (*(spec.cameras or {}).values(), *(spec.actions or ()), *(spec.columns or ()))
    }

    def is_wanted(key: str) -> bool:
        if key in named or key.lower() in ("frames", *REWARDS) or (key.lower() in ACTIONS and spec.actions is None):
            return True
        return spec.columns is None and key.lower() not in ACTIONS and not _OUTPUTS.fullmatch(key)

    return {
        name: file
        for name, file in files.items()
        if "/" not in name and name.lower().endswith(suffixes.ARRAYS) and is_wanted(stem(name))
    }


def read_folder(files: Mapping[str, FileInfo], spec: SourceSpec) -> dict[str, Array]:
    content: dict[str, Array] = {}
    first: dict[str, FileInfo] = {}
    for name, file in files.items():
        key = stem(name).lower() if stem(name).lower() in ("frames", *ACTIONS, *REWARDS) else stem(name)
        if first.setdefault(key, file) is not file:
            raise EpisodeError(f"{first[key].uri} and {file.uri} both hold `{key}`. Remove one.")
        content |= arrays.read_arrays(file, key, spec.trust_pickle)
    return content


def assemble(
    spec: SourceSpec,
    content: Mapping[str, Array],
    where: str,
    pictures: Mapping[str, Callable[[], Camera]] | None = None,
    also_carried: Sequence[str] = (),
    skipped: Mapping[str, str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Episode:
    """Choose the cameras and columns among `content`, and load the columns.

    `pictures` opens the cameras that lie in other files. `also_carried` names arrays of images to carry as columns.
    `skipped` names the arrays that the caller left out of `content`, and why. Single values add to `metadata`.
    """
    pictures = pictures or {}
    rewards = below(content, REWARDS)
    defaults = Defaults(
        cameras={"frames" if key in _SYNONYMS else key: key for key in pictures or usual_cameras(content)},
        actions=usual_actions(content),
        rewards=rewards[0] if len(rewards) == 1 else None,
        columns=[key for key, array in content.items() if key in also_carried or _is_column(array)],
        pictures=[key for key, array in content.items() if is_image(array.shape)],
        skipped={key: why for key, array in content.items() if (why := _flaw(array))} | dict(skipped or {}),
    )
    chosen = defaults.choose(spec, [*content, *pictures], where)

    def checked(key: str) -> Array:
        if arrays.is_ragged(array := content[key]):
            raise EpisodeError(f"{where}: {array}. Save the episode again.")
        return array

    def frames(key: str) -> Camera:
        return pictures[key]() if key in pictures else arrays.frames_of(checked(key), where)

    single = [key for key, array in content.items() if not array.shape and array.dtype.kind in "biufUS"]
    facts = {**(metadata or {}), **{key: arrays.load(content[key]) for key in single}}
    task = str(facts.pop("task")) if "task" in single and content["task"].dtype.kind == "U" else None
    return chosen.episode(frames, lambda key: arrays.load(checked(key)), task, metadata=facts)


def usual_cameras(content: Mapping[str, Array]) -> list[str]:
    for name in FRAME_NAMES:
        keys = below(content, [name])
        if found := [key for key in keys if is_image(content[key].shape) or (key == name and name in FRAME_NAMES[:2])]:
            return found
        if keys == [name] and len(content[name].shape) > 2:
            return keys
    return []


def _flaw(array: Array) -> str | None:
    """Why an array cannot be a column. A single value is metadata, which is not reported."""
    if arrays.is_ragged(array):
        return "It is missing from some steps, or changes its shape. Give every step a value of one shape."
    return unsupported_type(array.dtype) if array.shape and array.dtype.kind not in "biufUS" else None


def _is_column(array: Array) -> bool:
    return bool(array.shape) and not is_image(array.shape) and array.dtype.kind in "biufUS"
