"""Finding latents that already exist, by the hash of what the encoder would read."""

from collections.abc import Callable
from functools import cache, cached_property

from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.store import receipts
from latentmill.store.content_index import ContentIndex
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord
from latentmill.store.shards import is_complete
from latentmill.store.version import Version


class Reusable:
    def __init__(self, plan: DatasetPlan, force: bool) -> None:
        self._plan, self._folder = plan, Folder(plan.uri)
        self._has_version = plan.base_recipe == plan.recipe.hash and not force

    def __bool__(self) -> bool:
        return self._has_version or bool(self._plan.receipts)

    def find(self, episode: str, content: str) -> list[EpisodeRecord] | None:
        """Records with this content. The episode's own are preferred, since they leave the version unchanged."""
        published = self._published.find(content, episode) if self._published else ()
        unpublished = sorted(self._unpublished.get(content, ()), key=lambda records: records[0].episode != episode)
        firsts = (next((own for own in found if self._is_reusable(own)), None) for found in (published, unpublished))
        return min(filter(None, firsts), key=lambda records: records[0].episode != episode, default=None)

    @cached_property
    def _published(self) -> ContentIndex | None:
        current = Version.current(self._folder, self._plan.base) if self._has_version else None
        return ContentIndex(current) if current else None

    @cached_property
    def _unpublished(self) -> dict[str, list[list[EpisodeRecord]]]:
        by_content: dict[str, list[list[EpisodeRecord]]] = {}
        for receipt in receipts.read_all(self._folder, self._plan.receipts).values():
            for outcome in (outcome for outcome in receipt.outcomes if outcome.rows):
                by_content.setdefault(outcome.rows[0].content, []).append(outcome.rows)
        return by_content

    @cached_property
    def _is_reusable(self) -> Callable[[list[EpisodeRecord]], bool]:
        """A test that records are sound, and use no shard file that is missing or cut short."""
        is_sound, sizes = receipts.soundness_check(self._folder, self._plan.base), receipts.shard_sizes(self._folder)
        is_whole = cache(lambda path: path in sizes and is_complete(self._folder, path, sizes[path]))
        return lambda records: is_sound(records) and all(map(is_whole, receipts.needed_sizes(records)))
