"""Join near-duplicates: look up a few moments of each episode in an index, and compare the episodes that share one.

The moments are chosen by their content, so a trimmed copy chooses the same ones as far as it has them.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec

import numpy as np

from latentmill.checking.audit.near_duplicates import CopyTest
from latentmill.checking.audit.reading import SKETCH, WholeEpisode, WholeEpisodes
from latentmill.checking.audit.typical import Channels, spread
from latentmill.core.hashing import hash_bytes

MOMENTS = 10  # a copy of half an episode shares none of them once in a thousand times
_KEY, _LOOK = 8, 16  # the numbers that stand for a moment's columns, and for its picture
_SAME_KEY = 0.01  # the distance up to which columns count as equal, in their scales
_KEY_WEIGHT = 200  # in the index, where the usual spread of an episode's pictures is 1
_NEIGHBOURS = 6
_MOST_MISSES = 6  # two episodes that have each failed so many comparisons are not read again for another


def has_index() -> bool:
    return find_spec("faiss") is not None


class Grouper:
    """Takes each episode in the order of `episodes`, and keeps about a kilobyte of it."""

    def __init__(self, episodes: WholeEpisodes, channels: Channels, sample: list[WholeEpisode]) -> None:
        self._episodes, self._channels, self._rate = episodes, channels, episodes.alignment.rows_per_frame
        self._test = CopyTest(episodes, channels)
        self._keyed = episodes.mask(episodes.actions or episodes.states)
        random, width = np.random.default_rng(0), int(self._keyed.sum())
        self._to_lots = random.normal(size=(2 * width, MOMENTS))
        self._to_key = random.normal(size=(2 * width, _KEY)) / math.sqrt(max(2 * width, 1) * _KEY)
        self._unit = float(np.median([spread(episode.picture) for episode in sample])) or 1
        self._to_look = (random.normal(size=(SKETCH, _LOOK)) / math.sqrt(_LOOK) / self._unit).astype(np.float32)
        self._vectors = np.zeros((MOMENTS, len(episodes), _KEY + _LOOK), np.float32)
        self._rows = np.zeros((MOMENTS, len(episodes)), np.int64)
        self._reach = np.zeros(len(episodes))  # how far a copy's picture can lie from a moment's
        self._parents: list[int] = []
        self._exact: dict[str, int] = {}
        self._ids, self._earlier = set(episodes.ids), dict[int, str]()  # the groups of an earlier audit

    def add(self, episode: WholeEpisode) -> None:
        place, metadata = len(self._parents), episode.record.metadata
        if {"group", "outlier"} <= metadata.keys():  # a lab may have a column `group` of its own
            self._earlier[place] = str(metadata["group"])
        identity = hash_bytes(episode.record.content.encode() + episode.values[:, self._keyed].tobytes())
        self._parents.append(self._exact.setdefault(identity, place))
        looks = episode.picture @ self._to_look
        values = ((episode.values - self._channels.centre) / self._channels.scale)[:, self._keyed]
        values[:, np.isnan(values).all(0)] = 0
        pairs = np.concatenate([values[:-1], values[1:]], 1)
        moves = np.flatnonzero(np.abs(values[1:] - values[:-1]).sum(1) > 0)
        if len(moves):  # each row draws a lot from its values, and the lowest wins
            rows = moves[(pairs[moves] @ self._to_lots % 1).argmin(0)]
            steps = np.searchsorted(episode.frames, rows // self._rate).clip(max=len(looks) - 1)
            self._vectors[:, place, :_KEY] = _KEY_WEIGHT * pairs[rows] @ self._to_key
        else:  # a codec changes the latents too much for lots, but hardly moves their extremes
            steps = looks[:, :MOMENTS].argmax(0)
            rows = episode.frames[steps] * self._rate
        self._vectors[:, place, _KEY:], self._rows[:, place] = looks[steps], rows
        self._reach[place] = 2 * self._test.reach(episode, has_columns=bool(len(moves))) / self._unit

    def groups(self) -> list[str]:
        """Return each episode's group. Without faiss, only exact copies share one."""
        read = lru_cache(8)(self._episodes.__getitem__)
        misses: Counter[int] = Counter()
        for first, second, offset in self._candidates() if has_index() else ():
            roots = self._root(first), self._root(second)
            if roots[0] != roots[1] and min(misses[first], misses[second]) < _MOST_MISSES:
                if self._test(read(first), read(second), offset):
                    self._parents[max(roots)] = min(roots)
                else:
                    misses.update([first, second])
        members: dict[int, list[int]] = {}
        for place in range(len(self._parents)):
            members.setdefault(self._root(place), []).append(place)
        names = {root: self._name(own) for root, own in members.items()}
        return [names[self._root(place)] for place in range(len(self._parents))]

    def _candidates(self) -> Iterator[list[int]]:
        """Yield two episodes and the rows by which the second's moment comes later. The closest come first."""
        found, distances = [], []
        for vectors, rows in zip(self._vectors, self._rows, strict=True):
            for others in _nearest(vectors).T:
                own = np.flatnonzero((others >= 0) & (others != np.arange(len(others))))
                first, second = np.sort([own, others[own]], axis=0)
                gaps = vectors[first] - vectors[second]
                key, look = (np.linalg.norm(part, axis=1) for part in (gaps[:, :_KEY], gaps[:, _KEY:]))
                is_near = (key <= _KEY_WEIGHT * _SAME_KEY) & (look <= self._reach[[first, second]].max(0))
                found.append(np.column_stack([first, second, rows[second] - rows[first]])[is_near])
                distances.append((key + look)[is_near])
        ordered = np.concatenate(found)[np.argsort(np.concatenate(distances), kind="stable")]
        return (pair.tolist() for pair in ordered[np.sort(np.unique(ordered, axis=0, return_index=True)[1])])

    def _root(self, place: int) -> int:
        while (parent := self._parents[place]) != place:
            self._parents[place] = self._parents[parent]
            place = parent
        return place

    def _name(self, members: list[int]) -> str:
        """Name a group as an earlier audit did, or else after the episode that was encoded first.

        The name decides the group's side of a split, so it also outlives the episode that gave it.
        """
        earlier = {self._earlier[place] for place in members if place in self._earlier}
        if gone := earlier - self._ids:
            return min(gone)
        if len(members) == 1:
            return self._episodes.ids[members[0]]
        # A shard file's name starts with the time of its run.
        records = map(self._episodes.first_record, members)
        times = {each.episode: next(each.latents())[1].file.partition("-")[0] for each in records}
        return min(times, key=lambda episode: (episode not in earlier, times[episode]))


def _nearest(vectors: np.ndarray) -> np.ndarray:
    """Return each vector's nearest neighbours, itself among them, with -1 where there are too few."""
    import faiss

    cells = math.isqrt(len(vectors)) if len(vectors) > 2000 else 1
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(vectors.shape[1]), vectors.shape[1], cells)
    index.cp.min_points_per_centroid, index.cp.max_points_per_centroid, index.nprobe = 1, 32, 2
    index.train(vectors)
    index.add(vectors)
    return index.search(vectors, _NEIGHBOURS + 1)[1]
