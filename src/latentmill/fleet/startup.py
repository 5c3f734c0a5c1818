"""Starting a child's process."""

import gc
from importlib import import_module


def import_for_good() -> None:
    """What PyTorch and pandera make is never garbage, and searching it costs a child seconds."""
    gc.disable()
    try:
        for module in ("latentmill.fleet.child", "latentmill.encoders.runtime.runner"):
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()
