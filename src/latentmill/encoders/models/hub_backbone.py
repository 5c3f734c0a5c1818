"""The `transformers` encoder: any vision backbone, with the preprocessing that comes with it."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.pretrained import explained, from_pretrained, quiet
from latentmill.encoders.models.transformer import BATCH_PIXELS
from latentmill.transforms.resize import Normalise, Resize

_MOST_EXTRA_TOKENS = 16  # CLS, distillation and register tokens


class OnHost(nn.Module):
    """The model's own image processor, for the few whose steps ours do not reproduce. Slow, but right."""

    def __init__(self, processor: Any, resizes: bool) -> None:
        super().__init__()
        self.processor = processor
        self.options = {} if resizes else {"do_resize": False, "do_center_crop": False}

    def forward(self, frames: Tensor) -> Tensor:
        images = list(frames.permute(0, 2, 3, 1).cpu().numpy())
        inputs = self.processor(images, return_tensors="pt", input_data_format="channels_last", **self.options)
        return inputs["pixel_values"].to(frames.device)


class Backbone(nn.Module):
    def __init__(self, prepare: nn.Module, network: Any, output: str, has_pooler: bool, is_resized: bool) -> None:
        super().__init__()
        self.prepare, self.network = prepare, network
        self.output, self.has_pooler = output, has_pooler
        can_stretch = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if is_resized and can_stretch else {}

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        pixels = self.prepare(frames)
        result = self.network(pixel_values=pixels, **self.options)
        if self.output == "pooled" and self.has_pooler and result.get("pooler_output") is not None:
            return {"latents": result["pooler_output"].flatten(1)}
        first, grid = self._split(result["last_hidden_state"], *pixels.shape[2:])
        if self.output == "cls" and first is None:
            raise JobError(
                f"A {type(self.network).__name__} has no CLS token. Set `output` to pooled, mean or patches."
            )
        if self.output in ("cls", "pooled") and first is not None:
            return {"latents": first}
        return {"latents": grid if self.output == "patches" else grid.mean((1, 2))}

    def _split(self, hidden: Tensor, height: int, width: int) -> tuple[Tensor | None, Tensor]:
        """The CLS token, if there is one, and the grid as [B, h, w, C]."""
        if hidden.ndim == 4:
            return None, hidden.permute(0, 2, 3, 1)
        patch = getattr(self.network.config, "patch_size", None)
        for stride in (patch * 2**merges for merges in range(5)) if isinstance(patch, int) else ():
            for rows, columns in ((height // stride, width // stride), (-(-height // stride), -(-width // stride))):
                if rows and 0 <= (extra := hidden.shape[1] - rows * columns) <= _MOST_EXTRA_TOKENS:
                    return hidden[:, 0] if extra else None, hidden[:, extra:].unflatten(1, (rows, columns))
        raise JobError(f"The tokens of a {type(self.network).__name__} form no grid. Wrap it as a `python` encoder.")


def load(model: Model) -> Encoder:
    weights, recipe = model.weights, model.recipe
    with quiet(transformers.logging), explained(weights):
        network, missing = from_pretrained(
            transformers.AutoModel, model, ("pooler", "mask_token", "num_batches_tracked"), trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(
            weights.path.parent, local_files_only=True, trust_remote_code=False, backend="pil"
        )
        is_resized = recipe.resize is not None or recipe.fit is not None
        resize, prepare = _preprocessing(processor, is_resized)
        # A classifier's checkpoint has no pooler, which would then be random.
        has_pooler = not any("pooler" in name for name in missing)
        vision = getattr(network, "vision_model", network)  # as in CLIP and SigLIP
        backbone = Backbone(prepare, vision, recipe.options["output"], has_pooler, is_resized).eval()
    if getattr(vision.config, "mask_ratio", None) is not None:
        raise JobError(f"{weights.origin} masks and shuffles patches at random. Wrap it as a `python` encoder.")
    output_is_grid = recipe.options["output"] == "patches"
    return Encoder(backbone, resize.overridden(recipe), output_is_grid, batch_pixels=BATCH_PIXELS)


def _preprocessing(processor: Any, is_resized: bool) -> tuple[Resize, nn.Module]:
    """Our steps, which run on the device, if they give what the processor gives on a test picture."""
    config = processor.to_dict()
    on_host = OnHost(processor, resizes=True)
    picture = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1, 3, 150, 201), np.uint8))
    with suppress(JobError):
        resize, normalise = Resize.of_processor(config, "its preprocessor_config.json"), Normalise.of_processor(config)
        ours, theirs = normalise(resize(picture)), on_host(picture)
        if ours.shape == theirs.shape and ((ours - theirs) * normalise.std).abs().max() < 2.5:  # in levels of 255
            return resize, normalise
    return Resize(), OnHost(processor, resizes=not is_resized)
