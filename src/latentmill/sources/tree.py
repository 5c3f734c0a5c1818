"""The files of a source, from one listing."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from latentmill.config.job import SourceSpec
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, JobError, SourceError
from latentmill.core.uris import FileInfo, resolve
from latentmill.storage import storage_of

_ZARR_METADATA = "/.zarray"  # the one hidden file that holds data


@dataclass(frozen=True)
class Tree:
    files: dict[str, FileInfo]  # by their path below the source. Hidden files are left out
    is_one_file: bool
    beside: dict[str, FileInfo] = field(default_factory=dict)  # by URI: those that `source.side_file` may name

    @classmethod
    def scan(cls, spec: SourceSpec) -> "Tree":
        path, storage = spec.path, storage_of(spec.path)
        if file := storage.stat(path):
            tree = cls({posixpath.basename(path): file}, is_one_file=True)
        else:
            prefix = path.rstrip("/") + "/"
            files = {file.uri.removeprefix(prefix): file for file in storage.walk(path)}
            if not files:
                raise JobError(f"The source {path} does not exist, or holds no files. Check the path and its mount.")
            shown = (name for name in files if "/." not in ("/" + name).removesuffix(_ZARR_METADATA))
            tree = cls({name: files[name] for name in shown}, is_one_file=False)
        if spec.side_file:
            folder = posixpath.dirname(tree.side_pattern(spec).partition("{")[0]) or "."
            found, ending = storage_of(folder).walk(folder), spec.side_file.rpartition("}")[2]
            tree.beside.update((resolve(file.uri), file) for file in found if file.uri.endswith(ending))
        return tree

    def side_pattern(self, spec: SourceSpec) -> str:
        return resolve(spec.side_file or "", posixpath.dirname(spec.path) if self.is_one_file else spec.path)

    def ending(self, *suffixes: str) -> dict[str, FileInfo]:
        return {name: file for name, file in self.files.items() if name.lower().endswith(suffixes)}

    def named(self, *suffixes: str) -> dict[str, FileInfo]:
        """Like `ending`, but a file that the job names itself may have any suffix."""
        return self.files if self.is_one_file else self.ending(*suffixes)

    def parts(
        self,
        files: Mapping[str, FileInfo],
        refs_of: Callable[[FileInfo], Iterable[EpisodeRef]],
        id_of: Callable[[str], str] | None = None,
    ) -> Iterator[EpisodeRef]:
        """The episodes of files that hold several. In a folder, a bad file fails alone, and ids name the file."""
        for name, info in files.items():
            own_id = (id_of or stem)(name)
            try:
                found = list(refs_of(info))
            except (EpisodeError, SourceError) as error:
                if self.is_one_file:
                    raise SourceError(str(error)) from None
                yield EpisodeRef(own_id, (info,), problem=str(error))
                continue
            yield from found if self.is_one_file else (replace(ref, id=f"{own_id}/{ref.id}") for ref in found)


def numbered(info: FileInfo, spans: Iterable[tuple[int, int]]) -> list[EpisodeRef]:
    """`spans` gives the first row and the length of each of a file's episodes."""
    return [EpisodeRef(str(index), (info,), span, span[1]) for index, span in enumerate(spans)]


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]
