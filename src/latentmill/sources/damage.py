"""Naming the file in whatever its parser raises."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from latentmill.core.errors import EpisodeError, Error, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.storage import storage_of


@contextmanager
def explained(info: FileInfo) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise_if_machine_fault(error, f"Reading {info.uri}")
        raise damaged(info, describe(error)) from None


def damaged(info: FileInfo, cause: str) -> EpisodeError:
    with suppress(FileNotFoundError):
        if storage_of(info.uri).read(info.uri, 0, 64).startswith(b"version https://git-lfs"):
            return EpisodeError(f"{info.uri} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return EpisodeError(f"{info.uri} is truncated or damaged: {cause}. Copy it again, or wait until it is complete.")
