"""Check the spans of the episodes that share a LeRobot v3 video file."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class VideoSpan:
    """One episode's part of a video file, in seconds."""

    episode: int
    rows: int
    path: str  # below the source
    start: float = 0.0
    stop: float | None = None  # exclusive. None if the file holds only this episode
    file: tuple[int, ...] = ()  # v3.0's `chunk_index` and `file_index`
    all_spans: tuple[float, float] | None = None  # the start of the file's first episode, and the end of its last
    overlaps: int | None = None  # an episode that claims some of the same frames

    def problem(self, video: str) -> str | None:
        if self.overlaps is None:
            return None
        return (
            f"The spans of episodes {self.episode} and {self.overlaps} overlap in {video}. "
            "Correct `from_timestamp` and `to_timestamp`, or list the episode under `source.exclude`."
        )


def check_spans(spans: Sequence[VideoSpan], period: float) -> None:
    """Make the ends of one file's spans exclusive, and mark the spans that overlap."""
    half = period / 2
    in_time = sorted(spans, key=lambda span: (span.start, span.episode))
    stops = {span.episode: span.stop or 0.0 for span in spans}
    next_starts = [*(span.start for span in in_time[1:]), float("inf")]

    # Some converters write the last frame's time as the end. Then every span is one period short, with a gap after it.
    if all(
        abs(stops[span.episode] - span.start - (span.rows - 1) * period) < half and after - stops[span.episode] > half
        for span, after in zip(in_time, next_starts, strict=True)
    ):
        stops = {episode: stop + period for episode, stop in stops.items()}

    # LeRobot appends episodes in order. So a span that continues the unbroken run from time 0 is right, and one that
    # overlaps it is wrong. Of two other spans that overlap, either may be wrong.
    trusted, position = set(), 0.0
    for span in sorted(spans, key=lambda span: span.episode):
        if abs(span.start - position) < half:
            trusted.add(span.episode)
            position = stops[span.episode]

    for index, span in enumerate(in_time):
        span.stop, span.all_spans = stops[span.episode], (in_time[0].start, stops[in_time[-1].episode])
        last_row_ends = min(span.stop, span.start + span.rows * period)
        for other in map(in_time.__getitem__, range(index + 1, len(in_time))):
            if other.start > last_row_ends - half:
                span.stop = min(span.stop, other.start)  # spare frames end where the next episode starts
                break
            for one, another in ((span, other), (other, span)):
                if one.episode not in trusted:
                    one.overlaps = another.episode
