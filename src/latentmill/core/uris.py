"""Naming files: local paths, s3:// and hf:// URIs, and hub ids."""

import os
import unicodedata
from typing import NamedTuple

from latentmill.core.errors import JobError


class FileInfo(NamedTuple):
    uri: str
    size: int
    modified: float  # seconds since the epoch
    stamp: str  # moves whenever the content may have
    inode: int = 0  # tells apart files that a renamed folder swapped; may differ between machines


def is_remote(uri: str) -> bool:
    return uri.startswith(("s3://", "hf://"))


def resolve(uri: str | os.PathLike[str], base: str = "") -> str:
    """Start a relative path at `base`, and spell the result in one way."""
    uri = os.fspath(uri).removeprefix("file://")
    if is_remote(uri):
        return uri.rstrip("/")
    if "://" in uri:
        raise JobError(f"{uri}: this is no local path, s3:// or hf:// URI. Copy or mount it, and name that path.")
    if is_remote(base) and not os.path.isabs(uri):
        scheme, _, folder = base.partition("://")
        return f"{scheme}://{os.path.normpath(os.path.join(folder, uri))}"
    path = os.path.normpath(os.path.join(base, os.path.expanduser(uri)))
    return path if path.isascii() else _as_on_disk(path)


def _as_on_disk(path: str) -> str:
    """An accent can be one character or two, which look the same. macOS writes the latter."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise JobError(f"{path!a} cannot be named in this locale. Set LC_ALL=C.UTF-8.") from None
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)


def absolute(uri: str) -> str:
    return uri if is_remote(uri) else os.path.abspath(uri)


def is_hub_id(text: str) -> bool:
    """Whether `text` looks like `owner/model` or `owner/model@revision`, and not like a file."""
    parts = text.partition("@")[0].split("/")
    named = all(part[:1].isalnum() and part.isascii() and " " not in part for part in parts)
    return len(parts) == 2 and named and not text.endswith((".pt", ".pth", ".ckpt", ".bin", ".jit", ".safetensors"))
