"""The encoder that made a version, for new frames."""

import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from latentmill.cache.used_models import OWN_MODEL, MovedWeights, UsedModel, moved_weights, naming_the_argument
from latentmill.core.episode import FrameChunk
from latentmill.core.errors import ChangedError, JobError
from latentmill.core.messages import some
from latentmill.core.parts import Part, chosen_frames, parts_of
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
from latentmill.transforms.framing import TILED, Framed, each_framed
from latentmill.transforms.rgb import to_rgb

Outputs = dict[tuple[str, str], np.ndarray]  # as stored, by name and camera


class LiveFields:
    """What `cache.encoder()` returns: the dataset's own model, and those of its extra fields."""

    def __init__(self, used: UsedModel, weights: MovedWeights, device: str | None, trust: bool) -> None:
        extras = used.recipe.extra or {}
        moved = moved_weights(weights, [OWN_MODEL, *extras])
        self._own = LiveEncoder(used, moved.get(OWN_MODEL), device, trust)
        self._extras = {name: LiveEncoder(used.of_extra(name), moved.get(name), device, trust, name) for name in extras}

    def __call__(self, frames: Any, **columns: Any) -> dict[str, np.ndarray]:
        """`frames` are uint8 (T, H, W, 3) as the source stores them, or `{camera: frames}`.

        `columns` are any that the encoder reads. With several cameras and no `tile`, outputs are `<name>.<camera>`.
        """
        own, fields = self._own, Outputs()
        chunks = own.chunks(frames)
        arrays = own.columns(columns, chunks)
        for part in parts_of(own.recipe):
            model = self._extras[str(part.field)] if part.made_by else own
            fields |= model.encode(chunks, {} if part.made_by else arrays, part)
        cameras = [TILED] if own.recipe.tile else list(chunks)
        return {name if [camera] == cameras else f"{name}.{camera}": x for (name, camera), x in fields.items()}


class LiveEncoder:
    """One model with its preprocessing. `key` is its name in the argument `weights`."""

    def __init__(
        self, used: UsedModel, weights: str | None, device: str | None, trust: bool, key: str = OWN_MODEL
    ) -> None:
        recipe = used.recipe
        if recipe.encoder not in FAMILIES or recipe.revision != FAMILIES[recipe.encoder].revision:
            raise JobError(
                f"This version's `{recipe.encoder}` encoder is not this latentmill's, so their latents would differ. "
                f"Install latentmill {used.release}, or run the job again."
            )
        if dependencies := Dependencies.of(recipe, used.job_folder):
            _check_code(dependencies, recipe, trust)
        self._device = choose_device(None if device is None else str(device))
        # Any arithmetic that `auto` chose is within its tolerance of float32.
        is_native = recipe.precision in native_precisions(self._device)
        self.recipe = recipe if is_native else recipe.model_copy(update={"precision": "float32"})
        self.encoder = Model(recipe, checked_weights(used, weights, trust, key), used.job_folder).load()
        # cuDNN keeps its plans for each thread, so a GPU's threads serve every call.
        self._gpu_runner = self._new_runner() if self._device.type == "cuda" else None
        self._using_gpu = threading.Lock()  # its batcher would mix the frames of two callers

    def chunks(self, frames: Any) -> dict[str, FrameChunk]:
        """Each camera's frames in RGB, from uint8 [T, H, W, 3] as the source stores them, or `{camera: frames}`."""
        chunks = {camera: FrameChunk(self._as_rgb(own)) for camera, own in self._by_camera(frames).items()}
        if self.recipe.tile and len({len(chunk.frames) for chunk in chunks.values()}) > 1:
            raise JobError("The cameras differ in their number of frames, so they cannot be tiled. Give equally many.")
        return chunks

    def columns(self, given: Mapping[str, Any], chunks: Mapping[str, FrameChunk]) -> dict[str, np.ndarray]:
        """Those that the model reads beside these frames, each [T, width]."""
        widths = self.encoder.context.widths if self.encoder.context else {}
        if unread := ", ".join(f"`{name}`" for name in given if name not in widths):
            warnings.warn(f"The `{self.recipe.encoder}` encoder ignores {unread}. Leave that out.", stacklevel=3)
        arrays = {name: np.atleast_2d(_as_array(given.get(name, ()))) for name in widths}
        for name, values in arrays.items():
            has_rows = values.ndim == 2 and all(len(values) == len(chunk.frames) for chunk in chunks.values())
            if not has_rows or values.shape[1] < widths[name]:
                raise JobError(f"The encoder needs `{name}=`, with {widths[name]} or more values for each frame.")
        return {name: values[:, : widths[name]] for name, values in arrays.items()}

    def encode(self, chunks: Mapping[str, FrameChunk], columns: Mapping[str, np.ndarray], part: Part) -> Outputs:
        """One part of a clip, for those of the cameras that the model takes."""
        named, fields = self.recipe.named_cameras, Outputs()
        own = {camera: chunk for camera, chunk in chunks.items() if not (named and camera) or camera in named}
        with self.running() as runner:
            for camera, video in each_framed(self.recipe, own).items():
                outputs = _encode_part(runner, video, columns, part)
                fields |= {(name, camera): self.encoder.as_stored(values) for name, values in outputs.items()}
        return fields

    @contextmanager
    def running(self) -> Iterator[Runner]:
        """On a CPU a runner changes torch's thread count while it is open, which the caller should not notice."""
        if self._gpu_runner:
            with self._using_gpu:
                yield self._gpu_runner
        else:
            with closing(self._new_runner()) as runner:
                yield runner

    def _new_runner(self) -> Runner:
        return Runner(self.encoder, self.recipe, self._device, in_parallel=False)

    def _by_camera(self, frames: Any) -> Mapping[str, Any]:
        recipe, named = self.recipe, self.recipe.named_cameras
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
        return to_rgb(frames, self.recipe.pixels.model_copy(update={"channels": "last"}))


def _encode_part(runner: Runner, video: Framed, columns: Mapping[str, np.ndarray], part: Part) -> dict[str, np.ndarray]:
    frames, framing = video.frames, replace(video.framing, only_first=part.only_first)
    spans = [slice(n, n + 1) for n in chosen_frames(range(len(frames)), part.frames)] if part.frames else [slice(None)]
    each = [runner.encode(frames[span], {key: x[span] for key, x in columns.items()}, framing) for span in spans]
    outputs = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
    if runner.recipe.store_logvar is False:
        outputs.pop("logvar", None)
    return {part.field: outputs.get("mu", next(iter(outputs.values())))} if part.field else outputs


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


def checked_weights(
    used: Manifest | UsedModel, named: str | os.PathLike[str] | None, trust: bool, key: str = OWN_MODEL
) -> Weights | None:
    if (origin := used.weights if named is None else resolve(named)) is None:
        return None
    with naming_the_argument(key) if named is None else nullcontext():
        found = locate(origin, FAMILIES[used.recipe.encoder].files, used.subfolder, trust)
        if found.sha256 != used.recipe.weights:
            raise ChangedError(
                f"The weights {origin} are not those that encoded this version: their hash is {found.sha256[:12]}, "
                f"and not {str(used.recipe.weights)[:12]}. Name the original weights, or run the job again."
            )
    return found


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
