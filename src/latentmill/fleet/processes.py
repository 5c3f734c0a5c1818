"""A crew on this machine: one process for each device, with no server."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from latentmill.core.errors import Error, JobError, describe
from latentmill.core.machine import cores
from latentmill.fleet.pools import Status
from latentmill.fleet.startup import import_for_good
from latentmill.fleet.work_queue import Assignment

_SAVING_SECONDS = 30


class Processes:
    poll_seconds = 0.2

    def __init__(self, devices: list[str], batch_size: int | None) -> None:
        self.slots: Mapping[str, int] = Counter(devices)
        self._batch_size = batch_size
        self._scratch = tempfile.TemporaryDirectory(prefix="latentmill-")
        self._children: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}
        share = str(max(1, cores() // len(devices)))
        self._environment = os.environ | {"OMP_NUM_THREADS": share, "PYTHONPATH": os.pathsep.join(sys.path)}

    def start(self, pool: str, ticket: Assignment) -> None:
        # Not multiprocessing, which would run the caller's script again.
        last_words = Path(self._scratch.name, str(len(self._children)))
        arguments = [ticket.model_dump_json(), pool, self._batch_size or 0, os.getpid(), last_words]
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        # In a session of its own, so that Ctrl-C reaches it once, through us. Our stdout is for --json alone.
        process = subprocess.Popen(command, env=self._environment, stdout=2, start_new_session=True)
        self._children[ticket.child] = process, last_words

    def poll(self, children: Collection[str]) -> dict[str, Status]:
        return {child: _status(*self._children[child]) for child in children}

    def stop(self, child: str) -> None:
        self._children[child][0].terminate()

    def unserved(self) -> Collection[str]:
        return ()

    def close(self) -> None:
        for process, _ in self._children.values():
            try:
                process.wait(_SAVING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        self._scratch.cleanup()


def _status(process: subprocess.Popen[bytes], last_words: Path) -> Status:
    if (code := process.poll()) is None:
        return Status("running")
    if last_words.exists():
        return Status("refused" if code == JobError.exit_status else "failed", last_words.read_text())
    if code:
        return Status("killed", (code < 0 and signal.strsignal(-code)) or f"exit status {code}")
    return Status("finished")


def _child(ticket: str, device: str, batch_size: str, parent: str, last_words: str) -> int:
    try:
        import_for_good()
        from latentmill.fleet.child import take_shards

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # which saves the finished episodes
        told = Assignment.model_validate_json(ticket)
        take_shards(told, lambda: os.getppid() == int(parent), device=device, batch_size=int(batch_size) or None)
    except (Exception, KeyboardInterrupt) as error:
        Path(last_words).write_text(str(error) if isinstance(error, Error) else describe(error))
        return getattr(error, "exit_status", 1)
    return 0


if __name__ == "__main__":
    sys.exit(_child(*sys.argv[1:]))
