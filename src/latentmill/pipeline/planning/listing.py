"""List a source's episodes, and give each a stamp that changes whenever its files may have."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from latentmill.config.job import Request, SourceSpec
from latentmill.core import RELEASE
from latentmill.core.alignment import Alignment
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError, SourceError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.messages import count, natural_key, some
from latentmill.filesystems import pin
from latentmill.filesystems.disk import BROKEN_LINK
from latentmill.sources.annotations import with_annotations
from latentmill.sources.damage import broken_link
from latentmill.sources.filetypes.episode_tables import find_table
from latentmill.sources.inclusion import Choice, unread_file_warnings
from latentmill.sources.registry import FORMATS, detect, source_class
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

# Raise this when a fix to a reader means that published datasets may hold wrong values. It is part of every stamp, so
# the next run reads each episode once more. Frames that come out the same keep their latents.
READER_REVISION = 2


class Listing:
    """The constructor lists the source's files. None is opened until the format or the episodes are needed."""

    def __init__(self, spec: SourceSpec) -> None:
        self.spec, self.is_included = spec, Choice(spec)
        self.commit = pin(spec.path)  # of a source on the Hub
        self.tree = Tree.scan(spec)
        self._annotations = find_table(spec.annotations, "source.annotations") if spec.annotations else None
        self._listed_at = time.time()
        self.recorded_formats: set[str] = set()  # of the published datasets. Add them before `format` is used
        self.warnings: list[str] = []  # filled in when `episodes` is first used
        self.skipped: frozenset[str] = frozenset()  # the stamps of the files whose episodes are left out
        self.file_episodes: dict[str, list[str]] = {}  # by stamp, for the files that a later run may skip

    @cached_property
    def hash(self) -> str:
        """A hash of all file stamps and source settings. If it is unchanged, no episode has changed."""
        files = sorted(
            f"{name}\0{file.stamp}\0{file.inode}" for name, file in (self.tree.files | self.tree.beside).items()
        )
        files += [f"{file.stamp}\0{file.inode}" for file in [self._annotations] if file]
        if self.spec.manifest:  # it may lie outside the source, and so may the files that it names
            files.append(hash_json([self.stamps, self.warnings]))
        text = "\0".join([RELEASE, str(READER_REVISION), self.spec.listing_settings(), *files])
        return hash_bytes(text.encode(errors="surrogateescape"))

    @cached_property
    def format(self) -> str:
        return detect(self.spec, self.tree, self.recorded_formats)

    @cached_property
    def alignment(self) -> Alignment:
        direction = self.spec.alignment or source_class(self.format).alignment
        return Alignment(direction, self.spec.rows_per_frame, self.spec.frame_stride)

    @cached_property
    def file_stamps(self) -> dict[str, str]:
        """A stamp for each file, if the format's files are independent. It covers all that its episodes' stamps do."""
        reads_other_files = self.tree.beside or self._annotations
        if self.tree.is_one_file or reads_other_files or not source_class(self.format).has_independent_files:
            return {}
        settings = f"{RELEASE} {READER_REVISION} {self.format} {self.spec.listing_settings()}"
        return {name: hash_json([settings, name, file.stamp, file.inode]) for name, file in self.tree.files.items()}

    def skipping(self, file_stamps: Collection[str]) -> "Listing":
        """A listing that does not open the files with these stamps. Call it before `episodes` is used."""
        other = copy(self)
        other.skipped = frozenset(self.file_stamps.values()).intersection(file_stamps)
        return other

    @cached_property
    def episodes(self) -> dict[str, EpisodeRef]:
        """The episodes that the job includes, in natural order.

        With `missing: keep`, an episode that lacks some of its files is left out, as if all of them were gone.
        """
        files = {name: file for name, file in self.tree.files.items() if self.file_stamps.get(name) not in self.skipped}
        tree = replace(self.tree, files=files)
        with closing(source_class(self.format)(self.spec)) as source:
            listed = self._each_file(source, tree) if self.file_stamps else source.episodes(tree)
            refs = sorted(listed, key=lambda ref: natural_key(ref.id))
        self.warnings = list(source.warnings)
        if self.format in FORMATS:  # a plugin may use files that it does not list
            self.warnings += unread_file_warnings(tree, self.spec, self.format, refs, source.known_files)
        if self._annotations:
            refs, warnings = with_annotations(refs, self._annotations, self.spec)
            self.warnings += warnings
        included = [ref for ref in refs if self.is_included(ref.id)]
        if not self.spec.manifest:  # which names its missing files itself
            included = list(map(_with_links_checked, included))
        _check_ids(included, self.spec.path)
        if self.spec.missing == "keep" and (gone := [ref for ref in included if ref.files_missing]):
            self.warnings.append(
                f"The files of {count(len(gone), 'listed episode')} are gone: {some(ref.id for ref in gone)}. "
                f"{gone[0].id}: {gone[0].problem}"
            )
            included = [ref for ref in included if not ref.files_missing]
        episodes = {ref.id: ref for ref in included}
        if not (episodes or self.skipped) and self.spec.missing == "remove":
            raise SourceError(
                f"{self.spec.path} has no episodes to encode. Found: {some(ref.id for ref in refs)}. "
                "Check `source.path`, `source.include` and `source.exclude`."
            )
        return episodes

    def _each_file(self, source: Source, tree: Tree) -> Iterator[EpisodeRef]:
        self.file_episodes = {}
        for name, file in tree.files.items():
            warned = len(source.warnings)
            yield from (refs := list(source.episodes(replace(tree, files={name: file}))))
            if len(source.warnings) == warned and file.stamp != BROKEN_LINK:  # a skipped file would lose its warning
                self.file_episodes[self.file_stamps[name]] = [ref.id for ref in refs if self.is_included(ref.id)]

    @cached_property
    def stamps(self) -> dict[str, str]:
        settings = hash_json([self.format, self.spec.reading_settings(), READER_REVISION])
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
