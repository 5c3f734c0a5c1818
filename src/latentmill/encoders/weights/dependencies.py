"""List the modules, libraries and paths that a user's code depends on, and hash them without importing anything.

A recipe's `files` has a state for each key:

    layers/attention.py       a module that an ordinary import finds      the hash of its source
    file vendor/layers.py     any other module, from the job's folder     the same
    file <code>/layers.py     any other module, from `code`               the same
    library timm              an installed distribution                   its version
    path adapters/lora        a text in `options`                         what that path holds
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from latentmill.core.errors import Error, JobError
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.recipe import Recipe
from latentmill.core.uris import absolute, is_remote
from latentmill.encoders.weights.factory import find_source, hash_other_files, import_path, search_path
from latentmill.encoders.weights.files import list_files, sha256_of
from latentmill.encoders.weights.local_files import find_module, hash_modules, module_key, texts_in
from latentmill.filesystems import connect
from latentmill.transforms.short_keys import calls_in

ABSENT = "absent"
UNWATCHABLE = "not watched"  # a path that the model writes to, or that only the workers have
_CODE = "<code>"  # stands for that folder in a key, so that it can move


@dataclass(frozen=True)
class Dependencies:
    model: str | None  # the `factory` or `class`, if the model is the user's
    options: Mapping[str, Any]
    calls: tuple[str, ...]  # the functions among the transforms
    folder: str  # the job file's
    code: str | None = None  # an absolute path
    unwatched: tuple[str, ...] = ()

    @classmethod
    def of(cls, recipe: Recipe, folder: str) -> "Dependencies | None":
        if not own_code(recipe):
            return None
        code = code_path(recipe.code_folder, folder)
        return cls(_own_model(recipe), recipe.options.get("options", {}), calls_in(recipe), folder, code)

    @property
    def references(self) -> tuple[str, ...]:
        return (self.model, *self.calls) if self.model else self.calls

    def find_source(self, reference: str) -> Path:
        return find_source(reference, self.folder, self.code)

    def hash_model(self) -> str | None:
        return hash_bytes(self.find_source(self.model).read_bytes()) if self.model else None

    def hash_files(self) -> dict[str, str]:
        """All that reading the source shows, except the model's own file."""
        files = hash_modules({call.partition(":")[0]: self.find_source(call) for call in self.calls})
        for reference in self.references:
            files |= hash_other_files(
                reference, self.options if reference == self.model else {}, self.folder, self.code
            )
        return files

    def watched(self, files: Mapping[str, str] | None) -> dict[str, str]:
        """`files` without those that the job lists under `unwatched`."""
        names = set(self.unwatched)
        return {key: state for key, state in (files or {}).items() if not names & {key, key.partition(" ")[2]}}

    def paths(self, data: Iterable[str]) -> list[str]:
        """A key for each text in `options`, since any may become a path. A folder around the job or `data` has none."""
        inner = [absolute(place).rstrip("/") + "/" for place in (*data, self.folder or ".", ".")]

        def is_around(place: str) -> bool:
            return any(own.startswith(place.rstrip("/") + "/") for own in inner)

        texts = (text for text in texts_in(self.options) if not any(map(is_around, self._places(text))))
        return list(self.watched({f"path {text}": "" for text in texts}))

    def states(self, keys: Iterable[str]) -> dict[str, str]:
        """Leaves out a module or library that this machine lacks. It may be one that only the workers need."""
        return {key: state for key in keys if (state := self._state(key))}

    def key_of(self, name: str | None, path: Path) -> str:
        if name and self._find(name) == path:
            return module_key(name, path)
        if self.code and path.is_relative_to(self.code):
            return f"file {_CODE}/{path.relative_to(self.code)}"
        folder = os.path.abspath(self.folder)
        return f"file {path.relative_to(folder) if path.is_relative_to(folder) else path}"

    def source_of(self, key: str) -> Path | None:
        """The file that a module's key now stands for. A module may have become a package, or the reverse."""
        kind, _, name = key.replace(_CODE, self.code or _CODE, 1).partition(" ")
        stem = (name or key).removesuffix(".py").removesuffix("/__init__")
        if kind == "file":
            files = (Path(self.folder, own) for own in (f"{stem}/__init__.py", f"{stem}.py", name))
            return next(filter(Path.is_file, files), None)
        return self._find(stem.replace("/", ".")) if is_code(key) and not name else None

    def _state(self, key: str) -> str | None:
        match key.partition(" "):
            case ("path", " ", text):
                return self._path_state(text)
            case ("library", " ", name):
                return _version(name)
        return hash_bytes(file.read_bytes()) if (file := self.source_of(key)) else None

    def _find(self, name: str) -> Path | None:
        spec = find_module(name, import_path(self.folder, self.code))
        return Path(os.path.abspath(spec.origin)) if spec and spec.origin and spec.has_location else None

    def _places(self, text: str) -> list[str]:
        if is_remote(text):
            return [text]
        folders = (*search_path(self.folder, self.code), str(self.find_source(self.references[0]).parent))
        return list({os.path.abspath(os.path.join(folder, os.path.expanduser(text))) for folder in folders})

    def _path_state(self, text: str) -> str:
        try:
            if is_remote(text):  # by its stamps, since it may be far too large to download
                files = {"": info} if (info := connect(text).stat(text)) else list_files(text, deep=True)
                return hash_json({name: file.stamp for name, file in files.items()}) if files else ABSENT
            places = self._places(text)
            folders = (list_files(place, deep=True) for place in places if os.path.isdir(place))
            digests = {hash_json({name: sha256_of(file) for name, file in own.items()}) for own in folders if own}
        except Error as error:
            raise JobError(
                f"`options` names {text}. List it under `unwatched` if it does not matter. {error}"
            ) from None
        if any(map(os.path.isfile, places)):
            digests.add("a file")  # `hash_named_files` hashes it
        return hash_json(sorted(digests)) if digests else ABSENT


def own_code(recipe: Recipe) -> list[str]:
    """Each `module:name` that encoding with this recipe would run."""
    return [*filter(None, [_own_model(recipe)]), *calls_in(recipe)]


def code_path(code: str | None, folder: str) -> str | None:
    return code and os.path.abspath(os.path.join(folder, os.path.expanduser(code)))


def _own_model(recipe: Recipe) -> str | None:
    return recipe.options.get("factory") or recipe.options.get("class")


def is_path(key: str) -> bool:
    return key.startswith("path ")


def is_code(key: str) -> bool:
    is_module = key.endswith(".py") and all(part.isidentifier() for part in key.removesuffix(".py").split("/"))
    return is_module or key.startswith(("file ", "library "))


def differing(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    changed = (key for key, state in recorded.items() if now.get(key, state) != state)
    return [key for key in changed if UNWATCHABLE not in (recorded[key], now[key])]


def _version(name: str) -> str | None:
    """Without a local part such as +cu128, which differs between machines. With the commit, if it came from git."""
    try:
        found = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    commit = json.loads(found.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id", "")
    return f"{found.version.partition('+')[0]} {commit}".strip()
