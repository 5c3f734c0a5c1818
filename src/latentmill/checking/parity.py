"""Encode a few of a version's episodes again, in float32, and compare them with the stored ones."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from latentmill.checking.origin import NAME, check_recipe, job_of
from latentmill.checking.sample import evenly_spaced
from latentmill.config.job import Checks, Request
from latentmill.core.errors import BlockedError, ChangedError, JobError
from latentmill.core.precision import DEFAULT_TOLERANCE
from latentmill.encoders.weights.dependencies import own_code
from latentmill.pipeline.planning.listing import Listing
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.run import Stages, run_job
from latentmill.pipeline.worker.worker import Worker
from latentmill.store.records import EpisodeRecord
from latentmill.store.shards import read_slice
from latentmill.store.version import Version, by_episode

MARGIN = 2  # over the tolerance of `precision: auto`, which was measured on other frames
BFLOAT16_TOLERANCE = 0.1  # where the job asked for it


@dataclass
class Parity:
    tolerance: float
    errors: dict[str, float] = field(default_factory=dict)  # of each sampled episode
    problems: list[str] = field(default_factory=list)


@dataclass
class _EpisodeInVersion:
    """One source episode in a version."""

    version: Version
    records: list[EpisodeRecord]

    @property
    def outline(self) -> list[tuple[int, set[str]]]:
        return [(record.length, set(record.slices)) for record in self.records]

    def read(self, name: str) -> np.ndarray:
        return np.concatenate([read_slice(self.version.folder, record.slices[name]) for record in self.records])


def check_parity(version: Version, episodes: int, job_file: str | None) -> Parity:
    recipe, job = version.manifest.recipe, job_of(version, job_file)
    recipes = (recipe, *(extra.recipe for extra in (recipe.extra or {}).values()))
    if (code := [name for own in recipes for name in own_code(own)]) and not job_file:
        raise JobError(f"{version.uri} was encoded by the Python code {', '.join(code)}. To run it, give --job.")
    parity = Parity(
        BFLOAT16_TOLERANCE if recipe.precision == "bfloat16" else MARGIN * (recipe.tolerance or DEFAULT_TOLERANCE)
    )
    try:
        check_recipe(version, job)
    except ChangedError as error:
        parity.problems.append(str(error))
        return parity
    published, listed = by_episode(version.records), Listing(job.source).episodes
    if not (chosen := evenly_spaced([name for name in published if name in listed], episodes)):
        raise JobError(f"{job.source.path} has none of the episodes of {version.uri}. Name their source with --job.")
    spec, in_float32 = job.datasets[NAME], {"dtype": "float32", "precision": "float32"}
    extra = {name: own.model_copy(update=in_float32) for name, own in spec.frame_extras.items()}
    exact = spec.model_copy(update=in_float32 | {"extra": extra, "text": None})
    with tempfile.TemporaryDirectory(prefix="latentmill-") as store:
        trial = job.model_copy(update={"store": store, "datasets": {NAME: exact}, "checks": Checks(max_failed="0")})
        try:
            again = Version.named(run_job(trial, Request(episodes=tuple(chosen)), Stages(_encode)).datasets[NAME].uri)
        except BlockedError as error:
            failed = error.report.datasets[NAME].failed if error.report else []
            problems = [f"Encoded again, episode {own['episode']} fails: {own['reason']}" for own in failed]
            parity.problems += problems or [f"Encoded again, {error.cause}"]
            return parity
        for episode, records in by_episode(again.records).items():
            _compare(parity, episode, _EpisodeInVersion(version, published[episode]), _EpisodeInVersion(again, records))
    return parity


def _encode(plan: Plan) -> list[str]:
    with closing(Worker(plan)) as worker:
        worker.encode(plan.episodes)
    return []


def _compare(parity: Parity, episode: str, old: _EpisodeInVersion, new: _EpisodeInVersion) -> None:
    if old.outline != new.outline:
        parity.problems.append(f"Episode {episode} has other frames or fields in the source now. Run the job again.")
        return
    errors = dict(_errors(old, new))
    parity.errors[episode] = error = max(errors.values())
    if not error <= parity.tolerance:
        cause = (
            "Its source has changed" if old.records[0].content != new.records[0].content else "Its frames are the same"
        )
        worst = max(errors, key=errors.__getitem__)
        parity.problems.append(
            f"Episode {episode}: `{worst}` is off by {error:.1%}. {cause}. Run the job with --force."
        )


def _errors(old: _EpisodeInVersion, new: _EpisodeInVersion) -> Iterator[tuple[str, float]]:
    """For latents, the RMS error beyond rounding over their spread. For all else, the share that differs."""
    for name, first in old.records[0].slices.items():
        stored, exact = old.read(name), new.read(name)
        if not first.field.camera or stored.shape != exact.shape:
            yield name, float(stored.tobytes() != exact.tobytes())
        elif stored.dtype.kind != "f":
            yield name, float(np.mean(stored != exact))
        else:
            beyond = np.maximum(np.abs(stored - exact) - np.abs(np.spacing(stored)), 0)
            statistics = old.version.manifest.statistics.get(name)  # `condition: frame` has none
            variance = statistics.moments().variance.mean() if statistics else exact.var(dtype=float)
            yield name, float(np.sqrt(np.mean(np.square(beyond, dtype=float)) / max(variance, 1e-12)))
