"""Running a video model on every frame alone."""

import torch
from torch import Tensor, nn


class EachFrame(nn.Module):
    def __init__(self, video_model: nn.Module, shortest_clip: int) -> None:
        super().__init__()
        self.video_model, self.shortest_clip = video_model, shortest_clip

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """Map [B, 3, H, W] to outputs [B, ...]. Each frame is repeated to make a clip of one latent step."""
        steps = [self.video_model(frame.repeat(self.shortest_clip, 1, 1, 1), {}) for frame in frames]
        return {name: torch.cat([step[name] for step in steps]) for name in steps[0]}
