"""A camera whose frames are PNG or JPEG pictures: numbered files, or rows of a table."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from latentmill.core.episode import Allocate, FrameChunk
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.cameras import check_range_is_used, rgb_of_deep
from latentmill.sources.damage import explained, other_format, unsupported
from latentmill.sources.embedded import open_file, read_file
from latentmill.sources.filetypes.frame_chunks import in_chunks, only_wanted
from latentmill.sources.limits import check_frame_shape
from latentmill.sources.tree import stem

_PNG_HEAD = 26  # bytes. The last two are the bit depth and the colour type


def is_frame(name: str) -> bool:
    """A picture with no number, such as preview.png, is not one of the frames."""
    return name.lower().endswith(suffixes.PICTURES) and re.search("[0-9]", name.rpartition("/")[2]) is not None


@dataclass(frozen=True)
class EncodedPictures:
    """A camera of encoded pictures. Only the selected ones are decoded."""

    count: int
    read: Callable[[], Iterable[tuple[FileInfo, bytes]]]  # the bytes of each PNG or JPEG, and the file that holds them
    digest: None = None
    is_bgr: bool = False  # red and blue were swapped before encoding
    is_deep_grey: bool = False  # if that is known without reading the pictures
    white: int | None = None  # of 16-bit pictures

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        return map(FrameChunk, in_chunks(self._decoded(wanted)))

    def _decoded(self, wanted: Sequence[int]) -> Iterator[np.ndarray]:
        shape, is_checked = None, self.white is not None
        for index, (file, data) in only_wanted(self.read(), wanted, self.count, "A camera"):
            if not is_checked and _is_16_bit(data):
                is_checked = True
                check_range_is_used((self._decode(*picture) for picture in self.read()), file.uri)
            frame = self._decode(file, data)
            if (shape := shape or frame.shape) != frame.shape:
                raise EpisodeError(
                    f"{file.uri} is {frame.shape[:2]} at frame {index}, but earlier frames are {shape[:2]}. Remove it."
                )
            yield frame

    def _decode(self, file: FileInfo, data: bytes) -> np.ndarray:
        """Decode to upright RGB uint8 [H, W, 3]. The picture may also be grey, RGBA or 16-bit, or have a palette."""
        from PIL import ImageOps

        if not data.startswith((b"\xff\xd8", b"\x89PNG")) and (kind := other_format(data)):
            raise unsupported(file.uri, f"it holds a {kind} picture")
        with explained(file), opened(data) as image:
            check_frame_shape((image.height, image.width), file.uri)
            image.load()  # a PNG may have its EXIF data after the pixels
            if self.white and _is_16_bit(data):
                image = _scaled(data, self.white, image.info)
            if "exif" in image.info:
                ImageOps.exif_transpose(image, in_place=True)
            if self.is_bgr:  # Pillow swaps the channels while it copies them out, much faster than NumPy
                swapped = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "BGR")
                return np.frombuffer(swapped, np.uint8).reshape(image.height, image.width, 3)
            if image.mode == "RGB":
                return np.asarray(image)
            if image.mode.startswith("I"):  # Pillow's own conversion clips at 255
                return np.rint(np.asarray(image) / 257).astype(np.uint8)[..., None].repeat(3, axis=2)
            # Through RGBA, since a palette may have transparency.
            return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def frames_of(files: Sequence[FileInfo]) -> EncodedPictures:
    check_numbers(files)
    head = b""
    for first in (file for file in files[:1] if file.uri.lower().endswith(".png")):
        with explained(first), open_file(first) as stream:
            head = stream.read(_PNG_HEAD)
    return EncodedPictures(
        len(files), lambda: ((file, read_file(file)) for file in files), is_deep_grey=is_deep_grey(head)
    )


def opened(data: bytes) -> Any:
    """Read a picture's header. `Image.open` would apply a size limit of its own, which is lower than ours."""
    from PIL import JpegImagePlugin, PngImagePlugin

    is_png = data.startswith(b"\x89PNG")
    return (PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile)(io.BytesIO(data))


def is_deep_grey(data: bytes) -> bool:
    return _is_16_bit(data) and data[_PNG_HEAD - 1 : _PNG_HEAD] == b"\0"


def _is_16_bit(data: bytes) -> bool:
    return data.startswith(b"\x89PNG") and data[_PNG_HEAD - 2 : _PNG_HEAD - 1] == b"\x10"


def _scaled(data: bytes, white: int, info: dict[Any, Any]) -> Any:
    """An RGB picture from a 16-bit PNG. Pillow would drop the lower byte of each colour."""
    import av
    from PIL import Image

    codec: Any = av.CodecContext.create("png", "r")
    frames = codec.decode(av.Packet(data)) or codec.decode(None)
    image = Image.fromarray(rgb_of_deep(frames[0], white))
    image.info = info
    return image


def number_of(file: FileInfo) -> int:
    """The last number in its path, or 0."""
    return int(["0", *re.findall("[0-9]+", stem(file.uri))][-1])


def check_numbers(files: Sequence[FileInfo]) -> None:
    """Refuse a gap in consecutive numbers. Counting rows would miss one lost frame, since T - 1 actions also fit."""
    numbers = list(map(number_of, files))
    steps = [after - before for before, after in pairwise(numbers)]
    if 2 * steps.count(1) >= len(steps):
        for index, step in enumerate(steps):
            if step > 1 or step == 0:
                problem = f"Frame {numbers[index] + 1} is missing after" if step else "A second frame has the number of"
                raise EpisodeError(f"{problem} {files[index].uri}. Fix that, or renumber the frames.")
