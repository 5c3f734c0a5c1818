"""The `python` encoder: the user's own module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from latentmill.core.alignment import latent_steps
from latentmill.core.errors import JobError
from latentmill.encoders.axes import Axes, arranged, as_steps
from latentmill.encoders.encoder import Encoder, Model, running_own_code
from latentmill.encoders.models.results import follow, summary
from latentmill.encoders.options import PythonOptions
from latentmill.encoders.weights.state_dicts import load_strictly
from latentmill.transforms.model_input import ModelInput


class FrameModel(nn.Module):
    def __init__(self, module: nn.Module, options: PythonOptions) -> None:
        super().__init__()
        self.module, self.options, self.axes = module, options, options.axes or Axes()
        usual = "bthwc" if options.input == "uint8" else "bcthw"
        self.input_axes = self.axes.input or (usual if options.time_stride else usual.replace("t", ""))
        # Convolutions are faster with the channels last in memory, but GroupNorm on the CPU is less accurate there.
        kinds = {type(layer) for layer in module.modules()}
        self.channels_last = self.spares_input = False
        if nn.Conv2d in kinds and nn.GroupNorm not in kinds and options.input == "float" and self.input_axes == "bchw":
            self._lay_out(channels_last=True)

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        outputs = self._call_on_frames(frames)
        return self._as_steps(outputs, frames, {"b": len(frames)}) if self.axes.output else outputs

    def _call_on_frames(self, frames: Tensor) -> dict[str, Tensor]:
        inputs = arranged(frames, self.input_axes)
        return (
            self._call_on_bytes(inputs.contiguous()) if self.options.input == "uint8" else self._call_on_floats(inputs)
        )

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
        method, take = self.options.method, self.options.take
        result = (follow(self.module, method) if method else self.module)(inputs)
        if isinstance(take, dict):
            outputs = {name: self._take(result, path) for name, path in take.items()}
        elif take:
            outputs = {"latents": self._take(result, take)}
        else:
            outputs = dict(result) if isinstance(result, Mapping) else {"latents": result}
        if not outputs or not all(isinstance(name, str) and isinstance(x, Tensor) for name, x in outputs.items()):
            raise JobError(
                f"The model of {self.options.reference} returned {summary(result)}. "
                "Choose a tensor with `take`, or return a tensor or a dict of tensors by name."
            )
        # A copy, since a module may write into the same buffer again.
        return {name: _copy(output) for name, output in outputs.items()}

    def _take(self, result: Any, path: str) -> Tensor:
        try:
            if isinstance(found := follow(result, path), Tensor):
                return found
            problem = f"that is {summary(found)}"
        except LookupError as error:
            problem = str(error)
        raise JobError(
            f"`take: {path}` is no tensor in the result of {self.options.reference}: {problem}. Mend `take`."
        )

    def _as_steps(self, outputs: dict[str, Tensor], frames: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
        given, steps = self.axes.output, {}
        axes = given if isinstance(given, dict) else dict.fromkeys(outputs, str(given))
        if axes.keys() != outputs.keys():
            raise JobError(f"`axes.output` names {list(axes)}, but the fields are {list(outputs)}. Name each of them.")
        for name, output in outputs.items():
            try:
                steps[name] = as_steps(output, axes[name], sizes, (frames.shape[2], frames.shape[3]))
            except ValueError as error:
                raise JobError(
                    f"{self.options.reference} returned `{name}` of shape {tuple(output.shape)} for an input of "
                    f"{tuple(arranged(frames, self.input_axes).shape)}. That is not `{axes[name]}`: {error}. "
                    f"Check `axes`{' and `time_stride`' if 't' in sizes else ''}."
                ) from None
        return steps


class VideoModel(FrameModel):
    def __init__(self, module: nn.Module, options: PythonOptions, time_stride: int) -> None:
        super().__init__(module, options)
        self.time_stride = time_stride
        self.time_axes: dict[str, int] = {}

    def forward(self, clips: Tensor, state: Any = None) -> dict[str, Tensor]:
        return {name: x[None] for name, x in self._call_on_clip(clips[0]).items()}

    def _call_on_clip(self, frames: Tensor) -> dict[str, Tensor]:
        outputs = self._call_on_frames(frames)
        steps = latent_steps(len(frames), self.time_stride, self.options.first_step_frames or 1)
        if self.axes.output:
            return self._as_steps(outputs, frames, {"b": 1, "t": steps})
        if outputs.keys() - self.time_axes.keys():
            self.time_axes |= self._find_time_axes(frames, outputs, steps)
        axes = self.time_axes
        return {name: x[0].movedim(axes[name] - 1, 0) if axes[name] else x for name, x in outputs.items()}

    def _find_time_axes(self, frames: Tensor, outputs: dict[str, Tensor], steps: int) -> dict[str, int]:
        """The axis that has `steps` entries. Where that does not settle it, the one that grows with the video."""
        found = {name: [axis for axis, size in enumerate(x.shape) if size == steps] for name, x in outputs.items()}
        if any(len(axes) != 1 for axes in found.values()):
            longer = self._call_on_frames(torch.cat([frames, frames[-1:].expand(self.time_stride, -1, -1, -1)]))
            found = {
                name: [axis for axis, size in enumerate(x.shape) if size != longer[name].shape[axis]]
                for name, x in outputs.items()
            }
        for name, axes in found.items():
            if len(axes) != 1:
                raise JobError(
                    f"{self.options.reference} returned `{name}` of shape {tuple(outputs[name].shape)} for "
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
    module, stride = _build(model, options), options.time_stride
    _check_method(module, options)
    wrapper = VideoModel(module, options, stride) if stride else FrameModel(module, options)
    return Encoder(
        wrapper,
        ModelInput(takes_bytes=options.input == "uint8"),
        grids=any("h" in axes for axes in wrapper.axes.outputs),
        reentrant=False,  # a module may keep state in attributes or hooks
        time_stride=stride,
        joins_clips=False,
        first_step_frames=options.first_step_frames or 1,
    )


def _build(model: Model, options: PythonOptions) -> nn.Module:
    what = f"The {'factory' if options.factory else 'class'} {options.reference}"
    path = str(model.found.path) if model.found else None
    with running_own_code(what, "Mend it, or its `options`"):
        module = model.import_own(options.reference)(*([path] if options.factory else []), **options.options)
    if not isinstance(module, nn.Module):
        raise JobError(f"{what} returned a {type(module).__name__}. Return a torch.nn.Module.")
    if options.class_name and model.found:
        load_strictly(module, model.found, options.weights_key, options.unused_weights or ())
    elif options.class_name and list(module.parameters()):
        raise JobError(f"{what} has parameters, which would stay random. Add `weights`, or load them in a `factory`.")
    return module


def _check_method(module: nn.Module, options: PythonOptions) -> None:
    if not options.method:
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise JobError(f"The model of {options.reference} has no `forward`. It is {summary(module)}. Set `method`.")
        return
    try:
        if callable(found := follow(module, options.method)):
            return
        problem = f"that is {summary(found)}"
    except LookupError as error:
        problem = str(error)
    raise JobError(f"`method: {options.method}` is no method of {options.reference}: {problem}. Mend `method`.")
