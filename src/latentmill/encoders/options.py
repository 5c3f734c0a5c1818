"""Each family's own job keys, and what they add to a recipe. Imports no torch."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from latentmill.core.errors import JobError
from latentmill.core.specs import Section, as_list
from latentmill.encoders.axes import Axes
from latentmill.encoders.weights import vae_facts
from latentmill.encoders.weights.dependencies import Dependencies, code_path
from latentmill.encoders.weights.factory import nearest_content
from latentmill.encoders.weights.files import Weights, members
from latentmill.transforms.pixel_steps import Reference

VIDEO_BACKBONES = ("vjepa2", "videomae")  # by the `model_type` of transformers


class Options(Section):
    """A new key must default to None, so that existing recipes keep their hashes."""

    model_config = ConfigDict(serialize_by_alias=True)

    code: str | None = None  # a folder to import from, for `class`, `factory` and `call`
    unwatched: list[str] | None = None  # files, paths and libraries whose changes encode nothing again

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the encoder reads besides the frames."""
        return ()

    def dependencies(self, folder: str, calls: tuple[str, ...] = ()) -> Dependencies | None:
        """None if the dataset runs no code of the user's."""
        (model, options), code = self._own_model(), code_path(self.code, folder)
        if not (model or calls):
            return None
        if code and not os.path.isdir(code):
            raise JobError(f"`code` names {code}, which is not a folder. {nearest_content(Path(code))} Check `code`.")
        return Dependencies(model, options, calls, folder, code, tuple(self.unwatched or ()))

    def for_recipe(self, weights: Weights | None, folder: str, calls: tuple[str, ...] = ()) -> dict[str, Any]:
        """The recipe's keys that depend on the family. `folder` is the job file's, and `calls` are from `calls_in`."""
        if (own := self.dependencies(folder, calls)) is None:
            return self._family_keys(weights)
        code = {"code": own.hash_model(), "files": own.watched(own.hash_files()) or None, "code_folder": self.code}
        return self._family_keys(weights) | code

    def _own_model(self) -> tuple[str | None, dict[str, JsonValue]]:
        """The `module:name` that builds the model, and its arguments."""
        return None, {}

    def _family_keys(self, weights: Weights | None) -> dict[str, Any]:
        unhashed = {"chunk_frames", "compile", "subfolder", "code", "unwatched"}
        return {"options": self.model_dump(mode="json", exclude=unhashed)}


class VitOptions(Options):
    output: Literal["cls", "mean", "patches"] = "cls"
    like: Literal["torch_hub"] | None = None  # whose way of resizing DINOv2's positions, if not transformers'
    compile: bool | None = None


class TransformersOptions(Options):
    output: Literal["pooled", "cls", "mean", "patches", "projected"] = "pooled"

    def _family_keys(self, weights: Weights | None) -> dict[str, Any]:
        is_video = weights and weights.config("config.json").get("model_type") in VIDEO_BACKBONES
        return super()._family_keys(weights) | {"causal": False if is_video else None}


def _check_square(tokens: int) -> int:
    if round(tokens**0.5) ** 2 != tokens:
        raise ValueError("write a square number, such as 16 for a grid of 4 x 4")
    return tokens


class CosmosOptions(Options):
    pool_tokens: Annotated[PositiveInt, AfterValidator(_check_square)] | None = None
    chunk_frames: PositiveInt | None = None

    def _family_keys(self, weights: Weights | None) -> dict[str, Any]:
        return super()._family_keys(weights) | {"causal": True}


class NavDreamsOptions(Options):
    output: Literal["e2e", "vae", "sequence"] | None = None
    heads: PositiveInt = 8  # cannot be read from the checkpoint

    @property
    def columns(self) -> tuple[str, ...]:
        return ("actions", "robotstates") if self.output == "sequence" else ()

    def _family_keys(self, weights: Weights | None) -> dict[str, Any]:
        output = self.output or ("e2e" if weights and "policy.pth" in members(weights) else "vae")
        return {"options": {"output": output, "heads": self.heads}}


