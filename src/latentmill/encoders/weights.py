"""Finding weights in a file, a folder, a bucket or the Hugging Face Hub, and hashing their content."""

import functools
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentmill.core.disk import Disk
from latentmill.core.errors import JobError, MachineError, describe, raise_if_machine_fault
from latentmill.core.hashing import hash_json
from latentmill.core.jobfile import is_hub_id
from latentmill.core.storage import FileInfo, is_remote, storage_of
from latentmill.core.text import natural_key, some
from latentmill.encoders import Family


@dataclass(frozen=True)
class Weights:
    origin: str  # where another machine finds the same ones
    path: Path  # the tensors, on this machine
    sha256: str
    trust_pickle: bool = False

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


def locate(origin: str, family: Family, trust_pickle: bool = False) -> Weights:
    if is_remote(origin):
        path = _from_bucket(origin, family)
    elif os.path.exists(origin):
        path = Path(origin)
    elif is_hub_id(origin):
        path, origin = _from_hub(origin, family)
    else:
        raise JobError(f"The weights {origin} do not exist. Name a file, a folder, an s3:// URI or a Hugging Face id.")
    if path.is_dir():
        path /= _choose(os.listdir(path), family, origin)
    # The tensors' file name is left out, since a renamed checkpoint is the same checkpoint.
    files = {"": path} | {name: path.parent / name for name in family.beside}
    hashes = {name: _sha256(info) for name, file in files.items() if (info := Disk().stat(str(file)))}
    return Weights(origin, path, hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest(), trust_pickle)


def _matching(names: list[str], pattern: str) -> list[str]:
    return sorted((name for name in names if Path(name).match(pattern) and not name.startswith(".")), key=natural_key)


def _choose(names: list[str], family: Family, origin: str) -> str:
    for pattern in family.tensors:
        matches = _matching(names, pattern)
        if len(matches) > 1:
            raise JobError(f"{origin} holds several checkpoints: {some(matches)}. Name one of them as the weights.")
        if matches:
            return matches[0]
    raise JobError(
        f"{origin} holds none of {', '.join(family.tensors)}. It has: {some(sorted(names))}. "
        "Check the weights and the encoder."
    )


@functools.lru_cache(64)
def _sha256(info: FileInfo) -> str:
    with Disk().open(info.uri) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _from_bucket(uri: str, family: Family) -> Path:
    """Download into the user's cache, under a name that changes with the objects."""
    bucket = storage_of(uri)
    if tensors := bucket.stat(uri):
        folder, name = uri.rsplit("/", 1)
    else:
        listed = {file.uri.removeprefix(uri + "/"): file for file in bucket.walk(uri)}
        folder, name = uri, _choose([name for name in listed if "/" not in name], family, uri)
        tensors = listed[name]
    files = {name: tensors} | {side: info for side in family.beside if (info := bucket.stat(f"{folder}/{side}"))}
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentmill" / "weights"
    local = cache / hash_json([(info.uri, info.stamp) for info in files.values()])
    for file_name, info in files.items():
        if not (local / file_name).exists():
            data = bucket.read(info.uri)
            if bucket.stat(info.uri) != info:
                raise MachineError(f"{info.uri} changed while it was downloaded. Run again.")
            Disk().create(str(local / file_name), data)
    return local / name


def _from_hub(model: str, family: Family) -> tuple[Path, str]:
    """The downloaded folder, and the id pinned to the commit that was downloaded."""
    from huggingface_hub import snapshot_download

    repository, _, revision = model.partition("@")
    try:
        # One pattern at a time, since many models offer the same tensors in several forms.
        for pattern in family.tensors:
            folder = Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=[pattern, *family.beside])
            )
            if folder.is_dir() and _matching(os.listdir(folder), pattern):
                break
    except Exception as error:
        if getattr(error, "errno", None):
            raise_if_machine_fault(error, f"Downloading {model}")
        raise JobError(
            f"The weights {model} are not a path here, and the Hugging Face Hub did not provide them: "
            f"{describe(error)}. Check the name and the network, and log in for a private model."
        ) from None
    return folder, f"{repository}@{folder.name}"
