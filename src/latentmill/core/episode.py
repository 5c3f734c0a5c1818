"""An episode: where it lies, and its cameras and columns once it is opened."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import well_formed
from latentmill.core.uris import FileInfo

Role = Literal["latent", "steps", "actions", "rewards", "column"]


@dataclass(frozen=True, slots=True)
class EpisodeRef:
    """Where an episode lies. Listing one reads none of its frames."""

    id: str
    files: tuple[FileInfo, ...]  # every file that it reads
    at: tuple[int, ...] = ()  # its place in a file that holds several, in the format's own terms
    frames: int | None = None  # its length, if the listing knows it
    problem: str | None = None  # why it cannot be read, if the listing knows that
    notes: str = ""  # whatever else `read` needs from the listing. Changing it changes the episode's stamp
    files_missing: bool = False  # the `problem` is that files it needs are gone, so `missing: keep` applies
    annotations: str = ""  # its row of `source.annotations`, as JSON. The listing adds it, and no format does


@dataclass(frozen=True)
class Yuv:
    """How to turn 8-bit YUV 4:2:0 into RGB."""

    matrix: Literal["bt601", "bt709"]
    full_range: bool


class FrameChunk(NamedTuple):
    """A few consecutive frames. With `yuv` they are uint8 [n, H * 3 / 2, W]: the Y, U and V planes end to end."""

    frames: np.ndarray  # otherwise [n, ...] as stored
    yuv: Yuv | None = None


# Gives the memory for a chunk: uint8 [n, *shape], with room for at least one frame of that shape.
Allocate = Callable[[tuple[int, ...]], np.ndarray]


class Camera(Protocol):
    """One camera of one episode."""

    @property
    def count(self) -> int: ...

    @property
    def digest(self) -> str | None:
        """A hash of the compressed frames, if there is one. It saves decoding them to see whether they changed."""

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        """Read the frames with these ascending numbers, in bounded memory. A number may repeat.

        A video may give its decoder's planes if `allow_yuv` is set, and may put its chunks `into` the caller's memory.
        """


@dataclass(frozen=True)
class Frames:
    """A camera that is stored as arrays. Each call of `chunks` reads it again, in order, in bounded memory."""

    count: int
    chunks: Callable[[], Iterator[np.ndarray]]  # [n, ...] as stored
    digest: str | None = None
    last: Callable[[], np.ndarray] | None = None  # reads only the last frame, as [1, ...]

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        start = 0
        for chunk in self.chunks():
            own = wanted[bisect_left(wanted, start) : bisect_left(wanted, start + len(chunk))]
            if isinstance(own, range) and own:  # a view is enough
                yield FrameChunk(chunk[own[0] - start : own[-1] - start + 1 : own.step])
            elif len(own):
                yield FrameChunk(chunk[np.subtract(own, start)])
            start += len(chunk)
        check_frame_count(start, self.count)


@dataclass(frozen=True)
class Episode:
    cameras: Mapping[str, Camera]
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # `actions`, `actions.<key>`, `rewards`, others
    task: str | None = None
    split: str | None = None
    unread: Mapping[str, str] = field(default_factory=dict)  # a camera, column or file: why it is not read
    metadata: Mapping[str, Any] = field(default_factory=dict)  # facts about the whole episode, as JSON values
    times: np.ndarray | None = None  # of each frame, in seconds. Without them, a video's own timestamps are the clock
    channels: Mapping[str, list[str]] = field(default_factory=dict)  # the names of a column's channels, where known

    def __post_init__(self) -> None:
        """JSON may hold half of a surrogate pair, which no file or table can store."""
        whole = {
            "columns": {well_formed(name): _well_formed_texts(values) for name, values in self.columns.items()},
            "task": self.task and well_formed(self.task),
            "split": self.split and well_formed(self.split),
            "unread": {well_formed(name): well_formed(why) for name, why in self.unread.items()},
        }
        for name, value in whole.items():
            object.__setattr__(self, name, value)


def _well_formed_texts(values: np.ndarray) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "U":
        return values
    return np.array(list(map(well_formed, values.ravel().tolist())), values.dtype).reshape(values.shape)


def check_frame_count(read: int, expected: int, where: str = "A camera") -> None:
    if read != expected:
        raise EpisodeError(f"{where}: {read} frames were read, not {expected}. Copy it again.")


def role_of(column: str) -> Role:
    if column == "actions" or column.startswith("actions."):
        return "actions"
    return "rewards" if column == "rewards" else "column"
