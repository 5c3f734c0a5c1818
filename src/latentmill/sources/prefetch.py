"""Fetch the small files of the next episodes while earlier ones are decoded, so that no reader waits for them."""

import threading
from collections import deque
from collections.abc import Iterable
from itertools import accumulate

from latentmill.core.episode import EpisodeRef
from latentmill.core.uris import FileInfo, is_remote
from latentmill.filesystems import storage_of
from latentmill.filesystems.blocks import block_cache
from latentmill.sources import suffixes

EPISODES_AHEAD = 16
SMALL_FILE_BYTES = 16 * 2**20

# The readers of these files go through the block cache. Any other file would be fetched twice.
_SUFFIXES = (*suffixes.VIDEOS, *suffixes.PICTURES, *suffixes.ARRAYS, *suffixes.SIDE_FILES)


class Prefetcher:
    """One thread may `expect` episodes while another reads them, in that order."""

    def __init__(self) -> None:
        self._waiting: deque[EpisodeRef] = deque()
        self._ahead: deque[int] = deque()  # the bytes fetched for each episode that has not been started
        self._room = block_cache().capacity // 4
        self._lock = threading.Lock()

    def expect(self, refs: Iterable[EpisodeRef]) -> None:
        with self._lock:
            self._waiting += refs
            self._fill()

    def advance(self) -> None:
        """Call it before reading each episode."""
        with self._lock:
            self._ahead.popleft()
            self._fill()

    def _fill(self) -> None:
        while self._waiting and len(self._ahead) < EPISODES_AHEAD and sum(self._ahead) < self._room:
            ref = self._waiting.popleft()
            small = [file for file in ref.files if _is_wanted(file) and not ref.problem]
            totals = accumulate(file.size for file in small)
            fitting = [file for file, total in zip(small, totals, strict=True) if total <= self._room]
            self._ahead.append(sum(block_cache().prefetch(storage_of(file.uri), file) for file in fitting))


def _is_wanted(file: FileInfo) -> bool:
    return is_remote(file.uri) and file.size <= SMALL_FILE_BYTES and file.uri.lower().endswith(_SUFFIXES)
