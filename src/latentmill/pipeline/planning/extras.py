"""The recipes of a dataset's extra fields. Their models are found and watched as the dataset's own is."""

from collections.abc import Collection, Mapping

from latentmill.config.job import DatasetSpec, Job
from latentmill.core.errors import JobError
from latentmill.core.recipe import Extra, Recipe
from latentmill.pipeline.planning.jobs import find_weights, options_of, recipe_of
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.planning.watching import dependencies_of, next_recipe, observed_recipe, still_current
from latentmill.store.records import Receipt


def plan_extras(plan: DatasetPlan, spec: DatasetSpec, job: Job, published: Recipe | None, is_forced: bool) -> None:
    """Add them to the plan's recipe, and note those that the published version lacks."""
    extras, before = {}, (published.extra if published else None) or {}
    for name, own in spec.frame_extras.items():
        if columns := options_of(own).columns:
            raise JobError(f"The model of `extra.{name}` reads `{columns[0]}`. Choose one that takes only frames.")
        weights, last = find_weights(own), before[name].recipe if name in before else None
        recipe, inherited = next_recipe(recipe_of(own, job, weights), last, dependencies_of(own, job), job, is_forced)
        extras[name] = Extra(
            name=name,
            frames=own.frames or (),
            recipe=recipe,
            weights=weights.origin if weights else None,
            subfolder=getattr(own, "subfolder", None),
        )
        if is_forced or name not in before or before[name].hash != extras[name].hash:
            plan.new_extras[name] = inherited
    plan.recipe = plan.recipe.model_copy(update={"extra": extras or None})


def with_current_extras(
    found: Mapping[str, Receipt], recipe: Recipe, spec: DatasetSpec, job: Job
) -> dict[str, Receipt]:
    """Leave out the receipts in which an extra field's model used a file that has changed since."""
    for name, extra in (recipe.extra or {}).items():
        own = {path: _as_seen_by(extra, receipt) for path, receipt in found.items()}
        current = still_current(own, extra.recipe, dependencies_of(spec.frame_extras[name], job))
        found = {path: found[path] for path in current}
    return dict(found)


def with_observed_extras(recipe: Recipe, plan: Plan, dataset: str, receipts: Collection[Receipt]) -> Recipe:
    """Add what the workers saw each model depend on."""
    extras = {}
    for name, extra in (recipe.extra or {}).items():
        observed = observed_recipe(plan.for_extra(dataset, name), dataset, [_as_seen_by(extra, r) for r in receipts])
        extras[name] = extra.model_copy(update={"recipe": observed})
    return recipe.model_copy(update={"extra": extras or None})


def _as_seen_by(extra: Extra, receipt: Receipt) -> Receipt:
    """A receipt's other findings are about the dataset's own model."""
    files = receipt.extra_files.get(extra.hash, {})
    return receipt.model_copy(update={"files": files, "causal": None, "model_input": None})
