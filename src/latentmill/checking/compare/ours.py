"""Our side of a comparison: what a version stores, and the source frames that it was made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmill.cache.cache import Cache
from latentmill.checking.compare.matching import TOLERANCES, OurRows, scalings_of
from latentmill.checking.compare.theirs import Given
from latentmill.checking.origin import job_of
from latentmill.checking.sample import latent_names
from latentmill.checking.source_frames import SourceFrames
from latentmill.core.episode import Episode
from latentmill.core.errors import EpisodeError, JobError, SourceError
from latentmill.core.specs import PixelSpec
from latentmill.store.records import EpisodeRecord
from latentmill.store.version import Version
from latentmill.transforms.rgb import to_rgb
from latentmill.transforms.short_keys import calls_in


@dataclass(frozen=True)
class Case:
    """What the other side gives for one stored camera of an episode, a clip, or all clips of an episode."""

    records: Sequence[EpisodeRecord]
    camera: str
    given: Mapping[str, Given]

    @property
    def id(self) -> str:
        return self.records[0].id if len(self.records) == 1 else self.records[0].episode


class Ours:
    """The source is opened only when it is needed, so files can be compared without it."""

    def __init__(self, version: Version, job_file: str | None) -> None:
        self.version, self.recipe, self.cache = version, version.manifest.recipe, Cache(version)
        self.job, self._has_job_file = job_of(version, job_file), job_file is not None
        self._read: tuple[str, dict[str, np.ndarray]] | None = None  # the frames of the last episode

    def tolerance(self, given: Given, is_stored: bool = True) -> float:
        """What is not stored is computed now, in float32."""
        precisions = self.version.manifest.precisions if is_stored else []
        theirs = TOLERANCES["bfloat16" if given.is_bfloat16 else "float32"]
        return max([theirs, *(TOLERANCES[own] for own in precisions)])

    def check_may_run(self, with_model: bool) -> None:
        """Code that only a manifest names is never run."""
        if not self._has_job_file and (calls_in(self.recipe) or (with_model and self.recipe.encoder == "python")):
            raise JobError(f"{self.version.uri} was encoded by Python code of its job. To run it, give --job.")

    def stored_name(self, case: Case, key: str) -> str | None:
        """`latents` stands for a camera's first output, such as `mu`."""
        record = case.records[0]
        names = [f"{key}.{case.camera}", key]
        if key == "latents":
            names += [name for name in latent_names(record) if record.slices[name].field.camera == case.camera]
        return next((name for name in names if name in self.cache[record.id]), None)

    def latents_key(self, case: Case) -> str | None:
        """The key under which they give the model's first output."""
        first = self.stored_name(case, "latents")
        return next((key for key in case.given if self.stored_name(case, key) == first), None)

    def rows(self, case: Case, key: str) -> OurRows:
        name = str(self.stored_name(case, key))
        parts = [self.cache[record.id][name] for record in case.records]
        field = self.version.manifest.fields.get(name)
        return self.as_rows(parts, field.grid if field else None, name.partition(".")[0])

    def as_rows(self, parts: Sequence[np.ndarray], grid: tuple[int, int] | None, name: str) -> OurRows:
        scalings = scalings_of(self.recipe, grid) if name in ("mu", "latents", "condition") else None
        return OurRows(np.concatenate(parts), grid, count_clips([len(part) for part in parts]), scalings)

    def source_cameras(self, camera: str) -> list[str]:
        return self.recipe.named_cameras if self.recipe.tile else [camera]

    def episode(self, record: EpisodeRecord) -> Episode:
        try:
            return self._source.open(record)
        except EpisodeError as error:
            raise SourceError(f"Episode {record.episode} cannot be read. {error} Name its source with --job.") from None

    def frame_numbers(self, record: EpisodeRecord) -> Sequence[int]:
        return self._source.encoded_frames(record, self.episode(record))

    def frames(self, record: EpisodeRecord, camera: str) -> np.ndarray:
        """All of the source episode's frames, as RGB uint8 [T, H, W, 3]."""
        if self._read is None or self._read[0] != record.episode:
            self._read = record.episode, {}
        if camera not in (read := self._read[1]):
            episode = self.episode(record)
            wanted = range(episode.cameras[camera].count)
            read[camera] = np.stack(list(self._source.frames(record, episode, camera, wanted)))
        return read[camera]

    def frames_as_stored(self, record: EpisodeRecord, camera: str) -> np.ndarray:
        """A copy, with the job's flip and colour order undone: a script does those itself."""
        undo = PixelSpec(channels="last", order=self.recipe.pixels.order, flip=self.recipe.pixels.flip)
        return to_rgb(self.frames(record, camera), undo).copy()

    def close(self) -> None:
        if "_source" in vars(self):
            self._source.close()

    @cached_property
    def _source(self) -> SourceFrames:
        return SourceFrames(self.version, self.job)


def count_clips(lengths: Sequence[int]) -> int:
    """Only clips of one length can have an axis of their own."""
    return len(lengths) if len(set(lengths)) == 1 else 1
