"""An episode as a source lists it, and as it reads it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from latentmill.core.uris import FileInfo

Role = Literal["latent", "steps", "actions", "rewards", "column"]


@dataclass(frozen=True, slots=True)
class EpisodeRef:
    """Where an episode lies. Listing one reads none of its frames."""

    id: str
    files: tuple[FileInfo, ...]  # every file that it reads
    at: tuple[int, ...] = ()  # its place in a file that holds several, in the format's own terms
    frames: int | None = None  # where the listing tells
    problem: str | None = None  # why it cannot be read, where the listing tells
    notes: str = ""  # what the listing learnt elsewhere, and `read` needs. A change moves the episode's stamp


@dataclass(frozen=True)
class Frames:
    """One camera of one episode. Each call of `chunks` reads it anew, in order, in bounded memory."""

    count: int
    chunks: Callable[[], Iterator[np.ndarray]]  # [n, ...] as stored; `core.pixels` makes RGB of them
    digest: str | None = None  # a hash of what they are decoded from, where that spares decoding them


@dataclass(frozen=True)
class Episode:
    cameras: dict[str, Frames]
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # `actions`, `actions.<key>`, `rewards`, others
    task: str | None = None
    split: str | None = None


def role_of(column: str) -> Role:
    if column == "actions" or column.startswith("actions."):
        return "actions"
    return "rewards" if column == "rewards" else "column"
