"""The commands that read a published dataset: show, export, report and verify."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from latentmill.cli.output import job_option, json_option, print_json, say, table, wants_json
from latentmill.core.errors import JobError
from latentmill.core.messages import count, some
from latentmill.exports import LAYOUTS

if TYPE_CHECKING:
    from latentmill.checking.parity import Parity
    from latentmill.checking.verify import Verdict
    from latentmill.store.version import Version


@click.command()
@click.argument("uri")
@json_option
def show(uri: str) -> None:
    """Show a version's recipe, transforms, fields, statistics and failed episodes."""
    from latentmill.cache.description import used_transforms
    from latentmill.store.version import Version

    version = Version.named(uri)
    if wants_json():
        shown = version.manifest.model_dump_json(exclude={"table", "stamps", "receipts"})
        keys, notes = used_transforms(version.manifest)
        print_json({"uri": version.uri} | json.loads(shown) | keys | {"notes": notes})
    else:
        say(describe_version(version))


@click.command()
@click.argument("uri")
@click.argument("folder", metavar="DIR")
@click.option("--layout", type=click.Choice(list(LAYOUTS)), required=True, help="The file layout to write.")
@click.option("--suffix", default="", metavar="S", help="Add S to each file's name, as in mu_S.npy.")
@click.option("--force", is_flag=True, help="Replace files that exist.")
def export(uri: str, folder: str, layout: str, suffix: str, force: bool) -> None:
    """Write a version in the layout that existing training code reads."""
    from latentmill import exports

    paths = exports.export(uri, folder, layout, suffix, force)
    say([f"Wrote {count(len(paths), 'file')}: {some(map(str, paths), 5)}."], err=True)


@click.command()
@click.argument("uri")
@click.option(
    "--out",
    default="report.html",
    metavar="F.html",
    type=click.Path(dir_okay=False),
    help="The page to write. report.html by default.",
)
@click.option("--episodes", multiple=True, metavar="A,B", help="Play these, in place of the oddest and typical ones.")
@job_option
@json_option
def report(uri: str, out: str, episodes: tuple[str, ...], job: str | None) -> None:
    """Write an HTML page for checking a version: warnings, a table of all episodes, and a player."""
    from latentmill.report.page import make_report
    from latentmill.store.version import Version

    made = make_report(Version.named(uri), job, episodes)
    try:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_text(made.html, "utf-8")
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    checks = (f"{check.name}: {check.result}" for check in made.checks if check.result not in made.warnings)
    lines = (line for check in checks for line in check.replace("\n", "\n  ").split("\n"))
    say([*(f"Warning: {warning}" for warning in made.warnings), *lines, f"Wrote {out}."], err=True)
    shown = {"warnings": made.warnings, "checks": list(map(asdict, made.checks)), "alignment": asdict(made.alignment)}
    print_json({"out": out} | shown)


def describe_version(version: "Version") -> Iterator[str]:
    from latentmill.cache.description import facts, field_table, unread_parts, used_transforms
    from latentmill.cache.pixel_lists import yaml_lines

    manifest = version.manifest
    yield f"{version.uri}: {count(manifest.episodes, 'episode')}, {count(manifest.frames, 'frame')}"
    keys, notes = used_transforms(manifest)
    yield from (*table(facts(manifest)), "", *yaml_lines(keys), *notes, "", *table(field_table(version)))
    if unread := unread_parts(version):
        yield from ("", "Not stored:", *(f"  {note}" for note in unread))
    if manifest.failures:
        yield from ("", f"{count(len(manifest.failures), 'episode')} failed:")
        yield from (f"  {failed['episode']} ({failed['stage']}): {failed['reason']}" for failed in manifest.failures)


@click.command()
@click.argument("uri")
@click.option("--parity", "episodes", type=click.IntRange(1), metavar="N", help="Also encode N episodes and compare.")
@job_option
@json_option
def verify(uri: str, episodes: int | None, job: str | None) -> None:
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
    print_json(asdict(verdict) | {"parity": parity and asdict(parity)})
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
