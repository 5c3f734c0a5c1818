"""The commands that the UI prints. Each is complete, and can be pasted into a shell."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefect.client.schemas.responses import DeploymentResponse

from latentmill.config.job import Job
from latentmill.core.errors import JobError
from latentmill.core.report import DatasetReport
from latentmill.pipeline.planning.jobs import dataset_uri
from latentmill.store.folder import Folder
from latentmill.store.version import Version

FAILED = "(failed)"  # in `episodes`: all that are failing. Prefect refuses parameters above 512 KiB
MOST_NAMED_CHARACTERS = 500


@dataclass(frozen=True)
class Commands:
    deployment: str | None  # a flow that was called directly has none, and gets no commands
    parameters: Mapping[str, Any]  # those of this run that differ from the deployment's

    @classmethod
    def for_run(cls, deployment: DeploymentResponse | None, given: Mapping[str, Any]) -> "Commands":
        if deployment is None:
            return cls(None, {})
        usual = deployment.parameters
        return cls(
            deployment.name, {key: own for key, own in given.items() if (own or None) != (usual.get(key) or None)}
        )

    def of(self, dataset: DatasetReport) -> dict[str, str]:
        """The commands that deal with a dataset's failures, by the sentence that introduces each."""
        if self.deployment is None:
            return {}
        if dataset.blocked:  # the run left more undone than its failures, so it is repeated whole
            commands = {"Once that is fixed, run again:": self._run(self.parameters)}
            if advised := {fix.key: fix.value for fix in dataset.fixes if fix.is_job_key}:
                overrides = (self.parameters.get("overrides") or {}) | advised
                commands["Or, if this is meant, publish anyway:"] = self._run(
                    {**self.parameters, "overrides": overrides}
                )
            return commands
        if not dataset.failed:
            return {}
        names = [failure["episode"] for failure in dataset.failed]
        episodes = names if sum(len(name) + 4 for name in names) <= MOST_NAMED_CHARACTERS else [FAILED]
        # A limit that was lifted for one run stays out, since the overview keeps this command.
        given = self.parameters.get("overrides") or {}
        overrides = {key: value for key, value in given.items() if not key.startswith("checks.max_")}
        retry = {key: self.parameters.get(key) for key in ("job", "as_name")}
        retry |= {"overrides": overrides, "episodes": episodes}
        return {"To try the failed episodes again:": self._run({key: own for key, own in retry.items() if own})}

    def _run(self, parameters: Mapping[str, Any]) -> str:
        words = ["prefect", "deployment", "run", f"encode/{self.deployment}"]
        for name, value in parameters.items():
            # Prefect's old UI would show `&amp;` as `&`.
            words += ["-p", f"{name}={json.dumps(value)}".replace("&", r"\u0026")]
        return shlex.join(words)


def with_failed(episodes: Sequence[str] | None, job: Job) -> Sequence[str] | None:
    """Replace `(failed)` with the episodes that the job's datasets have set aside."""
    if not episodes or FAILED not in episodes:
        return episodes
    names = [name for name in episodes if name != FAILED]
    for dataset in job.datasets:
        if version := Version.newest(Folder(dataset_uri(job, dataset))):
            names += [failure["episode"] for failure in version.manifest.failures]
    if not names:
        raise JobError(f"`episodes` is {FAILED}, but no episode is failing any more. There is nothing to try again.")
    return list(dict.fromkeys(names))
