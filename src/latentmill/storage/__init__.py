"""Internal. Bytes by URI: on a disk, in an S3 bucket or on the Hugging Face Hub."""

from latentmill.core.errors import JobError
from latentmill.core.storage_spec import FROM_ENVIRONMENT, StorageSpec
from latentmill.core.uris import is_remote
from latentmill.storage.base import Storage

_source_settings: dict[str, StorageSpec] = {}  # by the URI of each source that this process reads, and of its bucket


def use_settings(source: str, settings: StorageSpec) -> None:
    """Make `storage_of` reach this source with its `source.storage`, and also the side files in the same bucket."""
    if is_remote(source):
        _source_settings[source] = _source_settings["/".join(source.split("/")[:3])] = settings


def storage_of(uri: str) -> Storage:
    """The storage of a source's file."""
    folder = uri if is_remote(uri) else ""
    while folder and folder not in _source_settings:
        folder = folder.rpartition("/")[0]
    return connect(uri, _source_settings.get(folder, FROM_ENVIRONMENT))


def connect(uri: str, settings: StorageSpec = FROM_ENVIRONMENT) -> Storage:
    """The storage of any other file. A store or weights never take a source's settings, even in the same bucket."""
    if settings is not FROM_ENVIRONMENT and (problem := settings.problem_with(uri)):
        raise JobError(f"{uri}: `source.storage` {problem}")
    if uri.startswith("hf://"):
        from latentmill.storage.hub import Hub

        return Hub()
    if is_remote(uri):
        from latentmill.storage import s3

        return s3.connect(settings)
    from latentmill.storage.disk import Disk

    return Disk()
