"""Run a function in a child process that cannot outlive this one. Its errors are raised here.

Unlike multiprocessing, this never runs the caller's script again, and leaves no helper process or named resource.
"""

import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from latentmill.core.errors import Error, MachineError, describe
from latentmill.core.machine import exit_now, flush_output

_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", lambda *arguments: None)  # only Linux has it
_locals: WeakValueDictionary[int, threading.local] = WeakValueDictionary()


class DeathError(Error):
    """A child process ended before its work did. The message says how."""


class Subprocess:
    """Calls `function(connection, *arguments)`. The child ignores Ctrl-C and SIGTERM, which are for its parent.

    It is a fork, which starts at once and has the caller's modules. With an `environment` it is a new interpreter.
    """

    def __init__(
        self, function: Callable[..., None], *arguments: Any, environment: Mapping[str, str] | None = None
    ) -> None:
        ours, self._theirs = socket.socketpair()
        for end in (ours, self._theirs):
            end.setblocking(True)
        self.connection = Connection(ours.detach())
        self._status = 0
        started = Future[int]()
        # A thread of its own, since OpenMP hangs in the fork of a thread that has used it.
        self._parent = threading.Thread(
            target=self._fork, args=((function, *arguments), environment, started), name="latentmill-fork", daemon=True
        )
        self._parent.start()
        self.pid = started.result()
        if environment is not None:
            self.send((function, *arguments))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` will tell
            self.connection.send(message)

    def receive(self) -> Any:
        """The child's next message. Raises the error that ended it, or DeathError."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self._parent.join()
            code = os.waitstatus_to_exitcode(self._status)
            raise DeathError((code < 0 and signal.strsignal(-code)) or f"exit status {code}") from None
        if isinstance(message, BaseException):
            raise message
        return message

    def signal(self, number: int) -> None:
        if self._parent.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self, seconds: float = 0) -> None:
        """Give it so long to end, and then kill it."""
        try:
            self._parent.join(seconds)
        finally:
            self.signal(signal.SIGKILL)
            self._parent.join(5)  # a process that hangs in a driver cannot be killed
            self.connection.close()

    def _fork(self, call: tuple[Any, ...], environment: Mapping[str, str] | None, started: Future[int]) -> None:
        parent, _kept = os.getpid(), _thread_locals()
        flush_output()  # or both processes would print what is buffered
        try:
            # Lance and Python warn of every fork. No read is under way in ours, and Lance restarts its threads.
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
        except OSError as error:
            started.set_exception(MachineError(f"Cannot start a process: {describe(error)}. Free some memory."))
            return
        if not pid:
            try:
                self._be_child(parent, call, environment)
            finally:
                os._exit(1)
        started.set_result(pid)
        # The child is killed when this thread ends.
        with self._theirs, suppress(OSError):
            try:
                self._status = os.waitpid(pid, 0)[1]
            finally:
                self._theirs.shutdown(socket.SHUT_RDWR)  # also for other processes that have inherited it

    def _be_child(self, parent: int, call: tuple[Any, ...], environment: Mapping[str, str] | None) -> None:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            return
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # the parent's objects are not ours to close, and scanning them would copy their pages
        if environment is None:
            _serve(self._theirs.fileno(), call)
        self._theirs.set_inheritable(True)
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({self._theirs.fileno()})"]
        os.execve(sys.executable, command, {**environment, "PYTHONPATH": os.pathsep.join(sys.path)})


def _thread_locals() -> list[object]:
    """What every thread keeps in a `threading.local`.

    A fork would free those of the other threads. PyAV keeps a converter there, which then waits for its own threads.
    """
    kinds = (threading.local, *threading.local.__subclasses__())
    # After `gc.freeze`, as in a child, the collector finds no older object. So PyAV's is also looked up in its module.
    in_pyav = getattr(sys.modules.get("av.video.frame"), "__dict__", {}).values()
    _locals.update({id(own): own for own in [*gc.get_referrers(*kinds), *in_pyav] if type(own) in kinds})
    return gc.get_referents(*gc.get_referents(*_locals.values()))


def _serve(handle: int, call: tuple[Any, ...] | None = None) -> NoReturn:
    connection = Connection(handle)
    try:
        function, *arguments = call or connection.recv()
        function(connection, *arguments)
    except SystemExit as ending:
        exit_now(ending.code if isinstance(ending.code, int) else 1)
    except BaseException as error:
        connection.send(_portable(error))
    exit_now(0)


def _portable(error: BaseException) -> BaseException:
    """Pickling drops the traceback, and fails for some errors."""
    if isinstance(error, Error | KeyboardInterrupt):
        return error
    report = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(describe(error))
    copy.add_note(f"In a child process:\n{report}")
    return copy


def interrupt_on_sigterm() -> None:
    """In a child: raise KeyboardInterrupt once, so that it saves its work, and is not interrupted in that."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
