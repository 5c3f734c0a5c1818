"""torchvision's own resizing and cropping, to compare ours with."""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType

from support.needs import ROOT, lacking


@cache
def torchvision_functional():
    """Only its Python part, under another name. The compiled part needs one build of torch, and transformers would
    switch to torchvision if it found it."""
    folder = ROOT / ".venv/oracles/torchvision"
    if not folder.is_dir():
        lacking("torchvision: run `make setup`")
    sys.modules["torchvision_oracle"] = package = ModuleType("torchvision_oracle")
    package.__path__ = [str(folder)]
    return import_module("torchvision_oracle.transforms.functional")
