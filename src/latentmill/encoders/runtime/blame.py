"""Deciding whether a model failed because of an episode or because of the machine.

Libraries word a lack of memory in many ways, so no message is read. An input that succeeded earlier is run again.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from latentmill.core.errors import EpisodeError, Error, MachineError, ModelError, describe, raise_if_machine_fault
from latentmill.encoders.encoder import Encoder

T = TypeVar("T")

FREE_THE_DEVICE = "Stop the other processes that use its memory"


class OutOfMemoryError(MachineError):
    """The device has no room for an input that it should be able to take."""


@dataclass(frozen=True)
class CaughtError:
    """An exception without its traceback, which would keep the tensors on the device."""

    cause: str
    is_memory: bool


def cause_of(error: BaseException) -> str:
    return f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else describe(error)


def without_traceback(error: EpisodeError) -> EpisodeError:
    """Tracebacks hold on to the tensors."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


class Blame:
    def __init__(self, encoder: Encoder, name: str, device: torch.device) -> None:
        self._encoder, self._name, self._device = encoder, name, device
        self._largest: dict[Hashable, int] = {}
        self._control: tuple[Callable[[Tensor], object], Tensor] | None = None  # the smallest input that succeeded

    def attempt(self, function: Callable[[], T]) -> T | CaughtError:
        try:
            return function()
        except Error:
            raise
        except (Exception, SystemExit) as error:
            failure = CaughtError(cause_of(error), isinstance(error, torch.OutOfMemoryError | MemoryError))
            if not failure.is_memory:
                raise_if_machine_fault(error, f"Running the `{self._name}` encoder")
        torch.cuda.empty_cache()  # cuDNN and cuBLAS allocate outside torch's cache
        return failure

    def note_size(self, kind: Hashable, size: int) -> None:
        """An input of `size` values has succeeded. Only inputs of one `kind` are compared."""
        self._largest[kind] = max(size, self._largest.get(kind, 0))

    def note_control(self, encode: Callable[[Tensor], object], frames: Tensor) -> None:
        """`encode(frames)` has succeeded, and may be repeated."""
        if self._control is None or frames.numel() < self._control[1].numel():
            self._control = encode, frames.to("cpu", copy=True)

    def error_for(self, failure: CaughtError, frames: Tensor, kind: Hashable, size: int) -> Error:
        """The error for `frames`, which cannot be divided further."""
        encoder, what = self._encoder, f"The `{self._name}` encoder"
        if not failure.is_memory:
            what += f" failed on {self._device} for frames of shape {tuple(frames.shape)}: {failure.cause}."
            fix = "check that the model takes these frames"
        elif encoder.time_stride:
            what += f" ran out of memory on {len(frames)} frames of video, on {self._device}."
            fix = "set `clip` or `resize`"
        else:
            what += f" ran out of memory on one frame, on {self._device}."
            fix = "set `resize`"
        if failure.is_memory and (self._control is None or size <= self._largest.get(kind, 0)):
            return OutOfMemoryError(f"{what} {FREE_THE_DEVICE}, or {fix}. Then run again.")
        if isinstance(again := self.attempt(self._run_control), CaughtError):
            if again.is_memory:
                return OutOfMemoryError(
                    f"{what} {self._device} is now out of memory for an input that it took earlier. "
                    f"{FREE_THE_DEVICE}, and run again."
                )
            return MachineError(
                f"{what} An input that cannot be at fault now fails too: {again.cause}. "
                f"Check {self._device} and its free memory, and run again."
            )
        return ModelError(f"{what} {fix[0].upper()}{fix[1:]}.")

    def _run_control(self) -> None:
        if self._control:
            encode, frames = self._control
            encode(frames)
        torch.zeros(1, device=self._device).item()  # a kernel's fault shows only when the host waits
