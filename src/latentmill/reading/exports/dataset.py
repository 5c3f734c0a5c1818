"""A version as the layouts need it: one camera, and refusals for what a layout cannot hold."""

import numpy as np

from latentmill.core.errors import Error, JobError
from latentmill.core.text import natural_key, some
from latentmill.reading.cache import Cache
from latentmill.store.records import Field, Row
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
        if lacking := [row.id for row in self.rows if self._stored_name(name) not in row.slices]:
            raise self.refusal(f"needs `{name}`, which the episodes {some(lacking)} lack. Exclude them")
        return self.cache.fields[name]

    def read(self, row: Row, name: str) -> np.ndarray:
        return read_slice(self._version.folder, row.slices[self._stored_name(name)])

    def require_a_row_per_frame(self) -> None:
        alignment = self.manifest.alignment
        if (self.rows[0].time_stride, alignment.frame_stride, alignment.rows_per_frame) != (1, 1, 1):
            raise self.refusal("has one latent and one action for each frame, unlike this dataset. Choose another")

    def require_no_gap(self) -> None:
        """Where episodes are known by position, one that is left out would shift all that follow."""
        last = natural_key(self.rows[-1].episode)
        if gaps := [failure["episode"] for failure in self.manifest.failures if natural_key(failure["episode"]) < last]:
            raise Error(
                f"{self.cache.uri} lacks the failed episodes {some(gaps)}, and the `{self._layout}` layout goes by "
                "position, so later ones would shift. Mend them, or accept that with `source.exclude`, and run again."
            )

    def refusal(self, reason: str) -> JobError:
        return JobError(f"Cannot export {self.cache.uri}: the `{self._layout}` layout {reason}.")

    def _stored_name(self, name: str) -> str:
        return name if name in self.manifest.fields else f"{name}.{self.cache.cameras[0]}"
