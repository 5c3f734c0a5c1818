"""The recipe: all that shapes the latents, and nothing else."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from latentmill.core.hashing import hash_json
from latentmill.core.specs import ClipSpec, PixelSpec, Precision, Size


class Recipe(BaseModel):
    """Settings that are None stay out of the hash. A new one must default to None, or it re-encodes every dataset."""

    model_config = ConfigDict(frozen=True)

    encoder: str
    revision: int  # raised when we correct the encoder
    weights: str | None  # SHA-256 of their content
    options: dict[str, Any]
    dtype: Literal["float16", "float32"]
    precision: Precision | Literal["auto"]
    tolerance: float | None = None  # the error that `precision: auto` accepts
    resize: Size | None = None
    fit: Literal["crop", "stretch"] | None = None
    clip: ClipSpec | None = None
    pixels: PixelSpec = PixelSpec()
    frame_stride: int = 1
    code: str | None = None  # the hash of a `python` factory's source file
    scaling: dict[str, Any] | None = None  # what a diffusion model would apply to these latents; we do not

    @property
    def hash(self) -> str:
        return hash_json(self._hashed())

    def differences(self, other: "Recipe") -> list[str]:
        """Compared as they are hashed, where an option of 1 is neither 1.0 nor true."""
        mine, theirs = self._hashed(), other._hashed()
        return [name for name in Recipe.model_fields if hash_json(mine.get(name)) != hash_json(theirs.get(name))]

    def _hashed(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if value is not None}
        return self.model_dump(mode="json", exclude_none=True) | {"options": options}
