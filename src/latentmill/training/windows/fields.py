"""Decide which fields a window holds, at which steps, and which of them are drawn."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from latentmill.cache.task_embeddings import texts_of
from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.store.records import Field
from latentmill.training.arguments import by_field, check_choice, check_positive, whole_numbers
from latentmill.training.windows.index import EpisodeIndex, Kind, UnusableFieldError

T = TypeVar("T")

DEFAULT_LENGTH = 16
TEXT_KEYS = ("task_embedding", "task_mask")
_FOR_STORED_FIELDS = ("offsets", "relative", "one_hot")


class WindowShape:
    """The arguments that place a window in time. `length` is None if every field has offsets."""

    def __init__(
        self, length: int | None, hop: int, frameskip: int, offsets: Mapping[str, Iterable[int]] | None, pad: str | None
    ) -> None:
        check_positive(length=DEFAULT_LENGTH if length is None else length, hop=hop, frameskip=frameskip)
        check_choice("pad", pad, ("repeat", None))
        self.offsets = {name: whole_numbers("offsets", own) for name, own in by_field("offsets", offsets).items()}
        if self.offsets and length is None and frameskip != 1:
            raise JobError("`frameskip` has no effect on `offsets`, which count latent steps. Space the offsets out.")
        self.length = length or (None if self.offsets else DEFAULT_LENGTH)
        self.hop, self.frameskip, self.pad = hop, frameskip, bool(pad)


class FieldSelection:
    def __init__(
        self,
        index: EpisodeIndex,
        is_chosen: np.ndarray,
        fields: Sequence[str] | None,
        shape: WindowShape,
        sample: bool | None,
        derived: Sequence[str] = (),
    ) -> None:
        self.is_chosen, stored = is_chosen, index.fields
        available = [*(f"latents{name[2:]}" for name in stored if _is_mean(name, stored)), *stored]
        least = 0 if shape.offsets or shape.pad else (shape.length or 0) * shape.frameskip
        # The episodes that must have each field. If none is long enough, the caller reports that.
        self.needed = is_long if (is_long := is_chosen & (index.transitions >= least)).any() else is_chosen
        self.names: list[str] = []
        self.kinds: dict[str, Kind] = {}  # the stored fields that are read
        self.drawn: dict[str, tuple[str, str | None]] = {}  # the names of `mu`, and of `logvar` if it is sampled
        if fields is None and shape.length is None:
            fields = list(shape.offsets)
        for name in available if fields is None else _expanded(fields, available):
            # A derived field replaces a stored one.
            if name in ("episode", "start", *text_keys(index), *derived):
                continue
            if name not in stored and name.startswith("latents") and _is_mean(mu := f"mu{name[7:]}", stored):
                lacking = [cache.uri for cache in index.caches if f"logvar{name[7:]}" not in cache.fields]
                if lacking and (sample or (sample is None and len(lacking) < len(index.caches))):
                    raise JobError(
                        f"{lacking[0]} has no `logvar` to draw with. Pass `sample=False`, or run its job without "
                        "`store_logvar: false`."
                    )
                self.drawn[name] = mu, None if lacking or sample is False else f"logvar{name[7:]}"
            try:
                self.kinds |= {part: index.kind(part, self.needed) for part in self.parts(name)}
                self.names.append(name)
            except UnusableFieldError as error:
                if fields is not None or name in self.drawn or stored[name].role == "latent":
                    raise
                if stored[name].role != "column":
                    warnings.warn(f"The windows leave out `{name}`. {error}", stacklevel=3)
        self.derived = list(derived)
        if not (self.names or derived):
            raise JobError(f"`fields` is empty. Choose from: {some(available, 20)}.")
        self.latents = [name for name in self.names if name.partition(".")[0] == "latents"]
        self.offsets = self._offsets(shape)  # by stored field

    def parts(self, name: str) -> list[str]:
        """The stored fields that a window's field is made of."""
        return list(filter(None, self.drawn.get(name, [name])))

    def stored(self, name: str) -> str:
        return self.parts(name)[0]

    def each(self, argument: str, values: Mapping[str, T] | None) -> dict[str, T]:
        """An argument's value for each field that it names."""
        names = [*self.names, *self.derived]
        found = {name: own for key, own in by_field(argument, values).items() for name in _expanded(key, names)}
        for name in found:
            if name not in names or (name == "steps" and argument != "offsets"):
                raise JobError(
                    f"`{name}` is not a field to transform with `{argument}`. The windows have: {some(names, 20)}."
                )
            if name in self.derived and argument in _FOR_STORED_FIELDS:
                raise JobError(f"`{argument}` takes stored fields, and `{name}` is derived. Do that in its function.")
        return found

    def _offsets(self, shape: WindowShape) -> dict[str, np.ndarray]:
        named, offsets = self.each("offsets", shape.offsets), dict[str, np.ndarray]()
        for name, own in named.items():
            for part in self.parts(name):
                if self.kinds[part] == "single":
                    raise JobError(f"`{name}` has one row for the whole episode, so it takes no `offsets`.")
                if not np.array_equal(offsets.setdefault(part, own), own):
                    raise JobError(f"The latents are drawn from `{part}`, so they need the same `offsets`.")
        for name in self.latents:  # `mu`, `logvar` and `steps` take the offsets of their latents
            for follower in (f"mu{name[7:]}", f"logvar{name[7:]}", "steps") if name in named else ():
                offsets.setdefault(follower, named[name])
        others = [name for name, kind in self.kinds.items() if name not in offsets and kind != "single"]
        if others and shape.length is None:
            raise JobError(f"`offsets` has none for `{others[0]}`. Add them, or pass `length` for the other fields.")
        if shape.offsets and not others and shape.length is not None:
            raise JobError("`length` has no effect, since every field has `offsets`. Leave it out.")
        return offsets


def text_keys(index: EpisodeIndex) -> dict[str, tuple[str, str]]:
    """The two keys of a window, embedding and mask, to which each key of a text field belongs."""
    extras = [(name, f"{name}_mask") for name in texts_of(index.caches[0]) if name not in TEXT_KEYS]
    return {key: pair for pair in (TEXT_KEYS, *extras) for key in pair}


def _is_mean(name: str, stored: Mapping[str, Field]) -> bool:
    """Whether `name` is the mean of a posterior from which a window's `latents` are drawn."""
    is_stored = name in stored and stored[name].role == "latent"
    return is_stored and bool(re.match(r"mu($|\.)", name)) and f"latents{name[2:]}" not in stored


def _expanded(names: str | Iterable[str], available: Sequence[str]) -> list[str]:
    """Expand `actions` to every `actions.<key>`, and `latents` to every `latents.<camera>`."""
    groups = (
        [name] if name in available else [key for key in available if key.startswith(f"{name}.")] or [name]
        for name in ([names] if isinstance(names, str) else names)
    )
    return list(dict.fromkeys(name for group in groups for name in group))
