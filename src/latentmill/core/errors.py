"""Our errors, sorted by whose fault they are, since that decides what happens next."""

import errno

from latentmill.core.report import RunReport, Stage


class Error(Exception):
    """The base of every error that latentmill raises. Its message names the cause and the fix."""

    exit_status = 1


class JobError(Error):
    """The call or the job is wrong."""

    exit_status = 2


class NotFoundError(JobError, FileNotFoundError):
    """A dataset or a version does not exist."""


class SourceError(Error):
    """The source as a whole cannot be read."""


class EpisodeError(Error):
    """One episode is at fault. It is set aside and the run goes on."""

    def __init__(self, reason: str, stage: Stage = "read") -> None:
        super().__init__(reason)
        self.stage = stage


class MachineError(Error):
    """The network, a disk or a device failed. It ends the run and never counts against an episode."""


class DamageError(Error):
    """A stored file is missing, or is not what was written."""


class ChangedError(Error):
    """The weights, code or job that made a version are no longer what they were."""


class BlockedError(Error):
    """A check on a dataset as a whole failed, so it was not published."""

    report: RunReport | None = None


# What readers of a malformed file run into. Any other error number speaks of the machine.
_DATA_ERRNOS = {None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.EOVERFLOW}


def raise_if_machine_fault(error: BaseException, doing: str) -> None:
    """Raise a MachineError if `error`, or one that a library wrapped in it, is not the data's fault."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, MachineError):
            raise link
        is_from_system = isinstance(link, OSError) and link.errno not in _DATA_ERRNOS
        if is_from_system or isinstance(link, MemoryError | ImportError):
            raise MachineError(f"{doing} failed: {describe(link)}. Mend that on this machine and run again.") from error
        link = link.__cause__ or link.__context__


def describe(error: BaseException) -> str:
    """Another library's error as one short line, to be quoted in one of ours."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "..."
