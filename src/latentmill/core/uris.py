"""Resolve and classify local paths, URIs and Hugging Face Hub ids."""

import os
import unicodedata
from typing import NamedTuple

from latentmill.core.errors import JobError


class FileInfo(NamedTuple):
    uri: str
    size: int
    modified: float  # seconds since the epoch
    stamp: str  # changes whenever the content may have changed
    inode: int = 0  # detects a file that was swapped by renaming its folder; may differ between machines


def is_remote(uri: str) -> bool:
    return uri.startswith(("s3://", "gs://", "az://", "hf://"))


def resolve(uri: str | os.PathLike[str], base: str = "") -> str:
    """Normalise a path or URI. A relative path starts at `base`."""
    uri = os.fspath(uri).removeprefix("file://")
    if is_remote(uri):
        return uri.rstrip("/")
    if "://" in uri:
        raise JobError(
            f"{uri}: this is not a local path, nor an s3://, gs://, az:// or hf:// URI. "
            "Copy or mount it, and name that path."
        )
    if is_remote(base) and not os.path.isabs(uri):
        scheme, _, folder = base.partition("://")
        return f"{scheme}://{os.path.normpath(os.path.join(folder, uri))}"
    path = os.path.normpath(os.path.join(base, os.path.expanduser(uri)))
    return path if path.isascii() else _as_on_disk(path)


def _as_on_disk(path: str) -> str:
    """Find the spelling of `path` that exists. An accented letter can be one code point or, as on macOS, two."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise JobError(f"{path!a} has characters that this locale cannot encode. Set LC_ALL=C.UTF-8.") from None
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)


def absolute(uri: str) -> str:
    return uri if is_remote(uri) else os.path.abspath(uri)


def is_hub_id(text: str) -> bool:
    """Whether `text` looks like `owner/model` or `owner/model@revision`, and not like a file."""
    parts = text.partition("@")[0].split("/")
    named = all(part[:1].isalnum() and part.isascii() and " " not in part for part in parts)
    return len(parts) == 2 and named and not text.endswith((".pt", ".pth", ".ckpt", ".bin", ".jit", ".safetensors"))
