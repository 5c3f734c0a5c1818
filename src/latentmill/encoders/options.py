"""Each family's own job keys, and what they add to a recipe. Imports no torch."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveInt

from latentmill.core.errors import JobError
from latentmill.core.hashing import hash_bytes
from latentmill.core.specs import Section
from latentmill.encoders.weights import vae_facts
from latentmill.encoders.weights.dependencies import Dependencies
from latentmill.encoders.weights.factory import check_name, find_source, hash_other_files
from latentmill.encoders.weights.files import Weights, members

VIDEO_BACKBONES = ("vjepa2", "videomae")  # by the `model_type` of transformers


class Options(Section):
    """A new key must default to None, so that existing recipes keep their hashes."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the encoder reads besides the frames."""
        return ()

    def dependencies(self, folder: str) -> Dependencies | None:
        """For a model that is the user's own code."""
        return None

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        """The recipe's keys that depend on the family. `folder` is the job file's folder."""
        return {"options": self.model_dump(mode="json", exclude={"chunk_frames", "subfolder", "unwatched"})}


class VitOptions(Options):
    output: Literal["cls", "mean", "patches"] = "cls"


class TransformersOptions(Options):
    output: Literal["pooled", "cls", "mean", "patches", "projected"] = "pooled"

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        is_video = weights and weights.config("config.json").get("model_type") in VIDEO_BACKBONES
        return super().for_recipe(weights, folder) | {"causal": False if is_video else None}


def _check_square(tokens: int) -> int:
    if round(tokens**0.5) ** 2 != tokens:
        raise ValueError("write a square number, such as 16 for a grid of 4 x 4")
    return tokens


class CosmosOptions(Options):
    pool_tokens: Annotated[PositiveInt, AfterValidator(_check_square)] | None = None
    chunk_frames: PositiveInt | None = None

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        return super().for_recipe(weights, folder) | {"causal": True}


class NavDreamsOptions(Options):
    output: Literal["e2e", "vae", "sequence"] | None = None
    heads: PositiveInt = 8  # cannot be read from the checkpoint

    @property
    def columns(self) -> tuple[str, ...]:
        return ("actions", "robotstates") if self.output == "sequence" else ()

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        output = self.output or ("e2e" if weights and "policy.pth" in members(weights) else "vae")
        return {"options": {"output": output, "heads": self.heads}}


class DiffusersOptions(Options):
    subfolder: str | None = None
    chunk_frames: PositiveInt | None = None

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        config = weights.config("config.json") if weights else {}
        name = vae_facts.class_name(config)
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


class PythonOptions(Options):
    factory: Annotated[str, AfterValidator(check_name)]
    options: dict[str, JsonValue] = Field(default_factory=dict)
    time_stride: PositiveInt | None = None
    input: Literal["float", "uint8"] = "float"
    unwatched: list[str] | None = None  # files, paths and libraries whose changes encode nothing again

    def dependencies(self, folder: str) -> Dependencies:
        return Dependencies(self.factory, self.options, folder, tuple(self.unwatched or ()))

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        code = hash_bytes(find_source(self.factory, folder).read_bytes())
        files = self.dependencies(folder).watched(hash_other_files(self.factory, self.options, folder))
        return super().for_recipe(weights, folder) | {"code": code, "files": files or None}
