"""Creating, or bringing up to date, what a job needs on a Prefect server."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import PurePath
from typing import Any, cast
from zoneinfo import ZoneInfo

from httpx import HTTPError
from prefect import Flow, get_client
from prefect.automations import AutomationCore, ChangeFlowRunState, EventTrigger, Posture
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from latentmill.config.job import Deploy, Job
from latentmill.core import RELEASE
from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.hashing import hash_json
from latentmill.core.uris import absolute
from latentmill.encoders.weights.factory import find_source
from latentmill.flows import markdown, outages
from latentmill.flows.children import NOT_NEEDED, REFUSED, child_deployment
from latentmill.flows.commands import JOB_FILE
from latentmill.flows.display import WITH_FAILURES
from latentmill.flows.encoding import encode, encode_shards
from latentmill.flows.overview import overview_key
from latentmill.pipeline.planning.jobs import dataset_uri, load_job, read_draft
from latentmill.pipeline.planning.watching import dependencies_of

TAG = "latentmill"  # the automation watches the runs that have it
AUTOMATION = "latentmill: notice dead workers"
HEARTBEAT_SECONDS = 30  # the shortest that Prefect allows
# A run that is silent for so long counts as crashed. The server's own downtime counts too, so this outlasts a restart.
SILENCE = timedelta(minutes=3)
MOST_JOB_BYTES = 500 * 1024  # Prefect allows 512 KiB for all of a run's parameters


@dataclass
class Deployed:
    deployment: str
    changes: dict[str, str] = field(default_factory=dict)  # each thing: created, updated or unchanged
    workers: list[str] = field(default_factory=list)  # the commands that start them
    warnings: list[str] = field(default_factory=list)


def deploy(path: str) -> Deployed:
    draft = read_draft(absolute(path))
    job = load_job(absolute(path))
    name = job.deploy.name or "".join(char for char in PurePath(path).stem if char not in "%&><")
    schedules = _schedules(job.deploy, path)
    # The job travels as a parameter, since the coordinator's machine may not have the file.
    parameters = {"job": draft.values | {"folder": draft.folder}}
    if (size := len(json.dumps(parameters, default=str))) > MOST_JOB_BYTES:
        raise JobError(
            f"{path} takes {size // 1024:,} KiB as a flow parameter, which is more than Prefect allows. "
            "Replace its long lists with patterns, such as `include: day_3/*`, or with `source.where`."
        )
    if not (url := get_current_settings().api.url):
        raise JobError("There is no Prefect server to deploy to. Set PREFECT_API_URL, as in http://HOST:4200/api.")
    result = Deployed(f"encode/{name}", warnings=list(_unshared(job)))
    try:
        with get_client(sync_client=True) as client:
            for pool in (job.deploy.coordinator, *job.deploy.pools):
                result.changes[f"work pool {pool}"] = _ensure_pool(client, pool)
                result.workers += _worker_commands(client, pool, job.deploy.pools.get(pool))
            for pool in job.deploy.pools:
                result.changes |= _ensure_deployment(client, encode_shards, child_deployment(name, pool), pool, {})
            settings = {"parameters": parameters, "schedules": schedules, "concurrency_limit": 1}
            settings["description"] = _description(job)
            result.changes |= _ensure_deployment(
                client, encode, name, job.deploy.coordinator, {JOB_FILE: absolute(path)}, **settings
            )
            result.changes[f"automation {AUTOMATION}"] = _ensure_automation(client)
            result.warnings += _absent_training(client, job.deploy)
    except HTTPError as error:
        raise MachineError(
            f"Cannot deploy to {url}: {describe(error)}. Check PREFECT_API_URL and the server."
        ) from None
    return result


def _description(job: Job) -> str:
    lines = [f"Encodes what is new or changed in {markdown.text(job.source.path)}, and publishes it.", ""]
    for name in job.datasets:
        page = f"artifacts/key/{overview_key(dataset_uri(job, name))}"
        lines.append(f"- {markdown.page_link(f'Overview of {name}', page)}")
    return "\n".join(lines)


def _schedules(spec: Deploy, path: str) -> list[Any]:
    try:
        ZoneInfo(spec.timezone)
        return [Cron(spec.schedule, timezone=spec.timezone, slug="schedule")] if spec.schedule else []
    except (ValueError, KeyError) as error:
        raise JobError(
            f"{path}: `deploy.schedule` or `deploy.timezone` is wrong: {describe(error)}. Write a cron line such as "
            '"0 2 * * *", and a zone such as Europe/Paris.'
        ) from None


def _ensure_pool(client: SyncPrefectClient, name: str) -> str:
    """A pool that exists may be of any type, and is left as it is."""
    try:
        client.read_work_pool(name)
    except ObjectNotFound:
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))
        return "created"
    return "unchanged"


def _ensure_deployment(
    client: SyncPrefectClient, flow: Flow[..., Any], name: str, pool: str, environment: dict[str, str], **settings: Any
) -> dict[str, str]:
    """Applying a deployment resets its scheduled runs. Its version is a hash, so that an unchanged one is skipped."""
    environment = environment | outages.ENVIRONMENT | {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS)}
    settings |= {"job_variables": {"env": environment}}
    contents = [pool, environment, settings.get("parameters"), flow.parameters.model_dump()]
    version = f"{RELEASE}+{hash_json(contents)[:12]}"
    try:
        change = "unchanged" if client.read_deployment_by_name(f"{flow.name}/{name}").version == version else "updated"
    except ObjectNotFound:
        change = "created"
    if change != "unchanged":
        settings |= {"tags": [TAG], "version": version, "entrypoint_type": EntrypointType.MODULE_PATH}
        cast(RunnerDeployment, flow.to_deployment(name, work_pool_name=pool, **settings)).apply()
    return {f"deployment {flow.name}/{name}": change}


def _ensure_automation(client: SyncPrefectClient) -> str:
    """The automation marks a run as crashed if its worker died. It would otherwise stay `Running` for ever."""
    if client.read_automations_by_name(AUTOMATION):
        return "unchanged"
    signs_of_life = (
        "heartbeat",
        "Completed",
        "Failed",
        "Cancelled",
        "Crashed",
        "TimedOut",
        WITH_FAILURES,
        REFUSED,
        NOT_NEEDED,
    )
    silence = EventTrigger(
        posture=Posture.Proactive,
        threshold=1,
        within=SILENCE,
        after={"prefect.flow-run.heartbeat"},
        expect={f"prefect.flow-run.{sign}" for sign in signs_of_life},
        for_each={"prefect.resource.id"},
        match={"prefect.resource.id": "prefect.flow-run.*"},
        match_related={"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"},
    )
    crash = ChangeFlowRunState(name=None, state=StateType.CRASHED, message="Its heartbeat stopped.", force=False)
    client.create_automation(AutomationCore(name=AUTOMATION, trigger=silence, actions=[crash]))
    return "created"


def _worker_commands(client: SyncPrefectClient, pool: str, slots: int | None) -> list[str]:
    start = f"prefect worker start --pool {shlex.quote(pool)}"
    if slots is None or client.read_work_pool(pool).type != "process":
        return [start]
    return [f"CUDA_VISIBLE_DEVICES={gpu} {start} --limit 1" for gpu in range(slots)]


def _unshared(job: Job) -> Iterator[str]:
    paths = {"source": job.source.path, "store": job.store}
    for name, spec in job.datasets.items():
        paths[f"weights of {name}"] = spec.weights or ""
        if own := dependencies_of(spec, job):
            paths |= {f"code {entry} of {name}": str(own.find_source(entry)) for entry in own.references}
    if job.checks.lab_schema:
        paths["schema"] = str(find_source(job.checks.lab_schema, job.folder))
    for what, path in [*paths.items(), *(("annotations", table) for table in job.source.annotations or ())]:
        if os.path.isabs(path):
            yield f"Other machines may not see the {what}, {path}. Mount it at that path on each, or use s3://."


def _absent_training(client: SyncPrefectClient, spec: Deploy) -> Iterator[str]:
    for deployment in spec.then.values():
        try:
            client.read_deployment_by_name(deployment)
        except ObjectNotFound:
            yield f"`deploy.then` names {deployment}, which is not deployed yet. Runs will publish, and then fail."
