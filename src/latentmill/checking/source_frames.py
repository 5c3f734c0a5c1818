"""Read frames from a version's source, but only of episodes that are still what the encoder read."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from latentmill.checking.origin import NAME
from latentmill.config.job import Job, Request
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import ChangedError, EpisodeError
from latentmill.core.messages import some
from latentmill.pipeline.planning.listing import Listing
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.worker.pixel_range import Pixels
from latentmill.pipeline.worker.reader import Reader
from latentmill.pipeline.worker.selection import select
from latentmill.sources.read_errors import changed_episodes, classifying_errors
from latentmill.sources.registry import source_class
from latentmill.store.records import Entry, EpisodeRecord
from latentmill.store.version import Version


class SourceFrames:
    def __init__(self, version: Version, job: Job) -> None:
        # Colour order and flipping come from the version, since no content hash would show that a job's differ.
        spec = job.source.model_copy(update={"pixels": version.manifest.recipe.pixels, "where": None})
        self._version, self._job = version, job.model_copy(update={"source": spec})
        self._listing = Listing(job.source)
        self._stamps = self._listing.stamps
        self._pixels = Pixels(spec, self._listing.format)
        self._source = source_class(self._listing.format)(spec)
        self._contents: dict[str, str] = {}
        self._opened: set[EpisodeRef] = set()

    def open(self, record: EpisodeRecord) -> Episode:
        """Raises ChangedError if the episode differs from what was encoded, and EpisodeError if it cannot be read."""
        if (ref := self._listing.episodes.get(record.episode)) is None:
            raise EpisodeError("The source no longer has it.")
        if ref.problem:
            raise EpisodeError(ref.problem)
        # A stamp also changes when files are copied or named by another path, so then the content decides.
        if self._stamps[ref.id] != self._version.stamps.get(ref.id) and self._content(ref) != record.content:
            raise ChangedError(f"Episode {ref.id} has changed in the source.")
        self._opened.add(ref)
        with classifying_errors(ref):
            return self._source.read_annotated(ref)

    def encoded_frames(self, record: EpisodeRecord, episode: Episode) -> Sequence[int]:
        """Return the numbers of the source frames that were encoded, or none if no clip is the record's."""
        spans = (frames for frames in self.clips(record, episode) if len(frames) == record.length)
        return next((frames for frames in spans if frames[0] == record.first_frame), ())

    def clips(self, record: EpisodeRecord, episode: Episode) -> list[Sequence[int]]:
        """Return the numbers of the source frames in each clip of the record's episode."""
        return [clip.frames for clip in select(self._version.manifest.recipe, episode, record.content).clips]

    def frames(
        self, record: EpisodeRecord, episode: Episode, camera: str, wanted: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yield the frames with these ascending numbers, as RGB uint8 [H, W, 3]."""
        ref, left = self._listing.episodes[record.episode], len(wanted)
        with classifying_errors(ref):
            for chunk in episode.cameras[camera].select(wanted):
                yield from (frame.copy() for frame in self._pixels.to_rgb(chunk.frames))
                if not (left := left - len(chunk.frames)):
                    return

    def check_unchanged(self) -> None:
        """Call it after the last read. Files that were written meanwhile may have given other frames."""
        if changed := changed_episodes(self._opened):
            raise ChangedError(
                f"The files of {some(sorted(changed))} in {self._job.source.path} changed while the report read them. "
                "Make the report again."
            )

    def close(self) -> None:
        self._source.close()

    def _content(self, ref: EpisodeRef) -> str:
        """Hash the episode with the reader that a run uses."""
        if ref.id not in self._contents:
            manifest = self._version.manifest
            dataset = DatasetPlan(self._version.folder.uri, manifest.recipe, None, Entry(), to_read={ref.id: "report"})
            plan = Plan(
                "report", 0, self._job, Request(), "", self._listing.format, manifest.alignment, {NAME: dataset}, [], {}
            )
            with closing(Reader(plan)) as reader:
                self._contents[ref.id] = reader.content(ref, NAME)
        return self._contents[ref.id]
