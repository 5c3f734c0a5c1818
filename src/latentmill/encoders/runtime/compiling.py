"""Running a model through `torch.compile`, for the few shapes on which it has been checked."""

import logging
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentmill.core import RELEASE
from latentmill.core.errors import Error
from latentmill.core.hashing import hash_json
from latentmill.core.machine import cache_folder
from latentmill.core.precision import Precision
from latentmill.encoders.runtime.onnx import TOLERANCE
from latentmill.filesystems.disk import Disk

Arrays = Mapping[str, np.ndarray]

BACKENDS: dict[str, Any] = {"cuda": "inductor"}  # by the kind of device
MOST_SHAPES = 3  # a video's first chunk, its later ones, and a clip's last
# Of eager work. Estimates: compiling takes two minutes, or half a minute from the cache, and saves a quarter.
SECONDS_THAT_REPAY, SECONDS_THAT_REPAY_FROM_CACHE = 480, 120
_ROUNDING = 1.5  # compiled code rounds differently, so its error may be this many times the eager model's
_log = logging.getLogger(__name__)


class Compiled:
    """Called like the model. It compiles the shapes that it gets while `is_open`, and runs all others eagerly."""

    def __init__(self, model: nn.Module, precision: Precision, backend: Any) -> None:
        self.precision, self.is_open = precision, True
        self.shapes: set[Hashable] = set()
        self._model, self._compiled = model, torch.compile(model, fullgraph=True, dynamic=False, backend=backend)

    def __call__(self, pixels: Tensor, *state: dict[Any, Tensor]) -> dict[str, Tensor]:
        shape = tuple((x.shape, x.dtype) for x in (pixels, *(x for own in state for x in own.values())))
        if self.is_open and len(self.shapes) < MOST_SHAPES:
            self.shapes.add(shape)
        if shape in self.shapes:
            try:
                copies = [{key: _packed(x) for key, x in own.items()} for own in state]
                outputs: dict[str, Tensor] = self._compiled(_packed(pixels), *copies)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the eager model can do the same work
                give_up(f"it failed: {error}")
                self.shapes, self.is_open = set(), False
            else:
                for own, after in zip(state, copies, strict=True):
                    own.update(after)
                return outputs
        return self._model(pixels, *state)


def _packed(x: Tensor) -> Tensor:
    """With the same strides for every tensor of its shape. Other strides would need a graph that nobody has checked."""
    return x.contiguous().view(-1).view(x.shape)


def give_up(reason: str) -> None:
    _log.warning("The compiled model is not used, since %.300s", reason)


def agrees(compiled: Arrays, eager: Arrays, exact: Arrays) -> bool:
    """`eager` is in the same precision, and `exact` in float32. The worst step counts, so no chunk hides in a mean."""

    def error(outputs: Arrays, name: str) -> float:
        return float(np.sqrt(np.square(outputs[name] - exact[name]).reshape(len(exact[name]), -1).mean(1)).max())

    return all(
        error(compiled, name) <= max(TOLERANCE * np.sqrt(values.var(0).mean()), _ROUNDING * error(eager, name))
        for name, values in exact.items()
    )


def cache_path(*facts: object) -> Path:
    """Where workers keep the compiled code for each other. torch checks each entry against its graph and device."""
    return cache_folder("compiled") / hash_json([*facts, RELEASE, torch.__version__])


def load_cache(path: Path) -> None:
    try:
        if path.exists() and (content := path.read_bytes()):
            torch.compiler.load_cache_artifacts(content)
    except Exception:  # it is damaged, and will be compiled and saved again
        with suppress(OSError):
            path.unlink()


def save_cache(path: Path) -> None:
    with suppress(OSError, Error):
        if not path.exists():
            Disk().create(str(path), (torch.compiler.save_cache_artifacts() or (b"",))[0])
