"""`latentmill estimate`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from latentmill.cli.output import json_option, say, set_option
from latentmill.core.messages import count

if TYPE_CHECKING:
    from latentmill.pipeline.estimating.estimate import Estimate


@click.command()
@click.argument("job", metavar="JOB.yaml")
@set_option
@click.option("--device", metavar="D", help="cpu or cuda:N. Default: the first GPU, if any.")
@json_option
def estimate(job: str, overrides: dict[str, Any], device: str | None, as_json: bool) -> None:
    """Estimate a job's episodes, frames, bytes and time from a sample."""
    from latentmill.pipeline.estimating import estimate as estimating
    from latentmill.pipeline.planning.jobs import load_job

    estimates = estimating.estimate(load_job(job, overrides), device)
    if as_json:
        click.echo(json.dumps({"datasets": {name: asdict(found) for name, found in estimates.items()}}))
    else:
        say(line for name, found in estimates.items() for line in _lines(name, found))


def _lines(name: str, found: "Estimate") -> Iterator[str]:
    from tqdm import tqdm

    totals = count(found.episodes, "episode"), count(found.frames, "frame"), tqdm.format_sizeof(found.bytes, "B")
    yield f"{name}: about {', '.join(totals)}."
    duration = timedelta(seconds=round(found.seconds))
    yield f"  Encoding would take {duration} on {found.device}, judging by {count(found.sampled, 'episode')}."
    yield from (f"  Warning: {warning}" for warning in found.warnings)
