"""The folder that an export writes into."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.hashing import raw_bytes
from latentmill.filesystems.partial_file import PARTIAL_PREFIX


class Target:
    def __init__(self, folder: Path, suffix: str, force: bool) -> None:
        self.folder = folder
        self.partials: dict[Path, Path] = {}
        self._force = force
        suffix = suffix.strip().lstrip("_")
        if "/" in suffix or "\\" in suffix or not suffix.isprintable():
            raise JobError(f"--suffix cannot be {suffix!r}. Give a part of a file name, such as v2.")
        self._suffix = suffix and f"_{suffix}"

    @property
    def paths(self) -> list[Path]:
        return list(self.partials)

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
