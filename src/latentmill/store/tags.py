"""Tags: names for versions. gc never removes a tagged version."""

import re

from latentmill.core.errors import JobError, NotFoundError
from latentmill.core.messages import some
from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import Entry
from latentmill.store.version import select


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
