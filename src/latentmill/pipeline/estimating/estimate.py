"""Encode a sample of a job into a scratch folder with the real worker, and scale the result up to the whole source."""

import math
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from latentmill.config.job import Job, Request
from latentmill.core.errors import BlockedError, Error
from latentmill.core.recipe import Recipe
from latentmill.pipeline.estimating.survey import Survey, spread, survey
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.planning.planner import make_plan
from latentmill.pipeline.publishing.embeddings import tasks_of
from latentmill.pipeline.publishing.publish import publish
from latentmill.pipeline.publishing.validate import validate
from latentmill.pipeline.summaries import kept_bytes
from latentmill.pipeline.worker.worker import Worker
from latentmill.store import receipts
from latentmill.store.folder import Folder, unique_name
from latentmill.store.records import Outcome, Receipt

SAMPLE_SECONDS = 15.0  # how long a dataset's sample should take, once its model is loaded
FEWEST_SAMPLED, MOST_SAMPLED = 4, 64


@dataclass(frozen=True)
class Estimate:
    episodes: int  # as the dataset would count them: each clip is one
    frames: int
    bytes: int
    seconds: float  # on one device
    device: str
    sampled: int  # source episodes that were encoded for this estimate
    warnings: list[str]
    payback_epochs: float | None = None  # with `clip.starts`


def estimate(job: Job, device: str | None = None, most_sampled: int = MOST_SAMPLED) -> dict[str, Estimate]:
    """Estimate the cost of the whole source, whatever is already published. Each dataset is measured alone."""
    with tempfile.TemporaryDirectory(prefix="latentmill-") as scratch:
        started = time.perf_counter()
        plan = make_plan(job.model_copy(update={"store": scratch}), Request(), unique_name())
        planning = time.perf_counter() - started
        source = survey(plan)
        alone = (replace(plan, datasets={name: dataset}) for name, dataset in plan.datasets.items())
        return {
            name: _estimate_dataset(own, source, planning, device, most_sampled)
            for name, own in zip(plan.datasets, alone, strict=True)
        }


def _estimate_dataset(plan: Plan, source: Survey, planning: float, device: str | None, most_sampled: int) -> Estimate:
    seconds = planning + _encode_sample(plan, source, device, most_sampled)
    written = _receipts(plan)
    outcomes = [outcome for receipt in written for outcome in receipt.outcomes]
    failures = {outcome.episode: outcome.failure["reason"] for outcome in outcomes if outcome.failure}
    problems = [f"Episode {episode} would fail: {why}" for episode, why in (failures | source.problems).items()]
    if not any(outcome.rows for outcome in outcomes):
        raise Error(f"No sampled episode could be encoded. {' '.join(problems[:1])}")
    lengths = [source.lengths[outcome.episode] for outcome in outcomes]
    records = [len(outcome.rows) for outcome in outcomes]
    frames = [sum(record.length for record in outcome.rows) for outcome in outcomes]
    sizes = [sum(stored.size for record in outcome.rows for stored in record.slices.values()) for outcome in outcomes]
    text_bytes, text_seconds = _estimate_text(plan, outcomes, source, device)
    started = time.perf_counter()
    metadata_bytes = _estimate_metadata(plan, outcomes, source)
    seconds += time.perf_counter() - started
    recipe = next(iter(plan.datasets.values())).recipe
    grows = not (recipe.clip and recipe.clip.starts)
    return Estimate(
        episodes=_total(records, lengths, source, grows_with_length=False),
        frames=_total(frames, lengths, source, grows),
        bytes=_total(sizes, lengths, source, grows) + round(text_bytes + metadata_bytes),
        seconds=round(seconds + text_seconds, 1),
        device=next((receipt.device for receipt in written if receipt.device), ""),
        sampled=len(outcomes),
        warnings=[*plan.warnings, *problems[:1], *[f"{len(problems) - 1:,} more would fail."] * (len(problems) > 1)],
        payback_epochs=_payback_epochs(recipe, records),
    )


def _payback_epochs(recipe: Recipe, records: list[int]) -> float | None:
    """After so many epochs, a trainer that encodes one clip of each episode or segment has encoded as many."""
    if not (recipe.clip and recipe.clip.starts):
        return None
    drawn_from = sum(math.ceil(own / (recipe.clip.starts * recipe.views)) for own in records)
    return round(sum(records) / drawn_from, 1)


