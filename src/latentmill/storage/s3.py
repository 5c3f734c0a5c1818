"""Storage on S3. Credentials and the endpoint come from the standard AWS variables and profiles."""

import errno
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

import s3fs
from aiohttp import ClientError as HttpError
from botocore import exceptions as boto
from botocore.config import Config
from botocore.session import Session

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.uris import FileInfo
from latentmill.storage.base import CONCURRENT_REQUESTS
from latentmill.storage.ranges import open_ranged

T = TypeVar("T")

PATIENCE_SECONDS = 120.0  # how long a server that has answered before may stay away

_CONNECTION_ERRORS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, HttpError, TimeoutError)


def connect() -> "Bucket":
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _connection(os.getpid(), settings)


@functools.cache
def _connection(process: int, settings: object) -> "Bucket":
    """One for each process, since s3fs does not survive a fork, and for each set of AWS variables."""
    try:
        return Bucket()
    except (boto.BotoCoreError, ValueError) as error:
        raise JobError(f"Cannot set up S3: {describe(error)}. Check the AWS variables and profile.") from None


class Bucket:
    def __init__(self) -> None:
        # With the listings cache, s3fs would miss what other writers add.
        self._fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        # Reads stay on the caller's thread. h5py reads under a lock, which s3fs's thread may need to collect garbage.
        self._reader = Session().create_client("s3", config=Config(max_pool_connections=4 * CONCURRENT_REQUESTS))
        self._has_answered = False

    def stat(self, uri: str) -> FileInfo | None:
        bucket, key = _split(uri)
        if not key:
            return None
        try:
            reply = self._call("read", uri, lambda: self._fs.call_s3("head_object", Bucket=bucket, Key=key))
        except FileNotFoundError:
            return None
        return _info(uri, reply["ContentLength"], reply)

    def walk(self, uri: str) -> list[FileInfo]:
        bucket, key = _split(uri)
        request = {"Bucket": bucket, "Prefix": key + "/" if key else ""}
        files = []
        while True:
            page = self._call("list", uri, lambda: self._fs.call_s3("list_objects_v2", **request))
            objects = [item for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
            files += [_info(f"s3://{bucket}/{item['Key']}", item["Size"], item) for item in objects]
            if not page.get("IsTruncated"):
                return files
            request["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, uri: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        bucket, key = _split(uri)
        request = {"Bucket": bucket, "Key": key}
        if start or size:
            request["Range"] = f"bytes={start}-{'' if size is None else start + size - 1}"
        return self._call("read", uri, lambda: self._reader.get_object(**request)["Body"].read(), {"InvalidRange": b""})

    def open(self, uri: str) -> BinaryIO:
        if (info := self.stat(uri)) is None:
            raise FileNotFoundError(uri)
        return open_ranged(self, info)

    def create(self, uri: str, data: bytes) -> bool:
        def put() -> bool:
            self._fs.pipe_file(uri, data, mode="create")
            return True

        # A request whose reply was lost is sent again, and is then refused because of its own first attempt.
        return self._call("write", uri, put, refusals={"PreconditionFailed": False}) or self.read(uri) == data

    def delete(self, uris: list[str]) -> None:
        def delete(uri: str) -> None:
            bucket, key = _split(uri)
            self._call("delete", uri, lambda: self._fs.call_s3("delete_object", Bucket=bucket, Key=key))

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            list(pool.map(delete, uris))

    def _call(self, verb: str, uri: str, request: Callable[[], T], refusals: dict[str, T] | None = None) -> T:
        """Make a request, wait out an outage, and turn the error codes in `refusals` into results."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                result = request()
            except (OSError, boto.BotoCoreError, boto.ClientError, HttpError) as error:
                code, status = _reply(error)
                if refusals and code in refusals:
                    return refusals[code]
                if code == "NoSuchBucket":
                    raise JobError(f"{uri}: the bucket does not exist. Create it, or correct its name.") from error
                if isinstance(error, FileNotFoundError) or code == "NoSuchKey":
                    raise FileNotFoundError(errno.ENOENT, "No such object", uri) from None
                passing = isinstance(error, _CONNECTION_ERRORS) or status in (409, 429) or status >= 500
                if not (passing and self._has_answered and time.monotonic() < deadline):
                    raise MachineError(
                        f"Cannot {verb} {uri}: {describe(error)}. Check the server, the endpoint "
                        "(AWS_ENDPOINT_URL) and the credentials (AWS_PROFILE or AWS_ACCESS_KEY_ID), then run again."
                    ) from error
                time.sleep(1)
            else:
                self._has_answered = True
                return result


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _info(uri: str, size: int, reply: dict[str, Any]) -> FileInfo:
    return FileInfo(uri, size, reply["LastModified"].timestamp(), reply["ETag"].strip('"'))


def _reply(error: BaseException) -> tuple[str, int]:
    """The server's error code and HTTP status. s3fs translates them differently for each server."""
    reply = getattr(error.__cause__, "response", None) or getattr(error, "response", None) or {}
    return reply.get("Error", {}).get("Code", ""), reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
