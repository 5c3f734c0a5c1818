"""A run's report as lines for people."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from latentmill.core.messages import count, natural_key, some
from latentmill.core.precision import LEAST_SPEEDUP
from latentmill.core.report import NO_EPISODES, DatasetReport, RunReport, WorkerReport

MOST_FAILURES_SHOWN = 10
FULL_LIST = "`latentmill show` or --json"  # where the command line has all failures
# Each stage's label, and the advice if it took longest. The last two run beside the others.
_STAGES = {
    "loading": ("loading the model", None),
    "frames": (
        "waiting for frames",
        "Reading is the limit. More cores for each worker, or a nearer source, would help.",
    ),
    "model": (
        "in the model",
        "The model is the limit. More GPUs, `resize` or `frame_stride` would help.",
    ),
    "validating": ("validating", "Validating is the limit. Fewer `source.columns`, or smaller latents, would help."),
    "writing": ("writing", "Writing is the limit. A nearer store, `dtype: float16` or pooled latents would help."),
}


def summary(report: RunReport, dry_run: bool = False) -> Iterator[str]:
    for dataset in report.datasets.values():
        yield from dataset_summary(dataset, dry_run)
    yield total_time(report)


def total_time(report: RunReport) -> str:
    frames = sum(dataset.frames for dataset in report.datasets.values())
    work = f": {count(frames, 'frame')} encoded, {frames / report.seconds:,.0f} frames/s in all" if frames else ""
    return f"Took {report.seconds:,.1f} s{work}."


def dataset_summary(dataset: DatasetReport, dry_run: bool, full_list: str = FULL_LIST) -> Iterator[str]:
    counts = {"encoded": dataset.encoded, "reused": dataset.reused, "removed": dataset.removed}
    totals = ", ".join(f"{number:,} {name}" for name, number in (counts | {"failed": len(dataset.failed)}).items())
    if dry_run:
        yield f"Dry run for {dataset.uri}: " + ("a run would take up" if dataset.planned else "nothing to do")
        yield from _grouped(dataset.planned, "")
    elif dataset.blocked:
        yield dataset.blocked
    else:
        state = "unchanged" if NO_EPISODES in dataset.warnings else "up to date"
        yield f"Published {dataset.uri}: {totals}." if dataset.published else f"{dataset.uri} is {state}: {totals}."
    yield from details(dataset, full_list)
    yield from _devices(dataset.workers)
    if dataset.texts:
        yield f"  Encoded {count(dataset.texts, 'text')}."
    if dataset.frames:
        yield from _time_spent(dataset.seconds)


def details(dataset: DatasetReport, full_list: str = FULL_LIST) -> Iterator[str]:
    for failure in dataset.failed[:MOST_FAILURES_SHOWN]:
        yield f"  Episode {failure['episode']} failed to {failure['stage']}: {failure['reason']}"
    if (rest := len(dataset.failed) - MOST_FAILURES_SHOWN) > 0:
        yield f"  And {rest:,} more failed. {full_list} lists all."
    yield from _grouped(dataset.deferred, "left for the next run, ")
    yield from (f"  Warning: {warning}" for warning in dataset.warnings)


def _devices(workers: Mapping[str, WorkerReport]) -> Iterator[str]:
    alike = defaultdict(list)
    for name in sorted(workers, key=natural_key):
        alike[workers[name]["device"], workers[name]["precision"]].append(name)
    for (device, precision), names in alike.items():
        yield f"  Encoded on {device} in {precision} by {some(names, most=len(names))}."
        yield from _precision_choice(workers[names[0]])


def _precision_choice(worker: WorkerReport) -> Iterator[str]:
    speedup = 1.0
    for trial in worker["trials"]:
        if trial["precision"] == worker["precision"]:
            speedup = trial["speedup"]
            yield f"    That is {speedup:.1f} times as fast as float32, with an error of {trial['error']:.2%}."
    for trial in sorted(worker["trials"], key=lambda trial: trial["error"]):
        if trial["speedup"] >= speedup * LEAST_SPEEDUP and trial["error"] < 1:
            tolerance, gain = math.ceil(trial["error"] * 100) / 100, trial["speedup"] / speedup
            yield (
                f"    With `tolerance: {tolerance:g}` the model would run {gain:.1f} times as fast, in "
                f"{trial['precision']}, with an error of {trial['error']:.2%}."
            )


def _time_spent(seconds: Mapping[str, float]) -> Iterator[str]:
    spent = {stage: seconds.get(stage, 0.0) for stage in _STAGES}
    yield "  Time: " + ", ".join(f"{spent[stage]:,.1f} s {label}" for stage, (label, _) in _STAGES.items()) + "."
    if advice := _STAGES[max(spent, key=spent.__getitem__)][1]:
        yield f"  {advice}"


def _grouped(reasons: Mapping[str, str], verdict: str) -> Iterator[str]:
    episodes = defaultdict(list)
    for episode, reason in reasons.items():
        episodes[reason].append(episode)
    return (f"  {count(len(ids), 'episode')} ({verdict}{reason}): {some(ids)}" for reason, ids in episodes.items())
