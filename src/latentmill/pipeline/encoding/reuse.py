"""Finding latents that already exist, by the hash of what the encoder would read."""

from functools import cached_property

from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord
from latentmill.store.version import Version, by_episode


class Reusable:
    def __init__(self, plan: DatasetPlan, force: bool) -> None:
        self._plan = plan
        self._has_version = plan.base_recipe == plan.recipe.hash and not force

    def __bool__(self) -> bool:
        return self._has_version or bool(self._plan.receipts)

    def find(self, episode: str, content: str) -> list[EpisodeRecord] | None:
        """Records with this content. The episode's own are preferred, since they leave the version unchanged."""
        candidates = self._by_content.get(content, {})
        return candidates.get(episode) or next(iter(candidates.values()), None)

    @cached_property
    def _by_content(self) -> dict[str, dict[str, list[EpisodeRecord]]]:
        folder = Folder(self._plan.uri)
        unpublished = receipts.read_all(folder, self._plan.receipts).values()
        groups = [outcome.rows for receipt in unpublished for outcome in receipt.outcomes if outcome.rows]
        if self._has_version and (current := Version.current(folder, self._plan.base)):
            groups += by_episode(current.records).values()
        index: dict[str, dict[str, list[EpisodeRecord]]] = {}
        for records in filter(receipts.reuse_check(folder, self._plan.base, groups), groups):
            index.setdefault(records[0].content, {})[records[0].episode] = records
        return index
