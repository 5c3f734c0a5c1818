"""The files of one dataset: written once, and checked whenever they are read."""

import json
import re
import secrets
from datetime import UTC, datetime
from typing import TypeVar

from pydantic import ValidationError

from latentmill.core.errors import DamageError, Error, JobError, MachineError, describe
from latentmill.core.hashing import hash_bytes
from latentmill.core.uris import FileInfo, absolute, is_remote
from latentmill.filesystems import connect
from latentmill.filesystems.base import ArchivedError, Upload
from latentmill.filesystems.disk import Disk
from latentmill.filesystems.partial_file import PARTIAL_PREFIX
from latentmill.store.records import FORMAT, FileRef, Record

R = TypeVar("R", bound=Record)

_PATH = re.compile(r"(log|history|versions|tables|shards|receipts|plans)/[\w.-]*\w", re.ASCII)
_PROBE = "log/probe"
CARD = "README.md"  # for people. No record names it, and it lies outside the folders that gc lists


def unique_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(6)}"


class Folder:
    def __init__(self, uri: str) -> None:
        self.uri = uri  # as the user spelt it
        self._root = absolute(uri)
        self._is_probed = False

    def locate(self, path: str) -> str:
        if not _PATH.fullmatch(path):
            raise DamageError(f"{self.uri} names the file {path!r}, which is not one of a dataset's. Do not trust it.")
        return f"{self._root}/{path}"

    def list(self, part: str) -> dict[str, FileInfo]:
        """The files in one of the dataset's subfolders, by their path in the dataset."""
        files = connect(self._root).walk(f"{self._root}/{part}")
        paths = {file.uri.removeprefix(self._root + "/"): file for file in files}
        return {path: file for path, file in paths.items() if _PATH.fullmatch(path)}

    def has(self, path: str) -> bool:
        return connect(self._root).stat(self.locate(path)) is not None

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        try:
            return connect(self._root).read(self.locate(path), start, size)
        except FileNotFoundError:
            raise self.damage(path, "is missing") from None
        except ArchivedError:
            raise MachineError(
                f"{self.uri}/{path} is archived. Restore it, and keep the store out of archives."
            ) from None

    def read_checked(self, file: FileRef) -> bytes:
        data = self.read(file.path)
        if hash_bytes(data) != file.checksum:
            raise self.damage(file.path, "does not match its checksum")
        return data

    def read_record(self, path: str, model: type[R]) -> R:
        data = self.read(path)
        first_line, _, rest = data.partition(b"\n")
        if first_line != _checksum_line(rest):
            raise self.damage(path, "does not match its checksum")
        if (found := _format_of(data)) != FORMAT:
            raise Error(f"{self.uri}/{path} has format {found}; this latentmill reads format {FORMAT}. Upgrade it.")
        try:
            return model.model_validate_json(data)
        except ValidationError as error:
            raise self.damage(path, f"is not valid ({describe(error)})") from None

    def create(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists."""
        self._probe()
        return connect(self._root).create(self.locate(path), data)

    def write(self, path: str, data: bytes) -> FileRef:
        """Write a file whose name is unique."""
        if not self.create(path, data):
            raise MachineError(f"{self.uri}/{path} already exists, though its name is random. Run again.")
        return FileRef(path=path, checksum=hash_bytes(data))

    def start_upload(self, path: str) -> Upload:
        self._probe()
        return connect(self._root).start_upload(self.locate(path))

    def delete(self, paths: set[str]) -> None:
        connect(self._root).delete([self.locate(path) for path in sorted(paths)])

    def read_card(self) -> bytes | None:
        try:
            return connect(self._root).read(f"{self._root}/{CARD}")
        except FileNotFoundError:
            return None

    def write_card(self, data: bytes, replaces: bool) -> None:
        """A store can only create files, so a card that is replaced is absent for a moment."""
        storage, uri = connect(self._root), f"{self._root}/{CARD}"
        if replaces:
            storage.delete([uri])
        storage.create(uri, data)

    def delete_partial_files(self, before: float) -> None:
        """Delete what killed writers left on a disk. A writer that is still alive then writes its file again."""
        if not is_remote(self._root):
            files = (file for file in Disk().walk(self._root) if file.uri.rpartition("/")[2].startswith(PARTIAL_PREFIX))
            Disk().delete([file.uri for file in files if file.modified < before])

    def damage(self, path: str, problem: str) -> DamageError:
        return DamageError(
            f"{self.uri}/{path} {problem}. If gc has removed this version, open a newer one. Otherwise restore the "
            "file, or run `latentmill verify` on the dataset and then the job."
        )

    def _probe(self) -> None:
        """Some servers ignore create-if-absent, and there two publishers would overwrite each other."""
        if self._is_probed:
            return
        storage = connect(self._root)
        if all(storage.create(self.locate(_PROBE), unique_name().encode()) for _ in range(2)):
            raise JobError(
                f"{self.uri}: this store lets a conditional write (If-None-Match, ifGenerationMatch) replace a file, "
                "so publishing to it is not safe. Upgrade the server, or choose another store."
            )
        self._is_probed = True


def encode_record(record: Record) -> bytes:
    """JSON whose first line holds the checksum of all the other lines."""
    rest = record.model_dump_json().encode().removeprefix(b"{") + b"\n"
    return _checksum_line(rest) + b"\n" + rest


def _checksum_line(rest: bytes) -> bytes:
    return b'{"checksum": "%s",' % hash_bytes(rest).encode()


def _format_of(data: bytes) -> object:
    # We write the key first, which spares parsing a large record twice.
    if match := re.match(rb'[^\n]*\n"format":(\d+),', data):
        return int(match[1])
    return json.loads(data).get("format")
