"""Choosing which of a run's processes a test gets."""

from contextlib import closing, contextmanager
from unittest import mock


def unsupervised():
    """Encode in the test's own process."""

    def encode_here(plan, observe, encode=None, device=None, batch_size=None):
        from latentmill.fleet.working import worker_for

        with closing(worker_for(plan, device, batch_size)) as worker:
            worker.encode(plan.episodes)
        return []

    return mock.patch("latentmill.fleet.supervisor.supervise", encode_here)


@contextmanager
def with_decoders(count=2):
    """Start decode processes, however small the job."""
    with (
        mock.patch("latentmill.pipeline.worker.worker.are_worth_starting", lambda readings: True),
        mock.patch("latentmill.pipeline.worker.decoders.cores", lambda: count),
    ):
        yield
