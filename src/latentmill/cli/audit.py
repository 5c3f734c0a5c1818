"""The audit command."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from latentmill.cli.output import json_option, print_json, say
from latentmill.core.errors import JobError
from latentmill.core.messages import count
from latentmill.core.uris import absolute


@click.command()
@click.argument("uri")
@click.option("--out", required=True, metavar="F.csv", type=click.Path(dir_okay=False), help="The table to write.")
@click.option(
    "--idle-field",
    "fields",
    multiple=True,
    metavar="NAME",
    help="A column that stands still when the robot is idle. By default all actions and the state.",
)
@click.option(
    "--idle-change",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="A row is idle if each channel changes by under X. By default each channel has a limit of its own.",
)
@click.option("--idle-rows", type=click.IntRange(1), default=7, metavar="N", help="The shortest pause. 7 by default.")
@click.option("--min-active", type=click.IntRange(1), default=2, metavar="N", help="Drop ranges of under N rows.")
@click.option("--cut-end", type=click.IntRange(0), default=0, metavar="N", help="Cut the last N rows of each range.")
@json_option
def audit(
    uri: str,
    out: str,
    fields: tuple[str, ...],
    idle_change: float | None,
    idle_rows: int,
    min_active: int,
    cut_end: int,
) -> None:
    """Find idle frames, near-duplicates, odd episodes and shifted actions. Nothing is encoded."""
    from latentmill.checking.audit import audit as auditing
    from latentmill.checking.audit.audit_csv import check_target, findings, summary, write_csv
    from latentmill.checking.audit.idle import IdleRule
    from latentmill.store.version import Version

    version, path = Version.named(uri), Path(absolute(out))
    with _writing(out):  # so that a wrong --out does not show only after the whole dataset is read
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        check_target(path)
    result = auditing.audit(version, IdleRule(fields, idle_change, idle_rows, min_active, cut_end), progress=True)
    with _writing(out), click.open_file(str(path), "w", "utf-8-sig", atomic=True) as file:
        write_csv(result, file)
    found = findings(result)
    heading = f"Audited {count(found['episodes'], 'episode')} of {version.uri}, and wrote {out}."
    failed = len(version.manifest.failures)
    absent = [f"Not in this version, and not checked: {count(failed, 'failed episode')}."] * bool(failed)
    tables = dict.fromkeys([*version.manifest.source_settings.get("annotations", ()), str(path)])
    named = [_as_in_job(table, version.manifest.job_folder) for table in tables]
    say([heading, *absent, "", *summary(found, named)], err=True)
    print_json({"uri": version.uri, "out": out} | found)


@contextmanager
def _writing(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None


def _as_in_job(uri: str, job_folder: str) -> str:
    """The path as a YAML value. A job's paths are relative to its file."""
    text = uri.removeprefix(job_folder.rstrip("/") + "/")
    return text if re.fullmatch(r"[\w./-]+", text) else json.dumps(text, ensure_ascii=False)
