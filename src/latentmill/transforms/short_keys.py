"""Expanding a job's pixel and time keys into lists of steps. Nothing below this module knows the keys."""

from collections.abc import Iterator
from typing import Any

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe
from latentmill.core.specs import CameraSpec, FrameSpec
from latentmill.transforms.listed import read_steps, write_steps
from latentmill.transforms.model_input import ModelInput
from latentmill.transforms.pixel_steps import (
    Call,
    CenterCrop,
    Clamp,
    Crop,
    ImportedCall,
    Normalize,
    Pad,
    PixelStep,
    PixelSteps,
    Resize,
)
from latentmill.transforms.time_steps import Clips, Rate, Segments, Stride, TimeStep


def time_steps(recipe: Recipe) -> Iterator[TimeStep]:
    """A rate goes by the episode's clock, while a stride starts anew in each segment."""
    if recipe.fps:
        yield Rate(recipe.fps, recipe.recorded_fps)
    if recipe.segments:
        yield Segments(recipe.segments)
    yield Stride(recipe.frame_stride)
    if recipe.clip:
        yield Clips(recipe.clip)


def pixel_steps(spec: FrameSpec, model: ModelInput) -> dict[str | None, PixelSteps]:
    """The list of each camera that has keys of its own, and under None that of the others."""
    merged: dict[str | None, CameraSpec] = {None: spec}
    for camera, keys in spec.special_cameras.items():
        merged[camera] = CameraSpec(**({} if keys.transforms is not None else _given(spec)) | _given(keys))
    if any(keys.transforms is not None and len(_given(keys)) > 1 for keys in merged.values()):
        raise JobError("`transforms` takes the place of the short pixel keys. Write them as transforms in its list.")
    if any(map(_needs_size, merged.values())) and not any(_sizes(keys, model) for keys in merged.values()):
        raise JobError(
            "`kernel`, `antialias`, `fit: pad` and `fit: keep` need a size, and this model has none of its own. "
            "Add one, such as `resize: [256, 256]`."
        )
    return {camera: _steps(keys, model) for camera, keys in merged.items()}


def with_plain_transforms(spec: FrameSpec) -> FrameSpec:
    """With each list in one spelling, so that lists which mean the same have the same hash."""

    def plain(keys: Any) -> Any:
        steps = None if keys.transforms is None else write_steps(read_steps(keys.transforms))
        return keys.model_copy(update={"transforms": steps})

    cameras = spec.cameras and {camera: plain(keys) for camera, keys in spec.cameras.items()}
    return plain(spec).model_copy(update={"cameras": cameras})


def calls_in(spec: FrameSpec) -> tuple[str, ...]:
    """The `module:function` of each `call`, of any camera."""
    steps = (step for keys in (spec, *spec.special_cameras.values()) for step in read_steps(keys.transforms or ()))
    return tuple(dict.fromkeys(step.function for step in steps if isinstance(step, Call)))


def sets_size(spec: FrameSpec) -> bool:
    """Whether the job, and not the model, decides how large the model's input is."""
    every = (spec, *spec.special_cameras.values())
    return bool(spec.fit or spec.tile) or any(keys.resize or keys.transforms is not None for keys in every)


def _given(keys: CameraSpec) -> dict[str, Any]:
    return keys.model_dump(include=set(CameraSpec.model_fields), exclude_none=True)


def _steps(keys: CameraSpec, model: ModelInput) -> PixelSteps:
    steps = tuple(_expand(keys, model)) if keys.transforms is None else read_steps(keys.transforms)
    if model.takes_bytes and any(isinstance(step, Normalize) for step in steps):
        raise JobError(
            "`normalize` does not fit a model that takes bytes and normalises them itself. Leave `normalize` out, "
            "or use a `python` encoder with `input: float`."
        )
    imported: dict[PixelStep, PixelStep] = {
        Call(name): ImportedCall(name, own) for name, own in model.functions.items()
    }
    return tuple(imported.get(step, step) if isinstance(step, Call) else step for step in steps)


def _expand(keys: CameraSpec, model: ModelInput) -> Iterator[PixelStep]:
    if keys.crop:
        yield Crop(keys.crop)
    if sizes := _sizes(keys, model):
        size, fit = sizes[0], keys.fit or model.fit
        scaled = size if keys.resize or keys.fit else model.before_crop or size
        yield from _resize(keys, model, scaled, {"stretch": None, "pad": "inside"}.get(fit, "cover"))
        if fit == "pad":
            yield Pad(size)
        elif fit == "crop" or scaled != size:
            yield CenterCrop(size, "torchvision" if _chooses_arithmetic(keys) else "transformers")
    for size in sizes[1:]:
        is_short_side = isinstance(size, int)
        yield from _resize(keys, model, *(((size, size), "cover") if is_short_side else (size, None)))
    if normalize := Normalize(keys.normalize.mean, keys.normalize.std) if keys.normalize else model.normalize:
        yield normalize


def _resize(keys: CameraSpec, model: ModelInput, size: tuple[int, int], fit: Any) -> PixelSteps:
    mode = keys.kernel or model.mode
    if not _chooses_arithmetic(keys) and model.like_pillow:
        return (Resize(size, "torch_uint8", mode, fit=fit),)
    if not _chooses_arithmetic(keys):
        return Resize(size, "torch", mode, fit=fit), Clamp()
    if mode in ("lanczos", "area"):
        return (Resize(size, "pillow_float" if mode == "lanczos" else "opencv_float", mode, fit=fit),)
    return (Resize(size, "torch", mode, antialias=keys.antialias is not False and mode != "nearest", fit=fit),)


def _sizes(keys: CameraSpec, model: ModelInput) -> tuple[Any, ...]:
    """Each size to scale to, in turn."""
    size = keys.resize or model.size
    if size is None or size == "none":
        return ()
    return (size,) if isinstance(size[0], int) else size


def _chooses_arithmetic(keys: CameraSpec) -> bool:
    return keys.kernel is not None or keys.antialias is not None


def _needs_size(keys: CameraSpec) -> bool:
    return _chooses_arithmetic(keys) or keys.fit in ("pad", "keep")
