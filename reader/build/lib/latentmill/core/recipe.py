"""The recipe: every setting that shapes the latents, and a few facts that describe them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from latentmill.core.hashing import hash_json
from latentmill.core.precision import Precision
from latentmill.core.specs import ClipSpec, PixelSpec, Size

_FACTS = {"files", "full_scaling", "causal"}  # recorded, and left out of the hash


class Recipe(BaseModel):
    """Settings that are None stay out of the hash. A new one must default to None, or every hash changes."""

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
    files_hash: str | None = None  # set by `continuing`
    correction: int | None = None  # like `revision`, for a correction that concerns one model of a family
    scaling: dict[str, Any] | None = None  # the constants in a VAE's config. Latents are stored unscaled

    files: dict[str, str] | None = None  # hashes of a factory's local imports, and of files named in its options
    full_scaling: dict[str, Any] | None = None  # `scaling`, with the constants that the config lacks
    causal: bool | None = None  # for a video model: whether no latent step depends on later frames

    @property
    def hash(self) -> str:
        return hash_json(self._hashed())

    @property
    def facts(self) -> dict[str, Any]:
        """What is recorded beside the hash. A change in these alone updates the manifest and encodes nothing."""
        return self.model_dump(mode="json", include=_FACTS)

    def differences(self, other: "Recipe") -> list[str]:
        """The settings that differ, compared as they are hashed: an option of 1 is neither 1.0 nor true."""
        mine, theirs = self._hashed(), other._hashed()
        names = [name for name in Recipe.model_fields if name != "files_hash"]
        settings = [name for name in names if hash_json(mine.get(name)) != hash_json(theirs.get(name))]
        recorded = other.files or {}
        return settings + [name for name, digest in (self.files or {}).items() if recorded.get(name, digest) != digest]

    def continuing(self, published: "Recipe | None") -> "Recipe":
        """The recipe for a dataset's next version, given that of its current one.

        `files` enter the hash only when the dataset has to be encoded anyway. A dataset from before they were
        recorded therefore keeps its hash and its latents, and is encoded again at the first edit after that.
        """
        if published is None or self.differences(published):
            return self.model_copy(update={"files_hash": hash_json(self.files) if self.files else None})
        kept = {
            "files_hash": published.files_hash,
            "files": (published.files or {}) | (self.files or {}) or None,
            "causal": self.causal if published.causal is None else published.causal,
        }
        return self.model_copy(update=kept)

    def _hashed(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if value is not None}
        return self.model_dump(mode="json", exclude_none=True, exclude=_FACTS) | {"options": options}
