"""Running batches on a GPU."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import MachineError, describe
from latentmill.encoders.runtime.devices import record_event
from latentmill.encoders.runtime.executors import Compute
from latentmill.encoders.runtime.outputs import Results, map_results, with_moments

_Launched = tuple[Tensor, Results[Tensor], torch.cuda.Event]


class CudaExecutor:
    """Three threads with a stream each, so that one batch is uploaded and one downloaded while a third is computed.

    The model runs only on the default stream, from one thread, as it would in a plain script. A tensor is used on
    several streams, so it is kept alive until its batch is back on the host. No memory is then reused too early.

    It allocates no pinned memory, which torch would round up to a power of two and never give back.
    """

    most_in_flight = 4

    def __init__(self, grids: bool, device: torch.device) -> None:
        self._grids, self._device = grids, device
        self._upload_stream, self._download_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._uploader, self._computer, self._downloader = (
            _thread(name, device) for name in ("upload", "compute", "download")
        )

    def submit(self, compute: Compute, chunks: Sequence[np.ndarray]) -> Future[Results[np.ndarray]]:
        """Lets go of the chunks as soon as they are uploaded."""
        uploaded = self._uploader.submit(self._upload, chunks)
        launched = self._computer.submit(self._launch, compute, uploaded)
        return self._downloader.submit(self._download, launched)

    def close(self) -> None:
        for pool in (self._uploader, self._computer, self._downloader):
            pool.shutdown(wait=False, cancel_futures=True)

    def _upload(self, chunks: Sequence[np.ndarray]) -> Tensor:
        sizes = list(map(len, chunks))
        sources = [torch.from_numpy(np.require(chunk, requirements=["C", "W"])) for chunk in chunks]
        with torch.cuda.stream(self._upload_stream):
            try:
                frames = torch.empty((sum(sizes), *chunks[0].shape[1:]), dtype=sources[0].dtype, device=self._device)
            except torch.OutOfMemoryError:
                return torch.cat(sources)  # `Forward` uploads it in parts that fit
            for part, source in zip(frames.split(sizes), sources, strict=True):
                part.copy_(source, non_blocking=True)
            record_event().synchronize()  # the chunks may be overwritten once this function returns
        return frames

    def _launch(self, compute: Compute, uploaded: Future[Tensor]) -> _Launched:
        frames = uploaded.result()
        with torch.inference_mode():
            return frames, with_moments(compute(frames), self._grids), record_event()

    def _download(self, launched: Future[_Launched]) -> Results[np.ndarray]:
        try:
            _frames, results, computed = launched.result()
            computed.synchronize()
            with torch.inference_mode(), torch.cuda.stream(self._download_stream):
                return map_results(lambda tensor: tensor.cpu().numpy(), results)
        except RuntimeError as error:  # CUDA reports a kernel's fault at a later call, often this one
            raise MachineError(f"{self._device} failed: {describe(error)}. Check the GPU, and run again.") from error


def pin(memory: np.ndarray, device: torch.device) -> Callable[[], None]:
    """Page-lock contiguous memory, so that the GPU reads it directly. Returns the function that undoes that.

    Does nothing where it is not possible: uploads then only take longer.
    """

    def succeeds(function: str, *arguments: int) -> bool:
        # CUDA keeps a failed call's error for the thread that made it, and torch would raise it at the next kernel.
        with suppress(RuntimeError, AttributeError), _thread("pin", device) as thread:
            call = getattr(torch.cuda.cudart(), function)
            return int(thread.submit(call, memory.ctypes.data, *arguments).result()) == 0
        return False

    is_pinned = device.type == "cuda" and succeeds("cudaHostRegister", memory.nbytes, 0)

    def unpin() -> None:
        nonlocal is_pinned
        is_pinned = is_pinned and not succeeds("cudaHostUnregister")

    return unpin


def _thread(name: str, device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, f"latentmill-{name}", initializer=torch.cuda.set_device, initargs=(device,))
