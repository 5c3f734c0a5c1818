"""What the source holds now: its episodes, and a cheap stamp for each."""

import re
import time
from collections import Counter
from contextlib import closing
from fnmatch import translate
from functools import cached_property
from typing import Any

from latentmill.config.job import Request, SourceSpec
from latentmill.core import RELEASE
from latentmill.core.alignment import Alignment
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError, SourceError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.text import natural_key, some
from latentmill.sources.registry import detect, source_class
from latentmill.sources.tree import Tree


class Listing:
    """Lists the files at once, and opens none of them until it is asked for the episodes."""

    def __init__(self, spec: SourceSpec) -> None:
        self.spec = spec
        self.tree = Tree.scan(spec)
        self._listed_at = time.time()
        self.warnings: list[str] = []  # known once the episodes are

    @cached_property
    def hash(self) -> str:
        """Where this is as it was, so is every episode."""
        files = sorted(
            f"{name}\0{file.stamp}\0{file.inode}" for name, file in (self.tree.files | self.tree.beside).items()
        )
        text = "\0".join([RELEASE, self.spec.model_dump_json(exclude={"path"}), *files])
        return hash_bytes(text.encode(errors="surrogateescape"))

    @cached_property
    def format(self) -> str:
        return detect(self.spec, self.tree)

    @cached_property
    def alignment(self) -> Alignment:
        direction = self.spec.alignment or source_class(self.format).alignment
        return Alignment(direction, self.spec.rows_per_frame, self.spec.frame_stride)

    @cached_property
    def episodes(self) -> dict[str, EpisodeRef]:
        """Those that the job includes, in natural order."""
        with closing(source_class(self.format)(self.spec)) as source:
            refs = sorted(source.episodes(self.tree), key=lambda ref: natural_key(ref.id))
            self.warnings = source.warnings
        _check_ids(refs, self.spec.path)
        is_included = Choice(self.spec)
        episodes = {ref.id: ref for ref in refs if is_included(ref.id)}
        if not episodes and self.spec.missing == "remove":
            raise SourceError(
                f"{self.spec.path} has no episodes to encode. Found: {some(ref.id for ref in refs)}. "
                "Check `source.path`, `source.include` and `source.exclude`."
            )
        return episodes

    @cached_property
    def stamps(self) -> dict[str, str]:
        settings = hash_json([self.format, self.spec.reading_settings()])
        return {ref.id: _stamp(ref, self.spec.path, settings) for ref in self.episodes.values()}

    @cached_property
    def too_young(self) -> set[str]:
        newest = self._listed_at - self.spec.min_age if self.spec.min_age else float("inf")
        return {ref.id for ref in self.episodes.values() if any(file.modified > newest for file in ref.files)}

    def narrowed(self, request: Request) -> list[str]:
        """The ids that this run looks at."""
        ids = list(self.episodes)[: request.limit_episodes]
        if request.episodes is None:
            return ids
        if unknown := [name for name in request.episodes if name not in self.episodes]:
            raise JobError(f"{self.spec.path} has no episode {some(unknown)}. Choose from: {some(self.episodes)}.")
        named = set(request.episodes)
        return [name for name in ids if name in named]


class Choice:
    """Whether `include` and `exclude` let an episode in. An id also matches itself, whatever characters it has."""

    def __init__(self, spec: SourceSpec) -> None:
        self._include, self._exclude = (self._compile(patterns) for patterns in (spec.include, spec.exclude))

    def __call__(self, episode: str) -> bool:
        return bool(self._include.match(episode)) and not self._exclude.match(episode)

    @staticmethod
    def _compile(patterns: tuple[str, ...]) -> re.Pattern[str]:
        return re.compile("|".join(rf"{translate(text)}|{re.escape(text)}\Z" for text in patterns) or "(?!)")


def selection_of(spec: SourceSpec) -> dict[str, Any]:
    """The settings that all episodes of a version must have been read with."""
    return spec.model_dump(mode="json", include={"cameras", "actions"}, exclude_none=True)


def _stamp(ref: EpisodeRef, root: str, settings: str) -> str:
    # The names count too, since they tell which file is which camera, frame or column.
    files = [(file.uri.removeprefix(root), file.stamp, file.inode) for file in ref.files]
    return hash_bytes(f"{settings} {ref.at} {files}{ref.notes}".encode())


def _check_ids(refs: list[EpisodeRef], path: str) -> None:
    for name, times in Counter(ref.id for ref in refs).items():
        if times > 1:
            files = some(ref.files[0].uri for ref in refs if ref.id == name)
            raise SourceError(f"Several episodes would have the id `{name}`: {files}. Rename or move all but one.")
        if not name.isascii() and re.search("[\ud800-\udfff]", name):
            raise SourceError(f"{path}: the name of episode {name!r} is not valid UTF-8. Rename it.")
