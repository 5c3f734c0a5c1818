"""Find the embeddings that a dataset already stores, in its current version or in receipts."""

from collections import Counter
from collections.abc import Iterable

from latentmill.pipeline.planning.plan import Plan
from latentmill.store import log, receipts
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord, Slice
from latentmill.store.version import Version


def tasks_of(records: Iterable[EpisodeRecord]) -> list[str]:
    """The distinct tasks, and the empty text."""
    return sorted({"", *(record.task or "" for record in records)})


def stored_embeddings(plan: Plan, name: str, tasks: list[str], current: Version | None) -> dict[str, Slice]:
    """Return the sound embeddings of those tasks that have one under the dataset's text recipe."""
    dataset = plan.datasets[name]
    if dataset.text is None:
        return {}
    folder, recipe = Folder(dataset.uri), dataset.text.recipe
    condemned, damaged = log.condemned(folder, dataset.base), set(dataset.base.damaged)

    def sound(embeddings: dict[str, Slice]) -> dict[str, Slice]:
        return {task: s for task, s in embeddings.items() if s.file not in condemned and s.place not in damaged}

    is_same_recipe = current and current.manifest.text and current.manifest.text.recipe == recipe
    found = sound(current.embeddings) if current and is_same_recipe and not plan.is_forced else {}
    if not found.keys() >= set(tasks):
        sizes = receipts.shard_sizes(folder)
        used = _used_up_receipts(found.values(), sizes)  # one for each night with a new task
        paths = (p for p in folder.list("receipts") if receipts.may_have_recipe(p, recipe.hash) and p not in used)
        paths = (path for path in paths if not plan.is_forced or receipts.is_from(path, plan.run))
        for receipt in receipts.read_all(folder, paths).values():
            is_whole = all(sizes.get(s.file, 0) >= s.offset + s.size for s in receipt.embeddings.values())
            if receipt.recipe == recipe.hash and is_whole:
                for task, stored in sound(receipt.embeddings).items():
                    found.setdefault(task, stored)
    return {task: found[task] for task in tasks if task in found}


def _used_up_receipts(embeddings: Iterable[Slice], sizes: dict[str, int]) -> set[str]:
    """The receipts whose shard file holds nothing but these embeddings."""
    rows: Counter[str] = Counter()
    all_rows = {}
    for stored in embeddings:
        rows[stored.file] += stored.rows
        if stored.offset + stored.size == sizes.get(stored.file):
            all_rows[stored.file] = stored.start + stored.rows
    return {receipts.receipt_of(file) for file, total in all_rows.items() if rows[file] == total}
