"""Announce a new version to downstream training, and record in the log that it was announced."""

from collections.abc import Callable

from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import Entry
from latentmill.store.version import Version


def announce_newest(folder: Folder, notify: Callable[[Version], None]) -> None:
    """Call `notify` if the current version has not been announced yet.

    The log entry is written afterwards, so a crash can repeat an announcement but never lose one.
    """
    head = log.head(folder)
    if (version := Version.current(folder, head)) is None or head.announced >= version.manifest.version:
        return
    notify(version)
    number = version.manifest.version

    def record(head: Entry) -> None:
        if head.announced < number:
            log.append(folder, head, kind="announce", note=f"v{number}", announced=number)

    log.at_head(folder, record)
