"""Loading a job, and working out each of its datasets' recipes."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any

from latentmill.config.job import DatasetSpec, Job, Key, check_name
from latentmill.config.job_file import MAX_BYTES, JobDraft, JobLike
from latentmill.core.errors import JobError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.recipe import Recipe
from latentmill.core.specs import CameraSpec
from latentmill.core.uris import resolve
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.options import Options
from latentmill.encoders.weights.factory import find_source, hash_other_files
from latentmill.encoders.weights.files import Weights, locate
from latentmill.filesystems import connect
from latentmill.transforms.listed import TransformError, read_steps
from latentmill.transforms.short_keys import calls_in, with_plain_transforms


def read_draft(job: JobLike) -> JobDraft:
    if isinstance(job, Mapping):
        return JobDraft.from_dict(job)
    path = resolve(job)
    if connect(path).stat(path) is None:
        raise JobError(f"There is no job file {path}. Name a YAML file, or a source with --encoder and --to.")
    return JobDraft.from_file(path, connect(path).read(path, 0, MAX_BYTES + 1))


def load_job(job: JobLike, overrides: Mapping[str, Any] | None = None, as_name: str | None = None) -> Job:
    draft = read_draft(job)
    for key, value in (overrides or {}).items():
        draft.override(key, value)
    checked = draft.check({name: family.options for name, family in FAMILIES.items()})
    _check_transforms(draft, checked)
    if as_name is None:
        return checked
    try:
        check_name(as_name)
    except ValueError as error:
        raise JobError(f"The name to publish under cannot be {as_name!r}: {error}.") from None
    is_alone = len(checked.datasets) == 1
    renamed = {as_name if is_alone else f"{as_name}-{name}": spec for name, spec in checked.datasets.items()}
    return checked.model_copy(update={"datasets": renamed})


def _check_transforms(draft: JobDraft, job: Job) -> None:
    def check(place: Key, keys: CameraSpec) -> None:
        try:
            read_steps(keys.transforms or ())
        except TransformError as error:
            raise draft.error((*place, "transforms", error.position), f"is wrong: {error.problem}.") from None

    specs: dict[Key, DatasetSpec] = {("datasets", name): spec for name, spec in job.datasets.items()}
    specs |= {(*at, "extra", name): own for at, spec in specs.items() for name, own in spec.frame_extras.items()}
    for at, spec in specs.items():
        check(at, spec)
        for camera, keys in (spec.cameras or {}).items():
            check((*at, "cameras", camera), keys)


def short_job(source: JobLike, encoder: str | None, weights: Any, to: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The job that `latentmill run SOURCE --encoder KIND --weights W --to URI` stands for."""
    if encoder is None or to is None:
        raise JobError("A run with no job file needs both --encoder and --to. A run with one takes neither.")
    store, name = posixpath.split(resolve(to))
    if store in ("s3:", "gs:", "az:"):
        raise JobError(f"--to {to} is a whole bucket. Add the dataset's name, as in {resolve(to)}/latents.")
    datasets = {name: {"encoder": encoder, "weights": weights}}
    return {"source": {"path": source}, "store": store or ".", "datasets": datasets}


def dataset_uri(job: Job, name: str) -> str:
    return name if job.store == "." else posixpath.join(job.store, name)


def options_of(spec: DatasetSpec) -> Options:
    return FAMILIES[spec.encoder].options.model_validate(spec.model_extra)


def find_weights(spec: DatasetSpec) -> Weights | None:
    files = FAMILIES[spec.encoder].files
    if spec.weights is None and files.tensors:
        raise JobError(f"The `{spec.encoder}` encoder needs `weights`: a file, a folder, a bucket's URI or a hub id.")
    return locate(spec.weights, files, getattr(spec, "subfolder", None), spec.trust_pickle) if spec.weights else None


def recipe_of(spec: DatasetSpec, job: Job, weights: Weights | None) -> Recipe:
    family, source = FAMILIES[spec.encoder], job.source
    return Recipe(
        encoder=spec.encoder,
        revision=family.revision,
        weights=weights.sha256 if weights else None,
        **options_of(spec).for_recipe(weights, job.folder, calls_in(spec)),
        dtype=spec.dtype or family.dtype,
        precision=spec.precision,
        tolerance=spec.tolerance,
        **with_plain_transforms(spec).frame_keys,
        store_logvar=None if spec.store_logvar else False,
        pixels=source.pixels,
        frame_stride=source.frame_stride,
        fps=source.fps,
        recorded_fps=source.recorded_fps if source.fps else None,
    )


def lab_schema_hash(job: Job) -> str | None:
    """A hash of the schema's name, its source file, and the local modules that it imports."""
    if (reference := job.checks.lab_schema) is None:
        return None
    source = hash_bytes(find_source(reference, job.folder).read_bytes())
    return hash_json([reference, source, hash_other_files(reference, {}, job.folder)])
