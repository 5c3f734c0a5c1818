"""A camera whose frames are PNG or JPEG pictures: numbered files, or rows of a table."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from latentmill.core.episode import Allocate, FrameChunk
from latentmill.core.errors import EpisodeError
from latentmill.core.text import natural_key
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.damage import explained, other_format, unsupported
from latentmill.sources.embedded import read_file
from latentmill.sources.limits import check_frame_shape
from latentmill.sources.readers.selection import in_chunks, only_wanted
from latentmill.sources.tree import stem


def is_frame(name: str) -> bool:
    """A picture with no number, such as preview.png, is not one of the frames."""
    return name.lower().endswith(suffixes.PICTURES) and re.search("[0-9]", name.rpartition("/")[2]) is not None


def series(files: Mapping[str, FileInfo]) -> dict[str, list[FileInfo]]:
    """Group the pictures of one folder by their name without its number (`rgb` for rgb_0.png), and sort each group."""
    groups: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    # If a frame exists as both PNG and JPEG, the PNG sorts last and replaces the JPEG.
    for name in sorted(files, key=lambda name: name.lower().endswith(".png")):
        groups[re.sub(r"[-_. ]*[0-9]+[-_. ]*(?=\D*$)", "", stem(name), count=1)][stem(name)] = files[name]
    if len(groups) > 1 and all(len(group) == 1 for group in groups.values()):  # such as names that are times
        groups = {"": {name: file for group in groups.values() for name, file in group.items()}}
    return {key: [group[name] for name in sorted(group, key=natural_key)] for key, group in groups.items()}


@dataclass(frozen=True)
class Pictures:
    """A camera of encoded pictures. Only the selected ones are decoded."""

    count: int
    read: Callable[[], Iterable[tuple[FileInfo, bytes]]]  # the bytes of each PNG or JPEG, and the file that holds them
    digest: None = None
    is_bgr: bool = False  # red and blue were swapped before encoding

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        return map(FrameChunk, in_chunks(self._decoded(wanted)))

    def _decoded(self, wanted: Sequence[int]) -> Iterator[np.ndarray]:
        shape = None
        for index, (file, data) in only_wanted(self.read(), wanted, self.count, "A camera"):
            with explained(file):
                frame = _decode(data, file.uri, self.is_bgr)
            if (shape := shape or frame.shape) != frame.shape:
                raise EpisodeError(
                    f"{file.uri} is {frame.shape[:2]} at frame {index}, but earlier frames are {shape[:2]}. Remove it."
                )
            yield frame


def frames_of(files: Sequence[FileInfo]) -> Pictures:
    _check_numbers(files)
    return Pictures(len(files), lambda: ((file, read_file(file)) for file in files))


def _decode(data: bytes, uri: str, is_bgr: bool = False) -> np.ndarray:
    """Decode to upright RGB uint8 [H, W, 3]. The picture may also be grey, RGBA or 16-bit, or have a palette."""
    from PIL import Image, ImageOps

    if not data.startswith((b"\xff\xd8", b"\x89PNG")) and (kind := other_format(data)):
        raise unsupported(uri, f"it holds a {kind} picture")
    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
        check_frame_shape((image.height, image.width), uri)
        image.load()  # a PNG may have its EXIF data after the pixels
        if "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        if is_bgr:  # Pillow swaps the channels while it copies them out, much faster than NumPy
            swapped = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "BGR")
            return np.frombuffer(swapped, np.uint8).reshape(image.height, image.width, 3)
        if image.mode == "RGB":
            return np.asarray(image)
        if image.mode.startswith("I"):  # Pillow's own conversion clips at 255
            return np.rint(np.asarray(image) / 257).astype(np.uint8)[..., None].repeat(3, axis=2)
        # Through RGBA, since a palette may have transparency.
        return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _check_numbers(files: Sequence[FileInfo]) -> None:
    """Refuse a gap in consecutive numbers. Counting rows would miss one lost frame, since T - 1 actions also fit."""
    numbers = [int(re.findall("[0-9]+", stem(file.uri))[-1]) for file in files]
    steps = [after - before for before, after in pairwise(numbers)]
    if 2 * steps.count(1) >= len(steps):
        for index, step in enumerate(steps):
            if step > 1 or step == 0:
                problem = f"Frame {numbers[index] + 1} is missing after" if step else "A second frame has the number of"
                raise EpisodeError(f"{problem} {files[index].uri}. Fix that, or renumber the frames.")
