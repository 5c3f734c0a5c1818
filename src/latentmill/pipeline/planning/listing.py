"""List a source's episodes, and give each a stamp that changes whenever its files may have."""

import re
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from latentmill.config.job import Request, SourceSpec
from latentmill.core.alignment import Alignment
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError, SourceError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.messages import count, natural_key, some
from latentmill.filesystems import pin
from latentmill.filesystems.disk import BROKEN_LINK
from latentmill.pipeline.planning.skipping import Found, Marks, list_changed
from latentmill.sources.annotations import Annotations
from latentmill.sources.damage import broken_link
from latentmill.sources.filetypes.episode_tables import find_table
from latentmill.sources.inclusion import Choice, unread_file_warnings
from latentmill.sources.registry import FORMATS, detect, revision_of, source_class
from latentmill.sources.tree import Tree, stem
from latentmill.store.queries import is_among
from latentmill.store.stamps import StampTable


class _Result(NamedTuple):
    episodes: dict[str, EpisodeRef]
    warnings: list[str]
    skipped: set[str]
    groups: dict[str, list[str]]


class Listing:
    """The constructor lists the source's files. None is opened until the format or the episodes are needed."""

    def __init__(self, spec: SourceSpec) -> None:
        self.spec, self.is_included = spec, Choice(spec)
        self.commit = pin(spec.path)  # of a source on the Hub
        self.tree = Tree.scan(spec)
        self._annotation_files = [find_table(table, "source.annotations") for table in spec.annotations or ()]
        self._listed_at = time.time()
        # Set these before the episodes are used:
        self.recorded_formats: set[str] = set()  # of the published datasets
        self.published: Sequence[StampTable] = ()  # the file groups that all of them are up to date with are skipped
        self.wanted: set[str] = set()  # episodes whose groups are listed all the same

    def hash_as(self, format: str) -> str:
        """A hash of all file stamps, the source's keys and the reader. If it is unchanged, no episode has changed."""
        return hash_json([self._files_hash, format, revision_of(format), self.spec.listing_settings()])

    @cached_property
    def _files_hash(self) -> str:
        files = sorted(
            f"{name}\0{file.stamp}\0{file.inode}" for name, file in (self.tree.files | self.tree.beside).items()
        )
        files += [f"{file.stamp}\0{file.inode}" for file in self._annotation_files]
        if self.spec.manifest:  # it may lie outside the source, and so may the files that it names
            files.append(hash_json([self.stamps, self.warnings]))
        return hash_bytes("\0".join(files).encode(errors="surrogateescape"))

    @cached_property
    def format(self) -> str:
        return detect(self.spec, self.tree, self.recorded_formats)

    @cached_property
    def alignment(self) -> Alignment:
        direction = self.spec.alignment or source_class(self.format).alignment
        return Alignment(direction, self.spec.rows_per_frame, self.spec.frame_stride)

    @property
    def episodes(self) -> dict[str, EpisodeRef]:
        """The episodes that the job includes, in natural order, except those of skipped groups.

        With `missing: keep`, an episode that lacks some of its files is left out, as if all of them were gone.
        """
        return self._result.episodes

    @property
    def warnings(self) -> list[str]:
        return self._result.warnings

    @property
    def skipped(self) -> Collection[str]:
        """The marks of the groups that are not listed."""
        return self._result.skipped

    @property
    def groups(self) -> dict[str, list[str]]:
        """The episodes of each listed group that a later run may skip, by its mark."""
        return self._result.groups

    @cached_property
    def _result(self) -> _Result:
        annotations = Annotations(self._annotation_files, self.spec) if self._annotation_files else None
        settings = f"{self.format} {revision_of(self.format)} {self.spec.listing_settings()}"
        marks = Marks(self.spec.path, settings, annotations)
        found, warnings = self._find(marks, marks.finished(self.published, self.wanted))
        skipped_ids = self.published[0].inside(found.skipped) if found.skipped else None
        if skipped_ids and is_among(skipped_ids, [ref.id for ref in found.refs]).any():
            (found, warnings), skipped_ids = self._find(marks, {}), None  # so that the error names both files
        refs = sorted(found.refs, key=lambda ref: natural_key(ref.id))
        included = [ref for ref in refs if self.is_included(ref.id)]
        if annotations:
            included = [replace(ref, annotations=annotations.of(ref.id)) for ref in included]
            ids = {ref.id for ref in included}.union(skipped_ids.to_pylist() if skipped_ids else ())
            warnings += annotations.warnings(ids, self.is_included)
        if not self.spec.manifest:  # which names its missing files itself
            included = list(map(_with_links_checked, included))
        _check_ids(included, self.spec.path)
        if self.spec.missing == "keep" and (gone := [ref for ref in included if ref.files_missing]):
            warnings.append(
                f"The files of {count(len(gone), 'listed episode')} are gone: {some(ref.id for ref in gone)}. "
                f"{gone[0].id}: {gone[0].problem}"
            )
            included = [ref for ref in included if not ref.files_missing]
        if not (included or found.skipped) and self.spec.missing == "remove":
            raise SourceError(
                f"{self.spec.path} has no episodes to encode. Found: {some(ref.id for ref in refs)}. "
                "Check `source.path`, `source.include` and `source.exclude`."
            )
        return _Result({ref.id: ref for ref in included}, warnings, set(found.skipped), found.groups)

    def _find(self, marks: Marks, finished: dict[str, str]) -> tuple[Found, list[str]]:
        with closing(source_class(self.format)(self.spec)) as source:
            found = list_changed(source, self.tree, marks, finished, self.is_included)
        if self.format not in FORMATS:  # a plugin may use files that it does not list
            return found, source.warnings
        read = chain.from_iterable(chain(found.skipped.values(), (ref.files for ref in found.refs)))
        unread = unread_file_warnings(self.tree, self.spec, self.format, read, source.known_files)
        return found, [*source.warnings, *unread]

    @cached_property
    def stamps(self) -> dict[str, str]:
        settings = hash_json([self.format, self.spec.reading_settings(), revision_of(self.format)])
        return {ref.id: _stamp(ref, self.spec.path, settings) for ref in self.episodes.values()}

    @cached_property
    def too_young(self) -> set[str]:
        newest = self._listed_at - self.spec.min_age if self.spec.min_age else float("inf")
        return {ref.id for ref in self.episodes.values() if any(file.modified > newest for file in ref.files)}

    def narrowed(self, request: Request, gone: Collection[str] = ()) -> list[str]:
        """The ids that this run looks at. The request may also name failed episodes that are `gone`."""
        ids = list(self.episodes)[: request.limit_episodes]
        if request.episodes is None:
            return ids
        meant = {name: [name] if name in self.episodes else self._inside(name) for name in request.episodes}
        if unknown := [name for name, own in meant.items() if not own and name not in gone]:
            raise JobError(f"{self.spec.path} has no episode {some(unknown)}. Choose from: {some(self.episodes)}.")
        named = set(chain(*meant.values()))
        return [name for name in ids if name in named]

    def _inside(self, name: str) -> list[str]:
        """The episodes of a file or folder. A broken file fails under its own name, which then stands for them."""
        files = {file for path, file in self.tree.files.items() if stem(path) == name}
        refs = self.episodes.values()
        return [ref.id for ref in refs if ref.id.startswith(f"{name}/") or not files.isdisjoint(ref.files)]