def _encode_sample(plan: Plan, source: Survey, device: str | None, most_sampled: int) -> float:
    """Return the seconds that all episodes would take. The first episode, which loads the model, sets no rate."""
    first, started = spread(source.refs, 1)[0], time.perf_counter()
    with closing(Worker(plan, device)) as worker:
        worker.encode([first])
        first_seconds = time.perf_counter() - started
        warm_seconds = max(first_seconds - sum(r.seconds.get("loading", 0) for r in _receipts(plan)), 1e-3)
        count = min(max(FEWEST_SAMPLED, int(SAMPLE_SECONDS / warm_seconds)), most_sampled)
        others = spread([ref for ref in source.refs if ref != first], count - 1)
        if not others:
            return first_seconds + warm_seconds * (source.frames / source.lengths[first.id] - 1)
        chosen, started = {ref.id for ref in others}, time.perf_counter()
        worker.encode([ref for ref in plan.episodes if ref.id in chosen])  # in the order of the files
        per_frame = (time.perf_counter() - started) / sum(source.lengths[episode] for episode in chosen)
    return first_seconds + per_frame * (source.frames - source.lengths[first.id])


def _total(values: list[int], lengths: list[int], source: Survey, grows_with_length: bool = True) -> int:
    """Fit a line to the sample's values by episode length, and add it up over the source."""
    if len(set(lengths)) == 1:
        return round(float(np.mean(values)) * (source.frames / lengths[0] if grows_with_length else source.episodes))
    slope, intercept = np.polyfit(lengths, values, 1)
    return max(sum(values), round(float(slope * source.frames + intercept * source.episodes)))


def _estimate_text(plan: Plan, outcomes: list[Outcome], source: Survey, device: str | None) -> tuple[float, float]:
    """Return the bytes and seconds of the text embeddings."""
    ((name, dataset),) = plan.datasets.items()
    if not dataset.texts:
        return 0, 0
    from latentmill.pipeline.text_worker import TextWorker

    tasks, started = tasks_of(record for outcome in outcomes for record in outcome.rows), time.perf_counter()
    TextWorker(replace(plan, texts={name: tasks}), device).encode()
    seconds, written = time.perf_counter() - started, _receipts(plan)
    # Good-Turing: further episodes bring new tasks at the rate of those that only one sampled episode has.
    seen = Counter(task for outcome in outcomes for task in {record.task for record in outcome.rows} if task)
    unseen = sum(n == 1 for n in seen.values()) * (source.episodes / len(outcomes) - 1)
    sizes: Counter[str] = Counter()
    for receipt in written:
        sizes.update({task: stored.size for task, stored in receipt.embeddings.items()})
    mean_size = sum(sizes[task] for task in seen) / max(1, len(seen))
    seconds_each = sum(receipt.seconds.get("text", 0) for receipt in written) / len(tasks)
    return sum(sizes.values()) + unseen * mean_size, seconds + unseen * seconds_each


def _estimate_metadata(plan: Plan, outcomes: list[Outcome], source: Survey) -> float:
    """Publish the sample, and return the bytes of the whole dataset's manifest, tables and receipts."""
    ((name, dataset),) = plan.datasets.items()
    sample = replace(dataset, to_read={outcome.episode: "sampled" for outcome in outcomes})
    with suppress(BlockedError):  # one failure is a large share of a sample
        publish(validate(replace(plan, datasets={name: sample}), name))
    folder = Folder(dataset.uri)
    parts = ("log", "versions", "tables", "receipts")
    of_sample = sum(file.size for part in parts for file in folder.list(part).values())
    per_episode = sum(len(outcome.model_dump_json()) for outcome in outcomes) / len(outcomes)  # in a receipt
    records = [record for outcome in outcomes for record in outcome.rows]
    summaries = kept_bytes(records, source.episodes / len(outcomes)) - kept_bytes(records, 1)
    return of_sample + per_episode * (source.episodes - len(outcomes)) + summaries


def _receipts(plan: Plan) -> list[Receipt]:
    folder = Folder(next(iter(plan.datasets.values())).uri)
    return [receipt for _, receipt in receipts.read_each(folder, folder.list("receipts"))]
