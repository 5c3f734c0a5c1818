"""The `vit` encoder: ViT and DINOv2 models as transformers saves them."""

from typing import Any

from pydantic import ValidationError
from torch import Tensor, nn

from latentmill.core.recipe import Recipe
from latentmill.encoders.checkpoint import Checkpoint
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.resize import Resize
from latentmill.encoders.transformer import BATCH_PIXELS, Architecture, VisionTransformer
from latentmill.encoders.weights import Weights


class Vit(nn.Module):
    def __init__(self, backbone: VisionTransformer, output: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.output = output

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        if self.output == "cls":
            return {"latents": self.backbone.cls(frames)}
        patches = self.backbone.patches(frames)
        return {"latents": patches.mean((1, 2)) if self.output == "mean" else patches}


def load(weights: Weights, recipe: Recipe) -> Encoder:
    checkpoint = Checkpoint.read(weights, "vit")
    config = weights.config("config.json")
    shape = architecture({"model_type": None} | config, checkpoint)
    processor = weights.config("preprocessor_config.json")
    is_normalised = processor.get("do_normalize", True)
    mean = processor.get("image_mean", [0.5] * 3) if is_normalised else [0.0] * 3
    std = processor.get("image_std", [0.5] * 3) if is_normalised else [1.0] * 3
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    prefix = checkpoint.prefix_of("embeddings.cls_token")
    backbone = VisionTransformer(checkpoint, prefix, shape, [m / scale for m in mean], [s / scale for s in std])
    resize = Resize.of_processor({"size": shape.image_size} | processor, f"{weights.origin}: preprocessor_config.json")
    output = recipe.options["output"]
    return Encoder(Vit(backbone, output), resize.overridden(recipe), output == "patches", BATCH_PIXELS)


def architecture(config: dict[str, Any], checkpoint: Checkpoint) -> Architecture:
    try:
        return Architecture.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        key, advice = problem["loc"][0], problem["msg"].replace("Input should be", "it must be")
        raise checkpoint.error(f"`{key}` in its config.json is {problem['input']!r}, but {advice}") from None
