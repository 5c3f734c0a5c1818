"""What every layout uses: the version that it reads, and the folder that it writes into."""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from latentmill.cache.cache import Cache
from latentmill.core.errors import Error, JobError, MachineError, describe
from latentmill.core.hashing import raw_bytes
from latentmill.core.messages import some
from latentmill.filesystems.partial_file import PARTIAL_PREFIX
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.shards import read_slice
from latentmill.store.version import Version

MANY_CAMERA_LAYOUTS = ("webdataset", "lingbot")


class ExportedVersion:
    """Reads a version, and refuses what the layout cannot hold."""

    def __init__(self, uri: str, layout: str) -> None:
        self._version = Version.named(uri)
        self._layout = layout
        self.manifest = self._version.manifest
        self.records = self._version.records
        self.cache = Cache(self._version)
        if self.manifest.source_settings.get("shift_actions") and layout != "webdataset":
            raise self.refusal("needs an action for every transition, and `source.shift_actions` leaves some without")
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


class Target:
    def __init__(self, folder: Path, suffix: str, force: bool) -> None:
        self.folder = folder
        self.partials: dict[Path, Path] = {}  # each file's temporary path
        self._force = force
        suffix = suffix.strip().lstrip("_")
        if "/" in suffix or "\\" in suffix or not suffix.isprintable():
            raise JobError(f"--suffix cannot be {suffix!r}. Give a part of a file name, such as v2.")
        self._suffix = suffix and f"_{suffix}"

    def path(self, name: str) -> Path:
        """Return the final path of the file `name`, with the suffix before its extension."""
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise JobError(f"The file {name!r} would lie outside {self.folder}. Rename its episode.")
        path = self.folder / name
        return path.with_name(path.stem + self._suffix + path.suffix)

    def open(self, name: str) -> BinaryIO:
        path = self.path(name)
        if os.path.lexists(path) and not self._force:
            raise JobError(f"{path} exists. Export into another folder, add --suffix, or replace it with --force.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.partials[path] = path.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
        return self.partials[path].open("xb")

    def write_npy(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, parts: Iterable[np.ndarray]) -> None:
        """Write an .npy file from consecutive parts of the array, so that it is never in memory whole."""
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        with self.open(name) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for part in parts:
                file.write(raw_bytes(part.astype(dtype, copy=False)))

    def write_text(self, name: str, text: str) -> None:
        with self.open(name) as file:
            file.write(text.encode() + b"\n")


@contextmanager
def staged(folder: str | os.PathLike[str], suffix: str, force: bool) -> Iterator[Target]:
    """Write files under temporary names, and rename them at the end in the order in which they were opened."""
    if "://" in str(folder):
        raise JobError(f"An export cannot write to {folder}. Name a local folder, and copy it from there.")
    target = Target(Path(folder).expanduser(), suffix, force)
    try:
        yield target
        for partial in target.partials.values():
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        for path, partial in target.partials.items():
            partial.replace(path)
    except OSError as error:
        raise MachineError(f"Cannot write to {folder}: {describe(error)}. Check its space and permissions.") from error
    finally:
        for partial in target.partials.values():
            partial.unlink(missing_ok=True)
