"""The log's record of which version training has been told of."""

from collections.abc import Callable

from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import Entry
from latentmill.store.version import Version


def announce_newest(folder: Folder, tell: Callable[[Version], None]) -> None:
    """The record is written after `tell`, so a crash repeats an announcement and never loses one."""
    head = log.head(folder)
    if (version := Version.current(folder, head)) is None or head.announced >= version.manifest.version:
        return
    tell(version)
    number = version.manifest.version

    def record(head: Entry) -> None:
        if head.announced < number:
            log.append(folder, head, kind="announce", note=f"v{number}", announced=number)

    log.at_head(folder, record)
