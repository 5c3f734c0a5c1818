"""Find the state dict of a user's class in a checkpoint, and load it strictly."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from latentmill.core.errors import JobError, describe
from latentmill.core.messages import some
from latentmill.encoders.weights.checkpoint import read_file
from latentmill.encoders.weights.files import Weights, only_checkpoint

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to the names of tensors.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def load_strictly(module: nn.Module, weights: Weights, key: str | None, unused: Collection[str]) -> None:
    """Every tensor of the module must be under `key`, and all else there must lie under a name in `unused`."""
    weights = only_checkpoint(weights)
    everything, own = dict(_tensors(read_file(weights))), module.state_dict(keep_vars=True)
    places = _places(everything, own)
    advice = f"Set `weights_key` to {' or '.join(places[:8])}" if places and all(places) else None
    tensors = _under(everything, key or "") or _under(_unwrapped(everything), key or "")
    if not tensors:
        tops = some(dict.fromkeys(name.partition(".")[0] for name in everything))
        raise JobError(
            f"{weights.path} has no tensors{f' under `{key}`' if key else ''}. Its names start with: {tops}. "
            f"{advice or 'Check `weights` and `weights_key`'}."
        )
    try:
        problems = _load(module, _renamed(tensors, own), unused)
    except RuntimeError as error:  # a shape differs
        problems, advice = [describe(error)], None
    if problems:
        advice = advice if key not in places and _plain(key or "") not in places else None
        raise JobError(
            f"{weights.path} does not fit {type(module).__name__}: {'; '.join(problems)}. "
            f"{advice or 'Check `options` and `weights_key`, or list needless tensors under `unused_weights`'}."
        )


def _load(module: nn.Module, tensors: Mapping[str, Tensor], unused: Collection[str]) -> list[str]:
    missing, unexpected = module.load_state_dict(tensors, strict=False)
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in own.keys() - missing}  # safetensors saves tied weights under one name
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    unexpected = [name for name in unexpected if not f"{name}.".startswith(tuple(f"{start}." for start in unused))]
    problems = {"it lacks": missing, "the model does not use": unexpected}
    return [f"{problem} {some(names, 3)}" for problem, names in problems.items() if names]


def _tensors(content: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor under its dotted path, so that nested and flat checkpoints look alike. Optimizers are left out."""
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping) and "param_groups" not in content:
        for key, value in content.items():
            yield from _tensors(value, f"{name}.{key}" if name else str(key))


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _unwrapped(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Without the wrappers' names, unless only they tell two tensors apart."""
    plain = {_plain(name): tensor for name, tensor in tensors.items()}
    return plain if len(plain) == len(tensors) else tensors


def _under(tensors: Mapping[str, Tensor], key: str) -> dict[str, Tensor]:
    prefix = f"{key}." if key else ""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _places(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    """The keys under which the checkpoint has a tensor for each of the module's names."""
    tensors, names = _unwrapped(tensors), _unwrapped(own).keys()
    first = next(iter(names), "")
    keys = (name.removesuffix(first).rstrip(".") for name in tensors if f".{name}".endswith(f".{first}"))
    return [key for key in keys if names <= _under(tensors, key).keys()]


def _renamed(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the module's names: without wrappers, and without a prefix that all on one side have, such as `model.`."""
    tensors = _without_prefix(_unwrapped(tensors), _unwrapped(own).keys())
    names = dict(zip(_without_prefix(_unwrapped(own), tensors.keys()), own, strict=True))
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def _without_prefix(tensors: Mapping[str, Tensor], names: Collection[str]) -> Mapping[str, Tensor]:
    """Without a prefix that all have, if only then some are among `names`."""
    inner = tensors
    while not inner.keys() & names and len(tops := {name.partition(".")[0] for name in inner}) == 1:
        inner = _under(inner, tops.pop() or ".")
    return inner if inner.keys() & names else tensors
