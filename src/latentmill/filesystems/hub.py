"""Read a Hugging Face Hub repository in place: `hf://datasets/<owner>/<name>[@revision]/<path>`."""

import errno
import functools
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfApi, HfFileSystem

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.uris import FileInfo
from latentmill.filesystems.base import Upload

_commits: dict[str, str] = {}  # by the repository and revision of each source that this process reads


class Hub:
    def __init__(self, is_pinned: bool) -> None:
        self._fs = _file_system(os.environ.get("HF_ENDPOINT"))
        self._commits = _commits if is_pinned else {}

    def pin(self, uri: str, commit: str | None) -> str | None:
        try:
            with _explained("read", uri):
                path: Any = self._fs.resolve_path(uri)
                if commit is None:
                    api = HfApi(self._fs.endpoint)
                    commit = str(api.repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha)
        except FileNotFoundError:
            return None
        _commits[_revision_of(path)] = commit
        return commit

    def stat(self, uri: str) -> FileInfo | None:
        try:
            with _explained("read", uri):
                entry = self._fs.info(self._pinned(uri))
        except FileNotFoundError:
            return None
        return _info(uri, entry) if entry["type"] == "file" else None

    def stat_many(self, uris: Collection[str]) -> dict[str, FileInfo | None]:
        return {uri: self.stat(uri) for uri in uris}

    def walk(self, uri: str) -> list[FileInfo]:
        """List the files afresh. The Hub limits the rate of requests, so the other methods reuse this listing."""
        try:
            with _explained("list", uri):
                self._fs.invalidate_cache()
                root = self._fs.resolve_path(self._pinned(uri)).unresolve()
                entries: Any = self._fs.find(root, detail=True)
        except FileNotFoundError:
            return []
        return [_info(uri + name.removeprefix(root), entry) for name, entry in entries.items()]

    def read(self, uri: str, start: int = 0, size: int | None = None, stamp: str | None = None) -> bytes:
        with _explained("read", uri), self._fs.open(self._pinned(uri), "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    def create(self, uri: str, data: bytes) -> bool:
        raise _read_only(uri)

    def start_upload(self, uri: str) -> Upload:
        raise _read_only(uri)

    def delete(self, uris: list[str]) -> None:
        raise _read_only("hf://")

    def _pinned(self, uri: str) -> str:
        path: Any = self._fs.resolve_path(uri)
        if (commit := self._commits.get(_revision_of(path))) is None:
            return uri
        kind = "" if path.repo_type == "model" else f"{path.repo_type}s/"
        return f"hf://{kind}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/")


def _revision_of(path: Any) -> str:
    return f"{path.repo_type} {path.repo_id}@{path.revision}"


@functools.cache
def _file_system(endpoint: str | None) -> HfFileSystem:
    return HfFileSystem(endpoint=endpoint, skip_instance_cache=True)


def _info(uri: str, entry: dict[str, Any]) -> FileInfo:
    # A committed file is never half written, so its time is 0 and `source.min_age` never holds it back.
    return FileInfo(uri, entry["size"], 0, entry["blob_id"])


def _read_only(uri: str) -> JobError:
    return JobError(f"Cannot write {uri}: hf:// URIs are read-only. Choose a folder or a bucket as the store.")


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
