"""The `python` encoder: the user's own module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from latentmill.core.alignment import latent_steps
from latentmill.core.errors import JobError, MachineError, describe
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.options import PythonOptions
from latentmill.encoders.weights.factory import import_factory
from latentmill.transforms.model_input import ModelInput


class FrameModel(nn.Module):
    def __init__(self, module: nn.Module, options: PythonOptions) -> None:
        super().__init__()
        self.module = module
        self.options = options
        # Convolutions are faster with the channels last in memory, but GroupNorm on the CPU is less accurate there.
        kinds = {type(layer) for layer in module.modules()}
        self.channels_last = self.spares_input = False
        if nn.Conv2d in kinds and nn.GroupNorm not in kinds and options.input == "float" and not options.time_stride:
            self._lay_out(channels_last=True)

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        if self.options.input == "uint8":
            return self._call_on_bytes(frames.permute(0, 2, 3, 1).contiguous())
        return self._call_on_floats(frames)

    def _call_on_bytes(self, frames: Tensor) -> dict[str, Tensor]:
        """A module that writes into its input gets a copy, since a failure or an overflow needs the frames again."""
        if self.spares_input:
            return self.call(frames)
        outputs = self.call(given := frames.clone())
        self.spares_input = not frames.is_cuda and torch.equal(given, frames) and bool(frames.any())
        return outputs

    def _call_on_floats(self, frames: Tensor) -> dict[str, Tensor]:
        if self.channels_last:
            try:
                return self.call(frames.clone(memory_format=torch.channels_last))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # as a module that calls `view` does with channels last
                self._lay_out(channels_last=False)
        return self.call(frames.clone(memory_format=torch.contiguous_format))

    def _lay_out(self, channels_last: bool) -> None:
        self.channels_last = channels_last
        for layer in self.module.modules():
            if type(layer) is nn.Conv2d:
                layer.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)  # type: ignore[call-overload]

    def call(self, inputs: Tensor) -> dict[str, Tensor]:
        result = self.module(inputs)
        outputs = dict(result) if isinstance(result, Mapping) else {"latents": result}
        if not outputs or not all(isinstance(name, str) and isinstance(x, Tensor) for name, x in outputs.items()):
            raise JobError(
                f"The model of {self.options.factory} returned a {type(result).__name__}. "
                "Return a tensor, or a dict of tensors by name."
            )
        # A copy, since a module may write into the same buffer again.
        return {name: _copy(output) for name, output in outputs.items()}


class VideoModel(FrameModel):
    def __init__(self, module: nn.Module, options: PythonOptions, time_stride: int) -> None:
        super().__init__(module, options)
        self.time_stride = time_stride
        self.time_axes: dict[str, int] = {}

    def forward(self, frames: Tensor, state: Any = None) -> dict[str, Tensor]:
        outputs = self._call_on_video(frames)
        if outputs.keys() - self.time_axes.keys():
            self.time_axes |= self._find_time_axes(frames, outputs)
        axes = self.time_axes
        return {name: x[0].movedim(axes[name] - 1, 0) if axes[name] else x for name, x in outputs.items()}

    def _call_on_video(self, frames: Tensor) -> dict[str, Tensor]:
        if self.options.input == "uint8":
            return self._call_on_bytes(frames.permute(0, 2, 3, 1)[None].contiguous())
        return self.call(frames.transpose(0, 1)[None].clone(memory_format=torch.contiguous_format))

    def _find_time_axes(self, frames: Tensor, outputs: dict[str, Tensor]) -> dict[str, int]:
        """The axis that has T_lat steps. Where that does not settle it, the one that grows with the video."""
        steps = latent_steps(len(frames), self.time_stride)
        found = {name: [axis for axis, size in enumerate(x.shape) if size == steps] for name, x in outputs.items()}
        if any(len(axes) != 1 for axes in found.values()):
            longer = self._call_on_video(torch.cat([frames, frames[-1:].expand(self.time_stride, -1, -1, -1)]))
            found = {
                name: [axis for axis, size in enumerate(x.shape) if size != longer[name].shape[axis]]
                for name, x in outputs.items()
            }
        for name, axes in found.items():
            if len(axes) != 1:
                raise JobError(
                    f"{self.options.factory} returned `{name}` of shape {tuple(outputs[name].shape)} for "
                    f"{len(frames)} frames, with no axis for its {steps} steps. Check `time_stride`."
                )
        return {name: axes[0] for name, axes in found.items()}


def _copy(tensor: Tensor) -> Tensor:
    """On a CPU, torch would copy on every core and leave them spinning, which slows the threads that read and write."""
    if tensor.is_cuda or tensor.dtype not in (torch.float16, torch.float32):
        return tensor.clone()
    return torch.from_numpy(tensor.numpy(force=True).copy())


def load(model: Model) -> Encoder:
    options = PythonOptions.model_validate(model.recipe.options)
    try:
        path = str(model.found.path) if model.found else None
        module = import_factory(options.factory, model.folder)(path, **options.options)
    except JobError:
        raise
    except torch.OutOfMemoryError as error:
        raise MachineError(
            f"The factory {options.factory} ran out of memory: {describe(error)}. Stop the other processes that use "
            "the GPU, and run again."
        ) from error
    except SystemExit as error:
        raise JobError(f"The factory {options.factory} called sys.exit({error.code!r}). Return a module.") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {describe(error)}"
        raise JobError(f"The factory {options.factory} raised {cause}. Mend it, or its `options`.") from error
    if not isinstance(module, nn.Module):
        raise JobError(f"The factory {options.factory} returned a {type(module).__name__}. Return a torch.nn.Module.")
    stride = options.time_stride
    wrapper = VideoModel(module, options, stride) if stride else FrameModel(module, options)
    # One call at a time, since a module may keep state in attributes or hooks.
    return Encoder(wrapper, ModelInput(takes_bytes=options.input == "uint8"), reentrant=False, time_stride=stride)
