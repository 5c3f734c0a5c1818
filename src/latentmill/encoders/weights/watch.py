"""Record what a user's model and transforms really depend on, in the process that loads and runs them."""

import functools
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.core.report import Fix
from latentmill.encoders.weights.dependencies import ABSENT, UNWATCHABLE, Dependencies, differing, is_code, is_path
from latentmill.encoders.weights.factory import forget_bytecode, unload_edited
from latentmill.encoders.weights.imports import Imports, observer, source_of
from latentmill.encoders.weights.local_files import is_installed

if TYPE_CHECKING:
    from latentmill.encoders.encoder import Encoder

# Every encoder runs on the first two, and none is encoded again for them. The others only load, configure or log.
_PLUMBING = {"torch", "numpy", "latentmill", "safetensors", "huggingface_hub", "yaml", "typing_extensions"}
_PLUMBING |= {"packaging", "requests", "tqdm", "rich", "loguru", "wandb", "tensorboard", "matplotlib"}


class Watch:
    """With no `dependencies`, as for a built-in encoder with no `call`, it records nothing."""

    def __init__(self, dependencies: Dependencies | None, planned: Mapping[str, str] | None) -> None:
        self._dependencies, self._planned = dependencies, planned or {}
        self._imports: Imports | None = None
        self._files: dict[str, str] = {}
        self._paths_before: dict[str, str] = {}
        self._seen: set[object] = set()
        self._lock = threading.Lock()

    def load(self, load: Callable[[], "Encoder"]) -> "Encoder":
        """Load the encoder, and go on watching whenever it is called."""
        if (dependencies := self._dependencies) is None:
            return load()
        imports = Imports(dependencies.references, {dependencies.folder, dependencies.code or dependencies.folder})
        unload_edited(imports.loaded_own())
        for file in filter(None, map(dependencies.source_of, self._planned)):
            forget_bytecode(file)
        paths = filter(is_path, self._planned)
        self._paths_before = dependencies.states(key for key in paths if self._planned[key] != UNWATCHABLE)
        encoder = _observed(imports, load)
        if dependencies.model:
            imports.names.update(kind.__module__ for layer in encoder.model.modules() for kind in type(layer).__mro__)
            encoder.model.forward = functools.partial(_observed, imports, encoder.model.forward)
        functions = {name: functools.partial(_observed, imports, own) for name, own in encoder.input.functions.items()}
        self._imports = imports
        self._note_code(dependencies, imports)
        self._check_none_is_gone(dependencies)
        return replace(encoder, input=replace(encoder.input, functions=functions))

    def files(self) -> dict[str, str]:
        """For a receipt: the state of all that the model has used so far, as it was when first used."""
        with self._lock:
            if self._dependencies and self._imports:
                self._note_code(self._dependencies, self._imports)
                self._note_paths(self._dependencies)
            return dict(self._files)

    def _note_code(self, dependencies: Dependencies, imports: Imports) -> None:
        modules, scripts = imports.modules(), set(imports.scripts)
        keys, files = [], {name: source_of(module) for name, module in modules.items()}
        unnamed = {Path(os.path.abspath(file)) for file in scripts if imports.is_own("", file)} - set(files.values())
        for name, file in {*files.items(), *(("", file) for file in unnamed)} - self._seen:
            self._seen.add((name, file))
            if file and imports.is_own(name, str(file)):
                keys.append(dependencies.key_of(name, file))
            elif name.partition(".")[0] not in _PLUMBING:
                place = vars(modules[name]).get("__file__") or ""  # also of a compiled module
                if is_installed(place):
                    libraries = [f"library {own}" for own in _libraries(name, place)]
                    keys += libraries or [dependencies.key_of(None, Path(place))]
        self._add(dependencies.watched(dependencies.states(set(keys) - self._files.keys())))

    def _note_paths(self, dependencies: Dependencies) -> None:
        """Once, after the first frames. A path that has changed since loading began is one that the model writes to."""
        before, self._paths_before = self._paths_before, {}
        for key, state in dependencies.states(before).items():
            is_watchable = state == before[key] and (self._planned[key] != ABSENT or state == ABSENT)
            self._add({key: state if is_watchable else UNWATCHABLE})

    def _add(self, states: dict[str, str]) -> None:
        if names := differing(self._planned, states):
            raise JobError(
                f"The model on {socket.gethostname()} uses other code or files than the run planned with: "
                f"{some(names)}. Give every machine the same, or list what does not matter under `unwatched`."
            )
        self._files |= states

    def _check_none_is_gone(self, dependencies: Dependencies) -> None:
        """Refuse if recorded code is gone and has not just moved. Only a worker can tell: the planner may lack it."""
        unused = [key for key in self._planned if is_code(key) and self._planned[key] not in self._files.values()]
        if gone := sorted(unused - dependencies.states(unused).keys()):
            raise JobError(
                f"The published latents were made with {some(gone)}, which {socket.gethostname()} lacks. Restore it, "
                "or list it under `unwatched`.",
                fixes=[Fix("To encode everything again", "force", True)],
            )


def _observed(imports: Imports, function: Callable[..., Any], *arguments: Any) -> Any:
    observer.set(imports)
    try:
        return function(*arguments)
    finally:
        observer.set(None)


def _libraries(name: str, file: str) -> Iterator[str]:
    """The distributions that installed this module. Several may share a top-level name."""
    owners = set(_owners(tuple(sys.path)).get(name.partition(".")[0], ()))
    for owner in owners:
        if len(owners) == 1 or any(file.endswith(f"/{own}") for own in metadata.files(owner) or ()):
            yield owner


@functools.lru_cache(1)
def _owners(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
