"""What the read stage gives out: chunks of frames, and then what is known of their episode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import EpisodeRef, Yuv
from latentmill.core.errors import EpisodeError
from latentmill.pipeline.worker.selection import Selection

if TYPE_CHECKING:
    from latentmill.pipeline.worker.reuse import Kept
    from latentmill.transforms.preprocessing import Preprocessing


@dataclass(eq=False)
class Reading:
    """What is known of one episode. It follows the episode's last chunk."""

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
    kept: dict[str, "Kept"] = field(default_factory=dict)  # for the datasets that have some of its parts
    frozen: set[str] = field(default_factory=set)  # cameras
    black: set[str] = field(default_factory=set)
    error: EpisodeError | None = None
    will_retry: bool = False  # its decoder died, and another Reading takes its place

    @property
    def column_bytes(self) -> int:
        return sum(column.values.nbytes for column in self.columns.values())

    def findings(self) -> dict[str, Any]:
        """The fields that decoding may change."""
        return {name: getattr(self, name) for name in ("misfits", "contents", "frozen", "black", "error")}

    def selection_for(self, dataset: str) -> Selection:
        if dataset in self.misfits:
            raise self.misfits[dataset]
        return self.selections[dataset]


@dataclass(frozen=True)
class Chunk:
    """The next frames of one camera."""

    reading: Reading
    datasets: tuple[str, ...]  # the keys of the models that they are for
    camera: str
    start: int  # the position of the first in `reading.decoded`
    frames: np.ndarray  # RGB [n, H, W, 3], or YUV planes. They are uint8, unless a resize gave float32
    yuv: Yuv | None
    held_bytes: int  # the episode's part of the memory budget


@dataclass(frozen=True)
class Feed:
    """How a model wants its frames."""

    dataset: str
    takes_yuv: bool
    preprocessing: "Preprocessing | None"  # if the reader is to crop and resize them
    held_frames: float  # by a video model, for each camera. Infinite if it takes whole episodes
    cameras: Sequence[str] = ()  # if it takes only some of the dataset's
    frames: Sequence[int] | None = None  # if it takes only the frames at these positions of each clip


Feeds = dict[str, Feed]  # by the model's key
Ask = Callable[[Reading], Feeds]  # which models need the frames of an episode that has been opened
