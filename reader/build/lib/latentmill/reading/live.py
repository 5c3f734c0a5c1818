"""The encoder that made a version, for new frames."""

import os
from contextlib import closing
from typing import Any

import numpy as np

from latentmill.core.errors import ChangedError, JobError
from latentmill.core.hashing import hash_bytes
from latentmill.core.uris import resolve
from latentmill.encoders.encoder import Model
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.runtime.devices import choose_device
from latentmill.encoders.runtime.precision import native_precisions
from latentmill.encoders.runtime.runner import Runner
from latentmill.encoders.weights.factory import find_source, hash_other_files
from latentmill.encoders.weights.files import Weights, locate
from latentmill.store.records import Manifest
from latentmill.transforms.rgb import to_rgb


class LiveEncoder:
    def __init__(
        self, manifest: Manifest, weights: str | os.PathLike[str] | None, device: str | None, trust: bool
    ) -> None:
        recipe = manifest.recipe
        if recipe.encoder not in FAMILIES or recipe.revision != FAMILIES[recipe.encoder].revision:
            raise JobError(
                f"This version's `{recipe.encoder}` encoder is not this latentmill's, so their latents would differ. "
                f"Install latentmill {manifest.release}, or run the job again."
            )
        if recipe.encoder == "python":
            _check_factory(manifest, trust)
        self._device = choose_device(None if device is None else str(device))
        # Any arithmetic that `auto` chose is within its tolerance of float32.
        is_native = recipe.precision in native_precisions(self._device)
        self._recipe = recipe if is_native else recipe.model_copy(update={"precision": "float32"})
        self._encoder = Model(recipe, checked_weights(manifest, weights, trust), manifest.job_folder).load()

    def __call__(self, frames: Any, **columns: Any) -> dict[str, np.ndarray]:
        """`frames` are uint8 (T, H, W, 3) as the source stores them. `columns` are any that the encoder reads."""
        frames = _as_array(frames)
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
            raise JobError(f"The frames are {frames.dtype} {frames.shape}. Give uint8 (T, H, W, 3).")
        rgb = to_rgb(frames, self._recipe.pixels.model_copy(update={"channels": "last"}))
        # A runner changes torch's thread count while it is open, and the caller's own model should not notice.
        with closing(Runner(self._encoder, self._recipe, self._device, in_parallel=False)) as runner:
            outputs = runner.encode(rgb, {name: _as_array(values) for name, values in columns.items()})
        return {name: self._encoder.as_stored(values) for name, values in outputs.items()}


def _check_factory(manifest: Manifest, trust: bool) -> None:
    factory = manifest.recipe.options["factory"]
    if not trust:
        raise JobError(f"This version's encoder is the Python code {factory}. To run it, pass `trust=True`.")
    if hash_bytes((source := find_source(factory, manifest.job_folder)).read_bytes()) != manifest.recipe.code:
        raise ChangedError(f"{source} has changed since this version was encoded. Restore it, or run the job again.")
    files = hash_other_files(factory, manifest.recipe.options["options"], manifest.job_folder)
    if edited := manifest.recipe.model_copy(update={"files": files}).differences(manifest.recipe):
        raise ChangedError(f"{edited[0]} has changed since this version was encoded. Restore it, or run the job again.")


def checked_weights(manifest: Manifest, named: str | os.PathLike[str] | None, trust: bool) -> Weights | None:
    if (origin := manifest.weights if named is None else resolve(named)) is None:
        return None
    found = locate(origin, FAMILIES[manifest.recipe.encoder].files, manifest.subfolder, trust)
    if found.sha256 != manifest.recipe.weights:
        raise ChangedError(
            f"The weights {origin} are not those that encoded this version: their hash is {found.sha256[:12]}, and not "
            f"{str(manifest.recipe.weights)[:12]}. Name the original weights, or run the job again."
        )
    return found


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
