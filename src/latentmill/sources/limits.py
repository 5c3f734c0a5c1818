"""Size limits. They are checked against a file's header, before any memory is allocated."""

from latentmill.core.errors import EpisodeError
from latentmill.core.specs import MAX_FRAME_SIDE

CHUNK_BYTES = 8 * 2**20  # frames are read in chunks of about this size
MAX_ARRAY_BYTES = 16 * 2**30  # for an array that must be in memory whole
MAX_EPISODES = 10_000_000  # in one file
LARGE_ARRAY_BYTES = 512 * 2**20
MAX_EXPANSION = 100  # a large array may be at most this many times the size of its file


def check_size(size: int, what: str, stored: int | None = None) -> None:
    """Refuse an array of `size` bytes that is too large to load. `stored` is the size of the file that holds it."""
    if size > MAX_ARRAY_BYTES:
        raise EpisodeError(
            f"{what} claims {size / 2**30:,.0f} GiB, and at most {MAX_ARRAY_BYTES // 2**30} GiB are read at once. "
            "If the file is not damaged, store it in smaller parts."
        )
    if stored is not None:
        check_expansion(size, what, stored)


def check_expansion(size: int, what: str, stored: int) -> None:
    if size > max(LARGE_ARRAY_BYTES, MAX_EXPANSION * stored):
        raise EpisodeError(
            f"{what} claims {size / 2**30:,.1f} GiB, but only {stored:,} bytes are stored. "
            "Check its shape. If the shape is right, save it uncompressed or in smaller parts."
        )


def check_frame_shape(shape: tuple[int, ...], what: str) -> None:
    if not all(0 < side <= MAX_FRAME_SIDE for side in shape):
        raise EpisodeError(f"{what} has frames of {shape}: each side must be from 1 to {MAX_FRAME_SIDE:,}. Check it.")
