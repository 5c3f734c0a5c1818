"""Classify a read error: bad episode, wrong job, machine fault, or a file that is still being written."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, JobError, SourceError, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.filesystems import storage_of
from latentmill.filesystems.disk import BROKEN_LINK


@contextmanager
def classifying_errors(ref: EpisodeRef) -> Iterator[None]:
    """Raise an EpisodeError for any exception, unless the machine, the job or the whole source is at fault."""
    try:
        yield
    except EpisodeError:
        raise
    except Exception as error:
        uri = ref.files[0].uri
        raise_if_machine_fault(error, f"Reading {uri}")
        if isinstance(error, JobError | SourceError) and not changed_episodes([ref]):
            raise
        raise EpisodeError(
            f"{uri} cannot be read: {describe(error)}. Copy it again, or list the episode under `source.exclude`."
        ) from error


@contextmanager
def failing_the_source() -> Iterator[None]:
    """Turn an EpisodeError into a SourceError, for a file that all episodes depend on."""
    try:
        yield
    except EpisodeError as error:
        raise SourceError(str(error)) from None


def changed_episodes(refs: Iterable[EpisodeRef]) -> set[str]:
    """The ids of the episodes with a file that changed or vanished since it was listed."""
    refs = list(refs)
    files = {file for ref in refs for file in ref.files}
    now: dict[str, FileInfo | None] = {}
    for _, together in groupby(sorted({file.uri for file in files}), lambda uri: uri.split("/")[:3]):  # by bucket
        uris = list(together)
        now |= storage_of(uris[0]).stat_many(uris)
    # A link that is still broken has not changed.
    changed = {file for file in files if file.stamp != (found.stamp if (found := now[file.uri]) else BROKEN_LINK)}
    return {ref.id for ref in refs if not changed.isdisjoint(ref.files)}


def require(module: str, extra: str, reading: str) -> Any:
    """Import an optional library, or name its extra. Never call this in `recognises`, which runs for every source."""
    if find_spec(package := module.partition(".")[0]) is None:
        raise JobError(
            f"Reading {reading} needs the module `{package}`, which is not installed. "
            f"Install latentmill with its `{extra}` extra: pip install '.[{extra}]'"
        )
    return import_module(module)
