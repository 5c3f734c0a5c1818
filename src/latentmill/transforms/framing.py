"""What the host tells the device about a stream's frames, and how it packs the cameras of a tiled frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentmill.core.episode import FrameChunk, Yuv
from latentmill.core.specs import FrameSpec
from latentmill.transforms.augment import Augment

TILED = "tiled"  # the camera under which tiled frames are stored


class Packed(NamedTuple):
    """One camera's part of a packed frame."""

    name: str | None
    shape: tuple[int, ...]
    yuv: Yuv | None


@dataclass(frozen=True)
class Framing:
    """Frames of one shape can share a batch if their framing is equal."""

    yuv: Yuv | None = None  # None for RGB
    camera: str | None = None  # if it has pixel settings of its own
    packed: tuple[Packed, ...] = ()  # for `tile`: a frame is the bytes of these cameras, end to end
    augment: Augment | None = None
    only_first: bool = False  # whether the model gets zeros in place of every later frame
    is_resized: bool = False  # whether the host has cropped and resized the frames


class Framed(NamedTuple):
    frames: np.ndarray  # uint8 [n, ...]
    framing: Framing


def framed(spec: FrameSpec, chunks: Mapping[str, FrameChunk], is_resized: bool = False) -> Framed:
    """The frames to send to the device, from those of one camera, or from equally many of each tiled camera."""
    if not spec.tile:
        [(camera, (frames, yuv))] = chunks.items()
        return Framed(frames, Framing(yuv, camera if camera in spec.special_cameras else None, is_resized=is_resized))
    packed = tuple(Packed(camera, frames.shape[1:], yuv) for camera, (frames, yuv) in chunks.items())
    rows = [frames.reshape(len(frames), -1) for frames, _ in chunks.values()]
    if any(own.dtype != np.uint8 for own in rows):  # a resize on the host has given floats
        rows = [own / np.float32(255) if own.dtype == np.uint8 else own for own in rows]
    return Framed(np.hstack(rows), Framing(packed=packed, is_resized=is_resized))


def each_framed(spec: FrameSpec, chunks: Mapping[str, FrameChunk]) -> dict[str, Framed]:
    """The same for all cameras of a dataset, by the camera under which their latents are stored."""
    if spec.tile:
        return {TILED: framed(spec, chunks)}
    return {camera: framed(spec, {camera: chunk}) for camera, chunk in chunks.items()}


class CameraJoiner:
    """Holds the frames of the cameras that are ahead, until the others have caught up."""

    def __init__(self, cameras: Sequence[str]) -> None:
        self._held: dict[str, list[FrameChunk]] = {camera: [] for camera in cameras}
        self._given = 0

    def add(self, camera: str, chunk: FrameChunk) -> list[tuple[int, dict[str, FrameChunk]]]:
        """Take a camera's next frames. Returns the frames that all cameras now have, and the position of the first."""
        self._held[camera].append(chunk)
        ready = []
        while all(self._held.values()):
            count, heads = min(len(held[0].frames) for held in self._held.values()), {}
            for name, held in self._held.items():
                frames, yuv = held[0]
                heads[name] = FrameChunk(frames[:count], yuv)
                held[:1] = [FrameChunk(frames[count:], yuv)] if count < len(frames) else []
            ready.append((self._given, heads))
            self._given += count
        return ready
