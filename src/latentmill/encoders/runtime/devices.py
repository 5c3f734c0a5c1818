"""Finding the devices that a run may use, moving a model to one, and waiting for it."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from latentmill.core.errors import JobError, MachineError
from latentmill.core.machine import memory_bytes

_DEVICE_FILES, _DRIVER_FILE = Path("/dev"), Path("/proc/driver/nvidia/version")


def devices_named(names: str) -> list[str]:
    """The devices in a list such as `cuda:0,cuda:1`. `cuda` is every visible GPU.

    It does not initialise CUDA, so the caller may still fork. `choose_device` finds out whether a GPU works.
    """
    gpus, listed = _gpus(), (name.strip() for name in names.split(","))
    return [_full_name(each) for name in listed for each in (gpus if name == "cuda" and gpus else [name])]


def choose_device(name: str | None) -> torch.device:
    """Without a name: the first GPU, or the CPU if the host has none."""
    if name != "cpu" and not torch.cuda.is_available():
        _refuse_unusable_gpu()
    return torch.device(_full_name(name or ("cuda" if torch.cuda.is_available() else "cpu")))


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def free_bytes(device: torch.device) -> int:
    """For the CPU, all the memory that this process may use."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_bytes()


def move_attributes(module: nn.Module, device: torch.device) -> None:
    """Move the tensors that `Module.to` leaves behind: plain attributes, also in a list, a tuple or a dict."""

    def moved(value: object) -> object:
        return value.to(device) if isinstance(value, Tensor) else value

    def is_left(value: object) -> bool:
        return isinstance(value, Tensor) and value.device != device

    for attributes in map(vars, module.modules()):
        for name, value in attributes.items():
            if is_left(value):
                attributes[name] = moved(value)
            elif type(value) in (list, tuple) and any(map(is_left, value)):
                attributes[name] = type(value)(map(moved, value))
            elif type(value) is dict and any(map(is_left, value.values())):
                attributes[name] = {key: moved(item) for key, item in value.items()}


def record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # waiting for it sleeps, which leaves the core to the decoders
    event.record()
    return event


def wait_for(device: torch.device) -> None:
    """Wait for the work that this thread has queued."""
    if device.type == "cuda":
        record_event().synchronize()


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _full_name(name: str) -> str:
    known = ["cpu", *_gpus()]
    if (full_name := "cuda:0" if name == "cuda" else name) not in known:
        if name.startswith("cuda") and not _gpus():
            _refuse_unusable_gpu()
        raise JobError(f"There is no device `{name}` here. Choose one of: {', '.join(known)}.")
    return full_name


def _refuse_unusable_gpu() -> None:
    """Call it when torch can use no GPU. A run that fell back to the CPU would be many times slower."""
    is_visible = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    has_file = any(os.access(path, os.R_OK | os.W_OK) for path in _DEVICE_FILES.glob("nvidia[0-9]*"))
    if not (_gpus() or (is_visible and has_file)):
        return
    driver = "NVIDIA driver"
    with suppress(OSError):
        driver = " ".join([driver, *re.findall(r"\d{3,}\.[\d.]+", _DRIVER_FILE.read_text())[:1]])
    if cuda := torch.version.cuda:
        cause = f"It is built for CUDA {cuda}. Update the {driver}, or install a PyTorch that is built for it."
    else:
        cause = f"It is built without CUDA. Install a CUDA build that suits the {driver}."
    raise MachineError(
        f"This host has a GPU that PyTorch {torch.__version__} cannot use. {cause} To use the CPU, choose the "
        "device `cpu`, or set CUDA_VISIBLE_DEVICES to nothing."
    )
