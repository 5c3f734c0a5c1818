"""Finding the devices that a run may use."""

import torch

from latentmill.core.errors import JobError


def devices_named(names: str) -> list[str]:
    """The devices in a list such as `cuda:0,cuda:1`. `cuda` is every visible GPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    listed = (name.strip() for name in names.split(","))
    return [str(choose_device(each)) for name in listed for each in (gpus if name == "cuda" and gpus else [name])]


def choose_device(name: str | None) -> torch.device:
    """Without a name: the first GPU, or the CPU if there is none."""
    if name is None:
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (full_name := "cuda:0" if name == "cuda" else name) not in known:
        raise JobError(f"There is no device `{name}` here. Choose one of: {', '.join(known)}.")
    return torch.device(full_name)


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
