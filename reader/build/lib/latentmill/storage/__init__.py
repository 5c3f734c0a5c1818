"""Internal. Bytes by URI: on a disk, in an S3 bucket or on the Hugging Face Hub."""

from latentmill.core.uris import is_remote
from latentmill.storage.base import Storage


def storage_of(uri: str) -> Storage:
    if uri.startswith("hf://"):
        from latentmill.storage.hub import Hub

        return Hub()
    if is_remote(uri):
        from latentmill.storage.s3 import connect

        return connect()
    from latentmill.storage.disk import Disk

    return Disk()
