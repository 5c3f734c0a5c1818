"""Turn a parser's exception into an error that names the file, and says whether it is damaged or not supported."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from latentmill.core.errors import EpisodeError, Error, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.filesystems.disk import BROKEN_LINK
from latentmill.sources.embedded import open_file

# The first bytes of well-formed files that people save under the suffix of another format.
_OTHER_FORMATS = {
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II\*\0|MM\0\*",
    "JPEG XL": rb"\0\0\0\x0cJXL ",
    "HEIF or AVIF": rb"....ftyp(heic|avif)",
    "MPEG-TS": rb"G@.{186}G",
    "Flash video": rb"FLV\x01",
    "Ogg": rb"OggS",
    "gzip": rb"\x1f\x8b\x08",
}


class ColumnError(EpisodeError):
    """An array cannot be read. If it is only a carried column, it is reported as unread and the episode goes on."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary  # the reason without the file's name, so that it is the same for all episodes


@contextmanager
def explained(info: FileInfo) -> Iterator[None]:
    """Raise an EpisodeError that names the file for any exception that its content causes."""
    try:
        yield
    except Error:
        raise
    except NotImplementedError as error:
        raise unsupported(info.uri, describe(error)) from None
    except Exception as error:
        raise_if_machine_fault(error, f"Reading {info.uri}")
        raise damaged(info, describe(error)) from None


def damaged(info: FileInfo, cause: str) -> EpisodeError:
    """The error for a file that failed to parse. Its first bytes may show a better explanation than damage."""
    if info.stamp == BROKEN_LINK:
        return EpisodeError(broken_link(info))
    with suppress(FileNotFoundError), open_file(info) as file:
        head = file.read(256)
        if head.startswith(b"version https://git-lfs"):
            return EpisodeError(f"{info.uri} is a Git LFS pointer, not the file. Run `git lfs pull`.")
        # A Zarr chunk has no suffix, and may rightly be in one of these formats.
        if re.search(r"\.[a-z][^./]*$", info.uri.lower()) and (kind := other_format(head)):
            return unsupported(info.uri, f"it is a {kind} file")
    if "bad version number" in cause:  # HDF5's words for a structure that it does not know
        return EpisodeError(
            f"{info.uri} is from a newer HDF5 than this h5py reads, or is damaged: {cause}. "
            "Run `pip install --upgrade h5py`. If that does not help, copy the file again."
        )
    return EpisodeError(f"{info.uri} is truncated or damaged: {cause}. Copy it again, or wait until it is complete.")


def unsupported(where: str, cause: str) -> EpisodeError:
    return EpisodeError(f"{where} is not supported: {cause}. Convert it to a format that docs/sources.md lists.")


def incomplete(cause: str) -> EpisodeError:
    """The error for files of one episode that disagree about its length."""
    return EpisodeError(f"{cause}. Copy it again, or list the episode under `source.exclude`.")


def broken_link(info: FileInfo) -> str:
    return f"{info.uri} is a link to a file that does not exist. Mount or restore its target."


def other_format(head: bytes) -> str | None:
    return next((name for name, start in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL)), None)
