"""`latentmill inspect`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from latentmill.cli.output import json_option, say, set_option, table
from latentmill.core.messages import count, some

if TYPE_CHECKING:
    from latentmill.pipeline.inspection import Inspection

MOST_UNREADABLE_SHOWN = 3
_ALIGNMENTS = {"leaving": "action t is taken at frame t", "arriving": "action t led to frame t"}


@click.command()
@click.argument("source")
@set_option
@json_option
def inspect(source: str, overrides: dict[str, object], as_json: bool) -> None:
    """Show what would be read from a source, what would not, and a job file to start from."""
    from latentmill.pipeline import inspection
    from latentmill.pipeline.planning.jobs import load_job, short_job

    found = inspection.inspect(load_job(short_job(source, "vit", None, "unused"), overrides).source)
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        say(_lines(found))


def _lines(found: "Inspection") -> Iterator[str]:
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
