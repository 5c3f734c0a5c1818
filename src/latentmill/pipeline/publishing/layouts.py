"""Giving each field one shape and dtype throughout a version: that of most episodes."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from latentmill.core.messages import some
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store.records import EpisodeRecord, Field
from latentmill.validation.checks import check_layouts
from latentmill.validation.facts import LayoutFacts

Layout = tuple[tuple[str, Field], ...]


class _LayoutGroup(NamedTuple):
    layout: Layout
    episodes: int
    having: dict[str, int]  # those of them that have each field


def reconcile_layouts(contents: Contents) -> bool:
    """Reject an episode whose latents, actions or rewards differ. Any other column that differs is left out of it.

    Return False, and change nothing, if it is the untouched episodes that differ from most.
    """
    alike: dict[Layout, list[str]] = defaultdict(list)
    for episode, records in contents.episodes.items():
        alike[tuple((name, stored.field) for name, stored in records[0].slices.items())].append(episode)
    untouched = contents.untouched
    voters = [_LayoutGroup(tuple(untouched.fields.items()), untouched.episodes, untouched.having)]
    voters += [_LayoutGroup(layout, len(own), {name: len(own) for name, _ in layout}) for layout, own in alike.items()]
    problems = list(check_layouts(_facts(voters)))
    if any(facts.group == 0 for _, facts, _ in problems):
        return False
    groups = [[], *alike.values()]
    for check, facts, error in problems:
        for episode in groups[facts.group]:
            if (check, facts.role) != ("same_shape_and_dtype", "column"):
                contents.reject(episode, error)
            elif episode in contents.episodes:
                contents.episodes[episode] = [_without(record, facts.name) for record in contents.episodes[episode]]
    return True


def _facts(groups: list[_LayoutGroup]) -> list[LayoutFacts]:
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    latent_votes: Counter[str] = Counter()
    for layout, episodes, having in groups:
        latent_votes[_latent_names(layout)] += episodes
        for name, field in layout:
            votes[name][_describe(field)] += having[name]
    usual = {name: max(counter, key=counter.__getitem__) for name, counter in votes.items()}
    usual_latents = max(latent_votes, key=latent_votes.__getitem__)
    return [
        LayoutFacts(number, name, field.role, _describe(field), usual[name], _latent_names(layout), usual_latents)
        for number, (layout, _, _) in enumerate(groups)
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
