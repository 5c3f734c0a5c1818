"""The text embedding of each window's task: `task_embedding`, `task_mask` and `task_dropout`."""

from collections.abc import Sequence

import numpy as np

from latentmill.cache.task_embeddings import TaskEmbeddings, text_of
from latentmill.core.errors import JobError
from latentmill.training.arguments import check_probability
from latentmill.training.batches import Batch
from latentmill.training.fields import TEXT_KEYS
from latentmill.training.index import EpisodeIndex
from latentmill.training.noise import Draws


class Tasks:
    def __init__(self, index: EpisodeIndex, texts: list[TaskEmbeddings], dropout: float) -> None:
        self._texts, self._dropout, self._framework = texts, dropout, index.maps.framework
        numbers: dict[tuple[int, str], int] = {(0, ""): 0}
        pairs = zip(index.cache_numbers.tolist(), index.column("task"), strict=True)
        self._of_episode = np.array([numbers.setdefault((cache, task or ""), len(numbers)) for cache, task in pairs])
        self._tasks = list(numbers)

    @property
    def recipe_hash(self) -> str:
        return self._texts[0].recipe_hash

    @classmethod
    def of(cls, index: EpisodeIndex, fields: Sequence[str] | None, dropout: float) -> "Tasks | None":
        """None if the windows are to have no text."""
        check_probability("task_dropout", dropout)
        is_named = fields is not None and any(key in fields for key in TEXT_KEYS)
        if fields is not None and not is_named:
            if dropout:
                raise JobError("`task_dropout` needs `task_embedding` among the `fields`.")
            return None
        texts = [text for cache in index.caches if (text := text_of(cache))]
        if len(texts) < len(index.caches):
            if not (is_named or dropout):
                return None
            uri = next(cache.uri for cache in index.caches if not text_of(cache))
            raise JobError(f"{uri} has no text embeddings. Add `text` to its job, which encodes no frame again.")
        if len({text.recipe_hash for text in texts}) > 1:
            raise JobError("The caches differ in their `text` settings. Leave `task_embedding` out of `fields`.")
        return cls(index, texts, dropout)

    def read(self, episodes: np.ndarray, draws: Draws) -> Batch:
        """float32 [B, max_length, D], padded with zeros, and a mask [B, max_length] of the tokens."""
        numbers, first = self._of_episode[episodes], self._texts[0]
        if self._dropout:
            numbers[draws.generator.random(len(numbers)) < self._dropout] = 0
        embeddings = np.zeros((len(numbers), first.max_length, first.width), np.float32)
        mask = np.zeros(embeddings.shape[:2], bool)
        for number in np.unique(numbers).tolist():
            cache, task = self._tasks[number]
            stored, own = self._texts[cache].embedding(task), numbers == number
            self._framework.copy(tokens := np.empty(stored.shape, np.float32), stored)
            embeddings[own, : len(tokens)], mask[own, : len(tokens)] = tokens, True
        return dict(zip(TEXT_KEYS, (embeddings, mask), strict=True))
