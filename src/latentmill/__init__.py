"""Encode video episodes once with a frozen encoder, and publish validated latent datasets.

The names in `__all__` and `latentmill.flows.encode` are public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentmill.core import RELEASE as __version__
from latentmill.core.errors import Error

if TYPE_CHECKING:
    from latentmill.api import open, run

__all__ = ["Error", "__version__", "open", "run"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `import latentmill` and `--help` stay quick.
    if name in ("open", "run"):
        return getattr(import_module("latentmill.api"), name)
    raise AttributeError(f"module 'latentmill' has no attribute {name!r}")
