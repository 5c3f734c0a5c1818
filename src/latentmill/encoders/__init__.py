"""Internal. One module for each model family. A new family is one module and one row of FAMILIES.

This table and `weights` import no torch, so that planning does not.
"""

from dataclasses import dataclass
from typing import Literal

from latentmill.core.job import Section


class Options(Section):
    """A family's own job keys. One added after a release defaults to None, which leaves recipes as they were."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the encoder reads besides the frames."""
        return ()


class VitOptions(Options):
    output: Literal["cls", "mean", "patches"] = "cls"


@dataclass(frozen=True)
class Family:
    load: str  # a function from Weights and a Recipe to an Encoder
    options: type[Options] = Options
    tensors: tuple[str, ...] = ("*.safetensors", "*.pt", "*.pth", "*.ckpt")  # in a folder; the first that matches
    beside: tuple[str, ...] = ()  # files next to the tensors that also shape the latents
    dtype: Literal["float16", "float32"] = "float16"
    revision: int = 1  # raise it when a correction changes the latents


FAMILIES = {
    "lewm": Family("latentmill.encoders.lewm:load", beside=("config.json",)),
    "vit": Family(
        "latentmill.encoders.vit:load",
        VitOptions,
        tensors=("model.safetensors", "pytorch_model.bin"),
        beside=("config.json", "preprocessor_config.json"),
    ),
}
