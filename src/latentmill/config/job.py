"""A job: what to read, how to encode it and where to publish."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from latentmill.core.errors import JobError
from latentmill.core.parts import check_field_name
from latentmill.core.precision import Precision
from latentmill.core.specs import Direction, FrameSpec, PixelSpec, Section, as_list
from latentmill.core.storage_spec import FROM_ENVIRONMENT, StorageSpec
from latentmill.core.text_recipe import TASK_EMBEDDING, TextSpec

Key = tuple[str | int, ...]  # the path to a value in a job, such as ("source", "path")


def is_factory_option(key: Key) -> bool:
    """Whether `key` lies in `datasets.NAME.options`, whose values go to the user's own code."""
    return key[2:3] == ("options",) or key[2:5:2] == ("extra", "options")


def _as_cameras(value: Any) -> Any:
    return value if isinstance(value, dict) else {str(key): key for key in as_list(value)}


def _as_actions(value: Any) -> Any:
    return [] if str(value).lower() == "none" else as_list(value)


def _as_allowed(value: Any) -> Any:
    return [str(item).lower() if isinstance(item, bool) else item for item in as_list(value)]


def _as_pattern(value: Any) -> Any:
    if isinstance(value, dict):  # which is how YAML reads {prompt}
        raise ValueError('put the pattern in quotes, as in "{column}"')
    return value


def _as_shift(value: Any) -> Any:
    """A number of rows, or a name. Zero is None, and so changes no stamp."""
    if re.fullmatch(r"[-+]?[0-9]+", str(value)):
        return int(value) or None
    if value is not None and not (isinstance(value, str) and re.match(r"[^\W\d]", value)):
        raise ValueError("write a whole number of rows, or the name of a metadata column")
    return value


def _as_seconds(value: Any) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", str(value))):
        raise ValueError("write a duration such as 90s, 10m, 2h or 1d")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _as_share(value: Any) -> Any:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _check_limit(value: str) -> str:
    value = value.replace(" ", "")
    if not re.fullmatch(r"\d+|\d+(\.\d+)?%", value):
        raise ValueError("write a share such as 5%, or a whole number of episodes")
    return value


def check_name(name: str) -> str:
    if not re.fullmatch(r"[^./\\@][^/\\@]*", name) or not name.isprintable():
        raise ValueError("a dataset's name is one folder name, with no `@` and no leading dot")
    return name


Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Text = Annotated[str, Field(min_length=1)]
Allowed = Annotated[tuple[str, ...], BeforeValidator(_as_allowed), Field(min_length=1)]
Rate = Annotated[float, Field(gt=0, le=1000)]  # frames a second
Limit = Annotated[str, AfterValidator(_check_limit)]
Reference = Annotated[
    str, _matching(r"\w+(\.\w+)*(?<!\.py):\w+", "write module:name, such as rules:EPISODE for `EPISODE` in rules.py")
]
Pattern = Annotated[Text, BeforeValidator(_as_pattern)]
PrefectName = Annotated[
    str, _matching(r"(?=.*\S)[^/%&><]+", "Prefect does not allow an empty name, or one with / % & > or <")
]
DeploymentName = Annotated[str, _matching(r"[^/]+/[^/]+", "write flow/deployment, as `prefect deployment ls` shows it")]


class SourceSpec(Section):
    path: Text
    format: str = "auto"
    manifest: Text | None = None
    annotations: Annotated[tuple[Text, ...], BeforeValidator(as_list), Field(min_length=1)] | None = None
    include: Names = ("*",)
    exclude: Names = ()
    where: dict[Text, Allowed] | None = None
    cameras: Annotated[dict[Text, Pattern], BeforeValidator(_as_cameras), Field(min_length=1)] | None = None
    actions: Annotated[tuple[str, ...], BeforeValidator(_as_actions)] | None = None
    columns: Names | None = None
    side_file: Pattern | None = None
    task: Pattern | None = None
    pixels: PixelSpec = PixelSpec()
    alignment: Direction | None = None
    shift_actions: Annotated[int | str | None, BeforeValidator(_as_shift)] = None
    rows_per_frame: PositiveInt = 1
    frame_stride: PositiveInt = 1
    fps: Rate | None = None
    recorded_fps: Rate | None = None
    max_gap: Annotated[float, BeforeValidator(_as_seconds), Field(gt=0)] = 0.5  # between two messages of a topic
    min_age: Annotated[float, BeforeValidator(_as_seconds)] = 0
    missing: Literal["remove", "keep"] = "remove"
    trust_pickle: bool = False
    storage: StorageSpec = FROM_ENVIRONMENT

    @field_validator("fps")
    @classmethod
    def _without_frame_stride(cls, fps: float | None, info: ValidationInfo) -> float | None:
        if fps and info.data.get("frame_stride", 1) != 1:
            raise ValueError("`fps` and `frame_stride` both choose frames. Leave one out")
        return fps

    @field_validator("manifest")
    @classmethod
    def _without_format(cls, manifest: str | None, info: ValidationInfo) -> str | None:
        if manifest and info.data.get("format") not in ("auto", "manifest"):
            raise ValueError("`manifest` and `format` both say what the episodes are. Leave one out")
        return manifest

    @field_validator("side_file")
    @classmethod
    def _differs_between_episodes(cls, pattern: str | None, info: ValidationInfo) -> str | None:
        if pattern and not re.search(r"\{.+\}" if info.data.get("manifest") else r"\{(id|name)\}", pattern):
            raise ValueError("put {id} or {name} where the episodes differ, as in '../notes/{id}.json'")
        if pattern and "*" in pattern.rpartition("/")[0]:
            raise ValueError("put the `*` in the file's name, as in '{id}/step_*.json'")
        return pattern

    def listing_settings(self) -> str:
        """Return all settings but the path, as JSON. A key that is newer than the first release counts only if set."""
        newer = ("manifest", "annotations", "task", "shift_actions")
        return self.model_dump_json(exclude={"path", *(key for key in newer if getattr(self, key) is None)})

    def reading_settings(self) -> dict[str, Any]:
        """Return the settings that decide what is read from an episode, without those that choose episodes."""
        choice = {"path", "format", "include", "exclude", "min_age", "missing", "storage"}
        tables = {"manifest", "annotations"}  # an episode's stamp has its own row of each
        return self.model_dump(mode="json", exclude=choice | tables, exclude_defaults=True)


