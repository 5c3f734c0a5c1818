"""Storage on S3. Credentials and the endpoint come from the standard AWS variables and profiles."""

import errno
import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from botocore import UNSIGNED
from botocore import exceptions as boto
from botocore.config import Config
from botocore.session import Session

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.storage_spec import StorageSpec
from latentmill.core.uris import FileInfo
from latentmill.storage.base import CONCURRENT_REQUESTS
from latentmill.storage.ranges import open_ranged

T = TypeVar("T")

PATIENCE_SECONDS = 120.0  # how long a server that has answered before may stay away

_CONNECTION_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ConnectionError,
    TimeoutError,
)


def connect(settings: StorageSpec) -> "Bucket":
    variables = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _connection(os.getpid(), variables, settings)


@functools.cache
def _connection(process: int, variables: object, settings: StorageSpec) -> "Bucket":
    """One connection for each set of AWS variables, and for each process, since s3fs does not survive a fork."""
    try:
        return Bucket(settings)
    except (boto.BotoCoreError, ValueError) as error:
        raise JobError(f"Cannot set up S3: {describe(error)}. Check the AWS variables and profile.") from None


class Bucket:
    def __init__(self, settings: StorageSpec) -> None:
        # All else goes through botocore, on the caller's thread. s3fs would sign and hash them all on its one
        # thread, which can also deadlock with h5py's lock when it collects garbage.
        config = Config(
            max_pool_connections=8 * CONCURRENT_REQUESTS, signature_version=UNSIGNED if settings.anonymous else None
        )
        session = Session(profile=settings.profile)
        self._client = session.create_client("s3", endpoint_url=settings.endpoint_url, config=config)
        self._payer = {"RequestPayer": "requester"} if settings.requester_pays else {}
        self._has_answered = False

    @functools.cached_property
    def _fs(self) -> Any:
        """Only writing a whole file needs s3fs. The light install reads without it."""
        import s3fs

        # With the listings cache, s3fs would miss what other writers add.
        return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def stat(self, uri: str) -> FileInfo | None:
        bucket, key = _split(uri)
        if not key:
            return None
        try:
            reply = self._call("read", uri, lambda: self._client.head_object(Bucket=bucket, Key=key, **self._payer))
        except FileNotFoundError:
            return None
        return _info(uri, reply["ContentLength"], reply)

    def walk(self, uri: str) -> list[FileInfo]:
        bucket, key = _split(uri)
        request = {"Bucket": bucket, "Prefix": key + "/" if key else "", **self._payer}
        files = []
        while True:
            page = self._call("list", uri, lambda: self._client.list_objects_v2(**request))
            objects = [item for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
            files += [_info(f"s3://{bucket}/{item['Key']}", item["Size"], item) for item in objects]
            if not page.get("IsTruncated"):
                return files
            request["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, uri: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        bucket, key = _split(uri)
        request = {"Bucket": bucket, "Key": key, **self._payer}
        if start or size:
            request["Range"] = f"bytes={start}-{'' if size is None else start + size - 1}"
        return self._call("read", uri, lambda: self._client.get_object(**request)["Body"].read(), {"InvalidRange": b""})

    def open(self, uri: str) -> BinaryIO:
        if (info := self.stat(uri)) is None:
            raise FileNotFoundError(uri)
        return open_ranged(self, info)

    def create(self, uri: str, data: bytes) -> bool:
        from aiohttp import ClientError as HttpError

        def put() -> bool:
            try:
                self._fs.pipe_file(uri, data, mode="create")
            except HttpError as error:
                raise ConnectionError(describe(error)) from None
            return True

        # A request whose reply was lost is sent again, and is then refused because of its own first attempt.
        return self._call("write", uri, put, refusals={"PreconditionFailed": False}) or self.read(uri) == data

    def start_upload(self, uri: str) -> "_MultipartUpload":
        return _MultipartUpload(self, uri)

    def send(self, uri: str, operation: str, refusals: dict[str, Any] | None = None, **request: Any) -> Any:
        """Make one of botocore's requests to write the object `uri`."""
        bucket, key = _split(uri)
        method = getattr(self._client, operation)
        return self._call("write", uri, lambda: method(Bucket=bucket, Key=key, **request), refusals)

    def delete(self, uris: list[str]) -> None:
        def delete(uri: str) -> None:
            bucket, key = _split(uri)
            self._call("delete", uri, lambda: self._client.delete_object(Bucket=bucket, Key=key))

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            list(pool.map(delete, uris))

    def _call(self, verb: str, uri: str, request: Callable[[], T], refusals: dict[str, T] | None = None) -> T:
        """Make a request, wait out an outage, and turn the error codes in `refusals` into results."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                result = request()
            except (OSError, boto.BotoCoreError, boto.ClientError) as error:
                code, status = _reply(error)
                if refusals and code in refusals:
                    return refusals[code]
                if code == "NoSuchBucket":
                    raise JobError(f"{uri}: the bucket does not exist. Create it, or correct its name.") from error
                if isinstance(error, FileNotFoundError) or code in ("NoSuchKey", "404"):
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


class _MultipartUpload:
    def __init__(self, bucket: Bucket, uri: str) -> None:
        self._bucket, self._uri = bucket, uri
        self._id = bucket.send(uri, "create_multipart_upload")["UploadId"]
        self._tags: dict[int, str] = {}
        self._sizes: dict[int, int] = {}

    def write(self, number: int, offset: int, buffers: Sequence[memoryview]) -> None:
        request = {"UploadId": self._id, "PartNumber": number + 1, "Body": b"".join(buffers)}
        if (reply := self._bucket.send(self._uri, "upload_part", {"NoSuchUpload": None}, **request)) is None:
            raise MachineError(f"The server has dropped the upload of {self._uri}. Run again.")
        self._tags[number + 1], self._sizes[number + 1] = reply["ETag"], sum(map(len, buffers))

    def finish(self) -> bool:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        request = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}, "IfNoneMatch": "*"}
        refusals = {"PreconditionFailed": None, "NoSuchUpload": None}
        if self._bucket.send(self._uri, "complete_multipart_upload", refusals, **request):
            return True
        # If a reply was lost, the repeated request is refused. Uploads have random names, so the file is then ours.
        return (found := self._bucket.stat(self._uri)) is not None and found.size == sum(self._sizes.values())

    def discard(self) -> None:
        self._bucket.send(self._uri, "abort_multipart_upload", {"NoSuchUpload": None}, UploadId=self._id)


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _info(uri: str, size: int, reply: dict[str, Any]) -> FileInfo:
    return FileInfo(uri, size, reply["LastModified"].timestamp(), reply["ETag"].strip('"'))


def _reply(error: BaseException) -> tuple[str, int]:
    """The server's error code and HTTP status. s3fs translates them differently for each server."""
    reply = getattr(error.__cause__, "response", None) or getattr(error, "response", None) or {}
    return reply.get("Error", {}).get("Code", ""), reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
