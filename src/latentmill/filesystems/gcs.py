"""Storage on Google Cloud Storage, with Google's application default credentials."""

import threading
from collections.abc import Sequence
from typing import Any

import urllib3
from google.api_core.exceptions import GoogleAPIError, RetryError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.fileio import BlobWriter
from google.cloud.storage.retry import DEFAULT_RETRY

from latentmill.core.errors import JobError, describe
from latentmill.core.storage_spec import StorageSpec
from latentmill.core.uris import FileInfo
from latentmill.filesystems.adapter import adapted
from latentmill.filesystems.bucket import PATIENCE_SECONDS, Bucket, Cause, Page, split

CHUNK_BYTES = 8 * 2**20

_ABSENT = 0  # the generation of an object that does not exist
_BRIEF_RETRY = DEFAULT_RETRY.with_timeout(4)  # `Bucket.call` waits out a longer outage
_TRANSIENT_ERRORS = (OSError, urllib3.exceptions.HTTPError, RetryError, TransportError, DataCorruption)


class Gcs(Bucket):
    errors = (*_TRANSIENT_ERRORS, GoogleAPIError, GoogleAuthError, InvalidResponse)
    settings_to_check = "the bucket's permissions and the credentials (GOOGLE_APPLICATION_CREDENTIALS)"

    def __init__(self, settings: StorageSpec) -> None:
        options: dict[str, Any] = {} if settings.requester_pays else {"project": None}  # only billing needs a project
        if settings.anonymous:
            options |= {
                "credentials": AnonymousCredentials(),
                "client_options": {"api_endpoint": settings.endpoint_url},
            }
        try:
            self._client = Client(**options)
        except (GoogleAuthError, OSError) as error:
            raise JobError(
                f"Cannot set up Google Cloud Storage: {describe(error)}. Run `gcloud auth application-default login` "
                "or set GOOGLE_APPLICATION_CREDENTIALS. For `requester_pays`, also set GOOGLE_CLOUD_PROJECT."
            ) from None
        self._payer = self._client.project if settings.requester_pays else None
        if not getattr(self._client._http, "is_mtls", False):  # that adapter holds the client's certificate
            adapted(self._client._http)

    def start_upload(self, uri: str) -> "_ResumableUpload":
        retry = DEFAULT_RETRY.with_timeout(PATIENCE_SECONDS)
        return _ResumableUpload(
            self, uri, _Writer(self._blob(uri), CHUNK_BYTES, retry=retry, if_generation_match=_ABSENT)
        )

    def _blob(self, uri: str) -> Any:
        bucket, key = split(uri)
        return self._client.bucket(bucket, self._payer).blob(key)

    def _head(self, uri: str) -> FileInfo:
        (blob := self._blob(uri)).reload(retry=_BRIEF_RETRY)
        return _info(blob)

    def _list(self, prefix: str, limit: int, token: str | None = None, first: str | None = None) -> Page:
        bucket, key = split(prefix)
        blobs = self._client.bucket(bucket, self._payer).list_blobs(
            prefix=key,
            page_size=limit,
            page_token=token,
            start_offset=first and split(first)[1],
            fields="items(name,size,updated,generation),nextPageToken",
            retry=_BRIEF_RETRY,
        )
        return Page(list(map(_info, next(blobs.pages))), blobs.next_page_token)

    def _get(self, uri: str, start: int, size: int | None, stamp: str | None) -> bytes:
        return self._blob(uri).download_as_bytes(
            start=start or None,
            end=None if size is None else start + size - 1,
            if_generation_match=stamp and int(stamp),
            raw_download=True,  # the stored bytes, whose size the listing gave
            checksum=None,
            single_shot_download=True,
            retry=_BRIEF_RETRY,
        )

    def _put_if_absent(self, uri: str, data: bytes) -> None:
        self._blob(uri).upload_from_string(
            data, "application/octet-stream", if_generation_match=_ABSENT, retry=_BRIEF_RETRY
        )

    def _delete(self, uri: str) -> None:
        self._blob(uri).delete(retry=_BRIEF_RETRY)

    def _cause(self, error: Exception) -> Cause:
        if isinstance(error, _TRANSIENT_ERRORS):
            return Cause.TRANSIENT
        status = error.response.status_code if isinstance(error, InvalidResponse) else getattr(error, "code", None)
        return Cause.of_status(status or 0)


class _Writer(BlobWriter):  # type: ignore[misc]
    def __del__(self) -> None:
        """Collecting a file object closes it, which would make half a file appear."""


class _ResumableUpload:
    """Google's multipart uploads take no condition. A resumable upload does, but needs its parts in order."""

    def __init__(self, bucket: Gcs, uri: str, writer: _Writer) -> None:
        self._bucket, self._uri, self._writer = bucket, uri, writer
        self._waiting: dict[int, Sequence[memoryview]] = {}
        self._sent_parts = self._size = 0
        self._exists = False
        self._sending = threading.Lock()

    def write(self, number: int, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._sending:
            self._waiting[number] = buffers
            while not self._exists and self._sent_parts in self._waiting:
                self._send(b"".join(self._waiting.pop(self._sent_parts)))
                self._sent_parts += 1

    def finish(self) -> bool:
        return not self._exists and self._bucket.finish_upload(
            self._uri, self._size, self._writer.close, repeatable=False
        )

    def discard(self) -> None:
        self._bucket.call("write", self._uri, self._writer.terminate, repeatable=False)

    def _send(self, data: bytes) -> None:
        # The writer repeats a request itself, from the last byte that the server confirms.
        written = self._bucket.call(
            "write", self._uri, lambda: self._writer.write(data), {Cause.CONDITION: None}, repeatable=False
        )
        self._exists, self._size = written is None, self._size + len(data)


def _info(blob: Any) -> FileInfo:
    return FileInfo(f"gs://{blob.bucket.name}/{blob.name}", blob.size, blob.updated.timestamp(), str(blob.generation))
