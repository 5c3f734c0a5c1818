"""Printing. Results go to stdout and messages to stderr, and names from the data stay plain text in both."""

from collections.abc import Iterable, Sequence

import click

from latentmill.core.text import printable


def _remember(context: click.Context, _: click.Parameter, value: bool) -> bool:
    context.meta["json"] = value  # so that an error, too, is printed as an object
    return value


json_option = click.option("--json", "as_json", is_flag=True, callback=_remember, help="Print one JSON object.")


def say(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
