"""The command's entry point, and how errors reach the user."""

import atexit
import gc as collector
import signal
import sys
from typing import Any

import click

from latentmill.cli.audit import audit
from latentmill.cli.compare import compare
from latentmill.cli.dataset_commands import export, report, show, verify
from latentmill.cli.demo import demo
from latentmill.cli.history_commands import compact, diff, gc, show_log, tag
from latentmill.cli.job_commands import deploy, estimate, inspect, run
from latentmill.cli.output import print_json, say
from latentmill.core import RELEASE
from latentmill.core.errors import Error
from latentmill.core.machine import exit_now


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that finished work is saved just as it is on Ctrl-C."""


class CommandGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        outcome = None
        try:
            return super().invoke(context)
        except Error as error:
            message, status, outcome = str(error), error.exit_status, getattr(error, "report", None)
            say([f"Error: {message}"], err=True)
        except KeyboardInterrupt as stop:
            saved = "Finished episodes are saved" if context.invoked_subcommand == "run" else "Nothing is lost"
            message = f"Stopped. {saved}: run the same command again to continue."
            status = 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
            say([message], err=True)
        print_json((outcome.to_dict() if outcome else {}) | {"error": message})
        sys.exit(status)


@click.group(
    cls=CommandGroup,
    commands=[
        *(run, estimate, inspect, deploy, demo),
        *(show, report, export, verify, compare),
        *(show_log, diff, tag, gc, compact),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(RELEASE, prog_name="latentmill")
def cli() -> None:
    """Encode video episodes once with a frozen encoder, and publish validated latent datasets."""


cli.add_command(audit)


def main() -> None:
    def terminate(*_: object) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)
    atexit.register(collector.freeze)  # skips Python's final garbage collection, which takes a second
    try:
        cli(prog_name="latentmill")
    except SystemExit as ending:
        if ending.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            exit_now(int(ending.code))
        raise
