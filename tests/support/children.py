"""Runs in processes of their own, which start at once because they are forked from one that has the imports."""

import multiprocessing
import os

from latentmill.pipeline.worker import writer
from support.calls import run

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "support.children",
        "latentmill.api",
        "latentmill.pipeline.worker.worker",
        "latentmill.encoders.runtime.runner",
        "latentmill.filesystems.azure",
        "latentmill.filesystems.gcs",
        "latentmill.filesystems.s3",
    ]
)


def start_run(job, **flags):
    """Returns once the run begins."""
    ready, signal = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_run, args=(job, flags, dict(os.environ), signal))
    process.start()
    signal.close()
    ready.recv()
    return process


def _run(job, flags, environment, signal):
    os.environ.update(environment)
    writer.SHARD_EPISODES = 2
    signal.send(None)
    run(job, **flags)
