"""The encoder that made a version, for new frames."""

import os
import warnings
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from latentmill.core.episode import FrameChunk
from latentmill.core.errors import ChangedError, JobError
from latentmill.core.messages import some
from latentmill.core.parts import chosen_frames
from latentmill.core.recipe import Recipe
from latentmill.core.uris import resolve
from latentmill.encoders.encoder import Model
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.runtime.devices import choose_device
from latentmill.encoders.runtime.precision import native_precisions
from latentmill.encoders.runtime.runner import Runner
from latentmill.encoders.weights.dependencies import UNWATCHABLE, Dependencies, differing
from latentmill.encoders.weights.files import Weights, locate
from latentmill.store.records import Manifest
from latentmill.transforms.framing import Framed, each_framed
from latentmill.transforms.rgb import to_rgb

_MODEL_KEYS = ("recipe", "weights", "subfolder")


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
        if dependencies := Dependencies.of(recipe, manifest.job_folder):
            _check_code(dependencies, recipe, trust)
        self._device = choose_device(None if device is None else str(device))
        # Any arithmetic that `auto` chose is within its tolerance of float32.
        is_native = recipe.precision in native_precisions(self._device)
        self._recipe = recipe if is_native else recipe.model_copy(update={"precision": "float32"})
        self._encoder = Model(recipe, checked_weights(manifest, weights, trust), manifest.job_folder).load()
        # cuDNN keeps its plans for each thread, so a GPU's threads serve every call.
        self._gpu_runner = self._new_runner() if self._device.type == "cuda" else None
        self._extras = {
            name: LiveEncoder(
                manifest.model_copy(update={key: getattr(extra, key) for key in _MODEL_KEYS}), None, device, trust
            )
            for name, extra in (recipe.extra or {}).items()
        }

    def __call__(self, frames: Any, **columns: Any) -> dict[str, np.ndarray]:
        """`frames` are uint8 (T, H, W, 3) as the source stores them, or `{camera: frames}`.

        `columns` are any that the encoder reads. With several cameras and no `tile`, outputs are `<name>.<camera>`.
        """
        read = self._encoder.context.widths if self._encoder.context else {}
        if unread := ", ".join(f"`{name}`" for name in columns if name not in read):
            warnings.warn(f"The `{self._recipe.encoder}` encoder ignores {unread}. Leave that out.", stacklevel=2)
        chunks = {camera: FrameChunk(self._as_rgb(own)) for camera, own in self._by_camera(frames).items()}
        if self._recipe.tile and len({len(chunk.frames) for chunk in chunks.values()}) > 1:
            raise JobError("The cameras differ in their number of frames, so they cannot be tiled. Give equally many.")
        arrays = {name: _as_array(values) for name, values in columns.items() if name in read}
        # On a CPU a runner changes torch's thread count while it is open, and the caller's own model should not notice.
        with nullcontext(self._gpu_runner) if self._gpu_runner else closing(self._new_runner()) as runner:
            cameras = {
                name: self._encode(runner, own, arrays) for name, own in each_framed(self._recipe, chunks).items()
            }
        fields = {
            (name, camera): self._encoder.as_stored(x) for camera, own in cameras.items() for name, x in own.items()
        }
        for name, extra in (self._recipe.extra or {}).items():
            fields |= {(name, camera): x for camera, x in self._extras[name]._each_alone(chunks, extra.frames).items()}
        return {name if [camera] == list(cameras) else f"{name}.{camera}": x for (name, camera), x in fields.items()}

    def _each_alone(self, chunks: Mapping[str, FrameChunk], positions: tuple[int, ...]) -> dict[str, np.ndarray]:
        """An extra field by camera, with a row for the frame at each position."""
        named, rows = self._recipe.named_cameras, {}
        own = {camera: chunk for camera, chunk in chunks.items() if not (named and camera) or camera in named}
        with nullcontext(self._gpu_runner) if self._gpu_runner else closing(self._new_runner()) as runner:
            for camera, (frames, framing) in each_framed(self._recipe, own).items():
                outputs = [
                    runner.encode(frames[[n]], {}, framing) for n in chosen_frames(range(len(frames)), positions)
                ]
                rows[camera] = np.concatenate([each.get("mu", next(iter(each.values()))) for each in outputs])
        return {camera: self._encoder.as_stored(values) for camera, values in rows.items()}

    def _new_runner(self) -> Runner:
        return Runner(self._encoder, self._recipe, self._device, in_parallel=False)

    def _by_camera(self, frames: Any) -> Mapping[str, Any]:
        recipe, named = self._recipe, self._recipe.named_cameras
        if not isinstance(frames, Mapping):
            if len(named) > 1 and (recipe.tile or recipe.special_cameras):
                raise JobError(f"This dataset tiles its cameras or treats them differently. Give {_example(named)}.")
            return {named[0] if named else "": frames}
        if not frames or (named and frames.keys() - set(named)) or (recipe.tile and set(named) - frames.keys()):
            raise JobError(f"The cameras {list(frames)} are not the dataset's. Give {_example(named or ['camera'])}.")
        return frames

    def _as_rgb(self, frames: Any) -> np.ndarray:
        frames = _as_array(frames)
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
            raise JobError(f"The frames are {frames.dtype} {frames.shape}. Give uint8 (T, H, W, 3).")
        return to_rgb(frames, self._recipe.pixels.model_copy(update={"channels": "last"}))

    def _encode(self, runner: Runner, video: Framed, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        frames, framing = video
        outputs = runner.encode(frames, columns, framing)
        if self._recipe.store_logvar is False:
            outputs.pop("logvar", None)
        if self._recipe.condition == "first_frame":
            condition = runner.encode(frames, columns, replace(framing, only_first=True))
        elif self._recipe.condition == "frame":
            condition = runner.encode(frames[:1], {name: values[:1] for name, values in columns.items()}, framing)
        else:
            return outputs
        return outputs | {"condition": condition.get("mu", next(iter(condition.values())))}


def _example(cameras: list[str]) -> str:
    return "{" + ", ".join(f"{camera!r}: frames" for camera in cameras) + "}"


def _check_code(dependencies: Dependencies, recipe: Recipe, trust: bool) -> None:
    if not trust:
        names = some(dependencies.references)
        raise JobError(f"This version's encoder runs the Python code {names}. To run it, pass `trust=True`.")
    if dependencies.hash_model() != recipe.code:
        source = dependencies.find_source(dependencies.references[0])
        raise ChangedError(f"{source} has changed since this version was encoded. Restore it, or run the job again.")
    recorded = recipe.files or {}
    keys = (key for key, state in recorded.items() if state != UNWATCHABLE)
    files = dependencies.states(keys) | dependencies.hash_files()
    changed = differing(recorded, files)
    for key in (key for key in changed if key.startswith("library ")):  # a robot rarely has the cluster's versions
        warnings.warn(f"This version was encoded with the {key} {recorded[key]}, not {files[key]}.", stacklevel=4)
    if edited := [key for key in changed if not key.startswith("library ")]:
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
