"""What the source holds now: its episodes, and a cheap stamp for each."""

import re
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

from latentmill.core.alignment import Alignment
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError, SourceError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.job import Request, SourceSpec
from latentmill.core.text import natural_key, some
from latentmill.sources import detect, source_class
from latentmill.sources.source import Tree


@dataclass(frozen=True)
class Listing:
    spec: SourceSpec
    format: str
    alignment: Alignment
    episodes: dict[str, EpisodeRef]  # those that the job includes, in natural order
    stamps: dict[str, str]
    too_young: set[str]

    @classmethod
    def of(cls, spec: SourceSpec) -> "Listing":
        tree = Tree.scan(spec.path)
        name = detect(spec, tree)
        with closing(source_class(name)(spec)) as source:
            refs = sorted(source.episodes(tree), key=lambda ref: natural_key(ref.id))
        _check_ids(refs, spec.path)
        is_included = Choice(spec)
        episodes = {ref.id: ref for ref in refs if is_included(ref.id)}
        if not episodes and spec.missing == "remove":
            raise SourceError(
                f"{spec.path} has no episodes to encode. Found: {some(ref.id for ref in refs)}. "
                "Check `source.path`, `source.include` and `source.exclude`."
            )
        settings = hash_json([name, spec.reading_settings()])
        stamps = {ref.id: _stamp(ref, settings) for ref in episodes.values()}
        newest = time.time() - spec.min_age
        young = {ref.id for ref in episodes.values() if spec.min_age and any(f.modified > newest for f in ref.files)}
        alignment = Alignment(spec.alignment or source.alignment, spec.rows_per_frame, spec.frame_stride)
        return cls(spec, name, alignment, episodes, stamps, young)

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


def _stamp(ref: EpisodeRef, settings: str) -> str:
    return hash_bytes(f"{settings} {ref.at} {[(file.stamp, file.inode) for file in ref.files]}".encode())


def _check_ids(refs: list[EpisodeRef], path: str) -> None:
    for name, times in Counter(ref.id for ref in refs).items():
        if times > 1:
            files = some(ref.files[0].uri for ref in refs if ref.id == name)
            raise SourceError(f"Several episodes would have the id `{name}`: {files}. Rename or move all but one.")
        if not name.isascii() and re.search("[\ud800-\udfff]", name):
            raise SourceError(f"{path}: the name of episode {name!r} is not valid UTF-8. Rename it.")
