"""Count a source's episodes and frames without decoding any, from its listing or by opening some episodes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.metadata import matches, storable
from latentmill.pipeline.planning.plan import Plan
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.registry import source_class

T = TypeVar("T")

MOST_OPENED = 128


@dataclass(frozen=True)
class Survey:
    episodes: float  # in the whole source, of those that the job would encode
    frames: float  # their source frames
    refs: list[EpisodeRef]  # the episodes whose length is known, from the shortest to the longest
    lengths: dict[str, int]
    problems: dict[str, str]  # of the episodes that were found to be unreadable


def spread(items: Sequence[T], count: int) -> list[T]:
    """The middle item of each of `count` equal parts."""
    count = min(count, len(items))
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]


def survey(plan: Plan) -> Survey:
    problems = {ref.id: ref.problem for ref in plan.episodes if ref.problem}
    costs = plan.costs()
    listed = sorted((ref for ref in plan.episodes if not ref.problem), key=lambda ref: costs[ref.id])
    if all(ref.frames for ref in listed) and not plan.job.source.where:
        looked_at, lengths = listed, {ref.id: ref.frames or 0 for ref in listed}
    else:
        looked_at = spread(listed, MOST_OPENED)
        lengths = _open(plan, looked_at, problems)
    if not lengths:
        causes = (f"{episode}: {problem}" for episode, problem in problems.items())
        raise SourceError(f"No sampled episode would be encoded. {next(causes, 'Check `source.where`.')}")
    episodes = len(lengths) * len(listed) / len(looked_at)
    frames = sum(lengths.values()) * sum(costs[ref.id] for ref in listed) / sum(costs[ref.id] for ref in looked_at)
    refs = sorted((ref for ref in looked_at if ref.id in lengths), key=lambda ref: lengths[ref.id])
    return Survey(episodes, frames, refs, lengths, problems)


def _open(plan: Plan, refs: list[EpisodeRef], problems: dict[str, str]) -> dict[str, int]:
    lengths = {}
    with closing(source_class(plan.format)(plan.job.source)) as source:
        for ref in refs:
            try:
                with classifying_errors(ref):
                    episode = source.read_annotated(ref)
                    frames = max(camera.count for camera in episode.cameras.values())
                if frames and matches(storable(episode.metadata)[0], plan.job.source.where or {}):
                    lengths[ref.id] = frames
            except EpisodeError as error:
                problems[ref.id] = str(error)
    return lengths
