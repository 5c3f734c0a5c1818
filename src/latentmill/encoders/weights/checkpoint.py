"""Tensors from a checkpoint file, loaded strictly and without running its code."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from latentmill.core.errors import JobError, describe, raise_if_machine_fault
from latentmill.core.messages import some
from latentmill.encoders.weights import torchscript
from latentmill.encoders.weights.files import Weights, members

M = TypeVar("M", bound=nn.Module)


def read_file(weights: Weights, member: str | None = None) -> Any:
    """Load the file, or one member of its zip archive. It holds a state dict, or a checkpoint that contains one."""
    path = weights.path
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise JobError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if not start.startswith((b"PK", b"\x80")):
            raise JobError(f"{path} is neither a safetensors nor a PyTorch file. Check the weights' path.")
        if torchscript.is_torchscript(members(weights)):
            return torchscript.read_tensors(path)
        source = io.BytesIO(zipfile.Path(path, member).read_bytes()) if member else path
        with warnings.catch_warnings(action="ignore"):
            return torch.load(source, map_location="cpu", weights_only=not weights.trust_pickle)
    except JobError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not weights.trust_pickle:
            raise JobError(
                f"{path} holds Python objects, and unpickling them can run any code. Save its state dict alone, "
                "or set `trust_pickle: true` for this dataset if you trust the file."
            ) from None
        if not isinstance(error, ImportError):
            raise_if_machine_fault(error, f"Reading {path}")
        raise JobError(f"{path} is truncated, or cannot be loaded here: {describe(error)}. Copy it again.") from None


class Checkpoint:
    """A state dict that checks each tensor's shape, converts it to float32, and tracks which tensors were used."""

    def __init__(self, tensors: Mapping[str, Tensor], name: str, kind: str) -> None:
        self._tensors = dict(tensors)
        self._used: set[str] = set()
        self._name = name
        self._kind = kind

    @classmethod
    def of(cls, content: Any, weights: Weights, kind: str) -> "Checkpoint":
        """Find the state dict in what `read_file` returned. `kind` is the encoder's name, for messages."""
        if isinstance(content, Mapping):
            keys = [key for key in ("state_dict", "model_state_dict", "model") if key in content]
            content = content[keys[0]] if keys else content
        if isinstance(content, nn.Module):
            content = content.state_dict()
        items = content.items() if isinstance(content, Mapping) else ()
        return cls({str(key): value for key, value in items if isinstance(value, Tensor)}, str(weights.path), kind)

    @classmethod
    def read(cls, weights: Weights, kind: str) -> "Checkpoint":
        return cls.of(read_file(weights), weights, kind)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix + ".") for name in self._tensors)

    def count(self, prefix: str) -> int:
        """The number of layers named `<prefix>.N`. It follows the highest N, so a gap shows as a missing tensor."""
        tails = (name.removeprefix(prefix + ".") for name in self._tensors if name.startswith(prefix + "."))
        numbers = [tail.split(".")[0] for tail in tails]
        return max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)

    def prefix_of(self, name: str) -> str:
        """The prefix that a wrapper has added to the tensor `name`, such as `model.` or `_orig_mod.`."""
        prefixes = [key.removesuffix(name) for key in self._tensors if key == name or key.endswith("." + name)]
        if len(prefixes) > 1 and "" not in prefixes:
            raise self.error(f"it holds several such models, under {some(prefixes)}")
        return min(prefixes, key=len, default="")

    def rename(self, rules: Iterable[tuple[str, str]]) -> None:
        for pattern, replacement in rules:
            self._tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in self._tensors.items()}

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        return tuple(self.take(name, *[None] * axes).shape)

    def take(self, name: str, *shape: int | None) -> Tensor:
        """Return a tensor after checking its shape, in which None allows any size."""
        if name not in self._tensors:
            tops = dict.fromkeys(key.split(".")[0] for key in self._tensors)
            raise self.error(f"it has no tensor `{name}` (its names start with: {some(tops)})")
        tensor = self._tensors[name]
        if tensor.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, tensor.shape, strict=True)):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.error(f"`{name}` has the shape {tuple(tensor.shape)}, not ({expected})")
        self._used.add(name)
        return tensor.detach().float()

    def fill(self, module: M, name: str) -> M:
        """Load the tensors `<name>.*` into a layer. Create the layer on the meta device to skip initialising it."""
        for key, blank in module.state_dict(keep_vars=True).items():
            tensor = self.take(f"{name}.{key}", *blank.shape)
            setattr(module, key, nn.Parameter(tensor, requires_grad=False) if blank.requires_grad else tensor)
        return module

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        return self.fill(nn.Linear(inputs, outputs, bias, device="meta"), name)

    def layer_norm(self, name: str, width: int, eps: float = 1e-5) -> nn.LayerNorm:
        return self.fill(nn.LayerNorm(width, eps, device="meta"), name)

    def conv(self, name: str, inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Conv2d:
        return self.fill(nn.Conv2d(inputs, outputs, kernel, stride, padding, device="meta"), name)

    def relu_convs(
        self, name: str, widths: Sequence[int], kernels: Sequence[int], strides: Sequence[int], padding: int = 0
    ) -> nn.Sequential:
        """Convolutions `<name>.0`, `<name>.2` and so on, each with its ReLU, and then flattened."""
        layers = nn.Sequential()
        for index, (kernel, stride) in enumerate(zip(kernels, strides, strict=True)):
            layers.append(self.conv(f"{name}.{2 * index}", widths[index], widths[index + 1], kernel, stride, padding))
            layers.append(nn.ReLU(inplace=True))
        # Convolutions are faster with the channels last in memory.
        return layers.append(nn.Flatten()).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def check_all_used(self, *prefixes: str, but: tuple[str, ...] = ()) -> None:
        """Refuse unused tensors under these prefixes: they belong to layers that we would not compute."""
        unused = [name for name in self._tensors if name.startswith(prefixes) and name not in self._used]
        if unused := [name for name in unused if not any(part in name for part in but)]:
            raise self.error(f"it has tensors that this model does not use: {some(unused, 3)}")

    def error(self, problem: str) -> JobError:
        return JobError(f"{self._name} is not a `{self._kind}` checkpoint: {problem}. Check the weights and encoder.")
