"""The transforms that a version used, also where they came from short keys and the model's own preprocessing."""

import os
from collections.abc import Iterator
from typing import Any

import yaml

from latentmill.core.errors import JobError
from latentmill.core.uris import is_hub_id
from latentmill.store.records import Manifest
from latentmill.transforms.listed import write_steps
from latentmill.transforms.model_input import CENTRED, VAE_INPUT, ModelInput
from latentmill.transforms.pixel_steps import PixelSteps

# For versions that record no input: that of each family whose weights have no say in it.
FAMILY_INPUTS = {
    "diffusers": VAE_INPUT,
    "cosmos": ModelInput(None, CENTRED, "stretch", "bicubic", like_pillow=False),
    "gaussian": ModelInput((64, 64), is_only_size=True),
    "navdreams": ModelInput((64, 64), is_only_size=True),
}


def model_input_of(manifest: Manifest, weights: str | None, trust: bool = False) -> ModelInput:
    """The model is loaded from `weights` only if nothing else tells. No code of a `python` encoder is run."""
    recipe = manifest.recipe
    if recipe.model_input is not None:
        return ModelInput.of_record(recipe.model_input)
    if recipe.encoder == "python":
        return ModelInput(takes_bytes=recipe.options.get("input") == "uint8")
    if recipe.encoder in FAMILY_INPUTS:
        return FAMILY_INPUTS[recipe.encoder]
    if weights is None:
        raise JobError(
            f"This version does not record the model's own preprocessing, and its weights {manifest.weights} are not "
            "on this machine. The next run that encodes an episode records it."
        )
    from latentmill.cache.live import checked_weights
    from latentmill.encoders.encoder import Model

    return Model(recipe, checked_weights(manifest, weights, trust), manifest.job_folder).load_network().input


def local_weights(manifest: Manifest) -> str | None:
    """Where the version's weights can be read without a download. It is not looked up if the input is recorded."""
    if manifest.weights is None or manifest.recipe.model_input is not None:
        return None
    if os.path.exists(manifest.weights):
        return manifest.weights
    if not is_hub_id(manifest.weights):
        return None
    from huggingface_hub import try_to_load_from_cache

    repository, _, commit = manifest.weights.partition("@")
    config = try_to_load_from_cache(repository, "config.json", revision=commit or None)
    return os.path.dirname(config) if isinstance(config, str) else None


def job_form(steps: PixelSteps) -> list[Any]:
    """As a job's `transforms`, with one number where all three channels have the same."""
    items: list[Any] = list(write_steps(steps))
    for item in items:
        if isinstance(item, dict) and "normalize" in item:
            item["normalize"] = {key: own[0] if len(set(own)) == 1 else own for key, own in item["normalize"].items()}
    return items


def yaml_lines(keys: dict[str, Any]) -> Iterator[str]:
    """Dataset keys as YAML, with a line for each transform."""
    for key, value in keys.items():
        if isinstance(value, dict) and value:
            yield f"{_in_one_line([key])}:"
            yield from (f"  {line}" for line in yaml_lines(value))
        elif isinstance(value, list) and value:
            yield f"{_in_one_line([key])}:"
            yield from (f"  - {_in_one_line(item if isinstance(item, dict) else [item])}" for item in value)
        else:
            yield _in_one_line({key: value})


def _in_one_line(collection: Any) -> str:
    """Without its outer brackets."""
    return yaml.safe_dump(collection, default_flow_style=True, sort_keys=False, width=2**31).strip()[1:-1]
