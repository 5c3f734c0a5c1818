"""The commands that the UI prints. Each is complete, and can be pasted into a shell."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefect import runtime
from prefect.client.schemas.responses import DeploymentResponse

from latentmill.core.report import Failure, Fix, by_purpose
from latentmill.flows.episode_request import FAILED
from latentmill.tasks.wording import with_fixes

JOB_FILE = "LATENTMILL_JOB_FILE"  # in a deployment's environment: the file that it was made from
MOST_NAMED_CHARACTERS = 500


@dataclass(frozen=True)
class Command:
    purpose: str
    line: str
    form: Mapping[str, Any] = field(default_factory=dict)  # the values that make the run form do the same


@dataclass(frozen=True)
class Commands:
    deployment: str | None  # a flow that was called directly has none, and gets no commands
    parameters: Mapping[str, Any]  # those of this run that differ from the deployment's
    job_file: str | None = None
    new_name: str = "trial"  # for a fix that needs an `as_name`

    @classmethod
    def for_run(cls, deployment: DeploymentResponse | None) -> "Commands":
        if deployment is None:
            return cls(None, {})
        given, usual = runtime.flow_run.parameters, deployment.parameters
        return cls(
            deployment.name,
            {key: own for key, own in given.items() if (own or None) != (usual.get(key) or None)},
            deployment.job_variables.get("env", {}).get(JOB_FILE),
            f"trial-{str(runtime.flow_run.id)[-8:]}",
        )

    def after_block(self, fixes: Sequence[Fix]) -> list[Command]:
        """The run left more undone than its failures, so it is repeated whole."""
        return [*self._fixed(fixes), *self._deploy(), *self._again()]

    def after_error(self, fixes: Sequence[Fix]) -> list[Command]:
        return [*self.after_block(fixes), *(self._as_deployed() if self.parameters else ())]

    def after_refusal(self, fixes: Sequence[Fix]) -> list[Command]:
        """The same parameters would be refused again."""
        return [*self._fixed(fixes), *self._deploy(), *self._as_deployed()]

    def retry(self, failed: Sequence[Failure]) -> list[Command]:
        if not failed:
            return []
        names = [failure["episode"] for failure in failed]
        episodes = names if sum(len(name) + 4 for name in names) <= MOST_NAMED_CHARACTERS else [FAILED]
        # A limit that was lifted for one run stays out, since the overview keeps this command.
        given = self.parameters.get("overrides") or {}
        overrides = {key: value for key, value in given.items() if not key.startswith("checks.max_")}
        retry = {key: self.parameters.get(key) for key in ("job", "as_name")}
        return list(
            self._run("To try the failed episodes again", retry | {"overrides": overrides, "episodes": episodes})
        )

    def _fixed(self, fixes: Sequence[Fix]) -> Iterator[Command]:
        for purpose, together in by_purpose(fixes).items():
            yield from self._run(purpose, with_fixes(self.parameters, together, self.new_name))

    def _deploy(self) -> Iterator[Command]:
        if self.job_file:
            line = shlex.join(["latentmill", "deploy", self.job_file])
            yield Command("To change the job, edit its file and deploy it again", line)

    def _again(self) -> Iterator[Command]:
        return self._run("Once the cause is fixed, run again", self.parameters)

    def _as_deployed(self) -> Iterator[Command]:
        return self._run("To run the job as it is deployed", {"dry_run": self.parameters.get("dry_run")})

    def _run(self, purpose: str, parameters: Mapping[str, Any]) -> Iterator[Command]:
        if self.deployment is None:
            return
        form = {name: value for name, value in parameters.items() if value}
        words = ["prefect", "deployment", "run", f"encode/{self.deployment}"]
        for name, value in form.items():
            words += ["-p", f"{name}={as_json(value)}"]
        yield Command(purpose, shlex.join(words), form)


def as_json(value: Any) -> str:
    """Prefect's old UI would show `&amp;` as `&`."""
    return json.dumps(value).replace("&", r"\u0026")
