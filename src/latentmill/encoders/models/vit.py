"""The `vit` encoder: ViT and DINOv2 models as transformers saves them."""

from typing import Any

from pydantic import ValidationError
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.transformer import BATCH_PIXELS, Architecture, VisionTransformer
from latentmill.encoders.weights.checkpoint import Checkpoint
from latentmill.transforms.model_input import ModelInput

_HUB_OFFSET = 0.1


class Vit(nn.Module):
    def __init__(self, backbone: VisionTransformer, output: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.output = output

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        if self.output == "cls":
            return {"latents": self.backbone.cls(pixels)}
        patches = self.backbone.patches(pixels)
        return {"latents": patches.mean((1, 2)) if self.output == "mean" else patches}


def load(model: Model) -> Encoder:
    weights, recipe = model.weights, model.recipe
    checkpoint = Checkpoint.read(weights, "vit")
    config = weights.config("config.json")
    shape = architecture({"model_type": None} | config, checkpoint)
    processor = weights.config("preprocessor_config.json")
    prefix = checkpoint.prefix_of("embeddings.cls_token")
    like_hub = recipe.options.get("like") == "torch_hub"
    if like_hub and shape.model_type == "vit":
        raise JobError(f"`like: torch_hub` is for DINOv2, and {weights.origin} is a plain ViT. Leave `like` out.")
    # With registers, torch.hub's models resize their positions as transformers does.
    offset = _HUB_OFFSET if like_hub and shape.model_type == "dinov2" else 0
    backbone = VisionTransformer(checkpoint, prefix, shape, offset)
    own = ModelInput.of_processor({"size": shape.image_size} | processor, f"{weights.origin}: preprocessor_config.json")
    output = recipe.options["output"]
    vit = Vit(backbone, output)
    return Encoder(vit, own, output == "patches", BATCH_PIXELS, suits_onnx=shape.suits_onnx)


def architecture(config: dict[str, Any], checkpoint: Checkpoint) -> Architecture:
    try:
        return Architecture.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        key, advice = problem["loc"][0], problem["msg"].replace("Input should be", "it must be")
        raise checkpoint.error(f"`{key}` in its config.json is {problem['input']!r}, but {advice}") from None
