"""What a config.json would say about Wan's original `.pth`, which has none. Imports no torch."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from latentmill.core.errors import JobError, raise_if_machine_fault
from latentmill.encoders.weights.files import Weights, members

_LAST_BIAS = "encoder.head.2.bias"  # has a mean and a log-variance for each channel

# By the number of channels: Wan 2.1 and Wan 2.2. They are constants in `wan/modules` of Wan-Video/Wan2.2.
# fmt: off
_SCALING = {
    16: {
        "latents_mean": [
            -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
            0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
        ],
        "latents_std": [
            2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
            3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
        ],
    },
    48: {
        "latents_mean": [
            -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
            0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
            -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
            -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
        ],
        "latents_std": [
            0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
            0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
            0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
            0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
        ],
    },
}
# fmt: on


def scaling_of(weights: Weights) -> dict[str, Any]:
    match [shape for name, shape in _shapes(_outline(weights)) if name.endswith(_LAST_BIAS)]:
        case [(outputs,), *_] if outputs // 2 in _SCALING:
            return _SCALING[outputs // 2]
        case [(outputs,), *_]:
            raise JobError(
                f"{weights.path} has {outputs // 2} latent channels, and Wan's VAEs have 16 or 48, so its scaling is "
                "unknown. Convert it to diffusers' format, with a config.json."
            )
    raise JobError(
        f"{weights.path} is not the original VAE of Wan 2.1 or 2.2, the only `.pth` that the `diffusers` encoder "
        "takes. Name a folder in diffusers' format. If it is Wan's, copy it again, or run `git lfs pull`."
    )


class _Outline(pickle.Unpickler):
    """Reads a checkpoint's structure and runs nothing that it names. Each call becomes the tuple of its arguments."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if name == "OrderedDict" else lambda *arguments: arguments

    def persistent_load(self, _: Any) -> None:
        return None


def _outline(weights: Weights) -> Any:
    for member in (name for name in members(weights) if name.endswith("/data.pkl")):
        try:
            with zipfile.ZipFile(weights.path) as archive, archive.open(member) as file:
                return _Outline(file).load()
        except Exception as error:  # a pickle can fail in any way
            raise_if_machine_fault(error, f"Reading {weights.path}")
    return None


def _shapes(outline: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, value in outline.items() if isinstance(outline, dict) else ():
        match value:
            case (None, int(), tuple() as shape, *_):  # a tensor's storage, offset and shape
                yield str(name), shape
            case dict():
                yield from _shapes(value)
