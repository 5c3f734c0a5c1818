"""Encode the tasks of a text round on one device, and write their shard files and receipts."""

import gc
import socket
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from latentmill.core import RELEASE
from latentmill.core.alignment import Column
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError
from latentmill.core.text_recipe import TextRecipe
from latentmill.encoders.models.text_model import TextEncoder
from latentmill.encoders.weights.text_files import find_text
from latentmill.pipeline.planning.plan import Plan, TextPlan
from latentmill.pipeline.publishing.embeddings import stored_embeddings
from latentmill.pipeline.worker.worker import Observer, device_for
from latentmill.store import receipts
from latentmill.store.folder import Folder, encode_record
from latentmill.store.records import Receipt
from latentmill.store.shards import Piece, batched_by_size, write_shard
from latentmill.store.version import Version
from latentmill.validation.checks import check_embeddings
from latentmill.validation.facts import EmbeddingFacts

SHARD_BYTES = 64 * 2**20


class TextWorker:
    """Takes a Worker's place in a text round. That round has one shard, which holds no episode."""

    def __init__(
        self, plan: Plan, device: str | None = None, name: str | None = None, observe: Observer = lambda item: None
    ) -> None:
        self.plan, self._observe = plan, observe
        self.name = f"{name} on {socket.gethostname()}" if name else socket.gethostname()
        self.device = cache(partial(device_for, plan, device))

    def encode(self, refs: Sequence[EpisodeRef] = ()) -> None:
        """Leave a receipt for each task that has none yet. One model is loaded at a time."""
        for name, tasks in self.plan.texts.items():
            dataset = self.plan.datasets[name]
            # With one field, no task of the round is in the current version, whose table may be large.
            current = Version.current(Folder(dataset.uri), dataset.base) if len(dataset.texts) > 1 else None
            saved = stored_embeddings(self.plan, name, tasks, current)
            for field, text in dataset.texts.items():
                if left := [task for task in tasks if (field, task) not in saved]:
                    gc.collect()  # frees the device memory of the model that ran before
                    self._encode_tasks(name, text, left)

    def check_weights(self) -> None:
        """Only the child that claims the text shard fetches the text encoder, so `encode` checks it."""

    def prepare_for_retry(self) -> None:
        """Nothing to prepare: a crash is never blamed on a task."""

    def close(self) -> None:
        """Nothing to close: no model stays loaded after `encode`."""

    def _encode_tasks(self, name: str, text: TextPlan, tasks: list[str]) -> None:
        started = time.perf_counter()
        files = find_text(text.spec, text.recipe.dtype, text.recipe.field)
        if files.recipe != text.recipe:
            raise JobError(
                f"The text encoder or tokenizer of `{name}` on {socket.gethostname()} is not the one that the run "
                "planned with. Give every machine the same files, and run again."
            )
        encoder = TextEncoder(files, self.device())
        seconds, started = {"loading": time.perf_counter() - started}, time.perf_counter()
        encoded = self._as_stored(encoder.encode(tasks), text.recipe.dtype)
        for batch in batched_by_size(encoded, lambda item: item[1].nbytes, SHARD_BYTES):
            seconds["text"] = time.perf_counter() - started
            self._check_and_write(name, text.recipe, dict(batch), encoder.cut_tasks, seconds)
            seconds, started = {}, time.perf_counter()

    def _as_stored(self, encoded: Iterator[tuple[str, np.ndarray]], dtype: str) -> Iterator[tuple[str, np.ndarray]]:
        """Cast each embedding to the stored dtype, and report progress after each."""
        self._observe(None)
        for task, values in encoded:
            with np.errstate(over="ignore"):  # the schema reports it
                stored = values.astype(dtype)
            yield task, stored
            self._observe(None)

    def _check_and_write(
        self,
        name: str,
        recipe: TextRecipe,
        embeddings: dict[str, np.ndarray],
        cut: dict[str, int],
        seconds: dict[str, float],
    ) -> None:
        facts = [EmbeddingFacts.of(task, values, recipe) for task, values in embeddings.items()]
        for task, problem in check_embeddings(facts).items():
            raise JobError(
                f"In `{name}`, the embedding of the task {task!r} {problem}. Check `{recipe.key}.weights`, or set "
                "`dtype: float32` if its values are too large for float16."
            )
        plan, folder = self.plan, Folder(self.plan.datasets[name].uri)
        stem = receipts.new_name(plan.run, plan.attempt, recipe.hash)
        pieces = [{recipe.field: Piece.of(Column(values), "column")} for values in embeddings.values()]
        written = write_shard(folder, receipts.shard_path(stem, "text"), pieces)
        receipt = Receipt(
            run=plan.run,
            release=RELEASE,
            recipe=recipe.hash,
            worker=self.name,
            outcomes=[],
            embeddings={task: slices[recipe.field] for task, slices in zip(embeddings, written, strict=True)},
            cut_tasks={task: cut[task] for task in embeddings if task in cut},
            seconds=seconds,
        )
        folder.write(receipts.receipt_path(stem), encode_record(receipt))
