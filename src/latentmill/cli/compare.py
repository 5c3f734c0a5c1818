"""The command that compares a dataset with the script that it is to replace."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from latentmill.cli.output import job_option, json_option, print_json, say, table, wants_json
from latentmill.core.messages import some

if TYPE_CHECKING:
    from latentmill.checking.compare.comparison import Comparison


@click.command()
@click.argument("uri")
@click.option("--against", required=True, metavar="WHAT", help="Files such as 'old/{id}.npy', or script.py:function.")
@click.option("--episodes", default="", metavar="A,B", help="Compare these episodes, in place of three.")
@job_option
@json_option
def compare(uri: str, against: str, episodes: str, job: str | None) -> None:
    """Check that a dataset equals what your script gives. If not, print the job keys that match."""
    from latentmill.cache.pixel_lists import yaml_lines
    from latentmill.checking.compare import comparison
    from latentmill.store.version import Version

    named = list(dict.fromkeys(name.strip() for name in episodes.split(",") if name.strip()))
    result = comparison.compare(Version.named(uri), against, named, job, lambda own: say(_verdict(own), err=True))
    if result.stage:
        say([f"The first stage that differs is `{result.stage}`.", *result.findings], err=True)
    if keys := result.suggestion or result.closest:
        if "transforms" in keys:
            say(["`transforms` takes the place of any short keys, such as `resize` and `fit`."], err=True)
        say(yaml_lines(keys), err=wants_json())
    print_json(asdict(result))
    if not result.equal:
        sys.exit(1)


def _verdict(result: "Comparison") -> Iterator[str]:
    where = f"episode{'s' * (len(result.episodes) > 1)} {some(result.episodes)}"
    yield f"{result.uri} {'equals' if result.equal else 'differs from'} theirs, in {where}."
    yield from table([("", key, f"{found}.") for key, found in result.stages.items()])
    if result.ignored:
        yield f"Not compared, since the dataset has no such field: {some(result.ignored)}."
