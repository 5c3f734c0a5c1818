"""A Slurm cluster of one node, with pretended cores and GPUs, for `make test-slurm`. Its files stay in one folder."""

import os
import secrets
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

from services import Service

# WaitTime and KillOnBadExit are as strict as a site may set them: one task's end would end all the others.
CONFIGURATION = """\
ClusterName=latentmill
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
WaitTime=1
KillOnBadExit=1
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=131072 Gres=gpu:{gpus}
PartitionName=gpu Nodes=node Default=YES
"""
GPUS = 4


class Slurm:
    def __init__(self, folder: Path) -> None:
        # srun cannot be told which address to listen on.
        if {name for name, interface in psutil.net_if_stats().items() if interface.isup} != {"lo"}:
            raise RuntimeError("Slurm must run in a network namespace that has only loopback. Use `make test-slurm`.")
        self.folder, self.environment = folder, {"SLURM_CONF": str(folder / "slurm.conf")}
        self._configure()
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = ["munged", "--foreground", "--force", *(f"--{key}={folder}/munge.{end}" for key, end in files.items())]
        with ExitStack() as running:
            running.callback((daemon := Service(munge, folder / "munged.log")).stop)
            daemon.wait_until((folder / "munge.socket").exists)
            for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
                running.callback((daemon := Service(command, folder / f"{command[0]}.log", self.environment)).stop)
            daemon.wait_until(lambda: self.call("sinfo", "--noheader", "--format=%t") == "idle")
            self.stop = running.pop_all().close

    def call(self, *command: str | Path, **environment: str) -> str:
        environment = os.environ | self.environment | environment
        return subprocess.check_output(command, env=environment, cwd=self.folder, text=True).strip()

    def _configure(self) -> None:
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        for name in ("state", "spool"):
            (folder / name).mkdir()
        for gpu in range(GPUS):
            (folder / f"gpu{gpu}").symlink_to(os.devnull)  # Slurm wants a device file
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, gpus=GPUS))
