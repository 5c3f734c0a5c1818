"""`latentmill run`."""

import json
from typing import Any

import click

from latentmill.cli.output import json_option, say, set_option
from latentmill.core.errors import BlockedError
from latentmill.report.summary import dataset_summary, details, summary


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
def run(job: str, episodes: str | None, as_json: bool, **flags: Any) -> None:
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
    if as_json:
        click.echo(json.dumps(report.to_dict()))
