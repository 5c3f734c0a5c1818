"""Find weights in a file, a folder, a bucket or the Hugging Face Hub, and hash their content."""

import functools
import hashlib
import json
import os
import posixpath
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.hashing import hash_json
from latentmill.core.machine import cache_folder
from latentmill.core.messages import natural_key, some
from latentmill.core.uris import FileInfo, is_hub_id, is_remote
from latentmill.filesystems import connect
from latentmill.filesystems.base import ArchivedError
from latentmill.filesystems.disk import Disk

CHECKPOINTS = ("*.safetensors", "*.pt", "*.pth", "*.ckpt")


@dataclass(frozen=True)
class WeightFiles:
    """Which files of a folder make up a family's weights, as glob patterns."""

    tensors: tuple[str, ...]  # the first pattern that matches is used; with none, the whole folder is
    beside: tuple[str, ...] = ()  # files next to the tensors that also shape the latents
    has_subfolder: bool = False  # whether the job can name a `subfolder`
    alone: tuple[str, ...] = ()  # the suffixes of tensor files that need none of `beside`


@dataclass(frozen=True)
class Weights:
    origin: str  # a path, URI or pinned hub id, by which another machine finds the same weights
    path: Path  # the tensors, on this machine
    sha256: str
    trust_pickle: bool = False

    @property
    def is_from_hub(self) -> bool:
        return is_hub_id(self.origin) and not os.path.exists(self.origin)

    def config(self, name: str) -> dict[str, Any]:
        """A JSON file next to the tensors."""
        path = self.path.parent / name
        try:
            config = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise JobError(f"{self.origin}: the weights come without their {name}. Put it next to them.") from None
        except ValueError as error:
            raise JobError(f"{path} is not valid JSON: {describe(error)}. Copy it again.") from None
        if not isinstance(config, dict):
            raise JobError(f"{path} is not a model's configuration. Copy it again.")
        return config


def locate(origin: str, wanted: WeightFiles, subfolder: str | None = None, trust_pickle: bool = False) -> Weights:
    place = origin
    if not (is_remote(origin) or os.path.exists(origin)):
        if not is_hub_id(origin):
            raise JobError(f"The weights {origin} do not exist. Name a file, a folder, a bucket's URI or a hub id.")
        from latentmill.encoders.weights.hub_files import download  # its library is slow to import

        choices = [posixpath.join(subfolder or "", pattern) for pattern in wanted.tensors or ["*"]]
        place, origin = download(origin, choices, wanted.beside)
    folder, main, files = _select(posixpath.join(place, subfolder) if subfolder else place, wanted, origin)
    if is_remote(folder):
        folder, files = _download(files)
    # The tensors' file name is left out, since a renamed checkpoint is the same checkpoint.
    hashes = json.dumps({"" if name == main else name: sha256_of(info) for name, info in files.items()}, sort_keys=True)
    return Weights(origin, Path(folder, main), hashlib.sha256(hashes.encode()).hexdigest(), trust_pickle)


def only_checkpoint(weights: Weights) -> Weights:
    """For weights that may be a whole folder: its one checkpoint."""
    if not weights.path.is_dir():
        return weights
    names = list_files(str(weights.path), deep=False)
    return replace(weights, path=weights.path / _choose(names, WeightFiles((*CHECKPOINTS, "*.bin")), weights.origin))


def _select(place: str, wanted: WeightFiles, origin: str) -> tuple[str, str, dict[str, FileInfo]]:
    """Return the folder, the name of its tensor file, and the files to hash. The name is empty for a whole folder."""
    storage = connect(place)
    if info := storage.stat(place):
        folder, main = posixpath.split(place)
        listed = list_files(folder, deep=False) if wanted.beside and not main.endswith(wanted.alone) else {main: info}
    else:
        listed = list_files(place, deep=not wanted.tensors or any("/" in pattern for pattern in wanted.tensors))
        if listed and not wanted.tensors:
            return place, "", listed
        inner, main = posixpath.split(_choose(listed, wanted, origin))
        folder = posixpath.join(place, inner) if inner else place
        listed = list_files(folder, deep=False) if inner else listed
    beside = [name for pattern in wanted.beside for name in _matching(listed, pattern)]
    return folder, main, {main: info or listed[main]} | {name: listed[name] for name in beside}


def list_files(folder: str, deep: bool) -> dict[str, FileInfo]:
    """By name within the folder, without hidden files and bytecode."""
    storage, prefix = connect(folder), posixpath.join(folder, "")
    if deep or is_remote(folder):
        files = storage.walk(folder)
    else:
        names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        files = [info for name in names if (info := storage.stat(prefix + name))]
    named = {file.uri.removeprefix(prefix): file for file in files}
    return {name: file for name, file in named.items() if "/." not in "/" + name and "__pycache__" not in name}


def _matching(names: Collection[str], pattern: str) -> list[str]:
    matches = (name for name in names if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/"))
    return sorted(matches, key=natural_key)


def _choose(names: Collection[str], wanted: WeightFiles, origin: str) -> str:
    for pattern in wanted.tensors:
        matches = _matching(names, pattern)
        if len(matches) > 1:
            raise JobError(f"{origin} holds several checkpoints: {some(matches)}. Name one of them as the weights.")
        if matches:
            return matches[0]
    advice = "Check the weights and the encoder" + (", and `subfolder`" if wanted.has_subfolder else "")
    raise JobError(
        f"{origin} holds no {' or '.join(wanted.tensors) or 'file'}. It has: {some(sorted(names))}. {advice}."
    )


@functools.lru_cache(4096)
def sha256_of(info: FileInfo) -> str:
    with Disk().open(info.uri) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _download(files: Mapping[str, FileInfo]) -> tuple[str, dict[str, FileInfo]]:
    """Copy objects into the user's cache, under a name that changes with them."""
    folder = cache_folder("weights") / hash_json(sorted((info.uri, info.stamp) for info in files.values()))
    for name, info in files.items():
        if not (folder / name).exists():
            try:
                data = connect(info.uri).read(info.uri)
            except ArchivedError:
                raise MachineError(f"The weights {info.uri} are archived. Restore them, and run again.") from None
            if (now := connect(info.uri).stat(info.uri)) is None or now.stamp != info.stamp:
                raise MachineError(f"{info.uri} changed while it was downloaded. Run again.")
            Disk().create(str(folder / name), data)
    return str(folder), list_files(str(folder), deep=True)


def members(weights: Weights) -> list[str]:
    """The names in the checkpoint, if it is a zip archive."""
    try:
        with zipfile.ZipFile(weights.path) as archive:
            listed = archive.infolist()
    except zipfile.BadZipFile:
        return []
    if (claimed := sum(item.file_size for item in listed)) > max(2**30, 100 * weights.path.stat().st_size):
        raise JobError(
            f"{weights.path} claims to unpack to {claimed / 2**30:,.0f} GiB, too much for its size. Copy it again."
        )
    return [item.filename for item in listed]
