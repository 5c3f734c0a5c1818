"""Read a version for an export, and refuse what the layout cannot hold."""

from collections.abc import Sequence

import numpy as np

from latentmill.cache.cache import Cache
from latentmill.core.errors import Error, JobError
from latentmill.core.messages import some
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.shards import read_slice
from latentmill.store.version import Version

MANY_CAMERA_LAYOUTS = ("webdataset", "lingbot")


class Dataset:
    def __init__(self, uri: str, layout: str) -> None:
        self._version = Version.named(uri)
        self._layout = layout
        self.manifest = self._version.manifest
        self.records = self._version.records
        self.cache = Cache(self._version)
        if len(self.cache.cameras) > 1 and layout not in MANY_CAMERA_LAYOUTS:
            raise self.refusal(f"holds one camera, not {some(self.cache.cameras)}. Choose one in `source.cameras`")

    def field(self, name: str) -> Field:
        """Return a field that the layout needs, or refuse if any episode lacks it."""
        if name not in self.cache.fields:
            raise self.refusal(f"needs `{name}`, and this dataset has {some(self.cache.fields)}. Choose another layout")
        if lacking := [record.id for record in self.records if self.manifest.stored_name(name) not in record.slices]:
            raise self.refusal(f"needs `{name}`, which the episodes {some(lacking)} lack. Exclude them")
        return self.cache.fields[name]

    def read(self, record: EpisodeRecord, name: str) -> np.ndarray:
        return read_slice(self._version.folder, record.slices[self.manifest.stored_name(name)])

    def read_leaving(self, record: EpisodeRecord, name: str) -> np.ndarray:
        """Read actions or rewards so that row t leads from frame t to frame t + 1, whatever the source's alignment."""
        return self.read(record, name)[self.manifest.alignment.transition(0, 1).start - record.slices[name].first_row :]

    def require_one_step_per_frame(self) -> None:
        alignment = self.manifest.alignment
        strides = self.records[0].time_stride, alignment.frame_stride, alignment.rows_per_frame
        if strides != (1, 1, 1) or self.manifest.recipe.skips_or_repeats_frames:
            raise self.refusal("needs one latent and one action for each frame. Choose another layout")

    def require_float16(self) -> None:
        statistics = self.cache.stats["latents"]
        if max(-statistics["min"].min(), statistics["max"].max()) > np.finfo(np.float16).max:
            raise self.refusal("stores float16, which these latents overflow. Read them with `latentmill.open`")

    def require_no_gap(self) -> None:
        """Refuse failed episodes. The layouts identify episodes by position, so a gap would shift all later ones."""
        if gaps := [failure["episode"] for failure in self.manifest.failures]:
            raise Error(
                f"{self.cache.uri} lacks the failed episodes {some(gaps)}, and the `{self._layout}` layout identifies "
                "episodes by position, so it cannot have a gap. Repair them, or list them under `source.exclude`, and "
                "run again."
            )

    def require_numbered(self, records: Sequence[EpisodeRecord]) -> None:
        """Refuse excluded episodes too. Some files are read beside the source's own, and must match its rows."""
        for position, record in enumerate(records):
            if record.id.rpartition("/")[2] != str(position):
                raise self.refusal(
                    f"needs every episode in order, and episode {record.id} would be at {position}. Encode all episodes"
                )

    def refusal(self, reason: str) -> JobError:
        return JobError(f"Cannot export {self.cache.uri}: the `{self._layout}` layout {reason}.")
