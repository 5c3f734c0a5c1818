"""The text embeddings of a published version."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentmill.cache.disk_cache import DiskCache, read_stored
from latentmill.core.text_recipe import TASK_EMBEDDING
from latentmill.store.folder import Folder
from latentmill.store.records import Slice, StoredText
from latentmill.store.table import read_text_table
from latentmill.store.version import unless_removed

if TYPE_CHECKING:
    from latentmill.cache.cache import Cache

KEPT_BYTES = 256 * 2**20  # of embeddings that one process keeps in memory


class TaskEmbeddings:
    """Reads on demand. A pickled copy holds only where the embeddings are, so it is cheap to send to a worker."""

    def __init__(self, folder: Folder, version: int, text: StoredText, disk_cache: DiskCache | None) -> None:
        self.max_length = text.recipe.most_rows
        self.recipe_hash = text.recipe.hash
        self.width = text.field.shape[0]
        self.dtype = np.dtype(text.field.dtype)
        self._folder, self._version, self._text, self._disk_cache = folder, version, text, disk_cache
        self._kept: dict[str, np.ndarray] = {}
        self._kept_bytes = 0

    def embedding(self, task: str | None) -> np.ndarray:
        """The task's embedding, (tokens, D) with no padding. None and "" give that of the empty text."""
        task = task or ""
        if (values := self._kept.get(task)) is None:
            if task not in self._slices:
                raise KeyError(f"No episode of {self._folder.uri}@v{self._version} has the task {task!r}.")
            values = read_stored(self._folder, self._version, self._disk_cache, self._slices[task])
            if self._kept_bytes + values.nbytes <= KEPT_BYTES:
                self._kept[task] = values
                self._kept_bytes += values.nbytes
        return values.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskEmbeddings, (self._folder, self._version, self._text, self._disk_cache)

    @cached_property
    def _slices(self) -> dict[str, Slice]:
        with unless_removed(self._folder, self._version):
            return read_text_table(self._folder, self._text)


def text_of(cache: "Cache", field: str = TASK_EMBEDDING) -> TaskEmbeddings | None:
    """None if the dataset was published without `text`. For internal use: as an attribute it would be public."""
    return cache._texts.get(field)


def texts_of(cache: "Cache") -> dict[str, TaskEmbeddings]:
    """All fields that are computed from the task, by name."""
    return cache._texts
