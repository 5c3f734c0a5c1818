"""The other files that a factory depends on: the local modules that it imports, and files named in its options.

These imports are found by reading the source, since planning must not run it, and a module that the process has
loaded already does not import again. `watch` adds those that show only when the model runs.
"""

import ast
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.encoders.weights.files import sha256_of
from latentmill.filesystems.disk import Disk


def is_installed(file: object) -> bool:
    return "/site-packages/" in str(file) or "/dist-packages/" in str(file)


def local_modules(name: str, source: Path, search_path: Sequence[str]) -> dict[str, Path]:
    """The modules that the module `name` imports, directly or not, that are not installed or are in its package."""
    own_package = name.partition(".")[0]
    found, seen, queue = {}, {name}, [(name, source)]
    while queue:
        for imported in _imports(*queue.pop()):
            top = imported.partition(".")[0]
            if imported in seen or top in sys.stdlib_module_names or top in ("latentmill", "__main__"):
                continue
            seen.add(imported)
            spec = find_module(imported, search_path)
            origin = Path(spec.origin or "") if spec else Path()
            if origin.suffix == ".py" and (top == own_package or not is_installed(origin)):
                found[imported] = origin
                queue.append((imported, origin))
    return found


def with_importers(names: set[str], modules: dict[str, Path]) -> set[str]:
    """`names`, and those of `modules` that import one of them, directly or not."""
    found, new = set(names), names
    while new:
        rest = modules.keys() - found
        new = {name for name in rest if new & {*_imports(name, modules[name]), *references(sys.modules.get(name))}}
        found |= new
    return found


def bound_imports(module: ModuleType, path: Path) -> Iterator[str]:
    """What a loaded module has imported at its top level. Only such an import leaves its name in the module."""
    for written, bound in _written_imports(path.read_bytes()) if path.is_file() else ():
        if bound == "*" or bound in vars(module):
            yield from _with_parents(written, module.__package__)


def references(module: object) -> Iterator[str]:
    """The modules that a loaded module holds, or holds a class or function of. A package's own parts do not count."""
    values = getattr(module, "__dict__", {})
    for value in list(values.values()):
        if issubclass(type(value), type | FunctionType):
            yield str(value.__module__)
        elif issubclass(type(value), ModuleType):
            name = vars(value).get("__name__", "")
            if not name.startswith(f"{values.get('__name__')}."):
                yield name


def module_key(name: str, path: Path) -> str:
    """The file's name relative to the import path, so that moving the job's folder changes nothing."""
    return name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")


def hash_modules(modules: dict[str, Path]) -> dict[str, str]:
    return {module_key(name, path): hash_bytes(path.read_bytes()) for name, path in modules.items()}


def hash_named_files(options: Any, folders: Sequence[str]) -> dict[str, str]:
    """Hash each local file whose path is a value in `options`. A relative one may be meant from any of `folders`."""
    hashes = {}
    for text in texts_in(options):
        paths = (os.path.join(folder, os.path.expanduser(text)) for folder in folders)
        if digests := {sha256_of(info) for path in paths if os.path.isfile(path) and (info := Disk().stat(path))}:
            hashes[text] = hash_json(sorted(digests))
    return hashes


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def _imports(name: str, path: Path) -> Iterator[str]:
    """Every name that importing or running this module may import. Some are functions or classes, not modules."""
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for written, _ in ((name, ""), *_written_imports(path.read_bytes())):
        yield from _with_parents(written, package)


def _with_parents(written: str, package: str | None) -> Iterator[str]:
    with suppress(ImportError):  # a relative import that leaves its package
        parts = importlib.util.resolve_name(written, package).split(".")
        yield from (".".join(parts[: depth + 1]) for depth in range(len(parts)))


@functools.lru_cache(256)
def _written_imports(source: bytes) -> list[tuple[str, str]]:
    """Each imported name, and the name that it is bound to."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # importing it reports the error
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [(alias.name, alias.asname or alias.name.partition(".")[0]) for alias in node.names]
            case ast.ImportFrom():
                parent = "." * node.level + (f"{node.module}." if node.module else "")
                names += [(parent + alias.name, alias.asname or alias.name) for alias in node.names]
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(literal)), *_],
            ):
                names.append((literal, ""))
    return names


def find_module(name: str, search_path: Sequence[str]) -> ModuleSpec | None:
    """Where an import would find the module. Unlike `importlib.util.find_spec`, this imports no parent package."""
    top, *inner = name.split(".")
    spec = PathFinder.find_spec(top, search_path)
    if spec is None:
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)  # an editable install has a finder of its own
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec
