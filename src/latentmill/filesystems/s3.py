"""Storage on S3. Credentials and the endpoint come from the standard AWS variables and profiles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from botocore import UNSIGNED
from botocore import exceptions as boto
from botocore.config import Config
from botocore.session import Session

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.storage_spec import StorageSpec
from latentmill.core.uris import FileInfo
from latentmill.filesystems.bucket import CONNECTIONS, Bucket, Cause, Page, split

_CAUSES = {"NoSuchBucket": Cause.NO_BUCKET, "InvalidObjectState": Cause.ARCHIVED}
_CONNECTION_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ConnectionError,
    TimeoutError,
)


class S3(Bucket):
    errors = (OSError, boto.BotoCoreError, boto.ClientError)
    settings_to_check = "the endpoint (AWS_ENDPOINT_URL) and the credentials (AWS_PROFILE or AWS_ACCESS_KEY_ID)"

    def __init__(self, settings: StorageSpec) -> None:
        config = Config(max_pool_connections=CONNECTIONS, signature_version=UNSIGNED if settings.anonymous else None)
        try:
            session = Session(profile=settings.profile)
            self._client = session.create_client("s3", endpoint_url=settings.endpoint_url, config=config)
        except (boto.BotoCoreError, ValueError) as error:
            raise JobError(f"Cannot set up S3: {describe(error)}. Check the AWS variables and profile.") from None
        self._payer = {"RequestPayer": "requester"} if settings.requester_pays else {}

    def request(self, operation: str, uri: str, **arguments: Any) -> Callable[[], Any]:
        """One of botocore's requests about the object `uri`, ready to be sent."""
        bucket, key = split(uri)
        return functools.partial(getattr(self._client, operation), Bucket=bucket, Key=key, **self._payer, **arguments)

    def start_upload(self, uri: str) -> "_MultipartUpload":
        return _MultipartUpload(self, uri)

    def _head(self, uri: str) -> FileInfo:
        reply = self.request("head_object", uri)()
        return _info(uri, reply["ContentLength"], reply)

    def _list(self, prefix: str, limit: int, token: str | None = None, first: str | None = None) -> Page:
        bucket, key = split(prefix)
        start = {"ContinuationToken": token} if token else {"StartAfter": split(first)[1][:-1]} if first else {}
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=limit, **start, **self._payer)
        files = [_info(f"s3://{bucket}/{item['Key']}", item["Size"], item) for item in page.get("Contents", ())]
        return Page(files, page["NextContinuationToken"] if page.get("IsTruncated") else None)

    def _lists_only_folders(self, uri: str) -> bool:
        return split(uri)[0].endswith(("--x-s3", "--xa-s3"))  # S3 Express: a directory bucket, or its access point

    def _get(self, uri: str, start: int, size: int | None, stamp: str | None) -> bytes:
        arguments = {"IfMatch": f'"{stamp}"'} if stamp else {}
        if start or size:
            arguments["Range"] = f"bytes={start}-{'' if size is None else start + size - 1}"
        return self.request("get_object", uri, **arguments)()["Body"].read()

    def _put_if_absent(self, uri: str, data: bytes) -> None:
        self.request("put_object", uri, Body=data, IfNoneMatch="*")()

    def _delete(self, uri: str) -> None:
        self.request("delete_object", uri)()

    def _cause(self, error: Exception) -> Cause:
        reply = getattr(error, "response", None) or {}
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if cause := _CAUSES.get(reply.get("Error", {}).get("Code", "")):
            return cause
        is_transient = isinstance(error, _CONNECTION_ERRORS) or status == 409  # two conditional writes at once
        return Cause.TRANSIENT if is_transient else Cause.of_status(status)


class _MultipartUpload:
    def __init__(self, bucket: S3, uri: str) -> None:
        self._bucket, self._uri = bucket, uri
        upload = bucket.call("write", uri, bucket.request("create_multipart_upload", uri))["UploadId"]
        self._request = functools.partial(bucket.request, uri=uri, UploadId=upload)
        self._tags: dict[int, str] = {}
        self._sizes: dict[int, int] = {}

    def write(self, number: int, offset: int, buffers: Sequence[memoryview]) -> None:
        request = self._request("upload_part", PartNumber=number + 1, Body=b"".join(buffers))
        if (reply := self._bucket.call("write", self._uri, request, {Cause.ABSENT: None})) is None:
            raise MachineError(f"The server has dropped the upload of {self._uri}. Run again.")
        self._tags[number + 1], self._sizes[number + 1] = reply["ETag"], sum(map(len, buffers))

    def finish(self) -> bool:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        request = self._request("complete_multipart_upload", MultipartUpload={"Parts": parts}, IfNoneMatch="*")
        return self._bucket.finish_upload(self._uri, sum(self._sizes.values()), request)

    def discard(self) -> None:
        self._bucket.call("write", self._uri, self._request("abort_multipart_upload"), {Cause.ABSENT: None})


def _info(uri: str, size: int, reply: dict[str, Any]) -> FileInfo:
    return FileInfo(uri, size, reply["LastModified"].timestamp(), reply["ETag"].strip('"'))
