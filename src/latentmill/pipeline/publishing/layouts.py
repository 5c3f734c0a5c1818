"""Giving each field one shape and dtype throughout a version: that of most episodes."""

from collections import Counter, defaultdict
from dataclasses import replace

from latentmill.core.text import some
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store.records import EpisodeRecord, Field
from latentmill.validation.checks import check_layouts
from latentmill.validation.facts import LayoutFacts

Layout = tuple[tuple[str, Field], ...]


def reconcile_layouts(contents: Contents) -> None:
    """Reject an episode whose latents, actions or rewards differ. Any other column that differs is left out of it."""
    alike: dict[Layout, list[str]] = defaultdict(list)
    for episode, records in contents.episodes.items():
        alike[tuple((name, stored.field) for name, stored in records[0].slices.items())].append(episode)
    groups = list(alike.values())
    for check, facts, error in check_layouts(_facts(alike)):
        for episode in groups[facts.group]:
            if (check, facts.role) != ("same_shape_and_dtype", "column"):
                contents.reject(episode, error)
            elif episode in contents.episodes:
                contents.episodes[episode] = [_without(record, facts.name) for record in contents.episodes[episode]]


def _facts(alike: dict[Layout, list[str]]) -> list[LayoutFacts]:
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    latent_votes: Counter[str] = Counter()
    for layout, episodes in alike.items():
        latent_votes[_latent_names(layout)] += len(episodes)
        for name, field in layout:
            votes[name][_describe(field)] += len(episodes)
    usual = {name: max(counter, key=counter.__getitem__) for name, counter in votes.items()}
    usual_latents = max(latent_votes, key=latent_votes.__getitem__, default="")
    return [
        LayoutFacts(group, name, field.role, _describe(field), usual[name], _latent_names(layout), usual_latents)
        for group, layout in enumerate(alike)
        for name, field in layout
    ]


def _without(record: EpisodeRecord, column: str) -> EpisodeRecord:
    slices = {name: stored for name, stored in record.slices.items() if name != column}
    note = f"`{column}` is left out: its shape or dtype differs from that of most episodes"
    return replace(record, slices=slices, unread=[*record.unread, note])


def _latent_names(layout: Layout) -> str:
    return some(sorted(name for name, field in layout if field.role == "latent"), most=len(layout))


def _describe(field: Field) -> str:
    return f"{field.dtype} {field.shape}" + (f" on a grid of {field.grid}" if field.grid else "")
