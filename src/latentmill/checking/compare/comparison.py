"""Compare a version with a script or its files, name the first stage that differs, and find out why."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from latentmill.cache.pixel_lists import job_form
from latentmill.checking.compare import causes
from latentmill.checking.compare.candidates import UNCHANGED
from latentmill.checking.compare.cases import STAGES, find_cases
from latentmill.checking.compare.matching import percent
from latentmill.checking.compare.ours import Case, Ours
from latentmill.checking.compare.search import MOST_SECONDS, Found, Search
from latentmill.checking.compare.stage_results import StageResult, compare_case
from latentmill.checking.compare.theirs import open_theirs
from latentmill.checking.compare.trials import Trials
from latentmill.core.errors import Error, JobError
from latentmill.core.messages import some
from latentmill.store.version import Version
from latentmill.transforms.pixel_steps import PixelSteps

_CLOSER = 0.5  # a candidate that leaves more of the error than this explains nothing


@dataclass
class Comparison:
    uri: str
    episodes: list[str]
    equal: bool
    error: float | None  # the largest of the latents, or else of the pixels. None if their shapes differ
    stage: str | None  # the first that differs
    stages: dict[str, str]  # what was found for each key, with the order of axes and the scaling that were applied
    ignored: list[str]  # their keys that name nothing of ours
    findings: list[str] = field(default_factory=list)
    suggestion: dict[str, Any] | None = None  # the dataset keys under which all compared frames match
    closest: dict[str, Any] | None = None  # keys that help, but are not enough


def compare(
    version: Version, against: str, episodes: Sequence[str], job_file: str | None, tell: Callable[[Comparison], None]
) -> Comparison:
    """`tell` gets the verdict before the search for its cause, which takes longer and may find an earlier `stage`."""
    with closing(Ours(version, job_file)) as ours, closing(Trials(ours)) as trials:
        cases = find_cases(ours, open_theirs(against), episodes)
        outcomes = _with_one_scaling([outcome for case in cases for outcome in compare_case(trials, case)])
        if not outcomes:
            keys = some(dict.fromkeys(key for case in cases for key in case.given))
            raise JobError(
                f"{against} gives nothing to compare. Its keys are: {keys}. Give an array of latents, or a dict with "
                f"any of: {some(dict.fromkeys([*STAGES, *ours.cache.fields]), 20)}."
            )
        comparison = _verdict(ours, cases, outcomes)
        tell(comparison)
        if comparison.stage != "frames":
            _explain(trials, outcomes, comparison)
        return comparison


def _with_one_scaling(outcomes: list[StageResult]) -> list[StageResult]:
    """Files that are each right under another scaling are not one dataset."""
    first: dict[str, StageResult] = {}
    for index, outcome in enumerate(outcomes):
        if outcome.is_equal and outcome.match:
            other = first.setdefault(outcome.key, outcome)
            if other.match and other.match.scaling != outcome.match.scaling:
                remark = f"{outcome.remark}, but episode {other.case.id} needs another scaling"
                outcomes[index] = replace(outcome, is_equal=False, remark=remark, match=None)
    return outcomes


def _verdict(ours: Ours, cases: Sequence[Case], outcomes: Sequence[StageResult]) -> Comparison:
    def place(key: str) -> float:
        return STAGES.index(key) if key in STAGES else STAGES.index("latents") + 0.5

    keys = sorted({outcome.key for outcome in outcomes}, key=lambda key: (place(key), key))
    worst = {key: max((own for own in outcomes if own.key == key), key=_badness) for key in keys}
    stage = next((key for key, outcome in worst.items() if not outcome.is_equal), None)
    measured = worst.get(_latents_key(ours, cases) or "pixels")
    return Comparison(
        uri=ours.version.uri,
        episodes=list(dict.fromkeys(case.records[0].episode for case in cases)),
        equal=stage is None,
        error=measured.match.error if measured and measured.match else None,
        stage=stage,
        stages={key: _describe(ours, outcome, outcomes) for key, outcome in worst.items()},
        ignored=sorted({key for case in cases for key in case.given} - worst.keys()),
    )


def _badness(outcome: StageResult) -> tuple[bool, float]:
    return not outcome.is_equal, outcome.match.error if outcome.match else float("inf")


def _describe(ours: Ours, worst: StageResult, outcomes: Sequence[StageResult]) -> str:
    remark, has_cameras = f": {worst.remark}" * bool(worst.remark), len(ours.cache.cameras) > 1
    if not worst.is_equal:
        return f"differ in episode {worst.case.id}{f', camera {worst.case.camera}' * has_cameras}{remark}"
    same = [outcome for outcome in outcomes if outcome.key == worst.key]
    cameras = f" for {some(dict.fromkeys(outcome.case.camera for outcome in same))}" * has_cameras
    orders = {own.match.axes for own in same if own.match and worst.match and own.match.axes != worst.match.axes}
    return f"equal{cameras}{remark}" + "".join(f". Some were read as ({axes})" for axes in sorted(orders))


def _latents_key(ours: Ours, cases: Sequence[Case]) -> str | None:
    return next(filter(None, map(ours.latents_key, cases)), None)


def _explain(trials: Trials, outcomes: Sequence[StageResult], comparison: Comparison) -> None:
    ours, key = trials.ours, _latents_key(trials.ours, [outcome.case for outcome in outcomes])
    measured = sorted((own for own in outcomes if own.key == (key or "pixels")), key=_badness, reverse=True)
    if not measured or measured[0].is_equal:
        if comparison.stage == "pixels":
            comparison.findings.append("The latents are equal, so their `pixels` may not be what their model gets.")
        return
    worst = measured[0]
    if key and (finding := causes.other_steps(ours, [own.case for own in measured if not own.is_equal], key)):
        comparison.stage = "frames"
        comparison.findings.append(finding)
    elif key and (
        finding := causes.transposed(ours, worst.case, key) or causes.sampled(ours, worst.case, key, worst.match)
    ):
        comparison.findings.append(finding)
    else:
        try:
            found = _search(trials, measured, key)
        except Error as error:
            findings = causes.fitted(worst.match) if key else None, f"No other transforms were tried. {error}"
            comparison.findings += filter(None, findings)
        else:
            _conclude(trials, found, worst, comparison)


def _search(trials: Trials, measured: Sequence[StageResult], key: str | None) -> dict[str, Found]:
    """For each stored camera. What one camera needed is tried first on the next with the same list."""
    found: dict[str, Found] = {}
    for camera in dict.fromkeys(outcome.case.camera for outcome in measured):
        start = own = trials.own(camera)
        for other, earlier in found.items():
            start = earlier.candidate if trials.own(other) == own else replace(own, options=earlier.candidate.options)
        cases = [outcome.case for outcome in measured if outcome.case.camera == camera]
        found[camera] = Search(trials, cases, key).run(start)
    return found


def _conclude(trials: Trials, found: Mapping[str, Found], worst: StageResult, comparison: Comparison) -> None:
    error, keys, say = max(own.error for own in found.values()), _job_keys(trials, found), comparison.findings.append
    is_match = (
        all(own.is_match for own in found.values()) and len({own.candidate.options for own in found.values()}) == 1
    )
    is_closer = error < _CLOSER * (worst.match.error if worst.match else 1)
    changes = [own.candidate.change for own in found.values() if own.candidate.change != UNCHANGED]
    if changes and (is_match or is_closer):
        comparison.stage, comparison.closest = changes[0].stage, keys
        comparison.findings += dict.fromkeys(change.finding for change in changes)
        say(f"With that{' and these keys' * bool(keys)}, the error is {percent(error)}.")
    elif is_match and keys:
        comparison.suggestion = keys
        say(f"With these keys the error is {percent(error)}, on all compared frames.")
    elif is_match and trials.ours.version.manifest.precisions != ["float32"]:
        comparison.suggestion = {"precision": "float32"}
        say(f"Computed in float32, the error is {percent(error)}.")
    elif is_match:
        say("Encoded again, each episode matches. Check their scaling, and run `latentmill verify --parity 3`.")
    elif worst.key != "pixels" and (fit := causes.fitted(worst.match)):
        say(fit)
    elif is_closer:
        comparison.closest = keys
        say(f"Nothing that was tried matches. These keys came closest, with an error of {percent(error)}.")
    elif comparison.stages.get("pixels", "").startswith("equal"):
        say("The pixels are equal, so the model differs: another checkpoint, another output, or 16-bit arithmetic.")
    elif worst.match and comparison.stage != "pixels":
        say(
            "No nearby transform explains it. It may be another checkpoint, another output, or 16-bit arithmetic. "
            "To be sure, also give the model's input as `pixels`."
        )
    else:
        say("No nearby transform explains it.")
    if not is_match and any(own.is_cut_short for own in found.values()):
        say(f"The search was stopped after {MOST_SECONDS} seconds. It is quicker with `pixels`.")


def _job_keys(trials: Trials, found: Mapping[str, Found]) -> dict[str, Any] | None:
    """None if the dataset has them already. A camera that was not compared follows one that had the same list."""
    own, edited, keys = trials.own_lists, dict[str, PixelSteps](), dict[str, Any]()
    for camera, result in found.items():
        edited |= dict(zip(trials.ours.source_cameras(camera), result.candidate.lists, strict=True))
        keys |= result.candidate.options
    following = {own[camera]: steps for camera, steps in edited.items()}
    lists = {camera: edited.get(camera, following.get(steps, steps)) for camera, steps in own.items()}
    if lists != own or trials.replaces_processor:
        keys["transforms"] = job_form(first := next(iter(lists.values())))
        if len(set(lists.values())) > 1 or trials.ours.recipe.special_cameras:
            keys["cameras"] = {
                name: {} if steps == first else {"transforms": job_form(steps)} for name, steps in lists.items()
            }
    return keys or None
