"""Zarr v2 arrays whose chunks are pictures: JPEG XL, as UMI writes them, or JPEG 2000, as Diffusion Policy does."""

import io
from typing import Any

import numcodecs
import numpy as np

from latentmill.sources.read_errors import require

_DECODERS = {"imagecodecs_jpegxl": "jpegxl_decode", "imagecodecs_jpeg2k": "jpeg2k_decode"}


def with_picture_codec(described: dict[str, Any]) -> dict[str, Any]:
    """Replace such a compressor in an array's metadata. Its settings concern only encoding, and differ by release."""
    if (decoder := _DECODERS.get((described.get("compressor") or {}).get("id", ""))) is None:
        return described
    numcodecs.register_codec(_Pictures)
    settings = {"id": _Pictures.codec_id, "decoder": decoder, "shape": described["chunks"], "dtype": described["dtype"]}
    return described | {"compressor": settings}


class _Pictures(numcodecs.abc.Codec):  # type: ignore[misc]
    codec_id = "latentmill_pictures"

    def __init__(self, decoder: str, shape: list[int], dtype: str) -> None:
        self.decoder, self.shape, self.dtype = decoder, shape, dtype

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        imagecodecs = require("imagecodecs", "imagecodecs", "Zarr chunks of JPEG XL or JPEG 2000")
        # Given its output, the decoder refuses a picture of another size before it allocates anything.
        return getattr(imagecodecs, self.decoder)(buf, out=np.empty(self.shape, self.dtype).squeeze())

    def encode(self, buf: Any) -> bytes:
        """numcodecs requires this method of every codec."""
        raise io.UnsupportedOperation("sources are read-only")