class DiffusersOptions(Options):
    subfolder: str | None = None
    chunk_frames: PositiveInt | None = None
    compile: bool | None = None

    def _family_keys(self, weights: Weights | None) -> dict[str, Any]:
        config = vae_facts.config_of(weights) if weights else {}
        name = vae_facts.class_name(config)
        if self.compile and name not in (vae_facts.WAN, vae_facts.QWEN_IMAGE):
            raise JobError(
                f"Of the VAEs, only those of Wan and Qwen-Image can be compiled, not {name}. Remove `compile`."
            )
        if self.chunk_frames and name not in (vae_facts.WAN, *vae_facts.IMAGE_VAES):
            raise JobError(
                f"{name} cannot encode a video in chunks without changing its latents. Remove `chunk_frames`, and "
                "limit the memory with `clip: {frames: 49}`."
            )
        return {
            "options": {},
            "scaling": vae_facts.config_scaling(config),
            "full_scaling": vae_facts.full_scaling(weights, config) if weights else None,
            "causal": vae_facts.known_causal(config),
            "correction": 1 if name == vae_facts.QWEN_IMAGE else None,  # without it, a recipe means video latents
        }


def _check_path(path: Any) -> Any:
    if not isinstance(path, str | int) or not re.fullmatch(r"[^.()\[\]]+(\.[^.()\[\]]+)*", str(path)):
        raise ValueError("write names and numbers with dots between them, such as latent_dist.mean or 1.mean")
    return str(path)


def _check_paths(paths: Any) -> Any:
    if isinstance(paths, dict) and paths:
        return {field: _check_path(path) for field, path in paths.items()}
    return _check_path(paths)


DottedPath = Annotated[str, BeforeValidator(_check_path)]


class PythonOptions(Options):
    class_name: Reference | None = Field(default=None, alias="class")
    factory: Reference | None = Field(default=None, validate_default=True)
    options: dict[str, JsonValue] = Field(default_factory=dict)
    weights_key: DottedPath | None = None
    unused_weights: Annotated[list[DottedPath], BeforeValidator(as_list)] | None = None
    method: DottedPath | None = None
    take: Annotated[str | dict[str, str], BeforeValidator(_check_paths)] | None = None
    time_stride: PositiveInt | None = None
    first_step_frames: PositiveInt | None = None  # as in `Encoder`
    input: Literal["float", "uint8"] = "float"
    axes: Axes | None = None

    @property
    def reference(self) -> str:
        return str(self.factory or self.class_name)

    @field_validator("factory")
    @classmethod
    def _one_model(cls, factory: str | None, info: ValidationInfo) -> str | None:
        if "class_name" in info.data and bool(factory) == bool(info.data["class_name"]):
            raise ValueError("name either a `factory` or a `class`")
        return factory

    @field_validator("weights_key", "unused_weights")
    @classmethod
    def _needs_class(cls, value: Any, info: ValidationInfo) -> Any:
        if value and info.data.get("factory"):
            raise ValueError("a `factory` loads its weights itself. Leave this out, or name a `class`")
        return value

    @field_validator("first_step_frames")
    @classmethod
    def _needs_video(cls, frames: int | None, info: ValidationInfo) -> int | None:
        if frames and not info.data.get("time_stride"):
            raise ValueError("it is for a video model. Add `time_stride`")
        return frames

    @field_validator("axes")
    @classmethod
    def _time_needs_stride(cls, axes: Axes | None, info: ValidationInfo) -> Axes | None:
        if axes is None or not (axes.input or axes.output):
            return None
        if not info.data.get("time_stride"):
            if any("t" in own for own in (axes.input or "", *axes.outputs)):
                raise ValueError("`t` needs `time_stride`, the frames for each latent step. Add it, even if it is 1")
            if not all("b" in own for own in axes.outputs):
                raise ValueError("the output needs `b`, the axis of its frames")
        elif "t" not in (axes.input or "t"):
            raise ValueError("with `time_stride` the model takes a video, so its input needs `t`, as in bcthw")
        return axes

    def _own_model(self) -> tuple[str | None, dict[str, JsonValue]]:
        return self.reference, self.options
