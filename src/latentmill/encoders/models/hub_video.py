"""The video backbones of the `transformers` encoder: V-JEPA 2 and VideoMAE."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.transforms.model_input import IMAGENET, ModelInput, normalize_of

_IMAGENET = {"image_mean": IMAGENET.mean, "image_std": IMAGENET.std}


class VideoBackbone(nn.Module):
    """Attends over a whole clip, and gives one step for each tubelet of frames."""

    def __init__(self, network: Any, output: str) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, pixels: Tensor, state: Any = None) -> dict[str, Tensor]:
        """Map [N, T, 3, H, W] to [N, T / tubelet, h, w, C], or to the mean over h and w."""
        config, frames = self.network.config, pixels.shape[1]
        if config.model_type == "vjepa2":
            tokens = self.network.encoder(pixel_values_videos=pixels).last_hidden_state
        else:
            # VideoMAE takes one length only, so the last frame fills an episode's last, shorter clip.
            if frames > config.num_frames:
                raise JobError(f"This VideoMAE takes at most {config.num_frames} frames, and got {frames}.")
            filler = pixels[:, -1:].expand(-1, config.num_frames - frames, -1, -1, -1)
            tokens = self.network(pixel_values=torch.cat([pixels, filler], dim=1)).last_hidden_state
        rows, columns = (side // config.patch_size for side in pixels.shape[3:])
        grids = tokens.unflatten(1, (-1, rows, columns))[:, : frames // config.tubelet_size]
        return {"latents": grids if self.output == "patches" else grids.mean((2, 3))}


def load(model: Model, network: Any) -> Encoder:
    config, recipe = network.config, model.recipe
    output = recipe.options["output"]
    if output in ("cls", "projected"):
        raise JobError(f"A {type(network).__name__} has no `{output}` output. Set `output` to patches or mean.")
    if config.model_type == "vjepa2":
        network.predictor = nn.Identity()
        # Its processor ignores `size`, and derives it from the crop.
        processor, side = _IMAGENET | _processor_config(model), config.crop_size
        own = ModelInput((side, side), normalize_of(processor), before_crop=(side * 256 // 224,) * 2)
    else:
        if not recipe.each_frame and (not recipe.clip or recipe.clip.frames != config.num_frames):
            length = config.num_frames
            raise JobError(f"This VideoMAE takes clips of {length} frames. Set `clip: {{frames: {length}}}`.")
        processor, side = _processor_config(model), config.image_size
        defaults = {"size": side, "crop_size": side, "do_center_crop": True}
        own = ModelInput.of_processor(defaults | processor, f"{model.weights.origin}: preprocessor_config.json")
    return Encoder(
        VideoBackbone(network, output),
        # At another size, VideoMAE fails and V-JEPA 2 silently gives its patches wrong positions.
        replace(own, is_only_size=True),
        grids=output == "patches",
        time_stride=config.tubelet_size,
        first_step_frames=config.tubelet_size,
    )


def _processor_config(model: Model) -> dict[str, Any]:
    """Read as JSON, since the video processors of transformers need torchvision."""
    weights = model.weights
    has_own = (weights.path.parent / "video_preprocessor_config.json").exists()
    return weights.config("video_preprocessor_config.json" if has_own else "preprocessor_config.json")
