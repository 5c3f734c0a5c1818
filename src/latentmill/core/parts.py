"""A stored episode is made of parts: what one model made of one clip. A run encodes only the parts that are missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from latentmill.core.errors import MisfitError
from latentmill.core.recipe import Recipe

# What the fields of a dataset and the keys of a window are already called.
_TAKEN = "latents|mu|logvar|tokens|condition|steps|actions|rewards|episode|start|goal|task|task_embedding|.*_mask"


@dataclass(frozen=True)
class Part:
    field: str | None = None  # the name of its one output. With None, all outputs are stored under their own names
    made_by: str | None = None  # the hash of an extra field's settings. None for the dataset's own model
    frames: tuple[int, ...] | None = None  # the positions in the clip that are each encoded alone. None for all as one
    only_first: bool = False  # whether the model gets zeros in place of every later frame


def parts_of(recipe: Recipe) -> list[Part]:
    """The parts of each clip. This is where `condition` and `extra` are expanded."""
    conditions = {"first_frame": Part("condition", only_first=True), "frame": Part("condition", frames=(0,))}
    extras = (Part(name, extra.hash, extra.frames) for name, extra in (recipe.extra or {}).items())
    return [Part(), *([conditions[recipe.condition]] if recipe.condition else []), *extras]


def check_field_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("an extra field's name has only letters, digits, `_` and `-`")
    if re.fullmatch(_TAKEN, name):
        raise ValueError("datasets or their windows already use that name. Choose another")
    return name


def chosen_frames(clip: Sequence[int], positions: Sequence[int]) -> list[int]:
    """The frames at these positions of a clip. A negative one counts from its end."""
    if outside := [position for position in positions if not -len(clip) <= position < len(clip)]:
        raise MisfitError(
            f"An `extra` field asks for frame {outside[0]} of {len(clip)}. Choose other `frames`, or leave out what is "
            "so short with `clip.last: drop` or `source.exclude`."
        )
    return [clip[position] for position in positions]
