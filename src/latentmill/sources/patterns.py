"""Fill in patterns such as `videos/{scene}/{take}.mp4`. A name is only looked up in data, and never evaluated."""

import json
import re
from collections.abc import Mapping
from typing import Any

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import suggest

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def names_in(pattern: str) -> list[str]:
    return list(filter(None, _PLACEHOLDER.findall(pattern)))


def fill(pattern: str, values: Mapping[str, Any], key: str) -> str:
    """`key` is the job's key that holds the pattern. A null is an empty text, and a doubled brace is a brace."""

    def text_of(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return match[0][0]
        try:
            value = _look_up(values, name)
        except KeyError:
            raise EpisodeError(f"`{key}` names `{name}`, which the episode lacks. {suggest(name, values)}") from None
        if isinstance(value, list | dict):
            first = next(iter(value), "key") if isinstance(value, dict) else 0
            raise EpisodeError(f"`{key}` names `{name}`, which holds several values. Name one: {{{name}.{first}}}.")
        return "" if value is None else value if isinstance(value, str) else json.dumps(value)

    return _PLACEHOLDER.sub(text_of, pattern)


def _look_up(values: Any, name: str) -> Any:
    """Dots lead into lists and objects, as in `videos.0.path`. A key may have dots of its own."""
    if isinstance(values, list):
        values = {str(index): item for index, item in enumerate(values)}
    if isinstance(values, Mapping):
        if name in values:
            return values[name]
        if heads := [key for key in values if name.startswith(f"{key}.")]:
            head = max(heads, key=len)
            return _look_up(values[head], name.removeprefix(f"{head}."))
    raise KeyError(name)
