"""Retries, error messages and create-if-absent for S3, Google Cloud Storage and Azure."""

import errno
import os
import posixpath
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import partial
from typing import ClassVar, NamedTuple, TypeVar

from latentmill.core.errors import EpisodeError, JobError, MachineError, describe
from latentmill.core.uris import FileInfo
from latentmill.filesystems.base import CONCURRENT_REQUESTS, ArchivedError, Upload

T = TypeVar("T")

PATIENCE_SECONDS = 120.0  # how long a server that has answered before may stay away
CONNECTIONS = 8 * CONCURRENT_REQUESTS
PAGE_FILES = 1000


class Cause(Enum):
    """Why a request failed."""

    ABSENT = auto()
    NO_BUCKET = auto()
    FORBIDDEN = auto()
    ARCHIVED = auto()  # in Glacier, or in Azure's archive tier
    CONDITION = auto()  # the object exists, or has another stamp
    PAST_END = auto()
    TRANSIENT = auto()
    OTHER = auto()

    @classmethod
    def of_status(cls, status: int) -> "Cause":
        known = {401: cls.FORBIDDEN, 403: cls.FORBIDDEN, 404: cls.ABSENT, 412: cls.CONDITION, 416: cls.PAST_END}
        return known.get(status, cls.TRANSIENT if status in (408, 429) or status >= 500 else cls.OTHER)


class Page(NamedTuple):
    files: list[FileInfo]
    token: str | None  # for the next page


class ForbiddenError(MachineError):
    """The server refused the credentials, or they do not allow this request."""


