"""A whole fleet on this machine, until Ctrl-C: `make fleet`.

A Prefect server, SeaweedFS, a coordinator and two pools with a worker each. Drawn episodes are encoded with
examples/my_encoder.py, and each new version starts examples/train.py. All of it listens on loopback.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import services
from latentmill.cli.drawing import draw_episodes
from latentmill.filesystems import storage_of

JOB = """\
source:
  path: s3://lab/episodes
store: s3://lab/latents
datasets:
  discs:
    encoder: python
    factory: my_encoder:load
    options: {width: 8}
deploy:
  schedule: "0 2 * * *"
  pools: {gpu-a: 1, gpu-b: 1}
  then: {discs: train/world-model}
"""
FILES, EPISODES, FRAMES = 4, 100, 24


def upload_episodes() -> None:
    """The last file is cut short, so that there is a failure to find in the UI."""
    files = {f"day_{day}": draw_episodes([FRAMES] * EPISODES, seed=day) for day in range(FILES)}
    for name, data in (files | {"interrupted": files["day_0"][:5000]}).items():
        storage_of("s3://").create(f"s3://lab/episodes/{name}.h5", data)


def deploy(folder: Path) -> str:
    """Return the id of a first run."""
    from prefect import get_client

    (folder / "discs.yaml").write_text(JOB)
    with get_client(sync_client=True) as client:
        training = {
            "flow_id": client.create_flow_from_name("train"),
            "name": "world-model",
            "entrypoint": "train.train",
        }
        client.create_deployment(**training)  # so that `deploy` finds it. Its pool comes with that
        subprocess.run(
            [sys.executable, "-m", "latentmill", "deploy", folder / "discs.yaml"], check=True, capture_output=True
        )
        client.create_deployment(**training, work_pool_name="latentmill", parameters={"folder": str(folder / "models")})
        return str(client.create_flow_run_from_deployment(client.read_deployment_by_name("encode/discs").id).id)


def main() -> None:
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="latentmill-") as scratch,
        ExitStack() as running,
    ):
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.default_int_handler)
        print("Starting. That takes about a minute.", flush=True)
        services.isolate(folder := Path(scratch))
        running.callback((s3 := services.SeaweedFS(folder)).stop)
        running.callback((server := services.PrefectServer(folder)).stop)
        examples = os.pathsep.join([str(Path(__file__).resolve().parents[1] / "examples"), os.getenv("PYTHONPATH", "")])
        os.environ |= server.environment | {"AWS_ENDPOINT_URL": s3.endpoint, "PYTHONPATH": examples.rstrip(os.pathsep)}
        upload_episodes()
        run = deploy(folder)
        share = str(max(1, (os.cpu_count() or 1) // 2))
        for pool in ("latentmill", "gpu-a", "gpu-b"):
            limit = None if pool == "latentmill" else 1
            running.callback(server.start_worker(pool, pool, limit, OMP_NUM_THREADS=share).stop)
        names = (
            "PREFECT_API_URL",
            "AWS_ENDPOINT_URL",
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_DEFAULT_REGION",
        )
        ui = f"{server.ui}/v2"  # a link without this prefix opens the old UI, which Prefect 3.10 removes
        print(f"\nThe UI is at {ui}/, and the first run at {ui}/runs/flow-run/{run}")
        print(f"Logs and models are in {folder}. In another shell, with .venv active:\n")
        print("  export " + " ".join(f"{name}={os.environ[name]}" for name in names))
        print("  latentmill show s3://lab/latents/discs")
        print("  prefect deployment run encode/discs -p force=true -p 'episodes=[\"day_0/3\"]'")
        print("\nCtrl-C stops everything.", flush=True)
        signal.pause()
    print("Stopped.")


if __name__ == "__main__":
    main()
