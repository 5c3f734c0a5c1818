"""Read one field of many episodes from memory-mapped shard files, a batch of windows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from latentmill.core.hashing import hash_bytes
from latentmill.store.records import Field
from latentmill.training.shard_maps import ShardMaps

CHUNK_BYTES = 16 * 2**20  # about how much `all_rows` yields at a time
_LARGE_ROW_BYTES = 512  # larger rows are copied one by one, so that the rows which `frameskip` skips are never read


@dataclass
class Series:
    """Where one field's rows are stored. Each array has one value per episode.

    No array holds Python objects: updating their reference counts would make each forked worker copy the pages.
    """

    field: Field
    shape: tuple[int, ...]  # of a window's rows: (L + 1,), (L,) or (L, k)
    row_stride: int  # stored rows from one of a window's rows to the next
    rows_per_step: int  # stored rows per latent step
    file: np.ndarray  # a position in `ShardMaps.files`, or -1 if the episode lacks the field
    offset: np.ndarray  # of the episode's slice, in bytes
    size: np.ndarray
    checksum: np.ndarray
    origin: np.ndarray  # the stored row at which a window from step 0 starts

    def __post_init__(self) -> None:
        self._row_bytes = math.prod(self.field.shape) * np.dtype(self.field.dtype).itemsize
        # In shared memory, so that one worker verifies an episode's checksum for all of them.
        self._is_verified = torch.zeros(len(self.file), dtype=torch.bool).share_memory_()

    def gather(self, maps: ShardMaps, episodes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Copy these windows into a new array of shape [B, *shape, *field.shape]."""
        files, numbers = self._verified_files(maps, episodes), self.file[episodes]
        offsets = self.offset[episodes] + (self.origin[episodes] + starts * self.rows_per_step) * self._row_bytes
        rows, stride = math.prod(self.shape), self.row_stride
        size = ((rows - 1) * stride + 1) * self._row_bytes
        if stride > 1 and self._row_bytes > _LARGE_ROW_BYTES:
            offsets = (offsets[:, None] + np.arange(rows) * stride * self._row_bytes).ravel()
            numbers, size, stride = numbers.repeat(rows), self._row_bytes, 1
        places = zip(numbers.tolist(), offsets.tolist(), strict=True)
        data = bytearray().join([files[number][offset : offset + size] for number, offset in places])
        values = np.frombuffer(data, self.field.dtype).reshape(len(episodes), -1, *self.field.shape)[:, ::stride]
        return np.ascontiguousarray(values).reshape(len(episodes), *self.shape, *self.field.shape)

    def all_rows(self, maps: ShardMaps, episodes: np.ndarray) -> Iterator[np.ndarray]:
        """Yield every row of these episodes in chunks, going through one shard file after another."""
        episodes = episodes[np.argsort(self.file[episodes], kind="stable")]
        chunk_bytes = max(1, CHUNK_BYTES // self._row_bytes) * self._row_bytes
        chunk = bytearray()
        for group in np.split(episodes, np.flatnonzero(np.diff(self.file[episodes])) + 1):
            [file] = self._verified_files(maps, group).values()
            for data in (self._slice(file, episode) for episode in group):
                for start in range(0, len(data), chunk_bytes):
                    if len(chunk) >= chunk_bytes:
                        yield np.frombuffer(chunk, self.field.dtype).reshape(-1, *self.field.shape)
                        chunk = bytearray()
                    chunk += data[start : start + chunk_bytes]
        yield np.frombuffer(chunk, self.field.dtype).reshape(-1, *self.field.shape)

    def _verified_files(self, maps: ShardMaps, episodes: np.ndarray) -> dict[int, memoryview]:
        """Map the files of these episodes, and verify the checksum of each episode that is read for the first time."""
        files, is_verified = maps.get(set(self.file[episodes].tolist())), self._is_verified.numpy()
        for number in files if maps.limit else ():
            if maps.is_new_copy(number, id(self)):  # the copy that was verified may have been evicted since
                is_verified[self.file == number] = False
        for episode in set(episodes[~is_verified[episodes]].tolist()):
            number = int(self.file[episode])
            if not self._matches_checksum(files[number], episode):
                files[number] = maps.refetch(number)
                if not self._matches_checksum(files[number], episode):
                    folder, _, _, path = maps.files[number]
                    raise folder.damage(path, f"does not match its checksum at byte {self.offset[episode]}")
            is_verified[episode] = True
        return files

    def _matches_checksum(self, file: memoryview, episode: int) -> bool:
        return hash_bytes(np.frombuffer(self._slice(file, episode), np.uint8)).encode() == self.checksum[episode]

    def _slice(self, file: memoryview, episode: int) -> memoryview:
        return file[self.offset[episode] : self.offset[episode] + self.size[episode]]
