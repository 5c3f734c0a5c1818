"""Build the report: one self-contained HTML page."""

import base64
import hashlib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from latentmill.core.uris import resolve
from latentmill.report import charts
from latentmill.report.audited_episodes import list_episodes
from latentmill.report.changes import changes_of
from latentmill.report.episode_table import as_text, packed_table
from latentmill.report.episodes_to_play import named_episodes, odd_and_typical
from latentmill.report.failure_groups import by_cause
from latentmill.report.neighbours import neighbours
from latentmill.report.pictures import Pictures
from latentmill.report.player import Players
from latentmill.report.verdicts import Check, checks_of, headline
from latentmill.store.records import Manifest
from latentmill.store.version import Version
from latentmill.validation.warnings import warnings_of

# The table takes what it needs of a page's 20 MB, and the charts and neighbours take under 2. The players get the rest.
TABLE_AND_PLAYER_BYTES, FEWEST_PLAYER_BYTES = 17_000_000, 4_000_000


@dataclass(frozen=True)
class Report:
    html: str
    warnings: list[str]
    checks: list[Check]
    alignment: AlignmentCheck


def make_report(version: Version, job_file: str | None, episodes: Sequence[str] = ()) -> Report:
    """`episodes` are the values of `--episodes`."""
    named = named_episodes(episodes, version.table["episode"].unique().to_pylist(), version.uri)
    manifest, sample, job = version.manifest, sample_of(version), job_of(version, job_file)
    listed = list_episodes(version)
    table, by_id = packed_table(listed.episodes), {each.id: each for each in listed.episodes}
    played = dict.fromkeys(named, "") or odd_and_typical(listed.episodes)
    shifts = {each.id: each.shift for each in listed.episodes if each.shift is not None}
    with closing(Pictures(version, job)) as pictures:
        room = max(FEWEST_PLAYER_BYTES, TABLE_AND_PLAYER_BYTES - len(table))
        players = Players(version, pictures, job.datasets[NAME].weights, len(played), room)
        shown = [players(by_id[name]) for name in played]
        nearest = list(neighbours(manifest, sample, pictures))
        alignment = check_alignment(sample, manifest.alignment, pictures.motion, shifts)
    warnings = [
        *_failures(version),
        *warnings_of(version.table, manifest),
        *pictures.warnings,
        *[alignment.verdict] * bool(alignment.best),
    ]
    checks = checks_of(alignment, listed)
    templates = files("latentmill.report") / "templates"
    script = "".join((templates / name).read_text("utf-8") for name in ("player.js", "table.js"))
    html = (
        _environment(manifest, [*by_id, *(failure["episode"] for failure in manifest.failures)])
        .get_template("page.html")
        .render(
            uri=version.uri,
            manifest=manifest,
            sampled=len({each.record.episode for each in sample}),
            listed=listed,
            headline=headline(warnings, checks),
            warnings=warnings,
            checks=checks,
            table=Markup(table),
            command=shlex.join(
                ["latentmill", "report", version.uri, *(["--job", resolve(job_file)] if job_file else [])]
            ),
            is_exact=pictures.is_exact,
            notes=[*pictures.notes, *players.notes],
            players=shown,
            played=played,
            neighbours=nearest,
            alignment=alignment,
            latent_charts=list(charts.latent_charts(manifest, sample)),
            action_charts=charts.action_charts(manifest, sample),
            lengths=charts.histogram("frames in an episode", version.table["length"].to_numpy()),
            causes=by_cause(manifest.failures),
            changes=changes_of(version),
            facts=facts(manifest),
            fields=field_table(version),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
    return Report(html, warnings, checks, alignment)


def _failures(version: Version) -> Iterator[str]:
    if failed := [failure["episode"] for failure in version.manifest.failures]:
        total = len(failed) + len(version.table["episode"].unique())
        yield f"{len(failed):,} of {count(total, 'episode')} failed, and this version lacks them: {some(failed)}."


def _environment(manifest: Manifest, episodes: Iterable[str]) -> Environment:
    loader = PackageLoader("latentmill.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    cameras = (field.camera or "" for field in manifest.fields.values())
    prose = _prose([*episodes, *manifest.fields, *cameras, manifest.source])
    environment.filters |= {"counted": count, "prose": prose, "as_text": as_text}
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
