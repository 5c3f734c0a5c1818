"""The list under a job's `transforms`: reading it into steps, and writing steps in the same form."""

import dataclasses
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError

from latentmill.core.errors import JobError
from latentmill.core.messages import suggest
from latentmill.transforms.pixel_steps import (
    Call,
    CenterCrop,
    Clamp,
    Crop,
    Normalize,
    Pad,
    PixelStep,
    PixelSteps,
    Resize,
    Round,
)

STEPS: dict[str, type] = {
    "crop": Crop,
    "center_crop": CenterCrop,
    "resize": Resize,
    "pad": Pad,
    "clamp": Clamp,
    "round": Round,
    "normalize": Normalize,
    "call": Call,
}


class TransformError(JobError):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(f"Transform {position + 1}: {problem}.")
        self.position, self.problem = position, problem


def read_steps(items: Iterable[JsonValue]) -> PixelSteps:
    """An item is a name, or `name: {field: value}`, or `name: value` for the step's first field."""
    steps = []
    for position, item in enumerate(items):
        try:
            steps.append(_read(item))
        except ValueError as error:
            raise TransformError(position, str(error).rstrip(".")) from None
    return tuple(steps)


def write_steps(steps: Iterable[PixelStep]) -> tuple[JsonValue, ...]:
    """In the shortest form, which is also the one that a recipe stores and hashes."""
    return tuple(map(_write, steps))


def _read(item: JsonValue) -> PixelStep:
    named = {item: None} if isinstance(item, str) else item
    if not isinstance(named, dict) or len(named) != 1:
        raise ValueError("write one transform in each item, such as `- clamp` or `- center_crop: 0.95`")
    [(name, value)] = named.items()
    if name not in STEPS:
        raise ValueError(f"there is no transform `{name}`. {suggest(name, STEPS)}")
    fields = [field.name for field in dataclasses.fields(STEPS[name])]
    if value not in (None, {}) and not fields:
        raise ValueError(f"`{name}` takes no value. Write its name alone")
    given = value if isinstance(value, dict) else {} if value is None else {fields[0]: value}
    if unknown := [key for key in given if key not in fields]:
        raise ValueError(f"`{name}` takes no `{unknown[0]}`. {suggest(unknown[0], fields)}")
    try:
        return _adapter(STEPS[name]).validate_python(given)
    except ValidationError as error:
        raise ValueError(_explain(name, error)) from None


def _explain(name: str, error: ValidationError) -> str:
    problems = error.errors()
    if missing := [f"`{problem['loc'][0]}`" for problem in problems if problem["type"] == "missing"]:
        return f"`{name}` needs {' and '.join(missing)}"
    key, advice = problems[0]["loc"][:1], problems[0]["msg"].removeprefix("Value error, ")
    return f"`{name}.{key[0]}` cannot be {problems[0]['input']!r:.80}: {advice}" if key else f"in `{name}`, {advice}"


def _write(step: Any) -> JsonValue:
    name = next(name for name, kind in STEPS.items() if isinstance(step, kind))
    values = _adapter(STEPS[name]).dump_python(step, mode="json", exclude_defaults=True)
    if not values:
        return name
    first = dataclasses.fields(step)[0].name
    return {name: values[first] if values.keys() == {first} else values}


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
