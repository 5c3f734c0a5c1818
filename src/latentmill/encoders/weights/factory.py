"""Find and import a user's `module:name`: a model's factory, or a schema. Imports no torch."""

import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from latentmill.core.errors import JobError
from latentmill.encoders.weights.local_files import (
    find_module,
    hash_modules,
    hash_named_files,
    local_modules,
    with_importers,
)

_FINDING = threading.Lock()  # `invalidate_caches` can fail if two threads call it at once
_STARTED = time.time()
_executed: dict[Path, bytes] = {}  # the source that each file was last run from
_added: set[str] = set()  # the entries that we put on sys.path


def check_name(factory: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", factory) or ".py:" in factory:
        raise ValueError("write module:function, such as my_model:load for `load` in my_model.py")
    return factory


def find_source(factory: str, folder: str) -> Path:
    """The module's file: beside the job file, in the working folder, or installed. Nothing is imported."""
    name = factory.partition(":")[0]
    with _FINDING:
        importlib.invalidate_caches()
    if name == "__main__":
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        spec = find_module(name, _search_path(folder))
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
    entries = import_path(folder)
    _added.update(set(entries) - set(sys.path))
    sys.path[:] = entries
    unload_edited(local_modules(name, path, entries), {name: path})
    module = sys.modules.get(name)
    if module is None or (name != "__main__" and not _is_current(module, path)):
        module = _execute(name, path)
    return module


def import_factory(factory: str, folder: str) -> Callable[..., Any]:
    module, function = import_source(factory, folder), factory.partition(":")[2]
    if not callable(found := getattr(module, function, None)):
        raise JobError(f"{module.__file__} has no function `{function}`. Check `factory`.")
    return found


def hash_other_files(factory: str, options: dict[str, Any], folder: str) -> dict[str, str]:
    """Hash the local modules that a factory imports, and the files that its options name. Nothing is imported."""
    source = find_source(factory, folder)
    modules = local_modules(factory.partition(":")[0], source, import_path(folder))
    return hash_modules(modules) | hash_named_files(options, [*_search_path(folder), str(source.parent)])


def import_path(folder: str) -> list[str]:
    """sys.path with this job's folders added, ahead of those of earlier jobs, which may have modules of one name."""
    given = [entry for entry in sys.path if entry not in _added]
    return list(dict.fromkeys([*given, *_search_path(folder), *sys.path]))


def unload_edited(imported: dict[str, Path], importers: Mapping[str, Path] = {}) -> None:
    """Forget the imported modules that were edited since they ran, and all that import them, so that they run again."""
    imported = {module: file for module, file in imported.items() if file.is_file()}
    sources = {module: file.read_bytes() for module, file in imported.items()}
    edited = {module for module, source in sources.items() if _executed.get(imported[module], source) != source}
    edited |= {
        module for module in imported.keys() & sys.modules if not _is_current(sys.modules[module], imported[module])
    }
    for module in with_importers(edited, {**imported, **importers}) - {"__main__"}:
        sys.modules.pop(module, None)
        parent, _, child = module.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)  # `from parent import child` would find it there
    for module in imported.keys() - sys.modules:
        _executed[imported[module]] = sources[module]
        forget_bytecode(imported[module])


def forget_bytecode(source: Path) -> None:
    """Python reuses bytecode after an edit that keeps the file's size and the second of its modification time."""
    with suppress(OSError):
        bytecode = Path(importlib.util.cache_from_source(str(source)))
        if bytecode.stat().st_mtime_ns <= source.stat().st_ctime_ns:
            bytecode.unlink()


def _search_path(folder: str) -> list[str]:
    return [os.path.abspath(folder), os.getcwd()]


def _is_current(module: ModuleType, path: Path) -> bool:
    """Whether a loaded module ran the file's present content. In a notebook, the file may have been edited since."""
    if (file := Path(getattr(module, "__file__", None) or "")) != path and file.resolve() != path.resolve():
        return False
    if path in _executed:
        return _executed[path] == path.read_bytes()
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
    _executed[path] = source
    return module
