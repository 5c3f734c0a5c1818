"""Read the members of a zip archive in place, from any thread. A member's URI is `<the archive's URI>/<its name>`."""

import errno
import threading
import weakref
import zipfile

from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file
from latentmill.sources.damage import explained
from latentmill.sources.limits import check_size
from latentmill.sources.tree import Tree


class ZipArchive:
    def __init__(self, info: FileInfo) -> None:
        self.info = info
        self._lock = threading.Lock()  # in some releases of Python, concurrent reads share one position
        with explained(info):
            file = open_file(info)
            weakref.finalize(self, file.close)  # frames may still be read after the source has opened another archive
            self._zip = zipfile.ZipFile(file)

    def tree(self) -> Tree:
        names = (name for name in self._zip.namelist() if not name.endswith("/") and "/._" not in f"/{name}")
        return Tree({name: self.member(name) for name in names}, is_one_file=False)

    def member(self, name: str) -> FileInfo:
        return self.info._replace(uri=f"{self.info.uri}/{name}", size=self._zip.getinfo(name).file_size)

    def stat(self, uri: str) -> FileInfo | None:
        try:
            return self.member(uri.removeprefix(f"{self.info.uri}/"))
        except KeyError:
            return None

    def read(self, uri: str, start: int = 0, size: int | None = None) -> bytes:
        if (member := self.stat(uri)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such member", uri)
        check_size(member.size, uri, self.info.size)
        with self._lock, self._zip.open(uri.removeprefix(f"{self.info.uri}/")) as file:
            file.seek(start)
            return file.read(-1 if size is None else size)
