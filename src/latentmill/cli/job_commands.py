"""The commands that work on a job or its source: run, estimate, inspect and deploy."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from latentmill.cli.output import json_option, print_json, say, set_option, table, wants_json
from latentmill.core.errors import BlockedError
from latentmill.core.messages import count, some
from latentmill.report.summary import dataset_summary, details, summary

if TYPE_CHECKING:
    from latentmill.pipeline.estimating.estimate import Estimate
    from latentmill.pipeline.inspection import Inspection

MOST_UNREADABLE_SHOWN = 3
_ALIGNMENTS = {"leaving": "action t is taken at frame t", "arriving": "action t led to frame t"}


@click.command()
@click.argument("job", metavar="JOB.yaml|SOURCE")
@click.option("--encoder", metavar="KIND", help="With no job file: the encoder, such as lewm or vit.")
@click.option("--weights", metavar="W", help="With no job file: a file, folder, bucket's URI or Hugging Face id.")
@click.option("--to", metavar="URI", help="With no job file: the dataset to publish, a folder or a bucket's URI.")
@click.option("--limit-episodes", type=click.IntRange(1), metavar="N", help="Look only at the first N episodes.")
@click.option("--episodes", metavar="ID,ID", help="Look only at these episodes.")
@click.option("--force", is_flag=True, help="Also encode episodes that have not changed.")
@click.option("--dry-run", is_flag=True, help="Say what would be encoded and why. Write nothing.")
@set_option
@click.option("--as", "as_name", metavar="NAME", help="Publish under another name.")
@click.option("--device", metavar="D,D", help="cpu, cuda:N, a list, or cuda for all. Default: the first GPU, if any.")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Default: sized for the hardware.")
@json_option
def run(job: str, episodes: str | None, **flags: Any) -> None:
    """Encode what is new or changed, and publish it."""
    from latentmill import api

    names = None if episodes is None else [name.strip() for name in episodes.split(",") if name.strip()]
    try:
        report = api.run(job, episodes=names, **flags)
    except BlockedError as error:
        for dataset in error.report.datasets.values() if error.report else ():
            say(details(dataset) if dataset.blocked else dataset_summary(dataset, dry_run=False), err=True)
        raise
    say(summary(report, flags["dry_run"]), err=True)
    print_json(report.to_dict())


@click.command()
@click.argument("job", metavar="JOB.yaml")
@set_option
@click.option("--device", metavar="D", help="cpu or cuda:N. Default: the first GPU, if any.")
@json_option
def estimate(job: str, overrides: dict[str, Any], device: str | None) -> None:
    """Estimate a job's episodes, frames, bytes and time from a sample."""
    from latentmill.pipeline.estimating import estimate as estimating
    from latentmill.pipeline.planning.jobs import load_job

    estimates = estimating.estimate(load_job(job, overrides), device)
    if wants_json():
        print_json({"datasets": {name: asdict(found) for name, found in estimates.items()}})
    else:
        say(line for name, found in estimates.items() for line in _estimate_lines(name, found))


def _estimate_lines(name: str, found: "Estimate") -> Iterator[str]:
    from tqdm import tqdm

    totals = count(found.episodes, "episode"), count(found.frames, "frame"), tqdm.format_sizeof(found.bytes, "B")
    yield f"{name}: about {', '.join(totals)}."
    duration = timedelta(seconds=round(found.seconds))
    yield f"  Encoding would take {duration} on {found.device}, judging by {count(found.sampled, 'episode')}."
    if found.payback_epochs:
        yield f"  It pays for itself after {found.payback_epochs:g} epochs that each encode one clip of every episode."
    yield from (f"  Warning: {warning}" for warning in found.warnings)


@click.command()
@click.argument("source")
@set_option
@json_option
def inspect(source: str, overrides: dict[str, object]) -> None:
    """Show what would be read from a source, what would not, and a job file to start from."""
    from latentmill.pipeline import inspection
    from latentmill.pipeline.planning.jobs import load_job, short_job

    found = inspection.inspect(load_job(short_job(source, "vit", None, "unused"), overrides).source)
    if wants_json():
        print_json(asdict(found))
    else:
        say(_inspection_lines(found))


def _inspection_lines(found: "Inspection") -> Iterator[str]:
    rows = [("format", found.format), ("episodes", f"{found.episodes:,}: {some(found.first_ids, 8)}")]
    if found.lengths:
        rows.append(("frames", "{min:,} to {max:,} in each, with a median of {median:,.0f}".format(**found.lengths)))
    rows.append(("alignment", f"assumed {found.alignment}: {_ALIGNMENTS[found.alignment]}"))
    rows += [("camera", f"{name}  {height} x {width}") for name, (height, width) in found.cameras.items()]
    rows += [("column", f"{name}  {kind}") for name, kind in found.columns.items()]
    rows += [("task", found.task)] if found.task else []
    yield from table([*rows, ("opened", count(found.sampled, "episode"))])
    if found.unreadable:
        yield from ("", f"{count(len(found.unreadable), 'episode')} would fail: {some(found.unreadable)}")
        yield from (f"  {name}: {why}" for name, why in list(found.unreadable.items())[:MOST_UNREADABLE_SHOWN])
    if found.unread:
        yield from ("", "Not read:", *(f"  {name}: {why}" for name, why in found.unread.items()))
    if found.doubts:
        yield from ("", "Warnings:", *(f"  {doubt}" for doubt in found.doubts))
    yield from ("", "A job file to start from:", "", *found.job.splitlines())


@click.command()
@click.argument("job", metavar="JOB.yaml")
@json_option
def deploy(job: str) -> None:
    """Create or update the job's work pools, deployments and schedule on the Prefect server."""
    from latentmill.flows import deploying

    result = deploying.deploy(job)
    say(table([(change, thing) for thing, change in result.changes.items()]), err=True)
    say((f"Warning: {warning}" for warning in result.warnings), err=True)
    if wants_json():
        print_json(asdict(result))
        return
    say(["", "Start these workers, with PREFECT_API_URL set. Number the GPUs of each machine from 0:"])
    say(f"  {command}" for command in result.workers)
    say(["", "To run it now:", f"  prefect deployment run {shlex.quote(result.deployment)}"])
