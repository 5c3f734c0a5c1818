"""Weigh the evidence on alignment: actions against state, state against frames, and actions against latents.

A shift is positive if the first of the two is stored in later rows than it should be. An effect may follow its cause
by a row, as a real robot or camera does, but it cannot come first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode

import numpy as np

from latentmill.checking.alignment.correlation import MAX_SHIFT, Profile, correlate, rows_at
from latentmill.checking.alignment.episode_shifts import EXACT, Timer, shifts_of
from latentmill.checking.alignment.finding import ShiftEvidence, SignalPair
from latentmill.checking.alignment.regression import MIN_SHARE, regress
from latentmill.checking.alignment.signals import command_speeds, side_by_side, speeds, without_feedback
from latentmill.checking.sample import SampledEpisode
from latentmill.core.alignment import Alignment
from latentmill.core.messages import count, some
from latentmill.store.records import EpisodeRecord

MAX_MOTION_FRAMES = 1500

Motion = Callable[[EpisodeRecord], np.ndarray | None]  # the change between source frames, as [frames - 1, cameras]


@dataclass(frozen=True)
class AlignmentCheck:
    verdict: str
    shares: dict[int, float]  # for each shift, the share of the latents' held-out error that the actions remove
    best: int | None = None  # the commonest shift that was found: 0 if there is none, and None if that is unknown
    evidence: list[ShiftEvidence] = field(default_factory=list)
    shifted: dict[str, int] = field(default_factory=dict)  # the rows by which single episodes' actions are late


def check_alignment(
    sample: Sequence[SampledEpisode], alignment: Alignment, motion: Motion, audited: Mapping[str, int] = {}
) -> AlignmentCheck:
    """`audited` has the shifts that an audit found, with 0 for an aligned episode."""
    sample = list(_without_overlap(sample, alignment))
    fields = {name: own for name, own in sample[0].record.slices.items() if all(name in e.fields for e in sample)}
    if not (actions := [name for name, stored in fields.items() if stored.field.role == "actions"]):
        return AlignmentCheck("Cannot tell whether actions are aligned: there are none.", {})
    states = [
        name
        for name, stored in fields.items()
        if stored.field.role == "column" and (stored.follows == "rows" or alignment.rows_per_frame == 1)
    ]
    state = _against_state(sample, actions, states, alignment)
    frames = _against_frames(sample, actions, states, alignment, motion)
    delay = sum(min(each.best or 0, 0) for each in (state, frames) if states and not each.is_alarm)
    latents = _against_latents(sample, actions, alignment, usual=range(delay, 1))
    verdict, best = _verdict(state, frames, latents)
    shifts = {**audited, **_episode_shifts(sample, actions, states, alignment)}
    shifted = {episode: rows for episode, rows in shifts.items() if rows}
    is_mixed = len(set(shifts.values())) > 1  # then no single shift mends them, whatever they show together
    if shifted and (is_mixed or not best):
        verdict, best = _some_are_shifted(shifted), mode(shifted.values())
    checked = (
        f"Checked: {count(len({each.record.episode for each in sample}), 'episode')} together and {len(shifts):,} "
        f"singly, for shifts of up to {MAX_SHIFT} rows."
    )
    return AlignmentCheck(f"{verdict} {checked}", latents.scores, best, [state, frames, latents], shifted)


def _episode_shifts(
    sample: Sequence[SampledEpisode], actions: list[str], states: list[str], alignment: Alignment
) -> dict[str, int]:
    """Return the shift of each source episode for which it can be told."""
    if not states:
        return {}
    commands, measured = _leaving(sample, actions, alignment), side_by_side(sample, states)
    if isinstance(timer := Timer.fit(commands, measured), str):
        return {}
    shifts = shifts_of(list(map(timer.peak, commands, measured)))
    return {each.record.episode: rows for each, rows in zip(sample, shifts, strict=True) if rows is not None}


def _some_are_shifted(shifted: dict[str, int]) -> str:
    return (
        f"The actions are shifted in {count(len(shifted), 'episode')}: {named_shifts(shifted)}. To move them back, "
        "write audit.csv with `latentmill audit`, add it to `source.annotations`, and set "
        "`source.shift_actions: shift`."
    )


def named_shifts(shifted: dict[str, int]) -> str:
    return some(
        f"{episode} ({count(abs(rows), 'row')} {'late' if rows > 0 else 'early'})" for episode, rows in shifted.items()
    )


def _verdict(state: ShiftEvidence, frames: ShiftEvidence, latents: ShiftEvidence) -> tuple[str, int | None]:
    # The latents blame the actions for whatever is shifted, so their alarm counts only if there is no other.
    if alarms := [each for each in (state, frames) if each.is_alarm] or [latents] * latents.is_alarm:
        return " ".join(each.finding for each in alarms), alarms[0].best
    agreeing = [each for each in (state, frames, latents) if each.best is not None]
    if not any(each.cause == "actions" for each in agreeing):
        reasons = (
            f"{each.cause.capitalize()} against {each.effect}{each.finding.removeprefix('Cannot tell')}"
            for each in (state, frames, latents)
            if each.best is None
        )
        return f"Cannot tell whether actions are aligned. {' '.join(reasons)}", None
    if agreeing == [state]:
        return "The actions are aligned with the state. Cannot tell whether both are aligned with the frames.", 0
    return f"The actions are aligned with the {' and the '.join(each.effect for each in agreeing)}.", 0


def _against_state(
    sample: Sequence[SampledEpisode], actions: list[str], states: list[str], alignment: Alignment
) -> ShiftEvidence:
    comparison = SignalPair("actions", "state", alignment.direction)
    if not states:
        return comparison.unknown("it takes a column named like `state` or `qpos`, with a row for each action")
    measured = side_by_side(sample, states)
    commands = without_feedback(_leaving(sample, actions, alignment), measured)
    result = correlate(commands, [state[1:] for state in measured])
    is_exact = isinstance(result, Profile) and max(result.correlations.values()) >= EXACT
    return _judged(comparison, result, usual=range(0 if is_exact else -1, 1))


def _against_frames(
    sample: Sequence[SampledEpisode], actions: list[str], states: list[str], alignment: Alignment, motion: Motion
) -> ShiftEvidence:
    """Compare the speed of the state, or without one that of the actions, with how much the picture changes."""
    comparison = SignalPair("state" if states else "actions", "frames", alignment.direction)
    read: list[SampledEpisode] = []
    changes: list[np.ndarray] = []
    for episode in sample:
        if sum(map(len, changes)) < MAX_MOTION_FRAMES and (own := motion(episode.record)) is not None:
            read.append(episode)
            changes.append(own)
    if not read:
        return comparison.unknown("it takes the source's frames, as they were when they were encoded")
    rate = alignment.rows_per_frame
    if states:
        moves = [speeds(state, rate) for state in side_by_side(read, states)]
    else:
        moves = [command_speeds(own, rate) for own in _leaving(read, actions, alignment)]
    # A camera and a sensor may each be a frame behind.
    evidence = _judged(comparison, correlate(moves, changes, rate), usual=range(-rate, rate + 1))
    if not states and (delay := -(evidence.best or 0)) > rate:
        missing = f"the frames follow {delay} rows later, and it takes the state to tell a shift from a slow robot"
        return comparison.unknown(missing, evidence.scores)
    return evidence


def _against_latents(
    sample: Sequence[SampledEpisode], actions: list[str], alignment: Alignment, usual: range
) -> ShiftEvidence:
    comparison, result = SignalPair("actions", "latents", alignment.direction), regress(sample, actions, alignment)
    if isinstance(result, str):
        return comparison.unknown(result)
    shares, best = result
    if max(shares.values()) < MIN_SHARE:
        return comparison.unknown("the actions predict almost none of the change in latents", shares)
    return comparison.judged(shares, best, usual)


def _judged(comparison: SignalPair, result: Profile | str, usual: range) -> ShiftEvidence:
    if isinstance(result, str):
        return comparison.unknown(result)
    return comparison.judged(result.correlations, result.clear_peak(usual), usual)


def _leaving(sample: Sequence[SampledEpisode], actions: list[str], alignment: Alignment) -> list[np.ndarray]:
    """Return each episode's actions, numbered so that action t leads from row t to the next."""
    first = alignment.transition(0, 1).start
    return [rows_at(own, np.arange(len(own)) + first) for own in side_by_side(sample, actions)]


def _without_overlap(sample: Sequence[SampledEpisode], alignment: Alignment) -> Iterator[SampledEpisode]:
    """Skip clips that overlap an earlier one, since a row that counts twice makes chance look like evidence."""
    ends: dict[str, int] = {}
    for episode in sample:
        record = episode.record
        if record.first_frame >= ends.get(record.episode, 0):
            ends[record.episode] = record.first_frame + int(episode.fields["steps"][-1]) // alignment.rows_per_frame
            yield episode
