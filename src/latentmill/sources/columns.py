"""Choose which of a source's arrays are the cameras, the actions, the rewards and the carried columns."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode
from latentmill.core.errors import EpisodeError, Error
from latentmill.core.messages import some
from latentmill.sources.cameras import settled_cameras
from latentmill.sources.damage import ColumnError
from latentmill.sources.instructions import instruction_keys, task_in
from latentmill.sources.unwritten import without_unwritten_rows

ACTIONS = ("actions", "action")
REWARDS = ("rewards", "reward")
OTHER_PICTURES = (
    "It holds pictures, but is not one of this format's default cameras (it may be depth or floats). "
    "Name it in `source.cameras` to encode it."
)
_RESERVED = {"latents", "mu", "logvar", "tokens", "steps", "actions", "rewards"}


@dataclass(frozen=True)
class Defaults:
    """What a format reads from one file or episode, unless the job says otherwise."""

    cameras: Mapping[str, str]  # the array of each camera
    actions: Mapping[str, str] = field(default_factory=dict)  # the array of each stored name, such as `actions.grip`
    rewards: str | None = None
    columns: Sequence[str] = ()
    pictures: Collection[str] = ()  # all arrays of pictures. Those that are not read are reported
    skipped: Mapping[str, str] = field(default_factory=dict)  # other arrays that are not read, and why

    def choose(
        self, spec: SourceSpec, arrays: Collection[str], where: str, error: type[Error] = EpisodeError
    ) -> "ChosenArrays":
        """Apply the job's keys to the defaults. Raise `error` if an array that is needed cannot be had."""
        cameras = {name: _full_name(key, arrays) for name, key in (spec.cameras or self.cameras).items()}
        cameras = {name: key if key in arrays else self.cameras.get(key, key) for name, key in cameras.items()}
        columns: dict[str, Sequence[str]] = {name: [key] for name, key in self.actions.items()}
        if spec.actions is not None:
            columns = {"actions": [_spelled(key, arrays) for key in spec.actions]} if spec.actions else {}
        if self.rewards:
            columns["rewards"] = [self.rewards]

        controls = [key for keys in columns.values() for key in keys]
        usual = (key for key in self.actions.values() if key.startswith("action") or spec.actions is None)
        taken = {*cameras.values(), *usual, *controls}
        carried = [key for key in self.columns if key not in taken] if spec.columns is None else spec.columns
        skipped_actions = below(self.skipped, ACTIONS) if spec.actions is None else []
        wanted = {
            "`source.cameras`": list(cameras.values()),
            "`source.actions` (`none` for plain video)": [*skipped_actions, *controls],
            "`source.columns`": carried,
        }
        for setting, keys in wanted.items():
            for key in (key for key in keys if key not in arrays):
                if key in self.skipped:
                    raise error(f"{where}: `{key}` cannot be read. {self.skipped[key]} Or set {setting}.")
                raise error(f"{where} has no `{key}`. It has: {some(sorted(arrays), 20)}. Set {setting}.")
        if not cameras:
            raise error(f"{where} has no frames. It has: {some(sorted(arrays), 20)}. Set `source.cameras`.")

        # A column that has one of our own field names gets a prefix, so that it is not mistaken for that field.
        names = {
            f"source.{key}" if key.split(".")[0] in _RESERVED else key: [key]
            for key in carried
            if list(columns.get(key, ())) != [key]
        }
        unread = dict.fromkeys(() if spec.cameras else self.pictures, OTHER_PICTURES)
        unread |= self.skipped if spec.columns is None else {}
        unread = {key: why for key, why in unread.items() if key not in taken and key not in carried}
        optional = list(names) if spec.columns is None else []
        return ChosenArrays(spec, cameras, columns | names, optional, unread, instruction_keys(self.columns))


