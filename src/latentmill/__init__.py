"""Encode video episodes once with a frozen encoder, and publish validated latent datasets.

The names in `__all__`, `latentmill.plugin` and `latentmill.flows.encode` are public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentmill.core import RELEASE as __version__
from latentmill.core.errors import Error

if TYPE_CHECKING:
    from latentmill.api import open, run
    from latentmill.training.drop_ins import N_ACTIONS, LatentSequenceDataset, episode_arrays, make_seq_loader
    from latentmill.training.windows import Windows

__all__ = [
    "N_ACTIONS",
    "Error",
    "LatentSequenceDataset",
    "Windows",
    "__version__",
    "episode_arrays",
    "make_seq_loader",
    "open",
    "run",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `import latentmill` and `--help` stay quick.
    if name not in __all__:
        raise AttributeError(f"module 'latentmill' has no attribute {name!r}")
    module = {"open": "api", "run": "api", "Windows": "training.windows"}.get(name, "training.drop_ins")
    return getattr(import_module(f"latentmill.{module}"), name)
