"""The models that made a version: their settings, and where their weights were. Imports no torch."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from latentmill.core.errors import Error, JobError
from latentmill.core.messages import suggest
from latentmill.core.recipe import Recipe
from latentmill.core.text_recipe import TextRecipe
from latentmill.core.uris import resolve
from latentmill.store.records import Manifest, Record

Place = str | os.PathLike[str]
MovedWeights = Place | Mapping[str, Place] | None  # the argument `weights`
OWN_MODEL = "latents"  # the key of the dataset's own model in that argument. Any other model goes by its field


class UsedModel(Record):
    """A model of frames. The keys are those of a manifest."""

    recipe: Recipe
    weights: str | None
    subfolder: str | None
    job_folder: str
    release: str

    @classmethod
    def of(cls, manifest: Manifest) -> "UsedModel":
        return cls.model_validate(manifest, from_attributes=True)

    def of_extra(self, name: str) -> "UsedModel":
        extra = (self.recipe.extra or {})[name]
        return self.model_copy(update={"recipe": extra.recipe, "weights": extra.weights, "subfolder": extra.subfolder})


class UsedTextModel(Record):
    recipe: TextRecipe
    weights: str
    subfolder: str | None
    tokenizer: str | None


def moved_weights(weights: MovedWeights, models: Collection[str]) -> dict[str, str]:
    """The new place of each model that `weights` names."""
    places = weights if isinstance(weights, Mapping) else {} if weights is None else {OWN_MODEL: weights}
    for name in places:
        if name not in models:
            raise JobError(f"`weights` names `{name}`, which no model makes. {suggest(str(name), models)}")
    return {name: resolve(place) for name, place in places.items()}


@contextmanager
def naming_the_argument(*keys: str) -> Iterator[None]:
    """Add to an error about the weights at their recorded place how to name another."""
    try:
        yield
    except Error as error:
        example = "PATH" if keys == (OWN_MODEL,) else "{" + ", ".join(f"{key!r}: PATH" for key in keys) + "}"
        error.args = (f"{error.cause} If the weights have moved, pass `weights={example}`.",)
        raise
