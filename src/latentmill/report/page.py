"""Build the report: one self-contained HTML page."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from latentmill.cache.description import facts, field_table
from latentmill.checking.alignment.check import AlignmentCheck, check_alignment
from latentmill.checking.origin import NAME, job_of
from latentmill.checking.sample import sample_of
from latentmill.core.messages import count, some
from latentmill.report import charts
from latentmill.report.changes import changes_of
from latentmill.report.neighbours import neighbours
from latentmill.report.pictures import Pictures
from latentmill.report.player import players
from latentmill.store.records import Manifest
from latentmill.store.version import Version
from latentmill.validation.warnings import warnings_of

MAX_FAILURES = 500


@dataclass(frozen=True)
class Report:
    html: str
    warnings: list[str]
    alignment: AlignmentCheck


def make_report(version: Version, job_file: str | None) -> Report:
    manifest, sample, job = version.manifest, sample_of(version), job_of(version, job_file)
    with closing(Pictures(version, job)) as pictures:
        shown, player_notes = players(manifest, sample, pictures, job.datasets[NAME].weights)
        nearest = list(neighbours(manifest, sample, pictures))
        alignment = check_alignment(sample, manifest.alignment, pictures.motion)
    warnings = [
        *_failures(version),
        *warnings_of(version.table, manifest),
        *pictures.warnings,
        *[alignment.verdict] * bool(alignment.best),
    ]
    script = files("latentmill.report").joinpath("templates/player.js").read_text("utf-8")
    html = (
        _environment(manifest, version.stamps)
        .get_template("page.html")
        .render(
            uri=version.uri,
            manifest=manifest,
            sampled=len(sample),
            facts=facts(manifest),
            fields=field_table(version),
            warnings=warnings,
            is_exact=pictures.is_exact,
            notes=[*pictures.notes, *player_notes],
            players=shown,
            neighbours=nearest,
            alignment=alignment,
            latent_charts=list(charts.latent_charts(manifest, sample)),
            action_charts=charts.action_charts(manifest, sample),
            lengths=charts.histogram("frames in an episode", version.table["length"].to_numpy()),
            max_failures=MAX_FAILURES,
            changes=changes_of(version),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
    return Report(html, warnings, alignment)


def _failures(version: Version) -> Iterator[str]:
    if failed := [failure["episode"] for failure in version.manifest.failures]:
        total = len(failed) + len(version.table["episode"].unique())
        yield f"{len(failed):,} of {count(total, 'episode')} failed, and this version lacks them: {some(failed)}."


def _environment(manifest: Manifest, episodes: Iterable[str]) -> Environment:
    loader = PackageLoader("latentmill.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    cameras = (field.camera or "" for field in manifest.fields.values())
    environment.filters |= {"counted": count, "prose": _prose([*episodes, *manifest.fields, *cameras, manifest.source])}
    return environment


def _prose(names: Iterable[str]) -> Callable[[str], Markup]:
    """Return a filter that shows a message's `quoted` words as code. A backtick within one of `names` stays text."""
    kept = "".join(f"{re.escape(name)}|" for name in sorted(names, key=len, reverse=True) if "`" in name)
    pattern = re.compile(f"{kept}`((?:{kept}[^`])+)`")

    def as_html(message: str) -> Markup:
        parts, end = [], 0
        for match in pattern.finditer(message):
            if match[1]:
                parts += [escape(message[end : match.start()]), Markup("<code>{}</code>").format(match[1])]
                end = match.end()
        return Markup().join([*parts, message[end:]])

    return as_html
