"""Recover the job that made a version, from its manifest or from a job file."""

import posixpath
from typing import Any

from latentmill.config.job import Job
from latentmill.core.errors import ChangedError, JobError
from latentmill.core.messages import some
from latentmill.core.recipe import Recipe
from latentmill.pipeline.planning.jobs import find_weights, load_job, recipe_of
from latentmill.store.version import Version

NAME = "dataset"


def job_of(version: Version, path: str | None) -> Job:
    """Return the job at `path`, or else the one that the manifest records, with only this dataset, renamed to NAME."""
    manifest, name = version.manifest, posixpath.basename(version.folder.uri)
    if path:
        job = load_job(path)
        if name not in job.datasets and len(job.datasets) > 1:
            raise JobError(f"{path} has no dataset `{name}`. It has: {some(job.datasets)}.")
        if job.source.format == "auto":  # detection might choose another format, with other episode ids
            job = job.model_copy(update={"source": job.source.model_copy(update={"format": manifest.source_format})})
        return job.model_copy(update={"datasets": {NAME: job.datasets.get(name) or next(iter(job.datasets.values()))}})
    dataset = _keys_of(manifest.recipe, manifest.weights, manifest.subfolder)
    dataset["extra"] = {
        name: _keys_of(own.recipe, own.weights, own.subfolder) | {"frames": own.frames}
        for name, own in (manifest.recipe.extra or {}).items()
    }
    source = manifest.source_settings | {
        "path": manifest.source,
        "format": manifest.source_format,
        "trust_pickle": False,
    }
    return load_job({"source": source, "store": ".", "datasets": {NAME: dataset}, "folder": manifest.job_folder})


def _keys_of(recipe: Recipe, weights: str | None, subfolder: str | None) -> dict[str, Any]:
    settings = recipe.model_dump(include={"encoder", "dtype", "precision", "tolerance", "store_logvar"})
    options = {key: value for key, value in recipe.options.items() if key != "trust_pickle"}
    return (
        options
        | settings
        | recipe.frame_keys
        | {"weights": weights, "subfolder": subfolder, "code": recipe.code_folder}
    )


def check_recipe(version: Version, job: Job) -> None:
    spec = job.datasets[NAME]
    if differences := recipe_of(spec, job, find_weights(spec)).differences(version.manifest.recipe):
        cause = f"The weights {spec.weights} were replaced" if "weights" in differences else "The job has changed"
        raise ChangedError(
            f"{cause} since {version.uri} was published: it differs in {', '.join(differences)}. "
            "Restore the original, or run the job again."
        )
