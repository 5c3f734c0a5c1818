"""Find and import a user's `module:name`: a model's factory or class, a transform, or a schema. Imports no torch.

`folder` is the job file's folder, and `code` is the one that a dataset's `code` names.
"""

import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from latentmill.core.errors import JobError
from latentmill.core.messages import some, suggest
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


def find_source(reference: str, folder: str, code: str | None = None) -> Path:
    """The module's file: in `code`, beside the job file, in the working folder, or installed. Nothing is imported."""
    name = reference.partition(":")[0]
    with _FINDING:
        importlib.invalidate_caches()
    if name == "__main__":
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        spec = find_module(name, search_path(folder, code))
        origin = spec and spec.origin
    if origin and origin.endswith(".py") and os.path.isfile(origin):
        return Path(origin)
    file = f"{name.replace('.', '/')}.py"
    if code:
        raise JobError(f"{reference} has no source file {file}. {nearest_content(Path(code, file))} Check `code`.")
    raise JobError(f"{reference} has no source file. Put {file} beside the job file, or install its package.")


def nearest_content(missing: Path) -> str:
    """A sentence that lists the innermost folder of this path that exists."""
    folder = next(filter(Path.is_dir, missing.parents))
    return f"{folder} has: {some(sorted(name for name in os.listdir(folder) if name[0] not in '._'), 20)}."


def import_source(reference: str, folder: str, code: str | None = None) -> ModuleType:
    """The module of `module:name`, as its file is now."""
    name, path = reference.partition(":")[0], find_source(reference, folder, code)
    entries = import_path(folder, code)
    if code and path.is_relative_to(code):
        _check_not_hidden(name, path, entries)
    _added.update(set(entries) - set(sys.path))
    sys.path[:] = entries
    imported = local_modules(name, path, entries)
    unload_edited(imported | _loaded_from_elsewhere({name, *imported}, entries), {name: path})
    module = sys.modules.get(name)
    if module is None or (name != "__main__" and not _is_current(module, path)):
        module = _execute(name, path)
    return module


def import_callable(reference: str, folder: str, code: str | None) -> Callable[..., Any]:
    module, name = import_source(reference, folder, code), reference.partition(":")[2]
    if not callable(found := getattr(module, name, None)):
        own = (key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
        raise JobError(f"{module.__file__} has no function or class `{name}`. {suggest(name, own)}")
    return found


def hash_other_files(reference: str, options: Any, folder: str, code: str | None = None) -> dict[str, str]:
    """Hash the local modules that a module imports, and the files that the options name. Nothing is imported."""
    source = find_source(reference, folder, code)
    modules = local_modules(reference.partition(":")[0], source, import_path(folder, code))
    return hash_modules(modules) | hash_named_files(options, [*search_path(folder, code), str(source.parent)])


def search_path(folder: str, code: str | None) -> list[str]:
    return [*filter(None, [code]), os.path.abspath(folder), os.getcwd()]


def import_path(folder: str, code: str | None) -> list[str]:
    """sys.path with this job's folders added, ahead of those of earlier jobs, which may have modules of one name.

    `code` comes first, as it does when a repository's own scripts run. It may have a `datasets` of its own.
    """
    given = [entry for entry in sys.path if entry not in _added]
    return list(dict.fromkeys([*filter(None, [code]), *given, *search_path(folder, code), *sys.path]))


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


def _loaded_from_elsewhere(modules: set[str], entries: list[str]) -> dict[str, Path]:
    """Loaded parts of these modules' packages that an import would now find in another file, as after `code` moved."""
    packages = tuple({f"{name.partition('.')[0]}." for name in modules})
    specs = {name: find_module(name, entries) for name in list(sys.modules) if name.startswith(packages)}
    files = {name: spec.origin for name, spec in specs.items() if spec and spec.origin and spec.origin.endswith(".py")}
    return {name: Path(file) for name, file in files.items() if getattr(sys.modules[name], "__file__", file) != file}


def _check_not_hidden(name: str, path: Path, entries: list[str]) -> None:
    """Python prefers any package with an __init__.py to a folder without one, wherever that is on the path."""
    if (spec := find_module(name, entries)) is None or spec.origin != str(path):
        top = name.partition(".")[0]
        other = getattr(find_module(top, entries), "origin", None)
        raise JobError(f"{other} hides the `{top}` that holds {path}. Add an empty __init__.py to that `{top}`.")


def _is_current(module: ModuleType, path: Path) -> bool:
    """Whether a loaded module ran the file's present content. In a notebook, the file may have been edited since."""
    if (file := Path(getattr(module, "__file__", None) or "")) != path and file.resolve() != path.resolve():
        return False
    if path in _executed:
        return _executed[path] == path.read_bytes()
    return path.stat().st_ctime < _STARTED


def _execute(name: str, path: Path) -> ModuleType:
    if parent := name.rpartition(".")[0]:
        sys.modules.pop(name, None)
        forget_bytecode(path)
        importlib.import_module(parent)
        if name in sys.modules:  # its package imports it. A second run might register its classes twice
            _executed[path] = path.read_bytes()
            return sys.modules[name]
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
