"""A `Runner` around a plain function of the pixels, uint8 [B, 3, H, W]."""

from contextlib import closing

import torch

from latentmill.core.recipe import Recipe
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime.runner import Runner
from latentmill.transforms.model_input import ModelInput

RECIPE = Recipe(encoder="python", revision=1, weights=None, options={}, dtype="float32", precision="float32")


class Network(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pixels, state=None):
        return {"latents": self.function(pixels) if state is None else torch.stack(list(map(self.function, pixels)))}


def runner_of(function, device, batch_size=None, time_stride=None, **recipe):
    encoder = Encoder(Network(function), ModelInput(takes_bytes=True), reentrant=False, time_stride=time_stride)
    return closing(Runner(encoder, RECIPE.model_copy(update=recipe), torch.device(device), batch_size))


def latents_of(runner, frames):
    return runner.encode(frames, {})["latents"]


def sums(pixels):
    return pixels.sum((2, 3))
