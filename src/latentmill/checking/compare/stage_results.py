"""Compare each thing that the other side gives with ours, from the frames' numbers to the text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from latentmill.checking.compare.candidates import Candidate
from latentmill.checking.compare.matching import Match, OurRows, best_match, percent
from latentmill.checking.compare.ours import Case, Ours
from latentmill.checking.compare.theirs import Given
from latentmill.checking.compare.trials import Trials
from latentmill.core.text_recipe import TASK_EMBEDDING
from latentmill.transforms.pixel_steps import Normalize

_ROW_SHIFTS = (0, -1, 1, -2, 2, -3, 3)


@dataclass(frozen=True)
class StageResult:
    case: Case
    key: str
    is_equal: bool
    remark: str = ""  # how they differ, or what was applied to find them equal
    match: Match | None = None


def compare_case(trials: Trials, case: Case) -> Iterator[StageResult]:
    """Keys that are neither a stage nor a stored field are left out."""
    ours, record = trials.ours, case.records[0]
    for key, given in case.given.items():
        name = ours.stored_name(case, key)
        if key == "frames":
            yield _frames(ours, case)
        elif key == "pixels":
            yield _pixels(trials, case)
        elif key == "text":
            yield _text(ours, case)
        elif name is None:
            if key == "actions":
                yield StageResult(case, key, False, "the dataset has no field `actions`")
        elif name in record.slices and (record.slices[name].follows or given.values.dtype.kind in "SU"):
            yield _column(ours, case, key, name)
        else:
            yield _field(ours, case, key)


def _judge(case: Case, key: str, ours: OurRows, match: Match | None, tolerance: float) -> StageResult:
    if match is None:
        shape = (len(ours.values), *(ours.grid or ()), *ours.values.shape[1 + bool(ours.grid) :])
        return StageResult(case, key, False, f"theirs have the shape {case.given[key].values.shape}, and ours {shape}")
    if not np.isfinite(match.error):
        return StageResult(case, key, False, "theirs hold a NaN or an infinity")
    applied = f"theirs read as ({match.axes}), ours " + (f"scaled by {match.scaling}" if match.scaling else "unscaled")
    return StageResult(case, key, match.excess <= tolerance, f"off by {percent(match.error)}, with {applied}", match)


def _field(ours: Ours, case: Case, key: str) -> StageResult:
    rows, given = ours.rows(case, key), case.given[key]
    if key == "latents" and given.values.size == 2 * rows.values.size and ours.stored_name(case, "logvar"):
        both = OurRows(np.concatenate([rows.values, ours.rows(case, "logvar").values], -1), rows.grid, rows.clips)
        if match := best_match(both, given):
            outcome = _judge(case, key, both, match, ours.tolerance(given))
            return replace(outcome, remark=f"{outcome.remark}, and `mu` and `logvar` joined along the channels")
    return _judge(case, key, rows, best_match(rows, given), ours.tolerance(given))


def _pixels(trials: Trials, case: Case) -> StageResult:
    """Floats are the model's input. Bytes are the picture before it is normalised."""
    given, excerpt, own = case.given["pixels"], trials.whole(case), trials.own(case.camera)
    tolerance, is_bytes = trials.ours.tolerance(given, is_stored=False), given.values.dtype == np.uint8

    def judged(pixels: np.ndarray, remark: str) -> StageResult:
        outcome = _judge(case, "pixels", OurRows(pixels), trials.match_pixels(pixels, excerpt), tolerance)
        return replace(outcome, remark=outcome.remark.removesuffix("unscaled") + remark) if outcome.match else outcome

    outcome = judged(trials.pixels(own, excerpt, is_bytes), "as bytes" if is_bytes else "as the model gets them")
    # Only equal latents can show that they normalise later, and alike.
    if not outcome.is_equal and (key := trials.ours.latents_key(case)) and _field(trials.ours, case, key).is_equal:
        plain = Candidate(tuple(tuple(s for s in steps if not isinstance(s, Normalize)) for steps in own.lists))
        before = judged(trials.pixels(plain, excerpt) / (255 if trials.takes_bytes else 1), "before `normalize`")
        return before if before.is_equal else outcome
    return outcome


def _frames(ours: Ours, case: Case) -> StageResult:
    own, theirs = np.concatenate([*map(ours.frame_numbers, case.records)]), case.given["frames"].values
    if theirs.dtype.kind not in "iuf" or theirs.ndim > 2:
        return StageResult(case, "frames", False, f"theirs are {theirs.dtype} {theirs.shape}, and not frame numbers")
    theirs = theirs.ravel()
    if np.array_equal(own, theirs):
        return StageResult(case, "frames", True)
    common = min(len(own), len(theirs))
    gaps, strides = theirs[:common] - own[:common], np.unique(np.diff(theirs))
    if not gaps.any():
        return StageResult(case, "frames", False, f"they take {len(theirs)} frames, and the dataset {len(own)}")
    at = int(np.flatnonzero(gaps)[0])
    remark = f"they take other frames: at position {at}, frame {theirs[at]:g} in place of {own[at]}"
    if (gaps == gaps[0]).all():
        remark = f"they are shifted by {_counted(gaps[0], 'frame')} than the dataset's"
    elif len(strides) == 1 and strides[0] > 0 and not theirs[0]:
        remark += f". `source.frame_stride: {strides[0]:g}` takes theirs"
    elif ours.recipe.fps and np.abs(gaps).max() == 1:
        remark += ". `source.fps` takes the frame nearest to each tick, and the earlier one in a tie"
    return StageResult(case, "frames", False, remark)


