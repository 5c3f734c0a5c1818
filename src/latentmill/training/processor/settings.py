"""All that a processor knows, and the one JSON file that holds it."""

import dataclasses
import json
import os
import uuid
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, PlainSerializer, PlainValidator, TypeAdapter, ValidationError, model_validator

from latentmill.cache.used_models import UsedModel, UsedTextModel
from latentmill.core.errors import JobError, NotFoundError, describe
from latentmill.core.messages import printable
from latentmill.core.uris import is_remote
from latentmill.filesystems import connect
from latentmill.filesystems.partial_file import PARTIAL_PREFIX, disk_failure
from latentmill.store.records import Field, Record
from latentmill.training.steps import batch_steps as steps
from latentmill.training.steps.pose_delta import PoseDelta

FILE, FORMAT = "processor.json", 1
# The only classes that a file can name.
SAVED_STEPS: dict[str, type] = {
    "derive": steps.Derive,
    "relative": steps.Relative,
    "scale": steps.ScaleLatents,
    "normalize": steps.NormalizeField,
    "clamp": steps.ClampField,
    "one_hot": steps.OneHot,
    "pad": steps.PadChannels,
    "layout": steps.GridLayout,
    "join": steps.JoinCameras,
}


def _write_step(step: Any) -> dict[str, Any]:
    kind = next(name for name, own in SAVED_STEPS.items() if type(step) is own)
    values = dataclasses.asdict(step).items()
    return {"step": kind} | {key: own.tolist() if hasattr(own, "tolist") else own for key, own in values}


def _read_step(saved: Any) -> Any:
    if type(saved) in SAVED_STEPS.values():
        return saved
    if not (isinstance(saved, dict) and (kind := SAVED_STEPS.get(str(saved.get("step"))))):
        raise ValueError(f"it has an unknown step, {saved!r:.60}")
    types = {field.name: PoseDelta if field.name == "function" else field.type for field in dataclasses.fields(kind)}
    if saved.keys() != {"step", *types}:
        raise ValueError(f"its step `{saved['step']}` needs exactly the keys {', '.join(types)}")
    return kind(**{name: _read_value(saved[name], own) for name, own in types.items()})


def _read_value(saved: Any, kind: Any) -> Any:
    if kind is not np.ndarray:
        return TypeAdapter(kind).validate_python(saved)
    if (values := np.array(saved)).dtype.kind not in "bif":
        raise ValueError(f"{saved!r:.60} are not numbers")
    return values


class Settings(Record):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    format: int = FORMAT
    dataset: str  # its URI, for people
    frame_stride: int | None  # None if the frames were chosen by their times
    fps: float | None
    frameskip: int
    framework: str
    model: UsedModel
    recipe_hash: str  # shows whether this release has understood the whole recipe
    texts: dict[str, UsedTextModel]
    fields: dict[str, Field]  # by their keys in a window, as they are before the steps
    outputs: dict[str, str]  # for each field that comes from frames, the model's output that it is
    goals: list[str]
    channels: dict[str, list[str]]
    renamed: dict[str, str]  # the stored name of each renamed column
    functions: dict[str, str]  # the name of each function of `derive` that is code, and so is not among the steps
    transform: str | None  # likewise
    steps: list[Annotated[Any, PlainValidator(_read_step), PlainSerializer(_write_step)]]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.model.recipe.hash != self.recipe_hash:
            raise ValueError("its recipe was edited, or has keys of a newer latentmill")
        for own in (self.model, *(self.model.recipe.extra or {}).values(), *self.texts.values()):
            subfolder = PurePosixPath(getattr(own, "subfolder", None) or "")
            if subfolder.is_absolute() or ".." in subfolder.parts:
                raise ValueError(f"the subfolder {subfolder} leaves the folder of its weights")
        return self


def write_settings(settings: Settings, folder: str) -> None:
    """Replaces an earlier file, whole or not at all."""
    if is_remote(folder):
        raise JobError(f"A processor is saved to a local folder, and {folder} is not one. Save it, then upload it.")
    partial = Path(folder, PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(settings.model_dump_json(indent=1).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(Path(folder, FILE))
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise disk_failure("write", f"{folder}/{FILE}", error) from error


def read_settings(folder: str) -> Settings:
    path = f"{folder}/{FILE}"
    try:
        saved = json.loads(connect(path).read(path))
        if isinstance(saved, dict) and saved.get("format", FORMAT) != FORMAT:
            raise JobError(f"{path} has format {saved['format']!r}; this latentmill reads format {FORMAT}. Upgrade it.")
        return Settings.model_validate(saved)
    except FileNotFoundError:
        raise NotFoundError(f"There is no {path}. Name the folder that `processor.save` wrote.") from None
    except ValueError as error:
        raise JobError(f"{path} is not a valid processor: {_cause(error)}. Copy or save it again.") from None


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return describe(error)
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return printable(problem["msg"].removeprefix("Value error, ") + (f", at `{place}`" if place else ""))
