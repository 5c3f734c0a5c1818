"""The `transformers` encoder: any vision backbone, with the preprocessing that comes with it."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.core.specs import FrameSpec
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models import hub_video
from latentmill.encoders.models.pretrained import explained, from_pretrained, quiet
from latentmill.encoders.models.transformer import BATCH_PIXELS
from latentmill.encoders.options import VIDEO_BACKBONES
from latentmill.encoders.weights.files import Weights
from latentmill.transforms.model_input import ModelInput, normalize_of
from latentmill.transforms.pixel_steps import run
from latentmill.transforms.short_keys import pixel_steps, sets_size

_MOST_EXTRA_TOKENS = 16  # CLS, distillation and register tokens


class OnHost(nn.Module):
    """Runs the model's own image processor on the CPU. It is slow, and used only where ours does not match it."""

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


class Projected(nn.Module):
    """The vector that CLIP and SigLIP compare with text, before it is scaled to length 1."""

    def __init__(self, pooled: Backbone, projection: nn.Module) -> None:
        super().__init__()
        self.pooled, self.projection = pooled, projection

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        return {"latents": self.projection(self.pooled(frames)["latents"])}


def load(model: Model) -> Encoder:
    weights, recipe = model.weights, model.recipe
    config, output = weights.config("config.json"), recipe.options["output"]
    if "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper":
        raise JobError(
            f"{weights.origin} is a timm model, which the `transformers` encoder does not load. Use `encoder: python` "
            "with a factory that returns `timm.create_model(name, pretrained=True, num_classes=0)` after its "
            "normalisation, and set `resize`."
        )
    is_resized = sets_size(recipe)
    with quiet(transformers.logging), explained(weights):
        # AutoModel would leave out the projection of a CLIP vision tower that was saved alone.
        is_tower = output == "projected" and config.get("model_type") == "clip_vision_model"
        kind = transformers.CLIPVisionModelWithProjection if is_tower else transformers.AutoModel
        optional = ("pooler", "mask_token", "num_batches_tracked", "predictor.")
        network, missing = from_pretrained(kind, model, optional, trust_remote_code=False)
        if config.get("model_type") in VIDEO_BACKBONES:
            return hub_video.load(model, network)
        own, prepare = _preprocessing(weights, config, recipe)
        # A classifier's checkpoint has no pooler, which would then be random.
        has_pooler = not any("pooler" in name for name in missing)
        vision = getattr(network, "vision_model", network)  # as in CLIP and SigLIP
        backbone = Backbone(prepare, vision, "pooled" if output == "projected" else output, has_pooler, is_resized)
    if getattr(vision.config, "mask_ratio", None) is not None:
        raise JobError(f"{weights.origin} masks and shuffles patches at random. Wrap it as a `python` encoder.")
    whole = Projected(backbone, _projection(network, vision)) if output == "projected" else backbone
    return Encoder(whole.eval(), own, grids=output == "patches", batch_pixels=BATCH_PIXELS)


def _projection(network: Any, vision: Any) -> nn.Module:
    if hasattr(network, "visual_projection"):
        return network.visual_projection
    if vision.config.model_type.startswith("siglip") and vision.use_head:
        return nn.Identity()  # SigLIP's pooler already ends in the space that it shares with text
    raise JobError(f"A {type(network).__name__} has no projection to a text space. Set `output: pooled`.")


def _preprocessing(weights: Weights, model_config: dict[str, Any], spec: FrameSpec) -> tuple[ModelInput, nn.Module]:
    """Our own resizing and normalising, which run on the device, if they match the processor on a test picture."""
    if spec.transforms is not None:
        return ModelInput(), nn.Identity()  # the job's list takes the processor's place
    if str(model_config.get("model_type")).startswith("dinov3"):  # its processor needs torchvision
        config = weights.config("preprocessor_config.json")
        return ModelInput.of_processor(config, f"{weights.origin}: preprocessor_config.json"), nn.Identity()
    processor = transformers.AutoImageProcessor.from_pretrained(
        weights.path.parent, local_files_only=True, trust_remote_code=False, backend="pil"
    )
    config = processor.to_dict()
    on_host = OnHost(processor, resizes=True)
    picture = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1, 3, 150, 201), np.uint8))
    with suppress(JobError):
        own = ModelInput.of_processor(config, "its preprocessor_config.json")
        ours, theirs = run(pixel_steps(FrameSpec(), own)[None], picture), on_host(picture)
        level = ours.new_tensor(normalize_of(config).std).view(-1, 1, 1).mul(255).reciprocal()
        if ours.shape == theirs.shape and ((ours - theirs).abs() < 2.5 * level).all():
            return own, nn.Identity()
    return ModelInput(takes_bytes=True), OnHost(processor, resizes=not sets_size(spec))
