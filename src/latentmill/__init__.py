"""Encode video episodes once with a frozen encoder, and publish validated latent datasets.

The names in `__all__`, `latentmill.plugin` and `latentmill.flows.encode` are public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentmill.core import RELEASE as __version__
from latentmill.core.errors import Error

if TYPE_CHECKING:
    from latentmill.api import run
    from latentmill.cache.cache import open
    from latentmill.training.drop_ins import N_ACTIONS, LatentSequenceDataset, episode_arrays, make_seq_loader
    from latentmill.training.mixture import Mixture
    from latentmill.training.processor.processor import Processor
    from latentmill.training.steps.pose_delta import PoseDelta
    from latentmill.training.window_dataset import Windows

__all__ = [
    "N_ACTIONS",
    "Error",
    "LatentSequenceDataset",
    "Mixture",
    "PoseDelta",
    "Processor",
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
    modules = {
        "open": "cache.cache",
        "run": "api",
        "Windows": "training.window_dataset",
        "Mixture": "training.mixture",
        "PoseDelta": "training.steps.pose_delta",
        "Processor": "training.processor.processor",
    }
    try:
        return getattr(import_module(f"latentmill.{modules.get(name, 'training.drop_ins')}"), name)
    except ModuleNotFoundError as error:
        error.add_note(f"`latentmill.{name}` is not part of the light install. Install the whole of latentmill.")
        raise
