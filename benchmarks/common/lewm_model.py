"""LeWM through transformers, as its authors run it, and the same model exported for ONNX Runtime."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "patch_size": 14}


class Lewm(nn.Module):
    def __init__(self, weights: Path) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        tensors = torch.load(weights / "weights.pt", weights_only=True)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        # The loader knows the older tensor names that the checkpoints use.
        with tempfile.TemporaryDirectory() as scratch:
            transformers.ViTConfig(**TINY).save_pretrained(scratch)
            save_file(part("encoder."), f"{scratch}/model.safetensors")
            self.vit = transformers.ViTModel.from_pretrained(scratch, add_pooling_layer=False)
        self.projector = _projector()
        self.projector.load_state_dict(part("projector.net."))
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1) * 255)
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1) * 255)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Map RGB uint8 [B, 224, 224, 3] to float32 [B, 192]."""
        frames = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        return self.projector(self.vit(frames).last_hidden_state[:, 0])


def export(weights: Path, path: Path) -> None:
    example, shapes = torch.zeros(2, 224, 224, 3, dtype=torch.uint8), [{0: "batch"}]
    with torch.no_grad():
        torch.onnx.export(Lewm(weights), (example,), path, input_names=["pixels"], dynamic_shapes=shapes, verbose=False)


def write_random_weights(folder: Path) -> Path:
    torch.manual_seed(0)
    vit = transformers.ViTModel(transformers.ViTConfig(**TINY), add_pooling_layer=False)
    parts = {"encoder.": vit, "projector.net.": _projector()}
    tensors = {prefix + name: x for prefix, part in parts.items() for name, x in part.state_dict().items()}
    config = {"encoder": {"size": "tiny", "patch_size": 14, "image_size": 224}, "projector": {"norm_fn": "BatchNorm1d"}}
    folder.mkdir()
    torch.save(tensors, folder / "weights.pt")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _projector() -> nn.Module:
    width = TINY["hidden_size"]
    return nn.Sequential(nn.Linear(width, 2048), nn.BatchNorm1d(2048), nn.GELU(), nn.Linear(2048, width))
