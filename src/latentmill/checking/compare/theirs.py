"""The other side of a comparison: arrays from files, or from a function in the user's script."""

import inspect
import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.torch
import torch

from latentmill.core.errors import JobError, describe, raise_if_machine_fault
from latentmill.core.uris import resolve
from latentmill.filesystems import connect

SUFFIXES = (".npy", ".npz", ".pt", ".safetensors")


@dataclass(frozen=True)
class Given:
    values: np.ndarray
    is_bfloat16: bool = False  # NumPy has no such type, so `values` are then float32


def arrays_in(result: Any, name: str = "") -> dict[str, Given]:
    """Flatten a result, joining the keys of nested dicts with dots. A bare array is `latents`."""
    if isinstance(result, Mapping):
        parts = (arrays_in(value, f"{name}.{key}" if name else str(key)) for key, value in result.items())
        return {key: given for part in parts for key, given in part.items()}
    if isinstance(result, list | tuple) and result and isinstance(result[0], torch.Tensor):
        result = torch.stack(list(result)) if len({part.shape for part in result}) == 1 else torch.cat(list(result))
    if isinstance(result, torch.Tensor):
        is_bfloat16 = result.dtype == torch.bfloat16
        return {name or "latents": Given((result.float() if is_bfloat16 else result).numpy(force=True), is_bfloat16)}
    try:
        values = np.array(result)
    except ValueError:  # clips of unequal lengths
        values = np.array(None) if name and not all(map(np.ndim, result)) else np.concatenate(result)
    return {} if values.dtype == object else {name or "latents": Given(values)}


class Files:
    def __init__(self, pattern: str) -> None:
        if not pattern.endswith(SUFFIXES) or "{id}" not in pattern:
            raise JobError(
                f"--against {pattern} is neither script.py:function nor a pattern such as 'old/{{id}}.npy'. "
                f"A pattern has {{id}}, and ends in one of: {', '.join(SUFFIXES)}."
            )
        self.pattern = pattern

    def path(self, **values: object) -> str:
        path = self.pattern
        for key, value in values.items():
            path = path.replace(f"{{{key}}}", str(value))
        return path

    def read(self, path: str) -> Any:
        """None if there is no such file."""
        uri = resolve(path)
        if connect(uri).stat(uri) is None:
            return None
        data = connect(uri).read(uri)
        try:
            if path.endswith(".safetensors"):
                return safetensors.torch.load(bytes(data))
            if path.endswith(".pt"):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            loaded = np.load(io.BytesIO(data), allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:
            raise_if_machine_fault(error, f"Reading {path}")
            if isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error):
                cause = "is damaged, or holds Python objects, and unpickling those can run any code"
            else:
                cause = f"cannot be read: {describe(error)}"
            raise JobError(f"{path} {cause}. Save it again, with only arrays or tensors.") from None


class Script:
    def __init__(self, reference: str) -> None:
        file, _, name = reference.rpartition(":")
        if not (path := Path(file).expanduser().absolute()).is_file():
            raise JobError(f"There is no script {file}. Check --against.")
        self._reference = reference
        module = sys.modules["latentmill_compared"] = ModuleType("latentmill_compared")
        module.__file__ = str(path)
        sys.path.insert(0, str(path.parent))  # as when Python runs it
        with self._running():
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        if not callable(function := getattr(module, name, None)):
            raise JobError(f"{file} has no function `{name}`. Check --against.")
        self._function = function

    def __call__(self, frames: Any, facts: Mapping[str, Any]) -> Any:
        """The function gets those of `facts` for which it has a parameter, after its first."""
        wanted = list(inspect.signature(self._function).parameters)[1:]
        with self._running(), torch.no_grad():
            return self._function(frames, **{name: facts[name] for name in wanted if name in facts})

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # stdout is for our result
                yield
        except (Exception, SystemExit) as error:
            raise JobError(f"{self._reference} raised {type(error).__name__}: {describe(error)}. Mend it.") from error


def open_theirs(against: str) -> Files | Script:
    return Script(against) if against.rpartition(":")[0].endswith(".py") else Files(against)
