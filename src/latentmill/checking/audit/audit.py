"""Audit a version in one pass over its episodes, after a sample has shown what is typical of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from latentmill.checking.alignment.episode_shifts import Timer, shifts_of
from latentmill.checking.audit.grouping import Grouper, has_index
from latentmill.checking.audit.idle import IdleFinder, IdleRule
from latentmill.checking.audit.outliers import OutlierScorer
from latentmill.checking.audit.reading import WholeEpisode, WholeEpisodes
from latentmill.checking.audit.typical import sample_from, typical_cameras, typical_channels
from latentmill.store.records import Manifest
from latentmill.store.version import Version, unless_removed

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "frames": pa.int64(),  # of the source, up to the last one that is stored
        "active": pa.list_(pa.list_(pa.int64(), 2)),  # ranges of source frames, whose end is exclusive
        "group": pa.string(),
        "outlier": pa.float64(),  # 1 or more is odd
        "why": pa.string(),  # null unless it is odd
        "shift": pa.int64(),  # the rows by which the stored actions are late, or null
        "moved": pa.int64(),  # the rows that `source.shift_actions` has already mended
    }
)
AUDIT_COLUMNS = ("active", "group", "outlier", "why", "shift")  # those that its file has beside `id`
_TIMED_ROWS = 40_000  # of the sample, from which the timer learns


@dataclass(frozen=True)
class Audit:
    table: pa.Table  # a row for each source episode, as in SCHEMA
    checked: dict[str, str]  # for each of `active`, `group`, `outlier` and `shift`: what it rests on
    unchecked: dict[str, str]  # and what it lacks


def audit(version: Version, rule: IdleRule | None = None, progress: bool = False) -> Audit:
    """Read one latent field of each camera, the actions and the state. Nothing is encoded or written."""
    with unless_removed(version.folder, version.manifest.version):
        return _audit(version, rule or IdleRule(), progress)


def _audit(version: Version, rule: IdleRule, progress: bool) -> Audit:
    episodes = WholeEpisodes(version, rule.fields)
    with tqdm(desc="Auditing", total=len(episodes), unit=" episodes", disable=None if progress else True) as bar:
        sample = sample_from(episodes)
        channels, cameras = typical_channels(sample, episodes), typical_cameras(sample)
        idle, grouper = IdleFinder(rule, episodes, channels, cameras), Grouper(episodes, channels, sample)
        scorer = OutlierScorer(episodes, channels, cameras, sample, idle)
        # Another robot's episode would spoil what the timer learns.
        timer = _timer(episodes, [own for own in sample if scorer(own, idle.idle_rows(own)).score < 1] or sample)
        rows, peaks = [], []
        for episode in episodes:
            is_idle = idle.idle_rows(episode)
            score, why = scorer(episode, is_idle)
            grouper.add(episode)
            peaks.append(None if isinstance(timer, str) else timer.peak(*_actions_and_state(episodes, episode)))
            score = round(float(score), 2)
            found = {"active": idle.active(is_idle), "outlier": score, "why": why if score >= 1 else None}
            moved = moved_rows(version.manifest, episode.record.metadata)
            rows.append(found | {"id": episode.id, "frames": episode.length, "moved": moved})
            bar.update()
        bar.set_description("Comparing near-duplicates")
        for row, group, shift in zip(rows, grouper.groups(), shifts_of(peaks), strict=True):
            row.update(group=group, shift=shift)
    table = pa.Table.from_pylist(rows, SCHEMA)
    return Audit(table, *_coverage(episodes, idle, timer, table["shift"].null_count, any(peaks)))


def _timer(episodes: WholeEpisodes, sample: list[WholeEpisode]) -> Timer | str:
    if not episodes.actions:
        return "there are no actions"
    if not episodes.states:
        return "it takes a column named like `state` or `qpos`"
    signals, most = [_actions_and_state(episodes, episode) for episode in sample], _TIMED_ROWS // len(sample)
    return Timer.fit([actions[:most] for actions, _ in signals], [state[:most] for _, state in signals])


def _actions_and_state(episodes: WholeEpisodes, episode: WholeEpisode) -> tuple[np.ndarray, np.ndarray]:
    """The actions are numbered so that action t leads from row t to the next."""
    actions, states = (
        slice(episodes.places[names[0]].start, episodes.places[names[-1]].stop)
        for names in (episodes.actions, episodes.states)
    )
    return episode.values[episodes.alignment.transition(0, 1).start :, actions], episode.values[:, states]


def moved_rows(manifest: Manifest, metadata: dict[str, Any]) -> int:
    """`source.shift_actions` is a number, or names a metadata column."""
    setting = manifest.source_settings.get("shift_actions")
    return int(float((metadata.get(setting) if isinstance(setting, str) else setting) or 0))


def _coverage(
    episodes: WholeEpisodes, idle: IdleFinder, timer: Timer | str, untold: int, has_peaks: bool
) -> tuple[dict[str, str], dict[str, str]]:
    columns = [*episodes.actions, *episodes.states]
    everything = ", ".join([*episodes.latents.values(), *columns])
    checked, unchecked = {"outlier": everything}, {}
    if idle.fields:
        checked["active"] = ", ".join([*idle.fields, *(episodes.latents[name] for name in idle.cameras)])
    else:
        unchecked["active"] = "it takes actions or a state, so every frame counts as active"
    if has_index():
        checked["group"] = everything
    else:
        unchecked["group"] = (
            "faiss is not installed, so only exact copies share a group, and a split can still part the others. "
            "Install latentmill with its `audit` extra: pip install '.[audit]'"
        )
    if isinstance(timer, str):
        unchecked["shift"] = timer
    elif untold < len(episodes):
        checked["shift"] = f"{', '.join(episodes.actions)} against {', '.join(episodes.states)}"
    elif has_peaks:
        unchecked["shift"] = (
            "the state does not follow the actions within a row in most episodes, and the robot's own delay cannot "
            "be told from a shift. `latentmill report` checks the episodes together"
        )
    else:
        unchecked["shift"] = "no episode has enough sudden moves. `latentmill report` checks the episodes together"
    return checked, unchecked
