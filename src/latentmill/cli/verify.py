"""`latentmill verify`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from latentmill.cli.output import job_option, json_option, say
from latentmill.core.messages import count

if TYPE_CHECKING:
    from latentmill.checking.parity import Parity
    from latentmill.checking.verify import Verdict


@click.command()
@click.argument("uri")
@click.option("--parity", "episodes", type=click.IntRange(1), metavar="N", help="Also encode N episodes and compare.")
@job_option
@json_option
def verify(uri: str, episodes: int | None, job: str | None, as_json: bool) -> None:
    """Check every checksum and schema. The next run of the job repairs any damage found."""
    from latentmill.checking import verify as verification
    from latentmill.store.version import Version

    verdict, parity = verification.verify(uri), None
    is_whole = not (verdict.damaged or verdict.problem)
    say(
        [f"{verdict.uri} is whole: {count(verdict.episodes, 'episode')} checked."] if is_whole else _damage(verdict),
        err=True,
    )
    if episodes and is_whole:
        from latentmill.checking.parity import check_parity

        parity = check_parity(Version.named(verdict.uri), episodes, job)
        say(_parity(parity), err=True)
    if as_json:
        click.echo(json.dumps(asdict(verdict) | {"parity": parity and asdict(parity)}))
    if not is_whole or (parity and parity.problems):
        sys.exit(1)


def _damage(verdict: "Verdict") -> Iterator[str]:
    yield from (f"Episode {episode}: {problem}." for episode, problem in verdict.damaged.items())
    finding = verdict.problem or f"{len(verdict.damaged):,} of {count(verdict.episodes, 'episode')} are affected."
    remedy = "Run its job to publish a whole version."
    if not verdict.logged:
        remedy = "The damage could not be logged. Run `verify` with write access to the dataset, and then run its job."
    yield f"{verdict.uri} is damaged. {finding} {remedy}"


def _parity(parity: "Parity") -> Iterator[str]:
    yield from parity.problems
    if parity.errors:
        yield (
            f"Parity {'fails' if parity.problems else 'holds'}: in {count(len(parity.errors), 'episode')} encoded "
            f"again, the largest error is {max(parity.errors.values()):.2%}, and {parity.tolerance:.0%} is allowed."
        )
