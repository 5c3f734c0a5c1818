"""The next version's recipe: the planned one, with what the workers found out about the model."""

from collections.abc import Collection

from latentmill.core.errors import BlockedError
from latentmill.core.messages import some
from latentmill.core.recipe import Recipe
from latentmill.encoders.weights.dependencies import UNWATCHABLE, differing
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.planning.watching import dependencies_of
from latentmill.store.records import Receipt


def observed_recipe(plan: Plan, name: str, receipts: Collection[Receipt]) -> Recipe:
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
                "does not matter under `unwatched`, and run again"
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
