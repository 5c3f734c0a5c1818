"""latentmill's errors. The class says what is at fault, which decides whether a run goes on."""

import errno
import shlex
from collections.abc import Callable, Iterable

from latentmill.core.report import Fix, RunReport, Stage, by_purpose, combined

_FLAGS = {"as_name": "--as NAME", "force": "--force"}


def for_command_line(error: "Error") -> str:
    advice = (f"{purpose}, run with {' '.join(map(_flag, own))}." for purpose, own in by_purpose(error.fixes).items())
    return " ".join([error.cause, *advice])


def _flag(fix: Fix) -> str:
    return shlex.join(["--set", f"{fix.key}={fix.value}"]) if fix.is_job_key else _FLAGS[fix.key]


class Error(Exception):
    """The base of every error that latentmill raises. Its message names the cause and the fix."""

    exit_status = 1
    fixes: tuple[Fix, ...] = ()
    wording: Callable[["Error"], str] = staticmethod(for_command_line)  # a flow sets its own

    def __init__(self, *arguments: object, fixes: Iterable[Fix] = ()) -> None:
        super().__init__(*arguments)
        self.fixes = tuple(fixes)

    def __str__(self) -> str:
        return self.wording(self)

    @property
    def cause(self) -> str:
        """The message without the fixes."""
        return super().__str__()

    def __reduce__(self) -> tuple[object, ...]:
        """Errors travel between processes, and a subclass's `__init__` may take other arguments than its message."""
        return _restored, (type(self), self.args), vars(self)


def _restored(kind: type[Error], arguments: tuple[object, ...]) -> Error:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class JobError(Error):
    """The call or the job is wrong."""

    exit_status = 2


class NotFoundError(JobError, FileNotFoundError):
    """A dataset or a version does not exist."""


class SourceError(Error):
    """The source as a whole cannot be read."""


class EpisodeError(Error):
    """One episode cannot be read, encoded or validated. It is set aside, and the run goes on."""

    def __init__(self, reason: str, stage: Stage = "read") -> None:
        super().__init__(reason)
        self.stage = stage


class LeftOutError(EpisodeError):
    """`source.where` leaves an episode out. That ends the work on it, and is not recorded as a failure."""

    def __init__(self, missing_keys: list[str]) -> None:
        super().__init__("Its metadata does not match `source.where`.")
        self.missing_keys = missing_keys


class ModelError(EpisodeError):
    """The model raised an error, or ran out of memory, on one episode."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "encode")


class MisfitError(EpisodeError):
    """A pixel or time key of the job does not fit an episode."""


class MachineError(Error):
    """The network, a disk or a device failed. It ends the run and never counts against an episode."""


class DamageError(Error):
    """A stored file is missing or has changed since it was written."""


class ChangedError(Error):
    """The weights, code or job have changed since a version was made with them."""


class BlockedError(Error):
    """A check on a dataset as a whole failed, so it was not published."""

    report: RunReport | None = None

    @classmethod
    def of(cls, report: RunReport) -> "BlockedError":
        causes = (dataset.blocked for dataset in report.datasets.values() if dataset.blocked)
        fixes = combined(fix for dataset in report.datasets.values() for fix in dataset.fixes)
        error = cls(" ".join(causes), fixes=fixes)
        error.report = report
        return error


# The error numbers that a malformed or missing file can cause. Any other means that the machine is at fault.
_DATA_ERRNOS = {None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.EOVERFLOW}


def raise_if_machine_fault(error: BaseException, doing: str) -> None:
    """Raise a MachineError if `error`, or any error that caused it, comes from the machine and not from the data."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, MachineError):
            raise link
        is_from_system = isinstance(link, OSError) and link.errno not in _DATA_ERRNOS
        if is_from_system or isinstance(link, MemoryError | ImportError):
            raise MachineError(f"{doing} failed: {describe(link)}. Fix that on this machine and run again.") from error
        link = link.__cause__ or link.__context__


def describe(error: BaseException) -> str:
    """Shorten another library's error to one line, for quoting in a message."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "..."
