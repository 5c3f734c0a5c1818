"""A job of five minutes on eight real Prefect workers, one of them three times slower, and the fleet's fixed costs.

The encoder is a stand-in that sleeps, so this measures the coordination and no model. The server and SeaweedFS are
real. All eight children start at once on the same cores, so the pools use the shorter start of docs/fleet.md.

python -m benchmarks.scale.fleet [--default-command]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np

import services
from benchmarks import ROOT
from benchmarks.common.measure import Targets, parser_of, print_table, stopwatch

SLOWDOWNS = {"gpu-a": [1, 1, 1, 1], "gpu-b": [1, 1, 1, 3]}
IDEAL_SECONDS, EPISODES, FRAMES = 300, 2000, 20


def write_job(folder: Path) -> dict:
    with h5py.File(folder / "episodes.h5", "w") as file:
        file["pixels"] = np.random.default_rng(0).integers(0, 255, (EPISODES * FRAMES, 16, 16, 3), np.uint8)
        file["action"] = np.random.default_rng(1).normal(size=(EPISODES * FRAMES, 2))
        file["ep_len"], file["ep_offset"] = [FRAMES] * EPISODES, np.arange(EPISODES) * FRAMES
    speed = sum(1 / slowdown for slowdowns in SLOWDOWNS.values() for slowdown in slowdowns)
    options = {"seconds_per_frame": IDEAL_SECONDS * speed / (EPISODES * FRAMES)}
    job = {
        "source": {"path": str(folder / "episodes.h5")},
        "store": "s3://lab/latents",
        "datasets": {
            "set": {
                "encoder": "python",
                "factory": "benchmarks.common.plain_models:sleeping",
                "input": "uint8",
                "options": options,
            }
        },
        "deploy": {"pools": {pool: len(slowdowns) for pool, slowdowns in SLOWDOWNS.items()}},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return job


def timed_deployment(**parameters: object) -> float:
    """Seconds from creating the run to its final state."""
    from prefect.deployments import run_deployment

    run = run_deployment("encode/job", parameters=parameters, poll_interval=2)
    assert run.state.is_completed(), run.state.message
    return (run.end_time - run.created).total_seconds()


def shard_costs(job: dict, shards: int = 200) -> tuple[float, float]:
    """Seconds for each shard: a child's, beyond the same episodes in one shard, and the coordinator's."""
    from prefect import flow

    from latentmill.config.job import Request
    from latentmill.fleet.child import take_shards
    from latentmill.fleet.work_queue import Crew, WorkQueue
    from latentmill.pipeline.planning.jobs import load_job
    from latentmill.pipeline.planning.planner import make_plan
    from latentmill.pipeline.publishing.publish import publish
    from latentmill.pipeline.publishing.validate import validate
    from latentmill.tasks.encode_shard import run_encode_shard

    seconds = []
    for name, size in (("warm", shards), ("one", shards), ("many", 1)):
        loaded = load_job(job, {"datasets.set.options.seconds_per_frame": 0}, name)
        plan = make_plan(loaded, Request(limit_episodes=shards), name)
        queue = WorkQueue.post(
            plan, [plan.episodes[start : start + size] for start in range(0, shards, size)], 0, Crew()
        )
        with stopwatch() as child:
            flow(lambda own=queue.assignment("child"): take_shards(own, lambda: True, run_encode_shard))()  # noqa: B008
        with stopwatch() as parent:
            queue.refresh()
            queue.close()
            publish(validate(plan, name))
        seconds.append(np.array([child[0], parent[0]]))
    return tuple((seconds[2] - seconds[1]) / (shards - 1))


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--default-command", action="store_true", help="keep Prefect's own, slower start")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        folder = Path(scratch)
        services.isolate(folder)
        running.callback((s3 := services.SeaweedFS(folder)).stop)
        running.callback((server := services.PrefectServer(folder)).stop)
        os.environ |= server.environment | {"AWS_ENDPOINT_URL": s3.endpoint, "PYTHONPATH": str(ROOT)}
        os.environ["PREFECT_LOGGING_LEVEL"] = "WARNING"
        job = write_job(folder)
        subprocess.run(
            [sys.executable, "-m", "latentmill", "deploy", folder / "job.yaml"], check=True, capture_output=True
        )
        if not arguments.default_command:
            server.shorten_starts("latentmill", *SLOWDOWNS)  # here eight children start at once on the same few cores
        running.callback(server.start_worker("latentmill", "coordinator").stop)
        for pool, slowdowns in SLOWDOWNS.items():
            for index, slowdown in enumerate(slowdowns):
                running.callback(server.start_worker(pool, f"{pool}-{index}", SLOWDOWN=str(slowdown)).stop)

        whole = timed_deployment()
        print(f"The job took {whole:.0f} s, and {IDEAL_SECONDS} s is ideal.", flush=True)
        time.sleep(10)
        idle = statistics.median(timed_deployment() for _ in range(3))
        smallest = statistics.median(timed_deployment(force=True, episodes=["0"]) for _ in range(3))
        child, parent = shard_costs(job)
    print_table(
        ("Fixed cost", "Seconds"),
        ("A run with nothing to do", f"{idle:.1f}"),
        ("A run with one child and one episode", f"{smallest:.1f}"),
        ("A shard, for its child", f"{child:.3f}"),
        ("A shard, for the coordinator", f"{parent:.3f}"),
    )
    targets = Targets()
    targets.at_most("the job's time over the ideal", whole / IDEAL_SECONDS, 1.2)
    targets.finish()


if __name__ == "__main__":
    main()
