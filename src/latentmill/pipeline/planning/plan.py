"""A run's plan: which episodes each dataset needs, and why. It travels to the workers as JSON."""

from dataclasses import dataclass, field, replace

from latentmill.config.job import Job, Request
from latentmill.core.alignment import Alignment
from latentmill.core.episode import EpisodeRef
from latentmill.core.recipe import Recipe
from latentmill.core.text_recipe import TextRecipe, TextSpec
from latentmill.store.records import Entry

USUAL_FRAMES = 100  # in an episode whose length the listing does not tell
SAMPLED_EPISODES = 8


@dataclass
class TextPlan:
    recipe: TextRecipe
    spec: TextSpec  # pinned, so that every worker finds the same files


@dataclass
class DatasetPlan:
    uri: str
    recipe: Recipe
    weights: str | None  # pinned, so that every worker finds the same
    base: Entry  # the log's head when the source was listed
    base_recipe: str | None = None
    inherited_files: list[str] = field(default_factory=list)  # those of the recipe that a new model may no longer use
    carries_over: bool = False  # whether the current version's episodes may be kept without reading them
    to_read: dict[str, str] = field(default_factory=dict)  # episodes to read, and why
    adopted: dict[str, str] = field(default_factory=dict)  # episodes that are in an unpublished receipt, and its path
    receipts: list[str] = field(default_factory=list)  # the unpublished receipts that workers may build on
    deferred: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    expired: list[str] = field(default_factory=list)  # gone from the source, and kept by `missing: keep`
    stranded: list[str] = field(default_factory=list)  # likewise, but removed since the settings have changed
    # The episodes of each listed file group that the run brings up to date, by the group's mark.
    complete_groups: dict[str, list[str]] = field(default_factory=dict)
    frames: int | None = None  # to read in all, where `to_read` has only some of the episodes
    has_new_schema: bool = False  # whether the published episodes have yet to pass `checks.schema`
    needs_refresh: bool = False  # whether the manifest is out of date, even if no episode changes
    # The extra fields that are to be encoded for every episode, each with its own `inherited_files`.
    new_extras: dict[str, list[str]] = field(default_factory=dict)
    texts: dict[str, TextPlan] = field(default_factory=dict)  # the fields that are computed from the task
    text_is_stale: bool = False  # whether the current version's text has another recipe, or may be damaged

    @property
    def is_idle(self) -> bool:
        return self.carries_over and not (self.to_read or self.adopted or self.removed or self.needs_refresh)


@dataclass
class Plan:
    run: str
    attempt: int  # counts the races that the run has lost
    job: Job
    request: Request
    listing: str  # its hash
    format: str
    alignment: Alignment
    datasets: dict[str, DatasetPlan]
    episodes: list[EpisodeRef]  # all that some dataset has to read, in the order in which they are stored
    stamps: dict[str, str]  # of those episodes
    warnings: list[str] = field(default_factory=list)  # about the source
    lab_schema: str | None = None  # the hash of `checks.schema`
    commit: str | None = None  # of a source on the Hub, so that every worker reads the files that were listed
    texts: dict[str, list[str]] = field(default_factory=dict)  # in a text round: each dataset's tasks to encode

    @property
    def is_forced(self) -> bool:
        """Whether it encodes everything again, and so trusts nothing that is stored."""
        return self.request.force and not self.request.narrowed

    def for_extra(self, name: str, extra: str) -> "Plan":
        """This plan as the model of an extra field sees it: with that model in the place of the dataset's own."""
        dataset, spec = self.datasets[name], self.job.datasets[name]
        own = (dataset.recipe.extra or {})[extra]
        dataset = replace(
            dataset,
            recipe=own.recipe,
            weights=own.weights,
            base_recipe=None if extra in dataset.new_extras else own.recipe.hash,
            inherited_files=dataset.new_extras.get(extra, []),
            new_extras={},
            frames=max(1, len(dataset.to_read) * len(own.frames)),
        )
        job = self.job.model_copy(update={"datasets": {name: spec.frame_extras[extra]}})
        return replace(self, job=job, datasets={name: dataset})

    def sample(self, dataset: str) -> list[EpisodeRef]:
        """A few of the episodes that a dataset has to read, from all over the source."""
        refs = [ref for ref in self.episodes if ref.id in self.datasets[dataset].to_read]
        return refs[:: max(1, len(refs) // SAMPLED_EPISODES)][:SAMPLED_EPISODES]

    def frames_to_read(self, dataset: str) -> int:
        own = self.datasets[dataset]
        return own.frames or sum(ref.frames or USUAL_FRAMES for ref in self.episodes if ref.id in own.to_read)

    def costs(self) -> dict[str, int]:
        """Each episode's share of the work: frames where the listing knows them all, or else bytes of its files."""
        if all(ref.frames is not None or ref.problem for ref in self.episodes):
            return {ref.id: ref.frames or 1 for ref in self.episodes}
        return {ref.id: sum(file.size for file in ref.files) or 1 for ref in self.episodes}