def _text(ours: Ours, case: Case) -> StageResult:
    """Their instruction, or its embedding. Ours is stored without its padding."""
    record, given = case.records[0], case.given["text"]
    if given.values.dtype.kind == "U":
        tasks, theirs = {record.task or "" for record in case.records}, set(given.values.ravel().tolist())
        return StageResult(case, "text", tasks == theirs, f"theirs is {sorted(theirs)}, and ours {sorted(tasks)}")
    if not ours.version.manifest.text:
        return StageResult(case, "text", False, "the dataset has no text embeddings. Add `text` to it")
    rows, padding = OurRows(ours.cache[record.id][TASK_EMBEDDING]), 0
    if given.values.shape[-1:] == rows.values.shape[-1:]:
        tokens = given.values.reshape(-1, rows.values.shape[-1])
        given, padding = replace(given, values=tokens[: len(rows.values)]), len(tokens) - len(rows.values)
    outcome = _judge(case, "text", rows, best_match(rows, given), ours.tolerance(given))
    cut = f", without their last {padding} rows, which are taken for padding" * (padding > 0)
    hint = "" if outcome.is_equal else ". Check `weights`, `masked`, `clean`, `template` and `max_length` under `text`"
    return replace(outcome, remark=outcome.remark + cut + hint)


def _column(ours: Ours, case: Case, key: str, name: str) -> StageResult:
    """They may give every row, or the row that each latent step ends on."""
    given = case.given[key]
    stored = [ours.cache[record.id][name] for record in case.records]
    if stored[0].dtype.kind not in "biuf" or given.values.dtype.kind not in "biuf":
        return StageResult(case, key, np.array_equal(np.concatenate(stored).ravel(), given.values.ravel()))
    first_rows = [record.slices[name].first_row for record in case.records]
    rate = ours.version.manifest.alignment.rows_per_frame if case.records[0].slices[name].follows == "frames" else 1
    steps = [ours.cache[record.id]["steps"] // rate - row for record, row in zip(case.records, first_rows, strict=True)]
    every = [np.arange(len(values)) for values in stored]
    choices = {
        "every row": every,
        "every row but the last": [rows[:-1] for rows in every],
        "every row, and one of padding": [
            np.arange(-row, len(own) + 1 - row) for own, row in zip(stored, first_rows, strict=True)
        ],
        "the row that each latent step ends on": steps,
        "the row that each latent step but the last ends on": [rows[:-1] for rows in steps],
    }
    later_steps = {"the row that each latent step but the first ends on": [rows[1:] for rows in steps]}
    for shift in _ROW_SHIFTS:
        for choice, rows in (choices | later_steps if shift else choices).items():
            if _are_rows(given, stored, [own + shift for own in rows]):
                moved = f"theirs are shifted by {_counted(shift, 'row')} than {choice}"
                return StageResult(case, key, not shift, moved if shift else f"theirs are {choice}")
    shapes = f"Theirs have the shape {given.values.shape}, and ours {np.concatenate(stored).shape}"
    return StageResult(case, key, False, f"they are not the stored rows, nor those rows moved by up to 3. {shapes}")


def _are_rows(given: Given, stored: list[np.ndarray], rows: list[np.ndarray]) -> bool:
    """Whether theirs are these rows of each record. What lies outside a record cannot be compared."""
    if not all(map(len, stored)):
        return not given.values.size
    inside = np.concatenate([(own >= 0) & (own < len(values)) for values, own in zip(stored, rows, strict=True)])
    chosen = np.concatenate([values.take(own, 0, mode="clip") for values, own in zip(stored, rows, strict=True)])
    if chosen.size != given.values.size or not inside.any():
        return False
    theirs = given.values.reshape(chosen.shape)
    epsilons = [float(np.finfo(own.dtype).eps) for own in (chosen, theirs) if own.dtype.kind == "f"]
    rounding = 2**-7 if given.is_bfloat16 else max(epsilons, default=0)
    return np.allclose(theirs[inside], chosen[inside], rtol=rounding, atol=0, equal_nan=True)


def _counted(shift: float, noun: str) -> str:
    amount = f"one {noun}" if abs(shift) == 1 else f"{abs(shift):g} {noun}s"
    return f"{amount}: {'later' if shift > 0 else 'earlier'}"
