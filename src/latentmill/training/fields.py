"""Decide which fields a window holds, and which of them are drawn, normalised or one-hot encoded."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.text import some
from latentmill.training.index import EpisodeIndex, Kind, UnusableFieldError

_INDEX_KEYS = ("episode", "start")  # every window has these, and they are not stored fields


class FieldSelection:
    def __init__(
        self,
        index: EpisodeIndex,
        needed: np.ndarray,
        fields: Sequence[str] | None,
        normalize: Sequence[str],
        one_hot: int | Mapping[str, int] | None,
        sample: bool,
    ) -> None:
        stored = index.caches[0].fields
        available = [*(f"latents{name[2:]}" for name in stored if _is_mean(name, stored)), *stored]
        self.names: list[str] = []
        self.kinds: dict[str, Kind] = {}  # the stored fields that are read
        self.drawn: dict[str, tuple[str, str | None]] = {}  # the names of `mu`, and of `logvar` if it is sampled
        for name in available if fields is None else _expanded(fields, available):
            if name in _INDEX_KEYS:
                continue
            parts = [name]
            if name not in stored and name.startswith("latents") and _is_mean(mu := f"mu{name[7:]}", stored):
                self.drawn[name] = mu, f"logvar{name[7:]}" if sample else None
                parts = list(filter(None, self.drawn[name]))
            try:
                self.kinds |= {part: index.kind(part, needed) for part in parts}
                self.names.append(name)
            except UnusableFieldError as error:
                if fields is not None or name in self.drawn or stored[name].role == "latent":
                    raise
                if stored[name].role != "column":
                    warnings.warn(f"The windows leave out `{name}`. {error}", stacklevel=3)
        if not self.names:
            raise JobError(f"`fields` is empty. Choose from: {some(available, 20)}.")
        self.normalised = {name: self.drawn.get(name, [name])[0] or name for name in self._selected(normalize)}
        classes = one_hot if isinstance(one_hot, Mapping) else {"actions": one_hot} if one_hot is not None else {}
        self.one_hot = {name: number for key, number in classes.items() for name in self._selected(key)}
        for name, number in self.one_hot.items():
            self._check_classes(index, name, number)

    def _selected(self, names: str | Sequence[str]) -> list[str]:
        if unknown := [name for name in _expanded(names, self.names) if name not in self.names or name == "steps"]:
            raise JobError(f"`{unknown[0]}` is not a field to transform. The windows have: {some(self.names, 20)}.")
        return _expanded(names, self.names)

    def _check_classes(self, index: EpisodeIndex, name: str, number: int) -> None:
        if name in self.drawn or name in self.normalised or np.dtype(index.field(name).dtype).kind not in "biu":
            raise JobError(f"`one_hot` needs integers that are not normalised, which `{name}` is not.")
        for cache in index.caches:
            low, high = cache.stats[name]["min"].min(), cache.stats[name]["max"].max()
            if low < 0 or high >= number:
                raise JobError(
                    f"`{name}` runs from {low:g} to {high:g} in {cache.uri}, outside `one_hot`'s 0 to {number - 1}."
                )


def _is_mean(name: str, stored: Mapping[str, object]) -> bool:
    """Whether `name` is the mean of a posterior from which a window's `latents` are drawn."""
    return bool(re.match(r"mu($|\.)", name)) and f"logvar{name[2:]}" in stored and f"latents{name[2:]}" not in stored


def _expanded(names: str | Iterable[str], available: Sequence[str]) -> list[str]:
    """Expand `actions` to every `actions.<key>`, and `latents` to every `latents.<camera>`."""
    groups = (
        [name] if name in available else [key for key in available if key.startswith(f"{name}.")] or [name]
        for name in ([names] if isinstance(names, str) else names)
    )
    return list(dict.fromkeys(name for group in groups for name in group))
