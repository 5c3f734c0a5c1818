"""A version as the layouts need it: one camera, and refusals for what a layout cannot hold."""

from collections.abc import Sequence

import numpy as np

from latentmill.core.errors import Error, JobError
from latentmill.core.text import some
from latentmill.reading.cache import Cache
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.shards import read_slice
from latentmill.store.version import Version


class Dataset:
    def __init__(self, uri: str, layout: str) -> None:
        self._version = Version.named(uri)
        self._layout = layout
        self.manifest = self._version.manifest
        self.rows = self._version.rows
        self.cache = Cache(self._version)
        if len(self.cache.cameras) > 1:
            raise self.refusal(f"has one camera, not {some(self.cache.cameras)}. Encode one with `source.cameras`")

    def field(self, name: str) -> Field:
        """A field that the layout cannot do without."""
        if name not in self.cache.fields:
            raise self.refusal(f"needs `{name}`, and this dataset has {some(self.cache.fields)}. Choose another layout")
        if lacking := [row.id for row in self.rows if self.manifest.stored_name(name) not in row.slices]:
            raise self.refusal(f"needs `{name}`, which the episodes {some(lacking)} lack. Exclude them")
        return self.cache.fields[name]

    def read(self, row: EpisodeRecord, name: str) -> np.ndarray:
        return read_slice(self._version.folder, row.slices[self.manifest.stored_name(name)])

    def leaving(self, row: EpisodeRecord, name: str) -> np.ndarray:
        """Actions or rewards such that row t leads from frame t to the next, whichever way the source has them."""
        return self.read(row, name)[self.manifest.alignment.transition(0, 1).start - row.slices[name].first_row :]

    def require_a_row_per_frame(self) -> None:
        alignment = self.manifest.alignment
        if (self.rows[0].time_stride, alignment.frame_stride, alignment.rows_per_frame) != (1, 1, 1):
            raise self.refusal("has one latent and one action for each frame, unlike this dataset. Choose another")

    def require_float16(self) -> None:
        statistics = self.cache.stats["latents"]
        if max(-statistics["min"].min(), statistics["max"].max()) > np.finfo(np.float16).max:
            raise self.refusal("stores float16, which these latents overflow. Read them with `latentmill.open`")

    def require_no_gap(self) -> None:
        """Where episodes are known by position, one that is left out would shift all that follow."""
        if gaps := [failure["episode"] for failure in self.manifest.failures]:
            raise Error(
                f"{self.cache.uri} lacks the failed episodes {some(gaps)}, and the `{self._layout}` layout goes by "
                "position, so it cannot have a gap. Mend them, or list them under `source.exclude`, and run again."
            )

    def require_numbered(self, rows: Sequence[EpisodeRecord]) -> None:
        """For files that are read beside their input, row for row, even an excluded episode is a gap."""
        for position, row in enumerate(rows):
            if row.id.rpartition("/")[2] != str(position):
                raise self.refusal(
                    f"goes by position, and episode {row.id} would be at {position}. Encode all episodes"
                )

    def refusal(self, reason: str) -> JobError:
        return JobError(f"Cannot export {self.cache.uri}: the `{self._layout}` layout {reason}.")
