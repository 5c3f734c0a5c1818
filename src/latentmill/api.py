"""The functions that `latentmill` exports."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from latentmill.config.job import Request
from latentmill.config.job_file import JobLike
from latentmill.core.errors import JobError
from latentmill.core.report import RunReport
from latentmill.pipeline.planning.jobs import load_job, short_job
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.run import Stages, run_job


def run(
    job: JobLike,
    *,
    encoder: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    to: str | os.PathLike[str] | None = None,
    limit_episodes: int | None = None,
    episodes: Sequence[str] | None = None,
    force: bool = False,
    dry_run: bool = False,
    overrides: Mapping[str, Any] | None = None,
    as_name: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> RunReport:
    """Encode what is new or changed, and publish it.

    `job` is a job file or a dict like one; with `encoder` and `to`, it is the source. The other arguments are the
    flags of `latentmill run`, with `overrides` for `--set` and `as_name` for `--as`. The progress bar shows on a
    terminal unless `progress` says otherwise. A run that cannot publish raises `latentmill.Error`.
    """
    if any(value is not None for value in (encoder, weights, to)):
        job = short_job(job, encoder, weights, to)
    if batch_size is not None and batch_size < 1:
        raise JobError(f"The batch size cannot be {batch_size}. Give 1 or more, or leave it out.")
    request = Request.checked(force=force, episodes=episodes, limit_episodes=limit_episodes)
    encode = partial(_encode_here, device=device, batch_size=batch_size, progress=progress)
    return run_job(load_job(job, overrides, as_name), request, Stages(encode), dry_run)


def _encode_here(plan: Plan, device: str | None, batch_size: int | None, progress: bool | None) -> list[str]:
    from latentmill.fleet.dispatch import dispatch
    from latentmill.fleet.processes import Processes
    from latentmill.fleet.progress import Bar
    from latentmill.fleet.supervisor import supervise

    devices = []
    if device is not None:
        from latentmill.encoders.runtime.devices import devices_named

        devices = devices_named(device)
    with closing(Bar(len(plan.episodes), show=False if plan.texts else progress)) as bar:
        if len(devices) > 1 and not plan.texts:
            with closing(Processes(devices, batch_size)) as pools:
                return dispatch(plan, pools, bar.show)
        return supervise(plan, bar.show, device=devices[0] if devices else None, batch_size=batch_size)
