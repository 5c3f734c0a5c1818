"""Finding the parts that already exist, by the hash of what the encoder would read."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import islice

from latentmill.core.parts import Part, parts_of
from latentmill.core.recipe import Recipe
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.store import receipts
from latentmill.store.content_index import ContentIndex
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord
from latentmill.store.shards import is_complete
from latentmill.store.version import Version
from latentmill.transforms.time_steps import Clip

# For each view of each clip, view by view: its stored record with only the parts that are still wanted, or None.
Kept = list[EpisodeRecord | None]


def missing_clips(kept: Kept | None, clips: int, part: Part) -> list[int]:
    """The numbers of the clips that lack a part."""

    def has_part(record: EpisodeRecord | None) -> bool:
        fields = (stored.field for stored in record.slices.values()) if record else ()
        return any(field.camera and field.made_by == part.made_by for field in fields)

    return [number for number in range(clips) if not (kept and all(map(has_part, kept[number::clips])))]


class Reusable:
    def __init__(self, plan: DatasetPlan, force: bool) -> None:
        self._plan, self._folder = plan, Folder(plan.uri)
        self._has_version = plan.base_recipe == plan.recipe.hash and not force
        self._episodes_in = lru_cache(8)(self._read_episodes)  # neighbours share a receipt

    def __bool__(self) -> bool:
        return self._has_version or bool(self._plan.receipts)

    def find(self, episode: str, content: str, clips: Sequence[Clip]) -> Kept | None:
        """The most parts with this content. The episode's own are preferred, since they leave the version unchanged."""
        recipe = self._plan.recipe
        published = filter(self._is_reusable, self._published.find(content, episode) if self._published else ())
        found = [*islice(published, 1), *filter(self._is_reusable, self._unpublished(content))]
        found.sort(key=lambda records: records[0].episode != episode)
        best, fewest = None, math.inf
        for records in found:
            kept = _kept(records, recipe, clips)
            if (missing := sum(len(missing_clips(kept, len(clips), part)) for part in parts_of(recipe))) < fewest:
                best, fewest = kept, missing
            if not missing:
                break
        return best

    @cached_property
    def _published(self) -> ContentIndex | None:
        current = Version.current(self._folder, self._plan.base) if self._has_version else None
        return ContentIndex(current) if current else None

    def _unpublished(self, content: str) -> Iterator[list[EpisodeRecord]]:
        return (records for path in self._receipts.get(content, ()) for records in self._episodes_in(path)[content])

    @cached_property
    def _receipts(self) -> dict[str, list[str]]:
        """The paths of the unpublished receipts that have each content. Their records may not all fit in memory."""
        paths = defaultdict(list)
        for path, receipt in receipts.read_each(self._folder, self._plan.receipts):
            for content in {outcome.rows[0].content for outcome in receipt.outcomes if outcome.rows}:
                paths[content].append(path)
        return paths

    def _read_episodes(self, path: str) -> dict[str, list[list[EpisodeRecord]]]:
        by_content = defaultdict(list)
        for _, receipt in receipts.read_each(self._folder, [path]):
            for outcome in (outcome for outcome in receipt.outcomes if outcome.rows):
                by_content[outcome.rows[0].content].append(outcome.rows)
        return by_content

    @cached_property
    def _is_reusable(self) -> Callable[[list[EpisodeRecord]], bool]:
        """A test that records are sound, and use no shard file that is missing or cut short."""
        is_sound, sizes = receipts.soundness_check(self._folder, self._plan.base), receipts.shard_sizes(self._folder)
        is_whole = cache(lambda path: path in sizes and is_complete(self._folder, path, sizes[path]))
        return lambda records: is_sound(records) and all(map(is_whole, receipts.needed_sizes(records)))


def _kept(records: list[EpisodeRecord], recipe: Recipe, clips: Sequence[Clip]) -> Kept:
    """Match the records of one content to its clips.

    Only `clip.starts` makes them differ, and then one side has all clips of the other. So where both have equally many
    with one first frame and length, those are the same.
    """
    stored, wanted = defaultdict(list), defaultdict(list)
    for position, record in enumerate(records):
        stored[position * recipe.views // len(records), record.first_frame, record.length].append(record)
    for position, clip in enumerate(list(clips) * recipe.views):
        wanted[position // len(clips), clip.frames[0], len(clip.frames)].append(position)
    kept: Kept = [None] * (recipe.views * len(clips))
    for key, positions in wanted.items():
        for position, record in zip(positions, stored[key] if len(stored[key]) == len(positions) else (), strict=False):
            kept[position] = _with_wanted_parts(record, recipe)
    return kept


def _with_wanted_parts(record: EpisodeRecord, recipe: Recipe) -> EpisodeRecord:
    makers, names = (
        {part.made_by for part in parts_of(recipe)},
        {name.partition(".")[0] for name, _ in record.latents()},
    )
    if recipe.store_logvar is None and "mu" in names and "logvar" not in names:
        makers.remove(None)  # only encoding the clip again brings it back
    slices = {
        name: stored
        for name, stored in record.slices.items()
        if not stored.field.camera or stored.field.made_by in makers
        if not (recipe.store_logvar is False and stored.field.role == "latent" and name.startswith("logvar."))
    }
    return replace(record, slices=slices)
