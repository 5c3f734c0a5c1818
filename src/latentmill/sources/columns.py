"""Which of a source's arrays are the cameras, the actions, the rewards and the carried columns."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError, Error
from latentmill.core.text import some

ACTIONS = ("actions", "action")
REWARDS = ("rewards", "reward")
_RESERVED = {"latents", "mu", "logvar", "tokens", "steps", "actions", "rewards"}


@dataclass(frozen=True)
class Defaults:
    """A format's own choice among the arrays of one file or episode."""

    cameras: Mapping[str, str]  # name: array
    actions: Mapping[str, str]  # stored name (`actions` or `actions.<key>`): array
    rewards: str | None
    columns: Sequence[str]


@dataclass(frozen=True)
class Selection:
    cameras: Mapping[str, str]  # name: array
    columns: Mapping[str, Sequence[str]]  # stored name: the arrays that are joined for it

    @classmethod
    def of(
        cls, spec: SourceSpec, defaults: Defaults, arrays: Collection[str], where: str, error: type[Error]
    ) -> "Selection":
        """Let the job's keys override the defaults, and raise `error` for an array that `where` lacks."""
        cameras = {name: _full_name(key, arrays) for name, key in (spec.cameras or defaults.cameras).items()}
        columns: dict[str, Sequence[str]] = {name: [key] for name, key in defaults.actions.items()}
        if spec.actions is not None:
            columns = {"actions": spec.actions} if spec.actions else {}
        if defaults.rewards:
            columns["rewards"] = [defaults.rewards]

        taken = {*cameras.values(), *defaults.actions.values(), *(key for keys in columns.values() for key in keys)}
        carried = [key for key in defaults.columns if key not in taken] if spec.columns is None else spec.columns
        wanted = {
            "`source.cameras`": list(cameras.values()),
            "`source.actions` (`none` for plain video)": [key for keys in columns.values() for key in keys],
            "`source.columns`": carried,
        }
        for setting, keys in wanted.items():
            if absent := [key for key in keys if key not in arrays]:
                raise error(f"{where} has no `{absent[0]}`. It has: {some(sorted(arrays), 20)}. Set {setting}.")
        if not cameras:
            raise error(f"{where} has no frames. It has: {some(sorted(arrays), 20)}. Set `source.cameras`.")
        for key in carried:
            if list(columns.get(key, ())) != [key]:
                # Names that we give a meaning to are kept apart, so that the source's own are not mistaken for them.
                columns[f"source.{key}" if key.split(".")[0] in _RESERVED else key] = [key]
        return cls(cameras, columns)

    def load(self, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        return {name: _join({key: read(key) for key in keys}) for name, keys in self.columns.items()}


def below(keys: Iterable[str], names: Sequence[str]) -> list[str]:
    """The array of the first of `names` that exists, or the arrays of that dict."""
    found = ([key for key in keys if re.split("[./]", key)[0] == name] for name in names)
    return next(filter(None, found), [])


def usual_actions(keys: Iterable[str]) -> dict[str, str]:
    """`action` is stored as `actions`, and `action.grip` or `action/grip` as `actions.grip`."""
    return {"actions" + re.sub("^[^./]*", "", key).replace("/", "."): key for key in below(keys, ACTIONS)}


def last_part(key: str) -> str:
    return key.rpartition("/")[2]


def is_image(shape: Sequence[int]) -> bool:
    """Whether an array of this shape holds a picture in each row."""
    sides = sorted(shape[1:])
    return len(sides) in (2, 3) and sides[-2] >= 16 and (len(sides) == 2 or sides[0] <= 4)


def _full_name(key: str, arrays: Collection[str]) -> str:
    """`wrist` is enough for `observation.images.wrist`, where nothing else ends so."""
    matches = [name for name in arrays if name.endswith((f".{key}", f"/{key}")) and not name.startswith("next_")]
    return matches[0] if key not in arrays and len(matches) == 1 else key


def _join(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(array)}" for key, array in arrays.items())
        raise EpisodeError(f"The parts of `source.actions` differ in their rows: {lengths}. Join only equal ones.")
    return np.concatenate([array.reshape(len(array), int(np.prod(array.shape[1:]))) for array in arrays.values()], 1)