class DatasetSpec(FrameSpec):
    # Any other key is an option of the encoder. `JobDraft.check` validates those.
    model_config = ConfigDict(extra="allow")

    encoder: str
    weights: Text | None = None
    dtype: Literal["float16", "float32"] | None = None
    precision: Precision | Literal["auto"] = "auto"
    tolerance: Annotated[float, BeforeValidator(_as_share), Field(gt=0, le=1)] | None = None
    trust_pickle: bool = False
    text: TextSpec | None = None
    store_logvar: bool = True
    description: Text | None = None  # with `license`, for the dataset's card
    license: Text | None = None
    extra: dict[Annotated[str, AfterValidator(check_field_name)], "ExtraSpec"] | None = None

    @property
    def frame_extras(self) -> dict[str, "ExtraSpec"]:
        return {name: own for name, own in (self.extra or {}).items() if own.frames}

    @property
    def texts(self) -> dict[str, TextSpec]:
        """The fields that are computed from the task. `text` is the short form of one."""
        every = {TASK_EMBEDDING: self.text} | {name: own.text for name, own in (self.extra or {}).items()}
        return {name: text for name, text in every.items() if text}


class ExtraSpec(DatasetSpec):
    """It has `frames`, or else `input: task`, whose keys `JobDraft.check` moves to `text`."""

    encoder: str = "transformers"
    frames: Annotated[tuple[int, ...], BeforeValidator(as_list), Field(min_length=1)] | None = None


DatasetSpec.model_rebuild()


class Checks(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    max_failed: Limit = "5%"
    max_removed: Limit = "20%"
    # pydantic reserves the name `schema`.
    lab_schema: Reference | None = Field(default=None, alias="schema")


class Deploy(Section):
    name: PrefectName | None = None
    schedule: Text | None = None
    timezone: Text = "UTC"
    pools: dict[PrefectName, PositiveInt] = Field(default={"gpu": 1}, min_length=1)
    device: Literal["cuda", "cpu", "any"] | None = None  # by default, CPUs work only in a run that has no GPU
    claim_timeout: Annotated[float, BeforeValidator(_as_seconds), Field(gt=0)] = 900.0
    coordinator: PrefectName = "latentmill"
    then: dict[Text, DeploymentName] = Field(default_factory=dict)


class JobFile(Section):
    source: SourceSpec
    store: Text
    datasets: Annotated[dict[Annotated[str, AfterValidator(check_name)], DatasetSpec], Field(min_length=1)]
    checks: Checks = Checks()
    deploy: Deploy = Deploy()


class Job(JobFile):
    """A validated job, with its paths resolved."""

    folder: str  # the folder of the job file


class Request(Section):
    """The options of one run: which episodes it looks at, and whether it encodes unchanged ones again."""

    force: bool = False
    episodes: Names | None = None
    limit_episodes: PositiveInt | None = None

    @classmethod
    def checked(cls, **values: Any) -> "Request":
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise JobError(f"`{problem['loc'][0]}` cannot be {problem['input']!r}. {problem['msg']}.") from None

    @property
    def narrowed(self) -> bool:
        return self.episodes is not None or self.limit_episodes is not None


def allowance(limit: str, total: int) -> int:
    """Return how many of `total` episodes a limit such as `3` or `5%` allows. Percentages round up."""
    return math.ceil(Fraction(limit[:-1]) * total / 100) if limit.endswith("%") else int(limit)
