"""The templates in `deployments/`, and what `latentmill deploy` refuses before it reaches a server."""

import asyncio
import json
import os
import subprocess
import uuid

import pytest
from prefect.client.schemas import FlowRun
from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

from support.calls import command, job, save_job
from support.needs import ROOT


def test_the_kubernetes_template_renders_a_job_with_one_gpu():
    template = json.loads((ROOT / "deployments/kubernetes-gpu.json").read_text())
    values = {"image": "lab/latentmill:1", "env": {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30"}}
    rendered = asyncio.run(KubernetesWorkerJobConfiguration.from_template_and_values(template, values, client=object()))
    rendered.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="pusht on gpu-a #1"))
    assert "{{" not in json.dumps(rendered.job_manifest)
    assert rendered.job_manifest["metadata"]["generateName"] == "pusht-on-gpu-a-1-"
    [container] = rendered.job_manifest["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["args"]) == ("lab/latentmill:1", ["prefect", "flow-run", "execute"])
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "cpu": "8", "memory": "32Gi"}
    assert {"name": "PREFECT_FLOWS_HEARTBEAT_FREQUENCY", "value": "30"} in container["env"]
    # By default an evicted child is rescheduled, and its shard then waits for its claim to expire.
    assert {"name": "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR", "value": "crash"} in container["env"]
    assert container["imagePullPolicy"] == "IfNotPresent"
    assert container["envFrom"] == [{"secretRef": {"name": "latentmill", "optional": True}}]
    assert rendered.job_manifest["spec"]["template"]["spec"]["serviceAccountName"] == "default"


def test_the_slurm_script_gives_each_task_a_worker_with_one_slot(tmp_path):
    stand_ins = {"srun": 'shift 4; for n in 0 1; do SLURM_PROCID=$n "$@"; done', "prefect": 'echo "$@"'}
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PREFECT_API_URL": "unused", "SLURM_JOB_ID": "7"}
    environment["SLURM_CPUS_PER_TASK"] = "8"
    lines = subprocess.check_output(["bash", ROOT / "deployments/workers.sbatch", "gpu-a"], env=environment, text=True)
    assert lines.splitlines() == [f"worker start --pool gpu-a --limit 1 --name slurm-7-{task}" for task in (0, 1)]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({}, "Set PREFECT_API_URL"),
        ({"schedule": "nightly"}, "Write a cron line"),
        ({"schedule": "0 2 * * *", "timezone": "Paris"}, "a zone such as Europe/Paris"),
        ({"pools": {"gpu": 0}}, "`deploy.pools.gpu` cannot be"),
        ({"pools": {"latentmill": 1}}, "would wait for itself"),
        ({"name": "a/b"}, "Prefect does not allow"),
        ({"then": {"sets": "a/b"}}, "Did you mean `set`?"),
        ({"then": {"set": "train"}}, "write flow/deployment"),
    ],
)
def test_a_wrong_deploy_section_is_explained(tmp_path, section, message):
    result = command("deploy", save_job(tmp_path / "job.yaml", job("a.h5", "out") | {"deploy": section}))
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_job_that_is_too_large_for_a_flow_parameter_is_explained(tmp_path):
    spec = job("a.h5", "out", include=[f"{number}/{'x' * 1000}" for number in range(600)])
    result = command("deploy", save_job(tmp_path / "job.yaml", spec))
    assert (result.exit_code, "Replace its long lists with patterns" in result.stderr) == (2, True), result.stderr
