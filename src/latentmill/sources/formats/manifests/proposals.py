"""Notice a table that lists a source's files, and propose the keys that read it as a manifest."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from latentmill.core.errors import Error
from latentmill.sources import suffixes
from latentmill.sources.filetypes import episode_tables
from latentmill.sources.filetypes.episode_tables import Row
from latentmill.sources.tree import Tree

_MOST_TABLES = 8  # a folder with more has one for each episode
_SAMPLED_ROWS = 20
_TASK_COLUMNS = ("task", "instruction", "prompt", "caption", "text", "description")
_FRAME_FILES = (*suffixes.VIDEOS, *suffixes.PICTURES)


def likely_manifest(tree: Tree) -> dict[str, Any]:
    """The source keys for the first table at the top of the source that has a column of its videos or pictures."""
    tables = sorted(name for name in tree.ending(*episode_tables.SUFFIXES) if "/" not in name)
    for name in tables if len(tables) <= _MOST_TABLES else ():
        with suppress(Error):
            if keys := keys_for(episode_tables.read_rows(tree.files[name]), tree):
                return {"manifest": name, **keys}
    return {}


def keys_for(rows: Sequence[Row], tree: Tree) -> dict[str, Any]:
    """`cameras`, and perhaps `side_file` and `task`. Empty if no column names frames."""
    sample = [row.written for row in rows[:_SAMPLED_ROWS]]
    columns = list(dict.fromkeys(name for row in sample for name in row))

    def naming(paths: set[str]) -> list[str]:
        found = {name: sum(posixpath.normpath(str(row.get(name))) in paths for row in sample) for name in columns}
        return [name for name in columns if 2 * found[name] >= len(sample)]

    folders = set(map(posixpath.dirname, tree.ending(*suffixes.PICTURES)))
    # A picture beside a video is its first frame or a reference, and no camera.
    cameras = naming({*tree.ending(*suffixes.VIDEOS), *folders}) or naming(set(tree.ending(*_FRAME_FILES)))
    if not cameras:
        return {}
    keys: dict[str, Any] = {"cameras": {name if len(cameras) > 1 else "main": f"{{{name}}}" for name in cameras}}
    if side_files := naming(set(tree.ending(*suffixes.SIDE_FILES, *suffixes.PICKLES))):
        keys["side_file"] = f"{{{side_files[0]}}}"
    if tasks := [name for usual in _TASK_COLUMNS for name in columns if name.lower() == usual]:
        keys["task"] = f"{{{tasks[0]}}}"
    return keys
