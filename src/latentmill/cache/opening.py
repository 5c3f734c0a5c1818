"""`latentmill.open`. It lives apart from `run`, so that the light install can import it."""

import os

from latentmill.cache.cache import Cache
from latentmill.cache.disk_cache import DiskCache
from latentmill.core.uris import is_remote
from latentmill.store.version import Version


def open(
    uri: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None, cache_size: int | str | None = None
) -> Cache:
    """Open `<store>/<name>`, optionally with `@v7` or `@tag`. The result stays on that version.

    Shards are copied into `cache_dir` as they are needed, up to `cache_size`: bytes, or text such as "200GB".
    """
    version = Version.named(uri)
    is_wanted = cache_dir is not None or (cache_size is not None and is_remote(version.folder.uri))
    return Cache(version, DiskCache(cache_dir, cache_size) if is_wanted else None)
