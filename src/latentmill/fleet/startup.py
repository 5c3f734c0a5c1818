"""Starting a child's process."""

import gc
from importlib import import_module


def import_worker_modules() -> None:
    """Import PyTorch and pandera with the garbage collector off. Scanning their objects would cost a child seconds."""
    gc.disable()
    try:
        for module in ("latentmill.fleet.child", "latentmill.encoders.runtime.runner"):
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()
