"""Run a command beside a temporary PostgreSQL server on loopback, for `make test-postgresql`.

Usage: postgresql.py FOLDER_OF_POSTGRESQL'S_PROGRAMS COMMAND...
The command gets the database's URL in LATENTMILL_TEST_DATABASE, and fails if it leaves the database unused.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from services import Service, free_ports

USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root


class PostgreSQL(Service):
    def __init__(self, programs: Path, folder: Path) -> None:
        [port], password = free_ports(1), secrets.token_hex()
        self._programs, self._address = programs, f"prefect:{password}@127.0.0.1:{port}/postgres"
        self.url = f"postgresql+asyncpg://{self._address}"
        (folder / "password").write_text(password)
        if USER:
            shutil.chown(folder, USER)
        access = ["--username=prefect", "--auth=scram-sha-256", "--pwfile=password"]
        initialise = [programs / "initdb", "--pgdata=data", "--encoding=UTF8", "--no-sync", *access]
        subprocess.run(initialise, cwd=folder, user=USER, check=True, stdout=subprocess.DEVNULL)
        command = [str(programs / "postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        super().__init__(command, folder / "postgres.log", user=USER)
        self.wait_until(lambda: self.query("select 1"))

    def query(self, sql: str) -> str:
        """Empty if it fails."""
        command = [self._programs / "psql", "-XtAc", sql, f"postgresql://{self._address}"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def stop(self) -> None:
        """SIGKILL would leave its shared memory behind."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


def main(programs: str, *command: str) -> int | str:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="latentmill-") as scratch:
        server = PostgreSQL(Path(programs).resolve(), Path(scratch))
        try:
            status = subprocess.call(command, env=os.environ | {"LATENTMILL_TEST_DATABASE": server.url})
            if not (runs := server.query("select count(*) from flow_run")):
                return "No Prefect server used the database."
            print(f"PostgreSQL {server.query('show server_version')} holds {runs} flow runs.")
            return status
        finally:
            server.stop()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
