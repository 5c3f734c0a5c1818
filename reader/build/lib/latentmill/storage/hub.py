"""Read a Hugging Face Hub repository in place: `hf://datasets/<owner>/<name>[@revision]/<path>`."""

import errno
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from huggingface_hub import HfFileSystem

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.uris import FileInfo
from latentmill.storage.base import Upload
from latentmill.storage.ranges import open_ranged


class Hub:
    def __init__(self) -> None:
        self._fs = _file_system(os.environ.get("HF_ENDPOINT"))

    def stat(self, uri: str) -> FileInfo | None:
        try:
            with _explained("read", uri):
                entry = self._fs.info(uri, expand_info=False)  # by default, older releases also fetch the last commit
        except FileNotFoundError:
            return None
        return _info(uri, entry) if entry["type"] == "file" else None

    def walk(self, uri: str) -> list[FileInfo]:
        """List the files afresh. The Hub limits the rate of requests, so the other methods reuse this listing."""
        try:
            with _explained("list", uri):
                self._fs.invalidate_cache()
                root = self._fs.resolve_path(uri).unresolve()
                entries: Any = self._fs.find(uri, detail=True, expand_info=False)
        except FileNotFoundError:
            return []
        return [_info(uri + name.removeprefix(root), entry) for name, entry in entries.items()]

    def read(self, uri: str, start: int = 0, size: int | None = None) -> bytes:
        with _explained("read", uri), self._fs.open(uri, "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    def open(self, uri: str) -> BinaryIO:
        if (info := self.stat(uri)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", uri)
        return open_ranged(self, info)

    def create(self, uri: str, data: bytes) -> bool:
        raise _read_only(uri)

    def start_upload(self, uri: str) -> Upload:
        raise _read_only(uri)

    def delete(self, uris: list[str]) -> None:
        raise _read_only("hf://")


@functools.cache
def _file_system(endpoint: str | None) -> HfFileSystem:
    return HfFileSystem(endpoint=endpoint, skip_instance_cache=True)


def _info(uri: str, entry: dict[str, Any]) -> FileInfo:
    # A committed file is never half written, so its time is 0 and `source.min_age` never holds it back.
    return FileInfo(uri, entry["size"], 0, entry["blob_id"])


def _read_only(uri: str) -> JobError:
    return JobError(f"Cannot write {uri}: hf:// URIs are read-only. Choose a folder or an s3:// URI as the store.")


@contextmanager
def _explained(verb: str, uri: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file", uri) from None
    except (NotImplementedError, ValueError) as error:
        raise JobError(f"{uri}: {describe(error)}. Write hf://datasets/<owner>/<name>.") from None
    except Exception as error:
        raise MachineError(
            f"Cannot {verb} {uri}: {describe(error)}. Check the network, and set HF_TOKEN for a private dataset."
        ) from error
