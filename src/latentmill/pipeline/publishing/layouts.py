"""Giving each field one shape and dtype throughout a version: that of most episodes."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import some
from latentmill.pipeline.publishing.contents import Contents
from latentmill.pipeline.publishing.record_table import Layout
from latentmill.store.records import EpisodeRecord, Field
from latentmill.validation.checks import check_layouts
from latentmill.validation.facts import LayoutFacts


class _Group(NamedTuple):
    """Episodes that look alike. The published ones are one group, in which some may lack a column."""

    layout: Layout
    size: int
    having: dict[str, pa.Array | pa.ChunkedArray]  # the episodes that have each field


def reconcile_layouts(contents: Contents) -> None:
    """Reject an episode whose latents, actions or rewards differ. Any other column that differs is left out of it."""
    groups = [_published(contents)]
    for layout, episodes in contents.added.by_layout():
        groups.append(_Group(layout, len(episodes), {name: episodes for name, _ in layout}))
    errors: dict[str, EpisodeError] = {}
    odd_columns: dict[str, list[str]] = defaultdict(list)
    for check, facts, error in check_layouts(_facts(groups)):
        for episode in groups[facts.group].having[facts.name].to_pylist():
            if (check, facts.role) == ("same_shape_and_dtype", "column"):
                odd_columns[episode].append(facts.name)
            else:
                errors.setdefault(episode, error)
    contents.reject(errors)
    if odd_columns:
        contents.replace(
            odd_columns, (_without(own, odd_columns[own.episode]) for own in contents.records(odd_columns))
        )


def _published(contents: Contents) -> _Group:
    having = {name: contents.staying_with(name) for name in contents.last_fields}
    layout = tuple((name, field) for name, field in contents.last_fields.items() if len(having[name]))
    return _Group(layout, len(contents.staying_with(None)), having)


def _facts(groups: list[_Group]) -> list[LayoutFacts]:
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    latent_votes: Counter[str] = Counter()
    for layout, size, having in groups:
        latent_votes[_latent_names(layout)] += size
        for name, field in layout:
            votes[name][_describe(field)] += len(having[name])
    usual = {name: max(counter, key=counter.__getitem__) for name, counter in votes.items()}
    usual_latents = max(latent_votes, key=latent_votes.__getitem__)
    return [
        LayoutFacts(number, name, field.role, _describe(field), usual[name], _latent_names(layout), usual_latents)
        for number, (layout, _, _) in enumerate(groups)
        for name, field in layout
    ]


def _without(record: EpisodeRecord, columns: list[str]) -> EpisodeRecord:
    slices = {name: stored for name, stored in record.slices.items() if name not in columns}
    notes = (f"`{name}` is left out: its shape or dtype differs from that of most episodes" for name in columns)
    return replace(record, slices=slices, unread=[*record.unread, *notes])


def _latent_names(layout: Layout) -> str:
    return some(sorted(name for name, field in layout if field.role == "latent"), most=len(layout))


def _describe(field: Field) -> str:
    return f"{field.dtype} {field.shape}" + (f" on a grid of {field.grid}" if field.grid else "")
