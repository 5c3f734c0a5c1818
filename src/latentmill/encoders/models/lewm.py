"""The `lewm` encoder: LeWorldModel's ViT and the projector on its CLS token."""

from typing import Any

from torch import Tensor, nn

from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.transformer import BATCH_PIXELS, VisionTransformer
from latentmill.encoders.models.vit import architecture
from latentmill.encoders.weights.checkpoint import Checkpoint
from latentmill.transforms.model_input import IMAGENET, ModelInput

_SIZE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}


class Lewm(nn.Module):
    def __init__(self, backbone: VisionTransformer, projector: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.projector = projector

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"latents": self.projector(self.backbone.cls(pixels))}


def load(model: Model) -> Encoder:
    weights = model.weights
    checkpoint = Checkpoint.read(weights, "lewm")
    prefix = checkpoint.prefix_of("encoder.embeddings.cls_token")
    checkpoint.shape(f"{prefix}encoder.embeddings.cls_token", 3)  # fails early, and clearly, for another model
    config = weights.config("config.json")
    encoder = config.get("encoder")
    if not isinstance(encoder, dict) or encoder.get("size") not in list(_SIZES):
        raise checkpoint.error(f"its config.json has no `encoder.size` of {', '.join(_SIZES)}")
    shape = architecture(dict(zip(_SIZE_KEYS, _SIZES[encoder["size"]], strict=True)) | encoder, checkpoint)
    backbone = VisionTransformer(checkpoint, f"{prefix}encoder.", shape)
    projector = _projector(checkpoint, f"{prefix}projector.net", config.get("projector"), shape.hidden_size)
    checkpoint.check_all_used(f"{prefix}projector.", but=("num_batches_tracked",))
    own = ModelInput((shape.image_size, shape.image_size), IMAGENET)
    return Encoder(Lewm(backbone, projector), own, batch_pixels=BATCH_PIXELS, suits_onnx=shape.suits_onnx)


def _projector(checkpoint: Checkpoint, name: str, config: dict[str, Any] | None, width: int) -> nn.Module:
    if not config:
        return nn.Identity()
    hidden = config.get("hidden_dim") or checkpoint.shape(f"{name}.0.weight", 2)[0]
    outputs = config.get("output_dim") or checkpoint.shape(f"{name}.3.weight", 2)[0]
    norm_fn = config.get("norm_fn", "LayerNorm")
    norm: nn.Module
    # The class that the config names is compared as text, and never imported.
    match str(norm_fn.get("_target_") if isinstance(norm_fn, dict) else norm_fn).rpartition(".")[2]:
        case "BatchNorm1d":
            norm = nn.BatchNorm1d(hidden, device="meta")
            norm.num_batches_tracked = None  # only training uses it
            checkpoint.fill(norm, f"{name}.1")
        case "LayerNorm":
            norm = checkpoint.layer_norm(f"{name}.1", hidden)
        case "None" if norm_fn is None:
            norm = nn.Identity()
        case other:
            raise checkpoint.error(f"its projector's `norm_fn` is {other}, not BatchNorm1d or LayerNorm")
    first, last = checkpoint.linear(f"{name}.0", width, hidden), checkpoint.linear(f"{name}.3", hidden, outputs)
    return nn.Sequential(first, norm, nn.GELU(), last)