def recorded_settings(spec: SourceSpec) -> dict[str, Any]:
    """The keys that a version records beside the path and format. Only a job can give trust, and never a dataset."""
    return spec.model_dump(mode="json", exclude_defaults=True, exclude={"path", "format", "trust_pickle"})


def selection_of(spec: SourceSpec) -> dict[str, Any]:
    """The settings that all episodes of a version must have been read with."""
    return spec.model_dump(mode="json", include={"cameras", "actions"}, exclude_none=True)


def _with_links_checked(ref: EpisodeRef) -> EpisodeRef:
    broken = next((file for file in ref.files if file.stamp == BROKEN_LINK), None)
    return replace(ref, problem=broken_link(broken), files_missing=True) if broken else ref


def _stamp(ref: EpisodeRef, root: str, settings: str) -> str:
    # File names are included because they decide which file is which camera, frame or column.
    files = [(file.uri.removeprefix(root), file.stamp, file.inode) for file in ref.files]
    annotations = "" if ref.problem else ref.annotations  # a failure stays the same failure
    text = f"{settings} {ref.at} {files}{ref.notes}{bool(ref.problem)}{annotations}"
    return hash_bytes(text.encode(errors="backslashreplace"))


def _check_ids(refs: list[EpisodeRef], path: str) -> None:
    for name, times in Counter(ref.id for ref in refs).items():
        if times > 1:
            files = some(ref.files[0].uri for ref in refs if ref.id == name)
            raise SourceError(f"Several episodes would have the id `{name}`: {files}. Rename or move all but one.")
        if not name.isascii() and re.search("[\ud800-\udfff]", name):
            raise SourceError(f"{path}: the name of episode {name!r} is not valid UTF-8. Rename it.")
