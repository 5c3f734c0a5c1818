"""Find a text encoder's weights and tokenizer, and work out its recipe. Planning calls this, so it imports no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from latentmill.core.errors import JobError
from latentmill.core.text_recipe import TASK_EMBEDDING, TextRecipe, TextSpec
from latentmill.encoders.weights.files import WeightFiles, Weights, locate

# transformers' class for the `model_type`s of which only the text encoder is loaded. Any other gets `AutoModel`.
MODEL_CLASSES = {
    "t5": "T5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModel",
    "clip_text_model": "CLIPTextModel",
    "mt5": "MT5EncoderModel",
    "siglip": "SiglipTextModel",
    "siglip_text_model": "SiglipTextModel",
    "siglip2": "Siglip2TextModel",
    "siglip2_text_model": "Siglip2TextModel",
}
USUAL_LENGTH = 512
_POSITIONS = {"clip": 77, "siglip": 64}  # where a config leaves its default out

_SAFETENSORS = WeightFiles(
    ("model.safetensors", "model.safetensors.index.json"), ("config.json", "model-*-of-*.safetensors"), True
)
_TORCH_FILES = WeightFiles(
    ("pytorch_model.bin", "pytorch_model.bin.index.json"), ("config.json", "pytorch_model-*-of-*.bin"), True
)
_TOKENIZER = WeightFiles(
    ("tokenizer.json", "spiece.model", "vocab.json", "vocab.txt", "tokenizer.model"),
    ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "config.json"),
)


@dataclass(frozen=True)
class TextFiles:
    weights: Weights
    tokenizer: Weights
    pinned: TextSpec  # by which another machine finds the same files
    recipe: TextRecipe


def find_text(spec: TextSpec, dtype: Literal["float16", "float32"], field: str = TASK_EMBEDDING) -> TextFiles:
    """Also refuses keys that do not fit the model."""
    weights, extra = _find_weights(spec), None if field == TASK_EMBEDDING else field
    key = f"extra.{extra}" if extra else "text"
    max_length = _checked_length(spec, weights, key)
    is_elsewhere = spec.tokenizer is not None and "/" in spec.tokenizer
    try:
        if spec.tokenizer and is_elsewhere:
            tokenizer = locate(spec.tokenizer, _TOKENIZER)
        else:
            # A diffusers pipeline keeps the tokenizer of `text_encoder_2` in `tokenizer_2`.
            subfolder = spec.tokenizer or re.sub(r"text_encoder(?=(_\d+)?/?$)", "tokenizer", spec.subfolder or "")
            tokenizer = locate(weights.origin, _TOKENIZER, subfolder)
    except JobError as error:
        raise JobError(f"The text encoder has no tokenizer. Name its folder in `{key}.tokenizer`. {error}") from None
    pins = {"weights": weights.origin, "tokenizer": tokenizer.origin if is_elsewhere else spec.tokenizer}
    settings = spec.model_dump(include={"template", "clean", "masked", "output", "layer"})
    settings |= {"extra": extra, "keep_mask": (spec.keep_mask and not spec.masked) or None}
    settings["lowercase"] = spec.lowercase or None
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


def _checked_length(spec: TextSpec, weights: Weights, key: str) -> int:
    whole = weights.config("config.json")
    kind, config = str(whole.get("model_type")), whole.get("text_config") or whole
    family = next((name for name in _POSITIONS if kind.startswith(name)), "")
    if kind not in MODEL_CLASSES and "text_config" not in whole and "vocab_size" not in whole:
        raise JobError(f"`{key}.weights` is a model of type `{kind}`: {weights.origin}. Name one that reads text.")
    if spec.output == "projected" and not family:
        raise JobError(
            f"`{key}.output: projected` needs a CLIP or SigLIP model, and {weights.origin} is {kind}. Remove it."
        )
    if spec.output == "projected" and family == "siglip" and spec.masked:
        raise JobError(f"SigLIP projects the last position of a padded text. Set `{key}.masked: false`.")
    if spec.layer is not None:
        if spec.output == "projected":
            raise JobError(f"`{key}.layer` chooses tokens, which `output: projected` does not store. Leave one out.")
        depth = next((config[name] for name in ("num_hidden_layers", "num_layers", "n_layer") if name in config), None)
        if depth and not -depth - 1 <= spec.layer <= depth:
            raise JobError(f"`{key}.layer` cannot be {spec.layer} for {weights.origin}. Give {-depth - 1} to {depth}.")
    positions = config.get("max_position_embeddings") or config.get("n_positions") or _POSITIONS.get(family)
    if kind.endswith("t5"):  # its positions are relative, whatever its config says
        positions = None
    if spec.max_length and positions and spec.max_length > positions:
        raise JobError(
            f"`{key}.max_length` cannot be {spec.max_length} for {weights.origin}. Give {positions} or less."
        )
    return spec.max_length or (positions if family and positions else min(positions or USUAL_LENGTH, USUAL_LENGTH))
