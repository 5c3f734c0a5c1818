"""Find the files that a path names: one file, the files of a folder, or those that match a `*` in its last part."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo, absolute, resolve
from latentmill.filesystems import storage_of

# Takes the place of a pattern's `*` before it is filled in, so that a `*` in an id or a cell stays a character.
WILDCARD = "\N{OBJECT REPLACEMENT CHARACTER}"


class FileFinder:
    """Takes resolved URIs. With `looks_further`, what is not among the listed `files` is looked up in its storage."""

    def __init__(self, files: Iterable[FileInfo], looks_further: bool = False) -> None:
        self._files = {absolute(resolve(file.uri)): file for file in files}
        self._looks_further = looks_further
        self._folders: dict[str, list[FileInfo]] = defaultdict(list)
        for uri, file in self._files.items():
            self._folders[posixpath.dirname(uri)].append(file)

    def find(self, uri: str) -> list[FileInfo]:
        """The file at `uri`, or the matches of a WILDCARD in the order of their numbers."""
        folder, name = posixpath.split(uri)
        if WILDCARD in name:
            pattern = re.compile(".*".join(map(re.escape, name.split(WILDCARD))))
            return [file for file in self.inside(folder or ".") if pattern.fullmatch(posixpath.basename(file.uri))]
        file = self._files.get(absolute(uri))
        if file is None and self._looks_further and absolute(uri) not in self._folders:
            file = storage_of(uri).stat(uri)
        return [file] if file else []

    def inside(self, folder: str) -> Sequence[FileInfo]:
        if (key := absolute(folder)) not in self._folders and self._looks_further:
            below = storage_of(folder).walk(folder)
            self._folders[key] = [file for file in below if resolve(posixpath.dirname(file.uri)) == folder]
        shown = (file for file in self._folders.get(key, ()) if not posixpath.basename(file.uri).startswith("."))
        return sorted(shown, key=lambda file: natural_key(file.uri))


def as_written(uri: str) -> str:
    """For a message."""
    return uri.replace(WILDCARD, "*")
