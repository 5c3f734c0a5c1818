"""Build the report: one self-contained HTML page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined

from latentmill.core.errors import Error
from latentmill.reading.description import facts, field_table
from latentmill.reading.diff import differences
from latentmill.report import charts
from latentmill.report.origin import job_of
from latentmill.report.pictures import FrameId, Pictures
from latentmill.report.sample import SampledEpisode, evenly_spaced, features, latent_names, sample_of
from latentmill.report.shifts import AlignmentCheck, check_alignment
from latentmill.store import log
from latentmill.store.version import Version
from latentmill.validation.warnings import warnings_of

SHOWN_EPISODES, SHOWN_FRAMES = 3, 6
SEARCHED_EPISODES, QUERIES, NEIGHBOURS = 12, 4, 5
MAX_FAILURES = 500


@dataclass(frozen=True)
class Report:
    html: str
    warnings: list[str]
    alignment: AlignmentCheck


def make_report(version: Version, job_file: str | None) -> Report:
    manifest, sample = version.manifest, sample_of(version)
    names = latent_names(sample[0].record)
    cameras = list({manifest.fields[name].camera: name for name in names}.values())
    strips = [
        [
            (_frame_at(version, episode, name, step), "")
            for step in evenly_spaced(range(len(episode.fields[name])), SHOWN_FRAMES)
        ]
        for episode in evenly_spaced(sample, max(1, SHOWN_EPISODES // len(cameras)))
        for name in cameras
    ]
    neighbours = list(_neighbours(version, evenly_spaced(sample, SEARCHED_EPISODES), names[0]))
    pictures = Pictures(
        version, job_of(version, job_file), (frame for strip in strips + neighbours for frame, _ in strip)
    )
    alignment = check_alignment(sample, manifest.alignment)
    warnings = [
        *warnings_of(version.table, manifest),
        *pictures.warnings,
        *[alignment.verdict] * bool(alignment.best),
    ]
    template = files("latentmill.report").joinpath("page.html").read_text("utf-8")
    html = (
        Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        .from_string(template)
        .render(
            uri=version.uri,
            manifest=manifest,
            sampled=len(sample),
            facts=facts(manifest),
            fields=field_table(version),
            warnings=warnings,
            pictures=pictures,
            strips=strips,
            neighbours=neighbours,
            alignment=alignment,
            latent_charts=list(charts.latent_charts(manifest, sample)),
            action_charts=charts.action_charts(manifest, sample),
            lengths=charts.histogram("frames in an episode", version.table["length"].to_numpy()),
            max_failures=MAX_FAILURES,
            changes=_changes(version),
        )
    )
    return Report(html, warnings, alignment)


def _frame_at(version: Version, episode: SampledEpisode, name: str, step: int) -> FrameId:
    frame = episode.record.first_frame + int(episode.fields["steps"][step]) // version.manifest.alignment.rows_per_frame
    return FrameId(episode.record.episode, version.manifest.fields[name].camera or "", frame)


def _neighbours(version: Version, sample: Sequence[SampledEpisode], name: str) -> Iterator[list[tuple[FrameId, str]]]:
    """Yield a frame with its nearest neighbour in each of a few other episodes.

    Its own episode is left out, because the nearest frame there would just be the next one.
    """
    latents = features(sample, name)
    for own in evenly_spaced(range(len(sample)), QUERIES):
        step = len(latents[own]) // 2
        distances = [np.linalg.norm(values - latents[own][step], axis=1) for values in latents]
        median = float(np.median(np.concatenate(distances))) or 1
        others = sorted((n for n in range(len(sample)) if n != own), key=lambda n: distances[n].min())[:NEIGHBOURS]
        found = [
            (_frame_at(version, sample[n], name, int(distances[n].argmin())), f"{distances[n].min() / median:.2f}")
            for n in others
        ]
        yield [(_frame_at(version, sample[own], name, step), ""), *found]


def _changes(version: Version) -> tuple[str, dict[str, list[str]]]:
    head = log.head(version.folder)
    if not (earlier := [number for number in head.versions if number < version.manifest.version]):
        return "There is no earlier version.", {}
    try:
        changes = differences(Version.at(version.folder, head, max(earlier)), version)
    except Error as error:
        return f"v{max(earlier)} cannot be read. {error}", {}
    changes = {kind.replace("_", " "): names for kind, names in changes.items() if names}
    return f"Since v{max(earlier)}" + (":" if changes else ", nothing differs."), changes
