"""Bytes by URI: on a disk, in a bucket or on the Hugging Face Hub."""

import functools
import os
from pkgutil import resolve_name
from typing import Any, BinaryIO

from latentmill.core.errors import JobError
from latentmill.core.storage_spec import FROM_ENVIRONMENT, StorageSpec
from latentmill.core.uris import FileInfo, is_remote
from latentmill.filesystems.base import Storage
from latentmill.filesystems.blocks import open_ranged
from latentmill.filesystems.disk import Disk

# Each scheme's class, the extra that installs its client, and how its environment variables start.
_CLOUDS = {
    "s3": ("latentmill.filesystems.s3:S3", None, ("AWS_",)),
    "gs": ("latentmill.filesystems.gcs:Gcs", "gcs", ("GOOGLE_", "STORAGE_EMULATOR_HOST")),
    "az": ("latentmill.filesystems.azure:Azure", "azure", ("AZURE_",)),
}
_source_settings: dict[str, StorageSpec] = {}  # by the URI of each source that this process reads, and of its bucket


def use_settings(source: str, settings: StorageSpec) -> None:
    """Make `storage_of` reach this source with its `source.storage`, and also the side files in the same bucket."""
    if is_remote(source):
        _source_settings[source] = _source_settings["/".join(source.split("/")[:3])] = settings


def pin(source: str, commit: str | None = None) -> str | None:
    """Make `storage_of` read a source on the Hub at `commit`, or else at its newest one. Return that commit."""
    return _hub(is_pinned=False).pin(source, commit) if source.startswith("hf://") else None


def storage_of(uri: str) -> Storage:
    """The storage of a source's file."""
    if uri.startswith("hf://"):
        return _hub(is_pinned=True)
    folder = uri if is_remote(uri) else ""
    while folder and folder not in _source_settings:
        folder = folder.rpartition("/")[0]
    return connect(uri, _source_settings.get(folder, FROM_ENVIRONMENT))


def open_file(file: FileInfo) -> BinaryIO:
    """One of a source's files, seekable, whether it lies on a disk, in a bucket or on the Hub."""
    return open_ranged(storage_of(file.uri), file) if is_remote(file.uri) else Disk().open(file.uri)


def read_file(file: FileInfo) -> bytes:
    with open_file(file) as stream:
        return stream.read()


def connect(uri: str, settings: StorageSpec = FROM_ENVIRONMENT) -> Storage:
    """The storage of any other file. A store or weights never take a source's settings, even in the same bucket."""
    if not is_remote(uri):
        return Disk()
    if (scheme := uri.partition("://")[0]) == "hf":
        return _hub(is_pinned=False)
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_CLOUDS[scheme][2]))
    return _bucket(scheme, settings, os.getpid(), variables)


def _hub(is_pinned: bool) -> Any:
    from latentmill.filesystems.hub import Hub  # its library is slow to import, and not in the light install

    return Hub(is_pinned)


@functools.cache
def _bucket(scheme: str, settings: StorageSpec, process: int, variables: object) -> Storage:
    """One client for each set of variables, and for each process, since connections do not survive a fork."""
    name, extra, _ = _CLOUDS[scheme]
    if problem := settings.problem_with(f"{scheme}://"):  # they may come from a manifest
        raise JobError(f"`source.storage` {problem}")
    try:
        return resolve_name(name)(settings)
    except ImportError as error:
        if extra is None:
            raise
        raise JobError(
            f"{scheme}:// needs the `{extra}` extra ({error}). In latentmill's folder, run `pip install '.[{extra}]'`, "
            f"or `pip install './reader[{extra}]'` for the light install."
        ) from None
