"""Turning a version's latents, or a model's predictions of them, back into frames."""

import os
from typing import Any

import numpy as np
import torch

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Model
from latentmill.encoders.runtime.devices import choose_device
from latentmill.reading.live import checked_weights
from latentmill.store.records import Manifest


class Decoder:
    def __init__(self, manifest: Manifest, weights: str | os.PathLike[str] | None, device: str | None) -> None:
        recipe = manifest.recipe
        if recipe.encoder not in ("diffusers", "cosmos"):
            raise JobError(
                f"The `{recipe.encoder}` encoder has no decoder. Only `diffusers` and `cosmos` datasets can be decoded."
            )
        if recipe.options.get("pool_tokens"):
            raise JobError("Pooled latents cannot be decoded. Encode the dataset without `pool_tokens`.")
        self._shapes = {(*field.grid, field.shape[-1]) for field in manifest.fields.values() if field.grid}
        self._device = choose_device(None if device is None else str(device))
        model = Model(recipe, checked_weights(manifest, weights, trust=False))
        self._decode = model.load_decoder().eval().to(self._device)

    def __call__(self, latents: Any) -> np.ndarray:
        """Map unscaled latents, (steps, positions, C) as stored or (steps, h, w, C), to RGB uint8 (T, H, W, 3)."""
        values = latents.detach() if isinstance(latents, torch.Tensor) else torch.from_numpy(np.array(latents))
        grids = values.reshape(self._as_grids(tuple(values.shape))).to(self._device, torch.float32)
        with torch.inference_mode():
            return self._decode(grids.permute(0, 3, 1, 2).contiguous()).contiguous().numpy()

    def _as_grids(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) == 4 and all(shape) and any(shape[3] == channels for *_, channels in self._shapes):
            return shape
        fitting = [(h, w, channels) for h, w, channels in self._shapes if shape[1:] == (h * w, channels)]
        if len(fitting) != 1 or not shape[0]:
            accepted = " or ".join(f"(steps, {h}, {w}, {channels})" for h, w, channels in sorted(self._shapes))
            raise JobError(f"The latents have the shape {shape}. Give those of one camera as stored, or {accepted}.")
        return (shape[0], *fitting[0])
