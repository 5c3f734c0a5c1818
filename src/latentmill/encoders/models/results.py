"""Follow a dotted path into a user's model or its result, and say what is there if it leads nowhere."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from latentmill.core.messages import some


def follow(value: Any, path: str) -> Any:
    """Each part of the path is a key, an index or an attribute. Raises LookupError with what was found instead."""
    parts = path.split(".")
    for depth, part in enumerate(parts):
        try:
            value = _member(value, part)
        except (LookupError, AttributeError, TypeError):
            place = f"`{'.'.join(parts[:depth])}`" if depth else "it"
            raise LookupError(f"there is no `{part}`, since {place} is {summary(value)}") from None
    return value


def summary(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    kind = f"a {type(value).__name__}"
    if isinstance(value, nn.Module):
        methods = [name for name in dir(type(value)) if not name.startswith("_") and not hasattr(nn.Module, name)]
        return f"{kind} with: {some([*methods, *dict(value.named_children())], 20)}"
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return f"{kind} with: {some(f'{key} ({type(item).__name__})' for key, item in items)}"
    names = [name for name in dir(value) if not name.startswith("_") and not callable(getattr(type(value), name, None))]
    return f"{kind} with: {some(names, 20)}" if names and not callable(value) else kind


def _member(value: Any, name: str) -> Any:
    if isinstance(value, Tensor):
        raise LookupError(name)  # an index would choose a frame, and `mean` would be a method
    if isinstance(value, Mapping) and name in value:
        return value[name]
    if re.fullmatch(r"-?\d+", name):
        return value[int(name)]
    if isinstance(value, Mapping | Sequence) and callable(getattr(value, name)):
        raise LookupError(name)  # a container's own method, such as `values` or `index`
    return getattr(value, name)
