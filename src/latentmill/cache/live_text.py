"""The text encoder that made a field of a version, for new instructions."""

import warnings

import numpy as np

from latentmill.cache.used_models import UsedTextModel, naming_the_argument
from latentmill.core.errors import ChangedError
from latentmill.core.text_recipe import TextSpec
from latentmill.encoders.models.text_model import TextEncoder
from latentmill.encoders.runtime.devices import choose_device
from latentmill.encoders.weights.text_files import find_text


class LiveText:
    def __init__(self, used: UsedTextModel, weights: str | None, tokenizer: str | None, device: str | None) -> None:
        self._recipe = recipe = used.recipe
        settings = recipe.model_dump(include=set(TextSpec.model_fields), exclude_none=True)
        places = {"weights": weights or used.weights, "tokenizer": tokenizer or used.tokenizer}
        spec = TextSpec.model_validate(settings | places | {"subfolder": used.subfolder})
        with naming_the_argument(recipe.field, f"{recipe.field}.tokenizer"):
            files = find_text(spec, recipe.dtype, recipe.field)
            if files.recipe != recipe:
                other = files.weights if files.recipe.weights != recipe.weights else files.tokenizer
                raise ChangedError(f"The files in {other.path.parent} are not those that made `{recipe.field}`.")
        self._encoder = TextEncoder(files, choose_device(device))

    def __call__(self, task: str) -> np.ndarray:
        """The embedding as a dataset stores it, [tokens, D] with no padding."""
        [(_, values)] = self._encoder.encode([task])
        if tokens := self._encoder.cut_tasks.pop(task, None):
            kept = self._recipe.max_length
            warnings.warn(
                f"The instruction has {tokens:,} tokens, and is cut to {kept:,} as in training.", stacklevel=3
            )
        return values.astype(self._recipe.dtype)
