"""Take over episodes that an earlier run finished and did not publish. If the stamp is the same, none is read."""

from collections.abc import Mapping
from typing import NamedTuple

from latentmill.config.job import DatasetSpec, Job
from latentmill.pipeline.planning.extras import with_current_extras
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.pipeline.planning.watching import dependencies_of, still_current
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Receipt
from latentmill.store.version import Version


class _Offer(NamedTuple):
    """What is kept of a receipt."""

    path: str
    episodes: list[str]  # those that the plan wants, as they are now
    files: set[str]  # the shard files that they use


def adopt(
    plan: DatasetPlan,
    current: Version | None,
    stamps: Mapping[str, str],
    spec: DatasetSpec,
    job: Job,
    only_run: str | None,
) -> None:
    """Fill in the plan's `receipts`, and move episodes from `to_read` to `adopted`."""
    folder, used_up = Folder(plan.uri), set(current.manifest.receipts if current else ())
    paths = [path for path in folder.list("receipts") if receipts.may_have_recipe(path, plan.recipe.hash)]
    paths = [path for path in paths if path not in used_up and (not only_run or receipts.is_from(path, only_run))]
    if not paths:
        return
    is_sound, sizes = receipts.soundness_check(folder, plan.base), receipts.shard_sizes(folder)
    offers: dict[str, list[_Offer]] = {}  # by their findings
    cut: set[str] = set()  # shard files that are missing or too short
    for path, receipt in receipts.read_each(folder, paths):
        if receipt.recipe != plan.recipe.hash:
            continue
        needed = receipts.needed_sizes(record for outcome in receipt.outcomes for record in outcome.rows)
        cut.update(file for file, end in needed.items() if sizes.get(file, 0) < end)
        wanted = [own for own in receipt.outcomes if own.rows and own.episode in plan.to_read and is_sound(own.rows)]
        episodes = [own.episode for own in wanted if own.stamp == stamps[own.episode]]
        offers.setdefault(receipts.findings_of(receipt), []).append(_Offer(path, episodes, set(needed)))

    found = {findings: Receipt.model_validate_json(findings) for findings in offers}
    found = with_current_extras(still_current(found, plan.recipe, dependencies_of(spec, job)), plan.recipe, spec, job)
    plan.receipts = sorted(offer.path for findings in found for offer in offers[findings])
    # Where the parts differ or a file is cut, the episode is read, and its worker keeps what it can.
    usable = (offer for findings, own in found.items() if own.parts == plan.recipe.parts for offer in offers[findings])
    for offer in sorted(offer for offer in usable if cut.isdisjoint(offer.files)):
        for episode in offer.episodes:
            if plan.to_read.pop(episode, None):
                plan.adopted[episode] = offer.path
