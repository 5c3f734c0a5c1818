"""Each family's own job keys, and what they add to a recipe. Imports no torch."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveInt

from latentmill.core.hashing import hash_bytes
from latentmill.core.specs import Section
from latentmill.encoders.weights.factory import check_name, find_source
from latentmill.encoders.weights.files import Weights, members

_SCALING_KEYS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")


class Options(Section):
    """A key added after a release defaults to None, which leaves existing recipes as they were."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the encoder reads besides the frames."""
        return ()

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        """Keys of the recipe. `folder` is the job file's."""
        return {"options": self.model_dump(mode="json", exclude={"chunk_frames", "subfolder"})}


class VitOptions(Options):
    output: Literal["cls", "mean", "patches"] = "cls"


class TransformersOptions(Options):
    output: Literal["pooled", "cls", "mean", "patches"] = "pooled"


def _check_square(tokens: int) -> int:
    if round(tokens**0.5) ** 2 != tokens:
        raise ValueError("write a square number, such as 16 for a grid of 4 x 4")
    return tokens


class CosmosOptions(Options):
    pool_tokens: Annotated[PositiveInt, AfterValidator(_check_square)] | None = None
    chunk_frames: PositiveInt | None = None


class NavDreamsOptions(Options):
    output: Literal["e2e", "vae", "sequence"] | None = None
    heads: PositiveInt = 8  # the checkpoint does not tell

    @property
    def columns(self) -> tuple[str, ...]:
        return ("actions", "robotstates") if self.output == "sequence" else ()

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        output = self.output or ("e2e" if weights and "policy.pth" in members(weights) else "vae")
        return {"options": {"output": output, "heads": self.heads}}


class DiffusersOptions(Options):
    subfolder: str | None = None

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        config = weights.config("config.json") if weights else {}
        return {"options": {}, "scaling": {key: config[key] for key in _SCALING_KEYS if config.get(key) is not None}}


class PythonOptions(Options):
    factory: Annotated[str, AfterValidator(check_name)]
    options: dict[str, JsonValue] = Field(default_factory=dict)
    time_stride: PositiveInt | None = None
    input: Literal["float", "uint8"] = "float"

    def for_recipe(self, weights: Weights | None, folder: str) -> dict[str, Any]:
        code = hash_bytes(find_source(self.factory, folder).read_bytes())
        return super().for_recipe(weights, folder) | {"code": code}
