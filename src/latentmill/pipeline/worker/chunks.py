"""What the read stage gives out: chunks of frames, and then what is known of their episode."""

import heapq
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import EpisodeRef, Yuv
from latentmill.core.errors import EpisodeError
from latentmill.pipeline.worker.background import in_background
from latentmill.pipeline.worker.selection import Selection
from latentmill.store.records import EpisodeRecord


@dataclass(eq=False)
class Reading:
    """What is known of one episode. The reader yields it after the episode's last chunk."""

    ref: EpisodeRef
    datasets: list[str]  # that need it
    selections: dict[str, Selection] = field(default_factory=dict)  # by dataset
    misfits: dict[str, EpisodeError] = field(default_factory=dict)  # for the datasets that cannot take it
    cameras: list[str] = field(default_factory=list)  # that some dataset needs
    source_frames: int = 0
    decoded: Sequence[int] = ()  # the numbers of the source frames that are read
    columns: dict[str, Column] = field(default_factory=dict)
    split: str | None = None
    unread: Mapping[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # for each dataset, the hash of what its encoder reads
    reused: dict[str, list[EpisodeRecord]] = field(default_factory=dict)  # for the datasets that have its latents
    frozen: set[str] = field(default_factory=set)  # cameras
    black: set[str] = field(default_factory=set)
    error: EpisodeError | None = None

    @property
    def column_bytes(self) -> int:
        return sum(column.values.nbytes for column in self.columns.values())

    def selection_for(self, dataset: str) -> Selection:
        if dataset in self.misfits:
            raise self.misfits[dataset]
        return self.selections[dataset]


@dataclass(frozen=True)
class Chunk:
    """The next frames of one camera."""

    reading: Reading
    camera: str
    start: int  # the position of the first in `reading.decoded`
    frames: np.ndarray  # RGB uint8 [n, H, W, 3], or YUV planes
    yuv: Yuv | None


def in_step(decode: Callable[[str], Generator[Chunk]], cameras: list[str], has_own_threads: bool) -> Iterator[Chunk]:
    """Always the next chunk of the camera that is furthest behind, so that tiling holds back only a chunk of each."""
    with ExitStack() as stack:
        each = (in_background(decode, [name], 1, ahead=1) if has_own_threads else decode(name) for name in cameras)
        yield from heapq.merge(*(stack.enter_context(closing(chunks)) for chunks in each), key=lambda c: c.start)
