"""`latentmill run`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from latentmill.cli.output import json_option, say
from latentmill.core.errors import BlockedError, JobError
from latentmill.core.text import count, some

if TYPE_CHECKING:
    from latentmill.core.report import DatasetReport, RunReport

MOST_FAILURES_SHOWN = 10


@click.command()
@click.argument("job", metavar="JOB.yaml|SOURCE")
@click.option("--encoder", metavar="KIND", help="With no job file: the encoder, such as lewm or vit.")
@click.option("--weights", metavar="W", help="With no job file: a file, folder, s3:// URI or Hugging Face id.")
@click.option("--to", metavar="URI", help="With no job file: the dataset to publish, a folder or s3:// URI.")
@click.option("--limit-episodes", type=click.IntRange(1), metavar="N", help="Look only at the source's first N.")
@click.option("--episodes", metavar="ID,ID", help="Look only at these episodes.")
@click.option("--force", is_flag=True, help="Encode again even what has not changed.")
@click.option("--dry-run", is_flag=True, help="Say what would be encoded and why. Write nothing.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a dotted job key.")
@click.option("--as", "as_name", metavar="NAME", help="Publish under another name.")
@click.option("--device", metavar="DEVICE", help="cpu or cuda:N. Default: the first GPU, if there is one.")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Default: sized for the hardware.")
@json_option
def run(job: str, episodes: str | None, settings: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Encode what is new or changed, and publish it."""
    from latentmill import api

    names = None if episodes is None else [name.strip() for name in episodes.split(",") if name.strip()]
    try:
        report = api.run(job, episodes=names, overrides=dict(map(_override, settings)), **flags)
    except BlockedError as error:
        for dataset in error.report.datasets.values() if error.report else ():
            say(_details(dataset) if dataset.blocked else _dataset_summary(dataset, dry_run=False), err=True)
        raise
    say(summary(report, flags["dry_run"]), err=True)
    if as_json:
        click.echo(json.dumps(report.to_dict()))


def summary(report: "RunReport", dry_run: bool = False) -> Iterator[str]:
    for dataset in report.datasets.values():
        yield from _dataset_summary(dataset, dry_run)
    frames = sum(dataset.frames for dataset in report.datasets.values())
    work = f": {count(frames, 'frame')} encoded, {frames / report.seconds:,.0f} frames/s in all" if frames else ""
    yield f"Took {report.seconds:,.1f} s{work}."


def _dataset_summary(dataset: "DatasetReport", dry_run: bool) -> Iterator[str]:
    counts = {"encoded": dataset.encoded, "reused": dataset.reused, "removed": dataset.removed}
    totals = ", ".join(f"{number:,} {name}" for name, number in (counts | {"failed": len(dataset.failed)}).items())
    if dry_run:
        yield f"Dry run for {dataset.uri}: " + ("a run would take up" if dataset.planned else "nothing to do")
        yield from _grouped(dataset.planned, "")
    else:
        yield f"Published {dataset.uri}: {totals}." if dataset.published else f"{dataset.uri} is up to date: {totals}."
    yield from _details(dataset)


def _details(dataset: "DatasetReport") -> Iterator[str]:
    for failure in dataset.failed[:MOST_FAILURES_SHOWN]:
        yield f"  Episode {failure['episode']} failed to {failure['stage']}: {failure['reason']}"
    if (rest := len(dataset.failed) - MOST_FAILURES_SHOWN) > 0:
        yield f"  And {rest:,} more failed. --json lists all."
    yield from _grouped(dataset.deferred, "left for the next run, ")
    yield from (f"  Warning: {warning}" for warning in dataset.warnings)


def _grouped(reasons: Mapping[str, str], verdict: str) -> Iterator[str]:
    episodes = defaultdict(list)
    for episode, reason in reasons.items():
        episodes[reason].append(episode)
    return (f"  {count(len(ids), 'episode')} ({verdict}{reason}): {some(ids)}" for reason, ids in episodes.items())


def _override(setting: str) -> tuple[str, Any]:
    from latentmill.core import yamltext

    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals):
        raise JobError(f"--set {setting} needs a key and a value, as in --set source.frame_stride=2.")
    if text.startswith("*"):  # a pattern, which YAML would take for an alias
        return key, text
    return key, yamltext.parse(text, f"--set {key}", tuple(key.split(".")))[0]