@dataclass(frozen=True)
class ChosenArrays:
    """What the job reads. These fields are part of a Zarr episode's stamp, so a new one has those read again."""

    spec: SourceSpec
    cameras: Mapping[str, str]  # the array of each camera
    columns: Mapping[str, Sequence[str]]  # the arrays that are joined for each stored name
    optional: Sequence[str]  # carried columns that the job did not ask for. A bad one does not fail the episode
    unread: Mapping[str, str]
    instructions: Sequence[str]  # the arrays that may hold the task, whether or not they are carried

    @property
    def keys(self) -> list[str]:
        """Every array that is read."""
        return [*self.cameras.values(), *(key for keys in self.columns.values() for key in keys)]

    def episode(
        self,
        frames: Callable[[str], Camera],
        read: Callable[[str], np.ndarray],
        task: str | None = None,
        split: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        names: Callable[[str], Sequence[str]] = lambda key: (),
    ) -> Episode:
        """Open the cameras with `frames`, load the columns with `read`, and name their channels with `names`.

        All three take an array's key. Without a `task`, look for one by its name.
        """
        cameras = {name: frames(key) for name, key in self.cameras.items()}
        columns, unread, read, metadata = {}, dict(self.unread), cache(read), metadata or {}
        for name, keys in self.columns.items():
            try:
                values = _join({key: read(key) for key in keys})
            except ColumnError as error:
                if name not in self.optional:
                    raise
                unread[keys[0]] = error.summary
                continue
            if name in self.optional and values.dtype.kind not in "biufUS":
                unread[keys[0]] = unsupported_type(values.dtype)
            else:
                columns[name] = values
        task = task or task_in(self.instructions, read, metadata)
        cameras, unread_cameras = settled_cameras(self.spec, cameras)
        channels = {name: own for name in columns if (own := _channels(self.columns[name], read, names))}
        episode = Episode(cameras, columns, task, split, unread | unread_cameras, metadata, channels=channels)
        return without_unwritten_rows(episode, self.spec.rows_per_frame)


def unsupported_type(kind: object) -> str:
    return f"Its type, {kind}, is not supported. Store it as numbers or text."


def below(keys: Iterable[str], names: Sequence[str]) -> list[str]:
    """The keys that are `name`, `name.<key>` or `name/<key>`, for the first of `names` that has any.

    Keys with capitals count if there are no others.
    """
    heads = {key: re.split("[./]", key)[0] for key in keys}
    found = ([key for key in heads if fold(heads[key]) == name] for fold in (str, str.lower) for name in names)
    return next(filter(None, found), [])


def usual_actions(keys: Iterable[str]) -> dict[str, str]:
    """`action` is stored as `actions`, and `action.grip`, `action/grip` or `ACTION.GRIP` as `actions.grip`."""
    spellings = {key: key if key.startswith("action") else key.lower() for key in below(keys, ACTIONS)}
    return {"actions" + re.sub("^[^./]*", "", name).replace("/", "."): key for key, name in spellings.items()}


def first_of(names: Iterable[str], keys: Collection[str]) -> str | None:
    return next((name for name in names if name in keys), None)


def last_part(key: str) -> str:
    return key.rpartition("/")[2]


def is_image(shape: Sequence[int]) -> bool:
    """Whether an array of this shape holds a picture in each row."""
    sides = sorted(shape[1:])
    return len(sides) in (2, 3) and sides[-2] >= 16 and (len(sides) == 2 or sides[0] <= 4)


def _spelled(key: str, arrays: Collection[str]) -> str:
    """`ACTION.X` for `action.x`, if the file has its header in capitals."""
    matches = [name for name in arrays if name.lower() == key.lower()]
    return matches[0] if len(matches) == 1 else key


def _full_name(key: str, arrays: Collection[str]) -> str:
    """Expand `wrist` to `observation.images.wrist`, if no other array's name ends in it."""
    matches = [name for name in arrays if name.endswith((f".{key}", f"/{key}")) and not name.startswith("next_")]
    return matches[0] if key not in arrays and len(matches) == 1 else key


def _channels(
    keys: Sequence[str], read: Callable[[str], np.ndarray], names: Callable[[str], Sequence[str]]
) -> list[str]:
    """The names of a column's channels. In one that is joined from several arrays, they start with the array's key."""
    known = {key: list(names(key)) if read(key).shape[1:] == (len(names(key)),) else [] for key in keys}
    if len(known) == 1:
        return known[keys[0]]
    return [f"{key}.{name}" for key in known for name in known[key] or range(int(np.prod(read(key).shape[1:])))]


def _join(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if texts := [key for key, array in arrays.items() if array.dtype.kind in "US"]:
        raise EpisodeError(
            f"The action column `{texts[0]}` holds text. Correct it, or take it out of `source.actions`."
        )
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(array)}" for key, array in arrays.items())
        raise EpisodeError(f"The parts of `source.actions` differ in their rows: {lengths}. Join only equal ones.")
    return np.concatenate([array.reshape(len(array), int(np.prod(array.shape[1:]))) for array in arrays.values()], 1)
