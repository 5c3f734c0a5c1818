"""Options that commands share, and printing. Results go to stdout and messages to stderr."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from latentmill.core.errors import JobError
from latentmill.core.messages import printable


def _remember(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.meta["json"] = value  # the whole call shares it, so errors are also printed as JSON


json_option = click.option(
    "--json", is_flag=True, is_eager=True, expose_value=False, callback=_remember, help="Print one JSON object."
)


def _place(key: str) -> tuple[str, ...]:
    """Split a dotted job key. The name of a dataset with `options` may itself hold dots."""
    parts = key.split(".")
    if parts[0] == "datasets" and "options" in parts[2:]:
        end = parts.index("options", 2)
        return "datasets", ".".join(parts[1:end]), *parts[end:]
    return tuple(parts)


def _override(setting: str) -> tuple[str, Any]:
    from latentmill.config import yaml_file

    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals):
        raise JobError(f"--set {setting} needs a key and a value, as in --set source.frame_stride=2.")
    if text.startswith("*"):  # a glob pattern, which YAML would read as an alias
        return key, text
    return key, yaml_file.parse(text, f"--set {key}", _place(key))[0]


job_option = click.option(
    "--job", metavar="JOB.yaml", help="Take the source and weights from this job, and allow its code to run."
)
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, parameter, settings: dict(map(_override, settings)),
    help="Override a job key, as in source.frame_stride=2.",
)


def say(lines: Iterable[str], err: bool = False) -> None:
    """Print lines with their control characters escaped."""
    for line in lines:
        click.echo(printable(line), err=err)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def print_json(result: Mapping[str, Any]) -> None:
    """Print the result if the command was given --json."""
    if wants_json():
        click.echo(json.dumps(result))
