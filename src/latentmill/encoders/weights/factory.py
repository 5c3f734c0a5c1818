"""Finding and importing the `module:function` that makes a user's own model."""

import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from latentmill.core.errors import JobError

_STARTED = time.time()
_executed: dict[str, bytes] = {}  # the source that each module was last run from


def check_name(factory: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", factory) or ".py:" in factory:
        raise ValueError("write module:function, such as my_model:load for `load` in my_model.py")
    return factory


def find_source(factory: str, folder: str) -> Path:
    """The module's file: beside the job file, in the working folder, or installed. Nothing is imported."""
    name = factory.partition(":")[0]
    top, *inner = name.split(".")
    importlib.invalidate_caches()
    if name == "__main__":
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        spec = PathFinder.find_spec(top, _search_path(folder)) or importlib.util.find_spec(top)
        for part in inner:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        origin = spec and spec.origin
    if not (origin and origin.endswith(".py") and os.path.isfile(origin)):
        raise JobError(
            f"{factory} has no source file. Put {name.replace('.', '/')}.py beside the job file, "
            "or install its package."
        )
    return Path(origin)


def import_source(reference: str, folder: str) -> ModuleType:
    """The module of `module:name`, as its file is now."""
    name, path = reference.partition(":")[0], find_source(reference, folder)
    sys.path.extend(entry for entry in _search_path(folder) if entry not in sys.path)  # for its own imports
    module = sys.modules.get(name)
    if module is None or (name != "__main__" and not _is_current(module, path)):
        module = _execute(name, path)
    return module


def import_factory(factory: str, folder: str) -> Callable[..., Any]:
    module, function = import_source(factory, folder), factory.partition(":")[2]
    if not callable(found := getattr(module, function, None)):
        raise JobError(f"{module.__file__} has no function `{function}`. Check `factory`.")
    return found


def _search_path(folder: str) -> list[str]:
    return [os.path.abspath(folder), os.getcwd()]


def _is_current(module: ModuleType, path: Path) -> bool:
    """In a notebook, a module may be older than its file, whose hash the recipe holds."""
    if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        return False
    if module.__name__ in _executed:
        return _executed[module.__name__] == path.read_bytes()
    return path.stat().st_ctime < _STARTED


def _execute(name: str, path: Path) -> ModuleType:
    if parent := name.rpartition(".")[0]:
        importlib.import_module(parent)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))  # type: ignore[arg-type]
    source = path.read_bytes()
    sys.modules[name] = module
    try:
        # From the source, since cached bytecode misses an edit that keeps the size within one second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _executed[name] = source
    return module
