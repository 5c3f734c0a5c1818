"""Observe which modules a user's code imports, also those that the process had loaded before."""

import builtins
import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from latentmill.encoders.weights.local_files import bound_imports, is_installed, references

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

observer: ContextVar["Imports | None"] = ContextVar("observer", default=None)


class Imports:
    """Collects what the user's code imports on a thread whose `observer` it is."""

    def __init__(self, entries: Iterable[str], folders: Iterable[str]) -> None:
        """`entries` are each `module:name` that the job names, and `folders` hold the user's code."""
        self.names = {entry.partition(":")[0] for entry in entries}  # later ones may be functions or classes
        self._packages = {name.partition(".")[0] for name in self.names}
        self._folders = [os.path.abspath(folder) for folder in folders]
        self.scripts: set[str] = set()  # the files that were run, with or without an entry in sys.modules
        _install_hooks()

    def is_own(self, name: str, file: str | None) -> bool:
        """Whether a module is the user's code, and not a library's."""
        top = name.partition(".")[0]
        if not file or file.startswith("<") or top == "latentmill":
            return False
        return top in self._packages if is_installed(file) else not file.startswith(_STANDARD_LIBRARY)

    def loaded_own(self) -> dict[str, Path]:
        """The source file of each of the user's modules in this process, among its thousands of others."""
        files = ((name, module, _file_of(module)) for name, module in list(sys.modules.items()))
        return {name: path for name, module, file in files if self.is_own(name, file) and (path := source_of(module))}

    def modules(self) -> dict[str, ModuleType]:
        """The imported modules, with all that the user's own among them had imported before we looked."""
        found, queue = {}, list(self.names)
        while queue:
            name = queue.pop()
            if name not in found and (module := sys.modules.get(name)):
                found[name] = module
                queue.append(name.rpartition(".")[0])
                if (file := source_of(module)) and self.is_own(name, str(file)):
                    queue += [*bound_imports(module, file), *references(module)]
        return found

    def is_called_by_own(self, frame: FrameType | None) -> bool:
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("importlib", "runpy", "pkgutil"):
            frame = frame.f_back
        if frame and frame.f_code.co_filename == __file__:
            return self.is_called_by_own(frame.f_back)
        return frame is not None and self.is_own(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)

    def note_by_name(self, module: ModuleType, caller: FrameType) -> None:
        """A library such as Hydra may also import the user's module for them."""
        name, file = getattr(module, "__name__", ""), source_of(module)
        is_beside_job = file and any(map(file.is_relative_to, self._folders)) and self.is_own(name, str(file))
        if is_beside_job or self.is_called_by_own(caller):
            self.names.add(name)


def source_of(module: object) -> Path | None:
    file = _file_of(module)
    return Path(os.path.abspath(file)) if file.endswith(".py") and os.path.isabs(file) else None


def _file_of(module: object) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")  # a lazy module would import on `getattr`


@functools.cache
def _install_hooks() -> None:
    """Python has no hook for importing a module that is loaded already, so this wraps both ways to import."""
    bootstrap: Any = importlib._bootstrap  # `import_module` may be bound under any name, but it always calls this
    statement, by_name = builtins.__import__, bootstrap._gcd_import

    def on_statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = statement(name, globals, locals, fromlist, level)
        if (imports := observer.get()) and imports.is_called_by_own(sys._getframe(1)):
            imports.names.update(_named(name, (globals or {}).get("__package__"), fromlist, level))
        return module

    def on_name(*arguments: Any, **keywords: Any) -> Any:
        module = by_name(*arguments, **keywords)
        if imports := observer.get():
            imports.note_by_name(module, sys._getframe(1))
        return module

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and (imports := observer.get()) and imports.is_called_by_own(sys._getframe(1)):
            imports.scripts.add(getattr(arguments[0], "co_filename", ""))

    builtins.__import__, bootstrap._gcd_import = on_statement, on_name
    sys.addaudithook(on_event)


def _named(name: str, package: str | None, members: Any, level: int) -> Iterator[str]:
    with suppress(ImportError):
        yield (name := importlib.util.resolve_name("." * level + name, package))
        yield from (f"{name}.{member}" for member in members or ())
