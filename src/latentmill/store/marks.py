"""Mark a version in the log: with a tag, which keeps it from gc, or as announced to training."""

import re
from collections.abc import Callable

from latentmill.core.errors import JobError, NotFoundError
from latentmill.core.messages import some
from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import Entry
from latentmill.store.version import Version, select


def set_tag(folder: Folder, selector: str | None, name: str) -> int:
    """Put the tag on the selected version, moving it if it exists, and return that version's number."""
    if not re.fullmatch(r"\w[\w.-]*", name) or re.fullmatch(r"v[0-9]+", name):
        raise JobError(f"A tag cannot be {name!r}. Use letters, digits, `.`, `_` and `-`, but not a name such as v7.")

    def attempt(head: Entry) -> int:
        number = select(folder, head, selector)  # raises if gc has removed the version
        if head.tags.get(name) != number:
            log.append(folder, head, kind="tag", note=f"{name} on v{number}", tags=head.tags | {name: number})
        return number

    return log.at_head(folder, attempt)


def delete_tag(folder: Folder, name: str) -> None:
    def attempt(head: Entry) -> None:
        if name not in head.tags:
            raise NotFoundError(f"{folder.uri} has no tag {name!r}. Its tags: {some(head.tags)}.")
        tags = {tag: number for tag, number in head.tags.items() if tag != name}
        log.append(folder, head, kind="tag", note=f"{name} deleted", tags=tags)

    log.at_head(folder, attempt)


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
