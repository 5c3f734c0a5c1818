"""Describe what a run would read from a source, by listing it and opening a few episodes."""

import re
import statistics
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import yaml

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef, role_of
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.messages import count, some
from latentmill.pipeline.planning.listing import Listing
from latentmill.pipeline.worker.pixel_range import Pixels
from latentmill.sources.formats.manifests.proposals import likely_manifest
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.registry import candidates, source_class
from latentmill.sources.source import Evidence
from latentmill.validation.checks import checked_columns

SAMPLED_EPISODES = 8


@dataclass
class Inspection:
    format: str
    episodes: int
    first_ids: list[str]
    alignment: str
    sampled: int = 0
    lengths: dict[str, float] = field(default_factory=dict)  # min, median, max; sampled unless the listing has them
    cameras: dict[str, list[int]] = field(default_factory=dict)  # height and width
    columns: dict[str, str] = field(default_factory=dict)
    task: str | None = None
    unreadable: dict[str, str] = field(default_factory=dict)  # episodes, and why
    unread: dict[str, str] = field(default_factory=dict)  # cameras, columns and files of the sampled episodes, and why
    doubts: list[str] = field(default_factory=list)
    job: str = ""


def inspect(spec: SourceSpec) -> Inspection:
    """If the source has a table that seems to be its manifest, and the job says nothing else, show it read by that."""
    listing = Listing(spec)
    is_open = not (spec.manifest or spec.cameras or spec.side_file) and spec.format == "auto"
    if is_open and Evidence.LAYOUT not in candidates(listing.tree).values() and (keys := likely_manifest(listing.tree)):
        with suppress(SourceError):  # such as a table that has a row for each frame
            found = _inspect(Listing(SourceSpec(**keys | spec.model_dump(exclude_defaults=True))))
            found.doubts.insert(0, f"{keys['manifest']} seems to list the episodes, so the job sets `source.manifest`.")
            return found
    return _inspect(listing)


def _inspect(listing: Listing) -> Inspection:
    spec = listing.spec
    refs = list(listing.episodes.values())
    found = Inspection(listing.format, len(refs), [ref.id for ref in refs[:8]], listing.alignment.direction)
    found.unreadable = {ref.id: ref.problem for ref in refs if ref.problem}
    readable = [ref for ref in refs if not ref.problem]
    sample = _Sample(listing, found)
    with closing(source_class(listing.format)(spec)) as source:
        for ref in readable[:: -(-len(readable) // SAMPLED_EPISODES) or 1]:
            try:
                with classifying_errors(ref):
                    sample.add(source.read_annotated(ref))
            except EpisodeError as error:
                found.unreadable[ref.id] = str(error)
    found.lengths = _length_summary(readable, sample.lengths)
    found.doubts = [*listing.warnings, *source.doubts, *sample.doubts(), *_other_layouts(listing)]
    found.job = _job_text(spec, sample.rate)
    return found


class _Sample:
    def __init__(self, listing: Listing, found: Inspection) -> None:
        self._listing, self._found = listing, found
        self._pixels = Pixels(listing.spec, listing.format)
        self._not_blank: set[str] = set()
        self.lengths: list[int] = []
        self.rate: int | None = None

    def add(self, episode: Episode) -> None:
        found, frames = self._found, max(camera.count for camera in episode.cameras.values())
        found.sampled, found.task = found.sampled + 1, found.task or episode.task
        found.unread |= episode.unread
        self.lengths.append(frames)
        for name, values in episode.columns.items():
            found.columns[name] = f"{'text' if values.dtype.kind in 'US' else values.dtype} {values.shape[1:]}"
            if role_of(name) == "actions" and values.ndim and frames:
                self.rate = self.rate or self._listing.alignment.rate_that_fits(len(values), frames)
        if not frames:
            raise EpisodeError("It has no frames. List it under `source.exclude`.")
        for name, camera in episode.cameras.items():
            rgb = self._pixels.to_rgb(next(camera.select(range(camera.count))).frames)
            found.cameras[name] = list(rgb.shape[1:3])
            self._not_blank |= {name} if np.ptp(rgb) else set()
        checked_columns(episode.columns, frames, self._listing.alignment)

    def doubts(self) -> list[str]:
        found, doubts = self._found, []
        if blank := found.cameras.keys() - self._not_blank:
            doubts.append(f"{some(sorted(blank))}: blank in every sampled frame. Choose with `source.cameras`.")
        has_actions = "actions" in (*map(role_of, found.columns), *found.unread)
        if found.sampled and self._listing.spec.actions != () and not has_actions:
            doubts.append("No actions were found. Name them with `source.actions` or `source.side_file`.")
        if self.rate:
            doubts.append(f"Each frame has {count(self.rate, 'action row')}, so the job sets `source.rows_per_frame`.")
        return doubts


def _other_layouts(listing: Listing) -> list[str]:
    found = candidates(listing.tree) if listing.spec.format == "auto" else {}
    others = (name for name, evidence in found.items() if evidence == Evidence.LAYOUT and name != listing.format)
    return [f"It also has the `{name}` layout. To read that instead, set `source.format: {name}`." for name in others]


def _length_summary(refs: list[EpisodeRef], sampled: list[int]) -> dict[str, float]:
    listed = [ref.frames for ref in refs if ref.frames is not None]
    lengths = listed if len(listed) == len(refs) else sampled
    return {"min": min(lengths), "median": statistics.median(lengths), "max": max(lengths)} if lengths else {}


def _job_text(spec: SourceSpec, rate: int | None) -> str:
    source: dict[str, Any] = spec.model_dump(mode="json", exclude_defaults=True)
    name = re.sub(r"[^\w-]+", "_", PurePath(spec.path).stem).strip("_") or "latents"
    job = {
        "source": source | ({"rows_per_frame": rate} if rate else {}),
        "store": "out",
        "datasets": {name: {"encoder": "vit", "weights": "facebook/dinov2-small"}},
    }
    return yaml.safe_dump(job, sort_keys=False, allow_unicode=True, width=10_000)
