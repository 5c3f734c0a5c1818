"""Find the source files that a run need not open, in formats where each file lists its own episodes.

The stamps table has a file's stamp beside each of its episodes, but only while all of them are up to date.
"""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from latentmill.config.job import Request
from latentmill.pipeline.planning.stamps import are_provisional
from latentmill.store.queries import is_among, present


def up_to_date_files(stamps: pa.Table, request: Request) -> set[str]:
    """The stamps of the files in which this run has nothing to do, provided that they have not changed."""
    named = set(request.episodes or ())
    if request.limit_episodes or (request.force and not named) or present(stamps["episode"], named) != named:
        return set()
    is_wanted = are_provisional(stamps["stamp"]) | is_among(stamps["episode"], named)
    return _distinct(stamps["file"]) - _distinct(stamps["file"].filter(is_wanted))


def outside(stamps: pa.Table, files: Collection[str]) -> pa.Table:
    """The stamps of the episodes that are in none of these files."""
    return stamps.filter(~is_among(stamps["file"], files)) if files else stamps


def has_any(stamps: pa.Table, files: Collection[str], episodes: Collection[str]) -> bool:
    """Whether one of these files has one of these episodes."""
    return bool((is_among(stamps["file"], files) & is_among(stamps["episode"], episodes)).any())


def _distinct(files: pa.ChunkedArray) -> set[str]:
    return set(pc.unique(files).drop_null().to_pylist())
