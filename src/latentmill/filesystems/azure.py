"""Storage on Azure Blob Storage: `az://<container>/<path>`, in the account that the environment names."""

import os
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import requests
from azure.core import MatchConditions
from azure.core.exceptions import AzureError, IncompleteReadError, ServiceRequestError, ServiceResponseError
from azure.storage.blob import BlobBlock, BlobClient, BlobServiceClient, LinearRetry

from latentmill.core.errors import JobError
from latentmill.core.storage_spec import StorageSpec
from latentmill.core.uris import FileInfo
from latentmill.filesystems.adapter import adapted
from latentmill.filesystems.bucket import Bucket, Cause, Page, split

_ONE_REQUEST_BYTES = 4 * 2**30  # the client would split a larger read or write into many small requests
_CAUSES = {"ContainerNotFound": Cause.NO_BUCKET, "BlobAlreadyExists": Cause.CONDITION, "BlobArchived": Cause.ARCHIVED}


class Azure(Bucket):
    errors = (AzureError, OSError)
    settings_to_check = (
        "the account and the credentials (AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING)"
    )

    def __init__(self, settings: StorageSpec) -> None:
        try:
            self._client = BlobServiceClient(
                *account_of(settings),
                session=adapted(requests.Session()),
                retry_policy=LinearRetry(backoff=1, retry_total=3, random_jitter_range=1),
                max_single_get_size=_ONE_REQUEST_BYTES,
                max_single_put_size=_ONE_REQUEST_BYTES,
            )
        except (KeyError, ValueError):  # whose text could quote a key
            raise JobError(
                "Cannot set up Azure: set AZURE_STORAGE_ACCOUNT_NAME to the storage account's name, or "
                "AZURE_STORAGE_CONNECTION_STRING to its whole connection string."
            ) from None

    def start_upload(self, uri: str) -> "_BlockUpload":
        return _BlockUpload(self, uri, self._blob(uri))

    def _blob(self, uri: str) -> BlobClient:
        return self._client.get_blob_client(*split(uri))

    def _head(self, uri: str) -> FileInfo | None:
        blob = self._blob(uri).get_blob_properties()
        return None if _is_folder(blob) else _info(uri, blob)

    def _list(self, prefix: str, limit: int, token: str | None = None, first: str | None = None) -> Page:
        container, key = split(prefix)
        blobs = self._client.get_container_client(container).list_blobs(key or None, "metadata", results_per_page=limit)
        pages: Any = blobs.by_page(token)
        files = [_info(f"az://{container}/{blob.name}", blob) for blob in next(pages) if not _is_folder(blob)]
        return Page(files, pages.continuation_token)

    def _get(self, uri: str, start: int, size: int | None, stamp: str | None) -> bytes:
        condition: Any = {"etag": f'"{stamp}"', "match_condition": MatchConditions.IfNotModified} if stamp else {}
        return self._blob(uri).download_blob(start if start or size else None, size, **condition).readall()

    def _put_if_absent(self, uri: str, data: bytes) -> None:
        self._blob(uri).upload_blob(data, overwrite=False)

    def _delete(self, uri: str) -> None:
        self._blob(uri).delete_blob()

    def _cause(self, error: Exception) -> Cause:
        if isinstance(error, ServiceRequestError | ServiceResponseError | IncompleteReadError | OSError):
            return Cause.TRANSIENT
        return _CAUSES.get(getattr(error, "error_code", "")) or Cause.of_status(getattr(error, "status_code", 0) or 0)


class _BlockUpload:
    def __init__(self, bucket: Azure, uri: str, blob: BlobClient) -> None:
        self._bucket, self._uri, self._blob = bucket, uri, blob
        self._name = secrets.token_hex(8)  # all writers of a blob share one set of uncommitted blocks
        self._sizes: dict[str, int] = {}

    def write(self, number: int, offset: int, buffers: Sequence[memoryview]) -> None:
        block, data = f"{self._name}{number:06d}", b"".join(buffers)
        self._bucket.call("write", self._uri, lambda: self._blob.stage_block(block, data))
        self._sizes[block] = len(data)

    def finish(self) -> bool:
        blocks = [BlobBlock(block) for block in sorted(self._sizes)]
        request = partial(self._blob.commit_block_list, blocks, match_condition=MatchConditions.IfMissing)
        return self._bucket.finish_upload(self._uri, sum(self._sizes.values()), request)

    def discard(self) -> None:
        """Azure has no request for this. It deletes uncommitted blocks after a week."""


def account_of(settings: StorageSpec) -> tuple[str, Any]:
    """The account's URL and the credential. A key or token in the environment is only for the environment's account."""
    credential: Any = None
    if settings.endpoint_url:
        url = settings.endpoint_url
    elif connection := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        client = BlobServiceClient.from_connection_string(connection)
        (url, _, token), key = client.url.partition("?"), client.credential
        credential = token or key
    else:
        url = f"https://{os.environ['AZURE_STORAGE_ACCOUNT_NAME']}.blob.core.windows.net"
        credential = os.environ.get("AZURE_STORAGE_ACCOUNT_KEY") or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
    if credential or settings.anonymous:
        return url, None if settings.anonymous else credential
    from azure.identity import DefaultAzureCredential

    return url, DefaultAzureCredential()


def _is_folder(blob: Any) -> bool:
    """An account with a hierarchical namespace lists each folder as an empty blob."""
    return (blob.metadata or {}).get("hdi_isfolder") == "true"


def _info(uri: str, blob: Any) -> FileInfo:
    return FileInfo(uri, blob.size, blob.last_modified.timestamp(), blob.etag.strip('"'))