class Bucket(ABC):
    """A subclass makes single requests with its cloud's own client, and lets that client's exceptions through."""

    errors: ClassVar[tuple[type[Exception], ...]]  # those that a request can raise
    settings_to_check: ClassVar[str]  # completes "Check the server, ..."
    _has_answered = False

    @abstractmethod
    def _head(self, uri: str) -> FileInfo | None: ...

    @abstractmethod
    def _list(self, prefix: str, limit: int, token: str | None = None, first: str | None = None) -> Page:
        """Objects whose URI starts with `prefix`, in order. Those before the URI `first` may be left out."""

    @abstractmethod
    def _get(self, uri: str, start: int, size: int | None, stamp: str | None) -> bytes: ...

    @abstractmethod
    def _put_if_absent(self, uri: str, data: bytes) -> None: ...

    @abstractmethod
    def _delete(self, uri: str) -> None: ...

    @abstractmethod
    def _cause(self, error: Exception) -> Cause: ...

    @abstractmethod
    def start_upload(self, uri: str) -> Upload: ...

    def _lists_only_folders(self, uri: str) -> bool:
        """Whether a listing has no order and no `first`, and needs a prefix that ends in a slash."""
        return False

    def stat(self, uri: str) -> FileInfo | None:
        if not split(uri)[1]:
            return None
        try:
            return self.call("read", uri, lambda: self._head(uri), {Cause.ABSENT: None})
        except ForbiddenError:
            if self._listing_shows_no_file(uri):
                return None
            raise

    def stat_many(self, uris: Collection[str]) -> dict[str, FileInfo | None]:
        """Neighbours in one folder are looked up with one listing, and the rest with a request each."""
        folders = defaultdict(list)
        for uri in sorted(uri for uri in uris if not self._lists_only_folders(uri)):
            folders[posixpath.dirname(uri)].append(uri)

        def list_around(own: list[str]) -> list[FileInfo]:
            prefix, limit = os.path.commonprefix(own), min(2 * len(own), PAGE_FILES)  # noqa: RUF071
            page = partial(self._list, prefix, limit, first=own[0])
            return self.call("list", prefix, page, {Cause.FORBIDDEN: Page([], None)}).files

        runs = (own[at : at + PAGE_FILES] for own in folders.values() for at in range(0, len(own) - 1, PAGE_FILES))
        with ThreadPoolExecutor(2 * CONCURRENT_REQUESTS) as pool:
            found: dict[str, FileInfo | None] = {own.uri: own for page in pool.map(list_around, runs) for own in page}
            others = [uri for uri in uris if uri not in found]
            found.update(zip(others, pool.map(self.stat, others), strict=True))
        return {uri: found[uri] for uri in uris}

    def walk(self, uri: str) -> list[FileInfo]:
        files, token = [], None
        while True:
            page, token = self.call("list", uri, partial(self._list, uri.removesuffix("/") + "/", PAGE_FILES, token))
            files += [file for file in page if not file.uri.endswith("/")]
            if not token:
                return files

    def read(self, uri: str, start: int = 0, size: int | None = None, stamp: str | None = None) -> bytes:
        if size == 0:
            return b""
        results = {Cause.PAST_END: b"", Cause.CONDITION: None}
        try:
            data = self.call("read", uri, lambda: self._get(uri, start, size, stamp), results)
        except ForbiddenError:
            if self._listing_shows_no_file(uri):
                raise FileNotFoundError(errno.ENOENT, "No such object", uri) from None
            raise
        if data is None:
            raise EpisodeError(f"{uri} was replaced after the source was listed. Run again.")
        return data

    def create(self, uri: str, data: bytes) -> bool:
        def put() -> bool:
            self._put_if_absent(uri, data)
            return True

        # A request whose reply was lost is sent again, and is then refused because of its own first attempt.
        return self.call("write", uri, put, {Cause.CONDITION: False}) or self.read(uri) == data

    def finish_upload(self, uri: str, size: int, request: Callable[[], object], repeatable: bool = True) -> bool:
        """Send the request that makes an upload appear unless its object exists."""
        if self.call("write", uri, lambda: (request(),), {Cause.CONDITION: None, Cause.ABSENT: None}, repeatable):
            return True
        # If a reply was lost, the repeated request is refused. Uploads have random names, so the file is then ours.
        return (found := self.stat(uri)) is not None and found.size == size

    def delete(self, uris: list[str]) -> None:
        def delete(uri: str) -> None:
            self.call("delete", uri, lambda: self._delete(uri), {Cause.ABSENT: None})

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            list(pool.map(delete, uris))

    def call(
        self, verb: str, uri: str, request: Callable[[], T], results: Mapping[Cause, T] = {}, repeatable: bool = True
    ) -> T:
        """Make a request, wait out an outage, and turn the failures in `results` into results."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                result = request()
            except self.errors as error:
                if (cause := self._cause(error)) in results:
                    return results[cause]
                if not (cause is Cause.TRANSIENT and repeatable and self._has_answered and time.monotonic() < deadline):
                    raise self._explained(verb, uri, cause, error) from None
                time.sleep(1)
            else:
                self._has_answered = True
                return result

    def _explained(self, verb: str, uri: str, cause: Cause, error: Exception) -> Exception:
        if cause is Cause.ABSENT and verb == "read":
            return FileNotFoundError(errno.ENOENT, "No such object", uri)
        if cause is Cause.NO_BUCKET or (cause is Cause.ABSENT and verb == "list"):
            return JobError(f"{uri}: the bucket does not exist. Create it, or correct its name.")
        if cause is Cause.ARCHIVED:
            return ArchivedError(f"{uri} is archived. Restore it, and then run again with its episodes named.")
        reason = re.sub(r"\?\S*=[^\s:]*", "", describe(error))  # a URL's query can hold a token
        kind = ForbiddenError if cause is Cause.FORBIDDEN else MachineError
        return kind(f"Cannot {verb} {uri}: {reason}. Check the server, {self.settings_to_check}, then run again.")

    def _listing_shows_no_file(self, uri: str) -> bool:
        """A policy that is limited to `prefix/*` refuses a look at `prefix` itself, and may hide what is absent."""

        def first_with(prefix: str) -> Page | None:
            return self.call("list", uri, partial(self._list, prefix, 1), {Cause.FORBIDDEN: None})

        if not self._lists_only_folders(uri) and (page := first_with(uri)) is not None:
            return all(file.uri != uri for file in page.files)
        return (page := first_with(uri + "/")) is not None and bool(page.files)


def split(uri: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key
