"""Decode the first latent steps of the player's episodes, and compare the result with the encoder's input."""

import numpy as np

from latentmill.cache.decoder import Decoder
from latentmill.core.errors import Error
from latentmill.encoders.runtime.devices import choose_device
from latentmill.store.records import EpisodeRecord
from latentmill.store.shards import read_slice
from latentmill.store.version import Version

# For a whole report. A large video VAE takes seconds for each frame on a CPU.
CPU_PIXELS, GPU_PIXELS = 2**22, 2**27


class Decoding:
    def __init__(self, version: Version, weights: str | None, episodes: int, cameras: int) -> None:
        manifest, self._folder = version.manifest, version.folder
        self.notes: list[str] = []
        self._decoder: Decoder | None = None
        self._left = CPU_PIXELS
        if manifest.recipe.encoder in ("diffusers", "cosmos"):
            try:
                self._decoder = Decoder(manifest, weights, None)
                self._left = CPU_PIXELS if choose_device(None).type == "cpu" else GPU_PIXELS
            except Error as error:
                self.notes.append(f"The latents are not decoded. {error}")
        self._share, self._cameras = self._left // (episodes * cameras), cameras
        self._calls = 0

    def frames(self, record: EpisodeRecord, name: str, most: int, frame_pixels: int) -> list[np.ndarray]:
        """Decode up to `most` frames from the start, as RGB uint8 [H, W, 3].

        Every camera of the first episode gets at least two latent steps, whatever that costs.
        """
        self._calls += 1
        if self._decoder is None or (self._left <= 0 and self._calls > self._cameras):
            return []
        stride = record.time_stride
        steps = max(2, 1 + -(-(min(most, self._share // frame_pixels) - 1) // stride))
        latents, field = read_slice(self._folder, record.slices[name])[:steps].copy(), record.slices[name].field
        decoded = self._decoder(latents.reshape(len(latents), *field.grid, -1) if field.grid else latents, field.camera)
        self._left -= len(decoded) * frame_pixels
        return list(decoded[:most])


def psnr(squared_error: float) -> float:
    """In decibels, from the mean squared error of values from 0 to 255."""
    return float(10 * np.log10(255**2 / squared_error)) if squared_error else float("inf")
