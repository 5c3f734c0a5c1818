"""Search for the transforms and keys under which one camera's latents equal theirs."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from latentmill.checking.compare import candidates
from latentmill.checking.compare.candidates import Candidate, Move, Sizing
from latentmill.checking.compare.geometries import USUAL_SIZES, size_after
from latentmill.checking.compare.matching import TOLERANCES, Match
from latentmill.checking.compare.ours import Case
from latentmill.checking.compare.trials import TrialFrames, Trials
from latentmill.core.errors import EpisodeError, JobError
from latentmill.core.hashing import hash_bytes
from latentmill.transforms.pixel_steps import Sides

EXACT = TOLERANCES["float32"] / 50  # nothing better is left to find
PATIENCE = 200  # different candidates in a row that bring no gain
GAIN = 0.98  # a smaller one does not renew the patience
MOST_SECONDS = 300  # for each camera
_FEW_VALUES = 4096  # one frame's latents may then not tell candidates apart


class Score(NamedTuple):
    error: float = math.inf
    excess: float = math.inf


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    error: float  # the largest, over all compared frames
    is_match: bool
    is_cut_short: bool


class Search:
    def __init__(self, trials: Trials, cases: Sequence[Case], key: str | None) -> None:
        """`cases` are of one camera, and the first differs most. `key` names their latents, if they give any."""
        self._trials, self._ours, self._cases, self._key = trials, trials.ours, cases, key
        self._case, self._deadline = cases[0], time.monotonic() + MOST_SECONDS
        self._pixels = self._case.given.get("pixels")
        self._as_bytes = self._pixels is not None and self._pixels.values.dtype == np.uint8
        self._sizings = list(self._find_sizings())

    def run(self, start: Candidate) -> Found:
        """Pixels are tried without the model. Where they match, only what comes after them is left to try."""
        normalizing = [] if self._trials.takes_bytes else [self._edit(candidates.normalizations)]
        options = candidates.of_options(self._ours.recipe)
        usual: list[Move] = [candidates.of_frames, *normalizing, *map(self._edit, _USUAL_EDITS)]
        rare = [self._edit(edit) for edit in _RARE_EDITS]
        if self._pixels is not None:
            closest, score = self._best_first(start, usual, rare, self._pixel_probe(), self._score_pixels)
            if self._key is None or score.excess <= TOLERANCES["float32"]:
                start, usual, rare = closest, [*normalizing, self._edit(candidates.roundings)], []
        if self._key:
            probe = self._latent_probe(start)
            start, score = self._best_first(start, [options, *usual], rare, probe, self._score_latents)
        found = self._confirm(start)
        if found.is_match or score.excess > TOLERANCES["float32"]:
            return found
        # The probe matched, so other frames may need a clamp that made no difference to it.
        others = (other for other in dict.fromkeys(self._edit(candidates.roundings)(start)) if other != start)
        return next((other for other in map(self._confirm, others) if other.is_match), found)

    def _confirm(self, candidate: Candidate) -> Found:
        """Run a candidate on all compared frames."""
        measure, errors, is_match = self._score_latents if self._key else self._score_pixels, [], True
        for case in self._cases:
            score = self._attempt(measure, candidate, self._trials.whole(case))
            errors.append(score.error)
            is_match &= score.excess <= self._ours.tolerance(case.given[self._key or "pixels"], is_stored=False)
        return Found(candidate, max(errors), is_match, time.monotonic() > self._deadline)

    def _best_first(
        self,
        start: Candidate,
        usual: list[Move],
        rare: list[Move],
        probe: TrialFrames,
        score: Callable[[Candidate, TrialFrames], Score],
    ) -> tuple[Candidate, Score]:
        """Always make the next move from the best candidate that has one left, so a dead end is left again.

        A new candidate goes on with the usual move after the one that made it, and takes the rare ones last.
        """
        scores, next_moves = {start: self._attempt(score, start, probe)}, {start: [*usual, *rare]}
        best, idle, tried, seen = start, 0, {start}, {self._fingerprint(start, probe)}
        while next_moves and idle < PATIENCE and scores[best].excess > EXACT:
            parent = min(next_moves, key=scores.__getitem__)
            move = next_moves[parent].pop(0)
            turn = usual.index(move) + 1 if move in usual else 0
            if not next_moves[parent]:
                del next_moves[parent]
            for candidate in move(parent):
                if scores[best].excess <= EXACT or time.monotonic() > self._deadline:
                    return best, scores[best]
                if candidate in tried:
                    continue
                tried.add(candidate)
                if (fingerprint := self._fingerprint(candidate, probe)) is None or fingerprint in seen:
                    continue
                seen.add(fingerprint)
                scores[candidate] = own = self._attempt(score, candidate, probe)
                idle = 0 if own.error < GAIN * scores[best].error else idle + 1
                best = min(best, candidate, key=scores.__getitem__)
                if math.isfinite(own.error):
                    next_moves[candidate] = [*usual[turn:], *usual[:turn], *rare]
        return best, scores[best]

    def _fingerprint(self, candidate: Candidate, probe: TrialFrames) -> object:
        """Equal for candidates that give the model the same pixels, and None for one that does not fit."""
        with suppress(EpisodeError):
            pixels = self._trials.pixels(candidate, probe)
            return candidate.options, candidate.change, pixels.shape, hash_bytes(np.ascontiguousarray(pixels))
        return None

    def _attempt(
        self, score: Callable[[Candidate, TrialFrames], Score], candidate: Candidate, excerpt: TrialFrames
    ) -> Score:
        with suppress(EpisodeError, *[JobError] * bool(candidate.options)):  # a size or key that the model refuses
            return score(candidate, excerpt)
        return Score()

    def _score_pixels(self, candidate: Candidate, excerpt: TrialFrames) -> Score:
        return _score(self._trials.match_pixels(self._trials.pixels(candidate, excerpt, self._as_bytes), excerpt))

    def _score_latents(self, candidate: Candidate, excerpt: TrialFrames) -> Score:
        return _score(self._trials.match_latents(candidate, excerpt, str(self._key)))

    def _pixel_probe(self, count: int = 1) -> TrialFrames:
        """Frames from within the first clip, since an episode may begin in the dark."""
        numbers = self._ours.frame_numbers(self._case.records[0])
        picks = sorted({len(numbers) * (index + 1) // (count + 2) for index in range(count)})
        return TrialFrames(self._case, [[numbers[pick] for pick in picks]], picks)

    def _latent_probe(self, candidate: Candidate) -> TrialFrames:
        """As few frames as give a latent step."""
        encoder = self._trials.runner(replace(candidate, options=())).encoder
        if not (encoder.time_stride or encoder.context):
            is_small = self._ours.rows(self._case, str(self._key)).values[0].size < _FEW_VALUES
            return self._pixel_probe(2 if is_small else 1)
        numbers = self._ours.frame_numbers(self._case.records[0])
        if encoder.context or encoder.chunk_frames or self._ours.recipe.causal:
            numbers = numbers[: encoder.first_step_frames]
        return TrialFrames(self._case, [numbers], range(encoder.steps_of(len(numbers))))

    def _edit(self, edit: candidates.Edit) -> Move:
        return candidates.of_lists(edit, self._sizings)

    def _find_sizings(self) -> Iterator[Sizing]:
        for camera in self._ours.source_cameras(self._case.camera):
            own, frames = self._trials.own_lists[camera], self._ours.frames(self._case.records[0], camera)
            source = frames.shape[1], frames.shape[2]
            size = size_after(own, source) or source
            yield Sizing(source, own, [size] if self._ours.recipe.tile else self._their_sizes(size, source))

    def _their_sizes(self, size: Sides, source: Sides) -> list[Sides]:
        """The sizes that their model's input may have had, given the shape of their pixels or latents."""
        if self._pixels is not None:
            frames = sum(record.length for record in self._case.records)
            return _grids(self._pixels.values.shape, self._pixels.values.size / 3 / frames, size) or [size]
        rows, theirs = self._ours.rows(self._case, str(self._key)), self._case.given[str(self._key)].values
        if not rows.grid and theirs.size == rows.values.size:  # a pooled output does not tell
            return list(dict.fromkeys([size, source, *USUAL_SIZES] if rows.values.ndim == 2 else [size]))
        area = theirs.size / rows.values.size * math.prod(rows.grid or size)
        if not rows.grid:
            return _grids((), area, size) or [source]
        cell = size[0] // rows.grid[0], size[1] // rows.grid[1]
        grids = _grids(theirs.shape, area, rows.grid)
        return [size if grid == rows.grid else (grid[0] * cell[0], grid[1] * cell[1]) for grid in grids] or [size]


_USUAL_EDITS: Sequence[candidates.Edit] = (
    partial(candidates.shapes, are_usual=True),
    candidates.kernels,
    candidates.roundings,
)
_RARE_EDITS: Sequence[candidates.Edit] = (candidates.single_kernels, partial(candidates.shapes, are_usual=False))


def _score(match: Match | None) -> Score:
    return Score(match.error, match.excess) if match else Score()


def _grids(shape: Sequence[int], area: float, like: Sides) -> list[Sides]:
    """Neighbouring axes of `shape` with this area. If it has none, the grids that are square or shaped `like` ours."""
    area = round(area)
    if found := [pair for pair in pairwise(shape) if math.prod(pair) == area and min(pair) > 1]:
        return list(dict.fromkeys(found))
    heights = dict.fromkeys(round(math.sqrt(area * ratio)) for ratio in (like[0] / like[1], 1))
    return [(height, area // height) for height in heights if height and not area % height]
