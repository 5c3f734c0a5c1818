"""The files of a source, found by listing it once, and helpers that turn them into episodes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from latentmill.config.job import SourceSpec
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, JobError, SourceError
from latentmill.core.uris import FileInfo, absolute, resolve
from latentmill.filesystems import storage_of, use_settings
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.filesystems.disk import Disk
from latentmill.sources import suffixes
from latentmill.sources.file_finder import WILDCARD, FileFinder
from latentmill.sources.file_groups import FileGroup, named_group

_ZARR_METADATA = "/.zarray"  # the only hidden file that is listed

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Tree:
    files: dict[str, FileInfo]  # by their path below the source, without hidden files
    is_one_file: bool
    beside: dict[str, FileInfo] = field(default_factory=dict)  # side files, which may lie outside the source, by URI

    @classmethod
    def scan(cls, spec: SourceSpec) -> "Tree":
        path = spec.path
        use_settings(path, spec.storage)
        if file := storage_of(path).stat(path):
            tree = cls({posixpath.basename(path): file}, is_one_file=True)
        else:
            prefix = path.rstrip("/") + "/"
            files = {file.uri.removeprefix(prefix): file for file in _walk(path)}
            if not files:
                raise JobError(f"The source {path} does not exist, or holds no files. Check the path and its mount.")
            shown = (name for name in files if "/." not in ("/" + name).removesuffix(_ZARR_METADATA))
            tree = cls({name: files[name] for name in shown}, is_one_file=False)
            for table in spec.annotations or ():  # which may lie in the source, and must not pass for a side file
                tree.files.pop(absolute(table).removeprefix(absolute(path).rstrip("/") + "/"), None)
        tree.beside.update((resolve(file.uri), file) for file in tree._side_files(spec))
        return tree

    def side_file_of(self, spec: SourceSpec, episode: str) -> str:
        """The URI that `source.side_file` gives for an episode, as a FileFinder takes it."""
        folder, pattern = self._split_side_file(spec)
        pattern = pattern.replace("*", WILDCARD)
        # Fill in the id before normalising the path, or a `..` after `{id}` would remove it.
        return resolve("./" + pattern.replace("{id}", episode).replace("{name}", posixpath.basename(episode)), folder)

    def ending(self, *suffixes: str) -> dict[str, FileInfo]:
        return {name: file for name, file in self.files.items() if name.lower().endswith(suffixes)}

    def starting(self, *prefixes: str) -> dict[str, FileInfo]:
        return {name: file for name, file in self.files.items() if name.startswith(prefixes)}

    def named(self, *suffixes: str) -> dict[str, FileInfo]:
        """Like `ending`, except that a source which is a single file may have any suffix."""
        return self.files if self.is_one_file else self.ending(*suffixes)

    def groups(
        self,
        files: Mapping[str, FileInfo],
        refs_of: Callable[[FileInfo], Iterable[EpisodeRef]],
        id_of: Callable[[str], str] | None = None,
    ) -> Iterator[FileGroup]:
        """A group for each of these files, which each hold several episodes."""
        for name, info in files.items():
            own_id = "" if self.is_one_file else (id_of or stem)(name)
            yield named_group(own_id, (info,), partial(refs_of, info), errors=(EpisodeError, SourceError))

    def _split_side_file(self, spec: SourceSpec) -> tuple[str, str]:
        """Split `source.side_file` into the folder before its first placeholder, and the rest."""
        pattern = spec.side_file or ""
        cut = pattern.partition("{")[0].rfind("/") + 1
        base = posixpath.dirname(spec.path) if self.is_one_file else spec.path
        return resolve(pattern[:cut] or ".", base), pattern[cut:]

    def _side_files(self, spec: SourceSpec) -> Iterable[FileInfo]:
        if spec.manifest:  # its rows say where they lie
            return []
        if spec.path.endswith(".lance"):  # its videos and metadata are tables beside it
            return [file for kind in ("videos", "episodes") for file in _walk(f"{stem(spec.path)}_{kind}.lance")]
        if self.is_one_file and self.ending(*suffixes.HDF5):  # ManiSkill's metadata
            return _existing([stem(spec.path) + ".json"])
        named = self._named_side_files(spec) if spec.side_file else []
        if not (self.is_one_file and self.ending(*suffixes.VIDEOS)):
            return named
        usual = () if spec.side_file or spec.actions == () else suffixes.SIDE_FILES
        return [*named, *_existing(stem(spec.path) + suffix for suffix in (*usual, suffixes.CAPTION))]

    def _named_side_files(self, spec: SourceSpec) -> list[FileInfo]:
        folder, pattern = self._split_side_file(spec)
        if ".." not in pattern.split("/"):
            ending = re.split("[}*]", pattern)[-1]
            return [file for file in _walk(folder) if file.uri.endswith(ending)]
        # How far `..` climbs depends on the id, which is a file's path or its folder. So look each one up.
        videos = self.named(*suffixes.VIDEOS)
        ids = {*map(stem, videos or self.ending(*suffixes.ARRAYS)), *map(posixpath.dirname, videos or self.files)}
        uris, root = {self.side_file_of(spec, name) for name in ids}, resolve(spec.path) + "/"
        listed, outside = FileFinder(self.files.values()), FileFinder((), looks_further=True)
        return [
            file for uri in uris for file in listed.find(uri) or ([] if uri.startswith(root) else outside.find(uri))
        ]


def by_folder(files: Mapping[str, FileInfo]) -> dict[str, dict[str, FileInfo]]:
    """Group files by their folder, and sort them by name."""
    folders: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    for name, file in sorted(files.items()):
        folders[posixpath.dirname(name)][posixpath.basename(name)] = file
    return folders


def concurrently(read: Callable[[K], T], files: Iterable[K]) -> list[T]:
    """Read a little of many files. In a bucket, most of that time is spent waiting."""
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(read, files))


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _walk(folder: str) -> list[FileInfo]:
    storage = storage_of(folder)
    return storage.walk(folder, broken_links=True) if isinstance(storage, Disk) else storage.walk(folder)


def _existing(uris: Iterable[str]) -> list[FileInfo]:
    return [file for uri in uris if (file := storage_of(uri).stat(uri))]
