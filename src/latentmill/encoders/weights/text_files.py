"""Find a text encoder's weights and tokenizer, and work out its recipe. Planning calls this, so it imports no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from latentmill.core.errors import JobError
from latentmill.core.text_recipe import TextRecipe, TextSpec
from latentmill.encoders.weights.files import WeightFiles, Weights, locate

# transformers' class for each `model_type`.
MODEL_CLASSES = {
    "t5": "T5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModel",
    "clip_text_model": "CLIPTextModel",
}
T5_LENGTH, CLIP_LENGTH = 512, 77

_SAFETENSORS = WeightFiles(
    ("model.safetensors", "model.safetensors.index.json"), ("config.json", "model-*-of-*.safetensors"), True
)
_TORCH_FILES = WeightFiles(
    ("pytorch_model.bin", "pytorch_model.bin.index.json"), ("config.json", "pytorch_model-*-of-*.bin"), True
)
_TOKENIZER = WeightFiles(
    ("tokenizer.json", "spiece.model", "vocab.json"),
    ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "config.json"),
)


@dataclass(frozen=True)
class TextFiles:
    weights: Weights
    tokenizer: Weights
    pinned: TextSpec  # by which another machine finds the same files
    recipe: TextRecipe


def find_text(spec: TextSpec, dtype: Literal["float16", "float32"]) -> TextFiles:
    """Also refuses keys that do not fit the model."""
    weights = _find_weights(spec)
    max_length = _checked_length(spec, weights)
    is_elsewhere = spec.tokenizer is not None and "/" in spec.tokenizer
    try:
        if spec.tokenizer and is_elsewhere:
            tokenizer = locate(spec.tokenizer, _TOKENIZER)
        else:
            # A diffusers pipeline keeps the tokenizer of `text_encoder_2` in `tokenizer_2`.
            subfolder = spec.tokenizer or re.sub(r"text_encoder(?=(_\d+)?/?$)", "tokenizer", spec.subfolder or "")
            tokenizer = locate(weights.origin, _TOKENIZER, subfolder)
    except JobError as error:
        raise JobError(f"The text encoder has no tokenizer. Name its folder in `text.tokenizer`. {error}") from None
    pins = {"weights": weights.origin, "tokenizer": tokenizer.origin if is_elsewhere else spec.tokenizer}
    settings = spec.model_dump(include={"template", "clean", "masked", "output"})
    recipe = TextRecipe(
        weights=weights.sha256, tokenizer=tokenizer.sha256, max_length=max_length, dtype=dtype, **settings
    )
    return TextFiles(weights, tokenizer, spec.model_copy(update=pins), recipe)


def _find_weights(spec: TextSpec) -> Weights:
    """One form at a time, so that a model which is offered in both is downloaded once."""
    try:
        return locate(spec.weights, _SAFETENSORS, spec.subfolder)
    except JobError:
        with suppress(JobError):
            return locate(spec.weights, _TORCH_FILES, spec.subfolder)
        raise


def _checked_length(spec: TextSpec, weights: Weights) -> int:
    config = weights.config("config.json")
    if (kind := str(config.get("model_type"))) not in MODEL_CLASSES:
        raise JobError(f"`text.weights` is a model of type `{kind}`: {weights.origin}. Name a T5, UMT5 or CLIP model.")
    if not kind.startswith("clip"):
        if spec.output == "projected":
            raise JobError(f"`text.output: projected` needs a CLIP model, and {weights.origin} is {kind}. Remove it.")
        return spec.max_length or T5_LENGTH
    positions = (config.get("text_config") or config).get("max_position_embeddings", CLIP_LENGTH)
    if spec.max_length and spec.max_length > positions:
        raise JobError(f"`text.max_length` cannot be {spec.max_length} for {weights.origin}. Give {positions} or less.")
    return spec.max_length or positions
