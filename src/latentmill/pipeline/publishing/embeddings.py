"""The text embeddings of the next version: which are stored, which are missing, and their manifest entry."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.errors import BlockedError, DamageError
from latentmill.core.messages import count, some
from latentmill.core.report import DatasetReport
from latentmill.core.text_recipe import TextRecipe
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.publishing.contents import Contents
from latentmill.pipeline.publishing.gathering import Gathered, gather
from latentmill.store import log, receipts
from latentmill.store.folder import Folder
from latentmill.store.queries import some_of
from latentmill.store.records import Embeddings, EpisodeRecord, Slice, StoredText
from latentmill.store.table import write_text_table
from latentmill.store.version import Version


def missing_texts(plan: Plan) -> dict[str, list[str]]:
    """The tasks that have no embedding yet, by dataset. Only the frames' receipts tell which tasks there are."""
    missing = {}
    for name, dataset in plan.datasets.items():
        if not dataset.texts or (dataset.is_idle and dataset.base_recipe and not plan.attempt):
            continue
        current = Version.current(Folder(dataset.uri), dataset.base)
        tasks = _next_tasks(plan, dataset, current, gather(plan, dataset, DatasetReport(dataset.uri, None)))
        stored = stored_embeddings(plan, name, tasks, current)
        missing[name] = [task for task in tasks if any((field, task) not in stored for field in dataset.texts)]
    return {name: tasks for name, tasks in missing.items() if tasks}


def _next_tasks(plan: Plan, dataset: DatasetPlan, current: Version | None, gathered: Gathered) -> list[str]:
    """The tasks of the next version that may lack an embedding."""
    if current and dataset.carries_over and not (dataset.text_is_stale or plan.request.force):
        return _tasks_in(gathered.records.table)
    failed = {outcome.episode for outcome in gathered.failed}  # each may stay as it was published
    table = Contents(current, dataset, gathered, kept=failed).spliced().table
    return _tasks_in(table) if len(table) else []


def _tasks_in(table: pa.Table) -> list[str]:
    return sorted({"", *table["task"].unique().drop_null().to_pylist()})


def next_embeddings(plan: Plan, name: str, current: Version | None, new: Contents, table: pa.Table) -> Embeddings:
    """An embedding in each text field for every task of the next version."""
    dataset = plan.datasets[name]
    if not dataset.texts:
        return {}
    for field in dataset.texts.keys() & new.fields.keys():
        key = dataset.texts[field].recipe.key
        raise BlockedError(f"`{key}` would hide the source's column `{field}`. Set `source.columns`.")
    tasks = _tasks_in(table)
    stored = stored_embeddings(plan, name, tasks, current)
    if lost := [repr(task) for task in tasks if any((field, task) not in stored for field in dataset.texts)]:
        raise DamageError(f"{dataset.uri} has no usable receipt for the tasks {some(lost)}. Run again.")
    return stored


def text_warnings(dataset: DatasetPlan, table: pa.Table) -> list[str]:
    lacking = table["id"].filter(pc.equal(table["task"].fill_null(""), "")) if dataset.texts else []
    if not len(lacking):
        return []
    return [f"{len(lacking):,} of {len(table):,} episodes have no task, and get the empty text: {some_of(lacking)}."]


def cut_warnings(dataset: DatasetPlan, current: Version | None, embeddings: Embeddings) -> Iterator[str]:
    """Name the tasks that are new to this version, and that a text encoder saw only the start of."""
    for field, text in dataset.texts.items():
        before = _of_field(current.embeddings, field) if current else {}
        new = {task: own.file for task, own in _of_field(embeddings, field).items() if before.get(task) != own}
        found = receipts.read_each(Folder(dataset.uri), set(map(receipts.receipt_of, new.values())))
        if cut := {task: n for _, receipt in found for task, n in receipt.cut_tasks.items() if task in new}:
            names = some((repr(task if len(task) <= 60 else task[:57] + "...") for task in sorted(cut)), 3)
            yield (
                f"`{text.recipe.key}.max_length` cuts {count(len(cut), 'task')} to {text.recipe.max_length:,} tokens: "
                f"{names}. The longest has {max(cut.values()):,}."
            )


def write_texts(folder: Folder, dataset: DatasetPlan, embeddings: Embeddings) -> dict[str, StoredText]:
    return {
        field: StoredText(
            recipe=text.recipe,
            weights=text.spec.weights,
            field=embeddings[field, ""].field,
            table=write_text_table(folder, _of_field(embeddings, field)),
        )
        for field, text in dataset.texts.items()
    }


def with_places(texts: dict[str, StoredText], dataset: DatasetPlan) -> dict[str, StoredText]:
    """Record where each text encoder's files are now, so that a processor finds them."""
    keys = {"weights", "subfolder", "tokenizer"}
    return {
        name: own.model_copy(update=dataset.texts[name].spec.model_dump(include=keys)) for name, own in texts.items()
    }


def _of_field(embeddings: Embeddings, field: str) -> dict[str, Slice]:
    return {task: stored for (name, task), stored in embeddings.items() if name == field}


def tasks_of(records: Iterable[EpisodeRecord]) -> list[str]:
    """The distinct tasks, and the empty text."""
    return sorted({"", *(record.task or "" for record in records)})


def stored_embeddings(plan: Plan, name: str, tasks: list[str], current: Version | None) -> Embeddings:
    """Return the sound embeddings that these tasks have under the dataset's text recipes."""
    dataset = plan.datasets[name]
    found = {field: _stored_under(plan, dataset, text.recipe, tasks, current) for field, text in dataset.texts.items()}
    return {(field, task): stored for field, own in found.items() for task, stored in own.items()}


def _stored_under(
    plan: Plan, dataset: DatasetPlan, recipe: TextRecipe, tasks: list[str], current: Version | None
) -> dict[str, Slice]:
    folder = Folder(dataset.uri)
    condemned, damaged = log.condemned(folder, dataset.base), set(dataset.base.damaged)

    def sound(embeddings: dict[str, Slice]) -> dict[str, Slice]:
        return {task: s for task, s in embeddings.items() if s.file not in condemned and s.place not in damaged}

    is_same_recipe = current and any(text.recipe == recipe for text in current.manifest.texts.values())
    found = (
        sound(_of_field(current.embeddings, recipe.field)) if current and is_same_recipe and not plan.is_forced else {}
    )
    if not found.keys() >= set(tasks):
        sizes = receipts.shard_sizes(folder)
        used = _used_up_receipts(found.values(), sizes)  # one for each night with a new task
        paths = (p for p in folder.list("receipts") if receipts.may_have_recipe(p, recipe.hash) and p not in used)
        paths = (path for path in paths if not plan.is_forced or receipts.is_from(path, plan.run))
        for _, receipt in receipts.read_each(folder, paths):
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
