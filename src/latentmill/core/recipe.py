"""The recipe: every setting that shapes the latents, and a few facts that describe them."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from latentmill.core.hashing import hash_json
from latentmill.core.precision import Precision
from latentmill.core.specs import FrameSpec, PixelSpec

# Recorded, and left out of the hash.
_FACTS = {"files", "full_scaling", "causal", "code_folder", "model_input", "extra", "store_logvar"}


class Extra(BaseModel):
    """An extra field that a model of its own makes from frames."""

    model_config = ConfigDict(frozen=True)

    name: str
    frames: tuple[int, ...]
    recipe: "Recipe"
    weights: str | None  # where they were
    subfolder: str | None

    @property
    def hash(self) -> str:
        return hash_json([self.name, self.frames, self.recipe.hash])


class Recipe(FrameSpec):
    """Settings that are None stay out of the hash. A new one must default to None, or every hash changes."""

    model_config = ConfigDict(extra="ignore")

    encoder: str
    revision: int  # raised when we correct the encoder
    weights: str | None  # SHA-256 of their content
    options: dict[str, Any]
    dtype: Literal["float16", "float32"]
    precision: Precision | Literal["auto"]
    tolerance: float | None = None  # the error that `precision: auto` accepts
    pixels: PixelSpec = PixelSpec()
    frame_stride: int = 1
    fps: float | None = None
    recorded_fps: float | None = None
    code: str | None = None  # the hash of a `python` factory's source file
    files_hash: str | None = None  # set by `continuing`
    correction: int | None = None  # like `revision`, for a correction that concerns one model of a family
    scaling: dict[str, Any] | None = None  # the constants in a VAE's config. Latents are stored unscaled

    files: dict[str, str] | None = None  # the state of the modules, libraries and paths that a factory depends on
    code_folder: str | None = None  # the dataset's `code`, from the job file's folder
    full_scaling: dict[str, Any] | None = None  # `scaling`, with the constants that the config lacks
    causal: bool | None = None  # for a video model: whether no latent step depends on later frames
    model_input: dict[str, Any] | None = None  # the model's own preprocessing, as a worker found it

    # These and the number in `clip.starts` say which parts are stored. They change no part, and so are not hashed.
    extra: dict[str, Extra] | None = None
    store_logvar: Literal[False] | None = None

    @property
    def hash(self) -> str:
        return hash_json(self._hashed())

    @property
    def parts(self) -> dict[str, Any]:
        """The settings that decide which parts an episode has. A change encodes only the parts that are new."""
        settings = {"store_logvar": self.store_logvar, "clip.starts": self.clip and self.clip.starts}
        extras = {f"extra.{name}": extra.hash for name, extra in (self.extra or {}).items()}
        return {key: value for key, value in settings.items() if value is not None} | extras

    @property
    def views(self) -> int:
        """Of each clip: itself, and the augmented ones."""
        return 1 + self.augment.views if self.augment else 1

    @property
    def facts(self) -> dict[str, Any]:
        """What is recorded beside the hash. A change in these alone updates the manifest, and keeps every part."""
        return self.model_dump(mode="json", include=_FACTS) | {"parts": self.parts}

    @property
    def skips_or_repeats_frames(self) -> bool:
        """Within a record, and other than by `frame_stride`. Only `steps` then tells where a latent step lies."""
        return bool(self.fps or (self.clip and (self.clip.stride or self.clip.last == "pad")))

    @property
    def has_own_timing(self) -> bool:
        """Whether `frame_stride` and an episode's length are not enough to tell which frames lie in which record."""
        clip = self.clip
        return bool(self.fps or self.segments or (clip and (clip.stride or clip.count or clip.last or clip.starts)))

    @property
    def describes_model(self) -> bool:
        """Whether the job says how to build or call a user's model, which only running it can confirm."""
        return any(map(self.options.get, ("class", "method", "axes")))

    @property
    def depends_on_source(self) -> bool:
        """Whether it has a key that may not fit the source's cameras, frame size, clock or metadata."""
        has_pixel_keys = self.crop or self.transforms or self.fit == "keep" or self.describes_model
        return bool(has_pixel_keys or self.named_cameras or self.has_own_timing)

    def differences(self, other: "Recipe") -> list[str]:
        """The settings that differ, compared as they are hashed: an option of 1 is neither 1.0 nor true."""
        mine, theirs = self._hashed(), other._hashed()
        names = [name for name in Recipe.model_fields if name != "files_hash"]
        settings = [name for name in names if hash_json(mine.get(name)) != hash_json(theirs.get(name))]
        recorded = other.files or {}
        return settings + [name for name, digest in (self.files or {}).items() if recorded.get(name, digest) != digest]

    def part_differences(self, other: "Recipe") -> list[str]:
        return [key for key in self.parts | other.parts if self.parts.get(key) != other.parts.get(key)]

    def continuing(self, published: "Recipe | None", others: Mapping[str, str] = {}) -> "Recipe":
        """The recipe for a dataset's next version, given its current one and the present state of `others` of `files`.

        `files` enter the hash only when the dataset has to be encoded anyway, and `others` only if they are the reason.
        So a dataset whose recipe lists no files keeps its hash and its latents until the next edit.
        """
        own, recorded = self.files or {}, (published.files if published else None) or {}
        changed = {name: state for name, state in others.items() if recorded.get(name, state) != state}
        if published is None or changed or self.differences(published):
            files_hash = hash_json(own | changed) if own or changed else None
            return self.model_copy(update={"files": {**own, **others} or None, "files_hash": files_hash})
        kept = {
            "files_hash": published.files_hash,
            "files": {**recorded, **own, **others} or None,
            "causal": self.causal if published.causal is None else published.causal,
            "model_input": published.model_input,
        }
        return self.model_copy(update=kept)

    def _hashed(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if value is not None}
        settings = self.model_dump(mode="json", exclude_none=True, exclude=_FACTS) | {"options": options}
        if self.clip and self.clip.starts:
            settings["clip"]["starts"] = True
        return settings


Extra.model_rebuild()
