"""Turn a job file or a dict, plus any overrides, into a validated Job."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from latentmill.config import yaml_file
from latentmill.config.job import DatasetSpec, ExtraSpec, Job, JobFile, Key, is_factory_option
from latentmill.core.errors import JobError
from latentmill.core.messages import suggest
from latentmill.core.specs import Section
from latentmill.core.text_recipe import TextSpec
from latentmill.core.uris import absolute, is_hub_id, resolve

MAX_BYTES = 2**20
_DATASET_ONLY = {"augment", "clip", "condition", "description", "extra", "license", "segments", "text"}

S = TypeVar("S", bound=Section)
JobLike = str | os.PathLike[str] | Mapping[str, Any]


@dataclass
class JobDraft:
    """A job before validation, with the line of each key for error messages."""

    values: dict[str, Any]
    name: str = "The job"
    folder: str = ""  # where relative paths start
    lines: dict[Key, int] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, job: Mapping[str, Any]) -> "JobDraft":
        values = _plain(job)
        return cls(values, folder=str(values.pop("folder", "")))  # `latentmill deploy` adds this key

    @classmethod
    def from_file(cls, path: str, data: bytes) -> "JobDraft":
        if b"\0\0\0" in data:  # binary data, such as a source that was named in place of a job file
            raise JobError(f"{path} is not a job file. Name a YAML file, or a source with --encoder and --to.")
        if len(data) > MAX_BYTES:
            raise JobError(f"{path} is larger than a job file may be (1 MiB). Check that it is the right file.")
        values, lines = yaml_file.parse(data, path)
        if not isinstance(values, dict):
            raise JobError(f"{path} is not a job file. It needs the keys `source`, `store` and `datasets`.")
        return cls(_plain(values), path, os.path.dirname(path), lines)

    def override(self, dotted: str, value: Any) -> None:
        """Set a key such as `source.frame_stride`. None restores its default."""
        parts = dotted.split(".")
        section, key = self.values, ()
        while True:
            # A dataset's name may itself hold dots.
            size = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in section), 1)
            name, parts = ".".join(parts[:size]), parts[size:]
            key = (*key, name)  # type: ignore[assignment]
            if not parts:
                break
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise JobError(f"Cannot set `{dotted}`: `{name}` has no keys below it. Set `{name}` itself.")
        section.pop(name, None)
        section.update(_plain({name: value}))
        self.lines = {known: line for known, line in self.lines.items() if known[: len(key)] != key}

    def check(self, encoders: Mapping[str, type[Section]]) -> Job:
        """Validate the job and resolve its paths. `encoders` maps each encoder to the model of its options."""
        job = self._validate(JobFile, self.values)
        datasets = {name: self._dataset(("datasets", name), spec, encoders) for name, spec in job.datasets.items()}
        # A version records where its annotations lay, so that path must hold in any working directory.
        annotations = tuple(absolute(resolve(table, self.folder)) for table in job.source.annotations or ())
        paths = {"path": resolve(job.source.path, self.folder), "annotations": annotations or None}
        source = job.source.model_copy(update=paths)
        if problem := source.storage.problem_with(source.path):
            raise self.error(("source", "storage"), problem)
        for name in job.deploy.then.keys() - datasets.keys():
            raise self.error(("deploy", "then", name), f"is not one of the datasets. {suggest(name, datasets)}")
        if job.deploy.coordinator in job.deploy.pools:
            raise self.error(
                ("deploy", "pools"), "holds the coordinator's pool, which would wait for itself. Rename one."
            )
        resolved = {
            "source": source,
            "store": resolve(job.store, self.folder),
            "datasets": datasets,
            "folder": self.folder,
        }
        return Job.model_validate(dict(job) | resolved)

    def _validate(self, model: type[S], values: Any, at: Key = (), also_known: tuple[str, ...] = ()) -> S:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            # A misspelt key also leaves the right one missing. Report the misspelling, which is the cause.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            key = problem["loc"]
            if problem["type"] == "extra_forbidden":
                known = [*_keys(model, key[:-1]), *also_known]
                raise self.error((*at, *key), f"is not a known key. {suggest(str(key[-1]), known)}") from None
            if problem["type"] == "missing":
                raise self.error((*at, *key), f"is missing.{_misspelling(key, problem['input'])}") from None
            key = tuple(part for part in key if not _is_type_name(part))
            shown = "that" if key[:2] == ("source", "storage") else f"{problem['input']!r:.80}"  # it may hold a secret
            raise self.error((*at, *key), f"cannot be {shown}: {_advice(error)}.") from None

    def _dataset(self, at: Key, spec: DatasetSpec, encoders: Mapping[str, type[Section]]) -> DatasetSpec:
        if spec.encoder not in encoders:
            raise self.error((*at, "encoder"), f"cannot be {spec.encoder!r}. {suggest(spec.encoder, encoders)}")
        options = self._validate(encoders[spec.encoder], spec.model_extra, at, tuple(DatasetSpec.model_fields))
        update = options.model_dump(mode="json")
        if spec.weights:
            update["weights"] = self._weights(spec.weights)
        if text := spec.text:
            places = {"weights": self._weights(text.weights)}
            if text.tokenizer and "/" in text.tokenizer:  # a bare name is a subfolder of the weights
                places["tokenizer"] = self._weights(text.tokenizer)
            update["text"] = text.model_copy(update=places)
        if spec.extra:
            update["extra"] = {key: self._extra((*at, "extra", key), own, encoders) for key, own in spec.extra.items()}
        return spec.model_copy(update=update)

    def _extra(self, at: Key, spec: ExtraSpec, encoders: Mapping[str, type[Section]]) -> DatasetSpec:
        given = spec.model_dump(exclude_defaults=True)
        if given.pop("input", None) == "task":
            spec = ExtraSpec(text=self._validate(TextSpec, given, at))
        elif not spec.frames and given.keys() != {"text"}:
            raise self.error(at, "needs `frames`, such as [0] for the first, or `input: task`.")
        elif spec.frames and (own := given.keys() & _DATASET_ONLY):
            raise self.error((*at, min(own)), "is a key of the dataset, and not of an extra field. Move it up.")
        return (
            ExtraSpec(text=self._dataset(at, spec, encoders).text) if spec.text else self._dataset(at, spec, encoders)
        )

    def _weights(self, name: str) -> str:
        """Return an absolute path or URI, or the hub id if no such path exists."""
        path = resolve(name, self.folder)
        if is_hub_id(name) and not os.path.exists(path):
            return name
        return path if "://" in path else os.path.abspath(path)

    def error(self, key: Key, message: str) -> JobError:
        known = next((key[:size] for size in range(len(key), 0, -1) if key[:size] in self.lines), None)
        line = f", line {self.lines[known]}" if known else ""
        return JobError(f"{self.name}{line}: `{'.'.join(map(str, key))}` {message}")


def _plain(value: Any, key: Key = ()) -> Any:
    """Copy nested dicts, turning paths into text and dropping keys with no value so that their defaults apply."""
    if isinstance(value, Mapping):
        # A camera may have no keys of its own.
        keeps_none = is_factory_option(key) or key[2:] == ("cameras",) or key[2::2] == ("extra", "cameras")
        return {str(name): _plain(item, (*key, name)) for name, item in value.items() if item is not None or keeps_none}
    if isinstance(value, list):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _keys(model: type[BaseModel], key: Key) -> list[str]:
    """Return the keys that `model` allows below `key`."""
    for part in key:
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[str(part)].annotation))
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)


def _misspelling(key: Key, section: Any) -> str:
    for name in section if isinstance(section, dict) else ():
        if suggest(name, [str(key[-1])]).startswith("Did"):
            return f" Is `{name}` a misspelling of it?"
    return " Add it."


def _is_type_name(part: str | int) -> bool:
    """Whether this part of an error's location is a member of a union, which pydantic lists as if it were a key."""
    return str(part).startswith(("literal[", "tuple[", "function-", "[key]"))


def _advice(error: ValidationError) -> str:
    first, *others = error.errors()
    if first["type"] in ("model_type", "dict_type"):
        return "it takes keys, each on an indented line of its own"
    # For a key that accepts several types, pydantic reports one problem per type.
    alike = [
        first,
        *(other for other in others if other["loc"][:-1] == first["loc"][:-1] and _is_type_name(other["loc"][-1])),
    ]
    return " or ".join(
        problem["msg"].removeprefix("Value error, ").replace("Input should be", "write") for problem in alike
    )
