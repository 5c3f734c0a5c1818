import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def lacking(what):
    """Skip on a developer's machine. In CI, where everything must be there, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def hub_model(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        lacking(f"{name} from the Hugging Face Hub")
    return name
