"""Compare what a user's model was seen to depend on with how that is now, and record what the workers saw."""

from collections.abc import Collection, Mapping

from latentmill.config.job import DatasetSpec, Job
from latentmill.core.errors import BlockedError
from latentmill.core.messages import some
from latentmill.core.recipe import Recipe
from latentmill.encoders.weights.dependencies import UNWATCHABLE, Dependencies, differing, is_code
from latentmill.encoders.weights.watch import Watch
from latentmill.pipeline.planning.jobs import options_of
from latentmill.pipeline.planning.plan import Plan
from latentmill.store.records import Receipt
from latentmill.transforms.short_keys import calls_in


def dependencies_of(spec: DatasetSpec, job: Job) -> Dependencies | None:
    return options_of(spec).dependencies(job.folder, calls_in(spec))


def watch_of(plan: Plan, name: str) -> Watch:
    """The watch that records what a dataset's model uses, in the process that loads it."""
    return Watch(dependencies_of(plan.job.datasets[name], plan.job), plan.datasets[name].recipe.files)


def next_recipe(
    recipe: Recipe, published: Recipe | None, dependencies: Dependencies | None, job: Job, is_forced: bool
) -> tuple[Recipe, list[str]]:
    """Return the recipe to plan with, and the keys of its `files` that only an earlier model is known to have used."""
    if dependencies is None:
        return recipe.continuing(published), []
    own, recorded = recipe.files or {}, dependencies.watched(published.files if published else None)
    inherited = dependencies.states(key for key in recorded if is_code(key) and key not in own)
    paths = dependencies.paths([job.source.path, job.store])
    others = inherited | dependencies.states(key for key in paths if recorded.get(key) != UNWATCHABLE)
    if is_forced:  # what is gone no longer matters
        recorded = {key: state for key, state in recorded.items() if key in own or key in inherited or key in paths}
    others = dict.fromkeys(paths, UNWATCHABLE) | others
    following = recipe.continuing(published and published.model_copy(update={"files": recorded}), others)
    is_fresh = is_forced or published is None or following.hash != published.hash
    return following, list(inherited) if is_fresh else []


def still_current(
    found: Mapping[str, Receipt], recipe: Recipe, dependencies: Dependencies | None
) -> dict[str, Receipt]:
    """The receipts of a model that is still the same. The recipe's hash covers only what planning knew."""
    if dependencies is None:
        return dict(found)
    planned = recipe.files or {}
    used = {path: dependencies.watched(receipt.files) for path, receipt in found.items()}
    now = planned | dependencies.states({key for files in used.values() for key in files} - planned.keys())
    return {path: found[path] for path, files in used.items() if not differing(files, now)}


def observed_recipe(plan: Plan, name: str, receipts: Collection[Receipt]) -> Recipe:
    """The next version's recipe: the planned one, with what the workers found out about the model."""
    dataset, dependencies = plan.datasets[name], dependencies_of(plan.job.datasets[name], plan.job)
    recipe = dataset.recipe
    if probes := [receipt.causal for receipt in receipts if receipt.causal is not None]:
        recipe = recipe.model_copy(update={"causal": all(probes)})
    if dependencies is None:
        return recipe
    outdated = dataset.inherited_files if any(receipt.files for receipt in receipts) else ()
    files = {key: state for key, state in (recipe.files or {}).items() if key not in outdated}
    for used in (dependencies.watched(receipt.files) for receipt in receipts):
        if names := differing(files, used):
            raise BlockedError(
                f"its workers ran the model with different {some(names)}. Give every machine the same, or list what "
                "does not matter under `unwatched`, and run again."
            )
        files |= {key: state for key, state in used.items() if files.get(key) != UNWATCHABLE}
    return recipe.model_copy(update={"files": files or None})


def unwatchable_warnings(planned: Recipe, observed: Recipe) -> list[str]:
    before = planned.files or {}
    return [
        f"The model writes to the {key}, or only the workers have it, so a change there will encode nothing again."
        for key, state in (observed.files or {}).items()
        if state == UNWATCHABLE != before.get(key)
    ]
