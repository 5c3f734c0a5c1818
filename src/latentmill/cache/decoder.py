"""Turning a version's latents, or a model's predictions of them, back into frames."""

import os
from typing import Any

import numpy as np
import torch

from latentmill.cache.live import checked_weights
from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.encoders.encoder import Model
from latentmill.encoders.runtime.devices import choose_device
from latentmill.store.records import Manifest
from latentmill.transforms.framing import TILED
from latentmill.transforms.model_input import VAE_INPUT
from latentmill.transforms.pixel_steps import as_bytes, run
from latentmill.transforms.preprocessing import Preprocessing
from latentmill.transforms.short_keys import calls_in


class Decoder:
    def __init__(self, manifest: Manifest, weights: str | os.PathLike[str] | None, device: str | None) -> None:
        recipe = manifest.recipe
        if recipe.encoder not in ("diffusers", "cosmos"):
            raise JobError(
                f"The `{recipe.encoder}` encoder has no decoder. Only `diffusers` and `cosmos` datasets can be decoded."
            )
        if recipe.options.get("pool_tokens"):
            raise JobError("Pooled latents cannot be decoded. Encode the dataset without `pool_tokens`.")
        if calls := calls_in(recipe):
            raise JobError(f"The decoder cannot undo the transform {calls[0]}. Decode with the VAE itself.")
        preprocessing = Preprocessing.of(recipe, VAE_INPUT)
        cameras = recipe.named_cameras or [field.camera for field in manifest.fields.values() if field.camera]
        self._normalize = {camera: preprocessing.normalizing(camera) for camera in cameras}
        if recipe.tile:
            if len(set(self._normalize.values())) > 1:
                raise JobError("The tiled cameras differ in `normalize`, which the decoder cannot undo. Give them one.")
            self._normalize = {TILED: self._normalize[cameras[0]]}
        self._shapes = {(*field.grid, field.shape[-1]) for field in manifest.fields.values() if field.grid}
        self._device = choose_device(None if device is None else str(device))
        model = Model(recipe, checked_weights(manifest, weights, trust=False))
        self._decode = model.load_decoder().eval().to(self._device)

    def __call__(self, latents: Any, camera: str | None = None) -> np.ndarray:
        """Map unscaled latents, (steps, positions, C) as stored or (steps, h, w, C), to RGB uint8 (T, H, W, 3).

        `camera` is needed only if the cameras differ in `normalize`.
        """
        fitting = {own for name, own in self._normalize.items() if camera in (name, None)}
        if len(fitting) != 1:
            problem = "The cameras differ in `normalize`" if fitting else f"There is no camera {camera!r}"
            raise JobError(f"{problem}. Pass `camera`, from: {some(self._normalize)}.")
        values = latents.detach() if isinstance(latents, torch.Tensor) else torch.from_numpy(np.array(latents))
        grids = values.reshape(self._as_grids(tuple(values.shape))).to(self._device, torch.float32)
        backwards = [step.undo for step in reversed(fitting.pop())]
        with torch.inference_mode():
            parts = [
                as_bytes(run(backwards, part)).cpu() for part in self._decode(grids.permute(0, 3, 1, 2).contiguous())
            ]
        return torch.cat(parts).permute(0, 2, 3, 1).contiguous().numpy()

    def _as_grids(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) == 4 and all(shape) and any(shape[3] == channels for *_, channels in self._shapes):
            return shape
        fitting = [(h, w, channels) for h, w, channels in self._shapes if shape[1:] == (h * w, channels)]
        if len(fitting) != 1 or not shape[0]:
            accepted = " or ".join(f"(steps, {h}, {w}, {channels})" for h, w, channels in sorted(self._shapes))
            raise JobError(f"The latents have the shape {shape}. Give those of one camera as stored, or {accepted}.")
        return (shape[0], *fitting[0])
