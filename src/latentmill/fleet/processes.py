"""Worker pools on this machine, with no server: one process for each device."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from latentmill.core.errors import Error, JobError, describe
from latentmill.core.machine import cores, exit_now
from latentmill.fleet.pools import Status
from latentmill.fleet.startup import import_worker_modules
from latentmill.fleet.work_queue import Assignment

_SAVING_SECONDS = 30


class Processes:
    poll_seconds = 0.2

    def __init__(self, devices: list[str], batch_size: int | None) -> None:
        self.slots: Mapping[str, int] = Counter(devices)
        self._batch_size = batch_size
        self._scratch = tempfile.TemporaryDirectory(prefix="latentmill-")
        self._children: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}
        self._stopped_at: dict[str, float] = {}
        share = str(max(1, cores() // len(devices)))
        self._environment = os.environ | {"OMP_NUM_THREADS": share, "PYTHONPATH": os.pathsep.join(sys.path)}

    def start(self, pool: str, assignment: Assignment) -> None:
        # Not multiprocessing, which would run the caller's script again.
        error_file = Path(self._scratch.name, str(len(self._children)))
        device, visible = _own_gpu(pool)
        environment = self._environment | {"CUDA_VISIBLE_DEVICES": visible}
        arguments = [assignment.model_dump_json(), device, self._batch_size or 0, os.getpid(), error_file]
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        # In a session of its own, so that Ctrl-C reaches it once, through us. Our stdout is for --json alone.
        process = subprocess.Popen(command, env=environment, stdout=2, start_new_session=True)
        self._children[assignment.child] = process, error_file

    def poll(self, children: Collection[str]) -> dict[str, Status]:
        return {child: _status(*self._children[child]) for child in children}

    def stop(self, child: str, reason: str) -> None:
        process = self._children[child][0]
        if child not in self._stopped_at:
            self._stopped_at[child] = time.monotonic()
            process.terminate()
        elif time.monotonic() - self._stopped_at[child] > _SAVING_SECONDS:
            process.kill()

    def unserved(self) -> Collection[str]:
        return ()

    def close(self) -> None:
        for process, _ in self._children.values():
            try:
                process.wait(_SAVING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        self._scratch.cleanup()


def _own_gpu(device: str) -> tuple[str, str]:
    """The device as its child names it, and the child's CUDA_VISIBLE_DEVICES.

    A child that saw every GPU would take memory on the first whenever a library called `.cuda()`.
    """
    if device == "cpu":
        return device, ""
    index, listed = device.removeprefix("cuda:"), os.environ.get("CUDA_VISIBLE_DEVICES")
    return "cuda:0", listed.split(",")[int(index)].strip() if listed else index


def _status(process: subprocess.Popen[bytes], error_file: Path) -> Status:
    if (code := process.poll()) is None:
        return Status("running")
    if error_file.exists():
        return Status("refused" if code == JobError.exit_status else "failed", error_file.read_text())
    if code:
        return Status("killed", (code < 0 and signal.strsignal(-code)) or f"exit status {code}")
    return Status("finished")


def _child(assignment: str, device: str, batch_size: str, parent: str, error_file: str) -> int:
    try:
        import_worker_modules()
        from latentmill.fleet.child import take_shards

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # which saves the finished episodes
        parsed = Assignment.model_validate_json(assignment)
        take_shards(parsed, lambda: os.getppid() == int(parent), device=device, batch_size=int(batch_size) or None)
    except (Exception, KeyboardInterrupt) as error:
        Path(error_file).write_text(str(error) if isinstance(error, Error) else describe(error))
        return getattr(error, "exit_status", 1)
    return 0


if __name__ == "__main__":
    if status := _child(*sys.argv[1:]):
        exit_now(status)
