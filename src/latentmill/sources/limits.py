"""How much a source reads at once, and the sizes beyond which it refuses a file."""

from latentmill.core.errors import EpisodeError
from latentmill.core.specs import MAX_FRAME_SIDE

CHUNK_BYTES = 8 * 2**20
MAX_ARRAY_BYTES = 16 * 2**30  # of one array that has to be in memory whole
MAX_EPISODES = 10_000_000  # in one file


def check_size(size: int, what: str) -> None:
    """Refuse from a header's claim, before anything is allocated."""
    if size > MAX_ARRAY_BYTES:
        raise EpisodeError(
            f"{what} claims {size / 2**30:,.0f} GiB, and at most {MAX_ARRAY_BYTES // 2**30} GiB are read at once. "
            "If the file is not damaged, store it in smaller parts."
        )


def check_frame_shape(shape: tuple[int, ...], what: str) -> None:
    if not all(0 < side <= MAX_FRAME_SIDE for side in shape):
        raise EpisodeError(f"{what} has frames of {shape}: each side must be from 1 to {MAX_FRAME_SIDE:,}. Check it.")
