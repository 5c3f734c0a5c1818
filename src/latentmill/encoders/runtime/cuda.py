"""Running batches on a GPU."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import MachineError, describe
from latentmill.encoders.runtime.executors import Compute
from latentmill.encoders.runtime.outputs import Results, map_results, with_moments


class CudaExecutor:
    """Three threads with a stream each, so that one batch is uploaded and one downloaded while a third is computed.

    The model runs only on the default stream, from one thread, as it would in a plain script. A tensor is used on
    several streams, so it is kept alive until its batch is back on the host. No memory is then reused too early.
    """

    most_in_flight = 4

    def __init__(self, grids: bool, device: torch.device) -> None:
        self._grids, self._device = grids, device
        self._upload_stream, self._download_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._uploader, self._computer, self._downloader = (
            ThreadPoolExecutor(1, f"latentmill-{name}", initializer=torch.cuda.set_device, initargs=(device,))
            for name in ("upload", "compute", "download")
        )

    def submit(self, compute: Compute, chunks: Sequence[np.ndarray]) -> Future[Results[np.ndarray]]:
        uploaded = self._uploader.submit(self._upload, chunks)
        launched = self._computer.submit(self._launch, compute, uploaded)
        return self._downloader.submit(self._download, launched)

    def close(self) -> None:
        for pool in (self._uploader, self._computer, self._downloader):
            pool.shutdown(wait=False, cancel_futures=True)

    def _upload(self, chunks: Sequence[np.ndarray]) -> Tensor:
        # torch caches pinned memory, so only the first batches allocate any.
        pinned = torch.empty((sum(map(len, chunks)), *chunks[0].shape[1:]), dtype=torch.uint8, pin_memory=True)
        np.concatenate(chunks, out=pinned.numpy())
        with torch.cuda.stream(self._upload_stream):
            frames = pinned.to(self._device, non_blocking=True)
            _record_event().synchronize()  # `pinned` may be reused once this function returns
        return frames

    def _launch(self, compute: Compute, uploaded: Future[Tensor]) -> tuple[Tensor, Results[Tensor], torch.cuda.Event]:
        frames = uploaded.result()
        with torch.inference_mode():
            return frames, with_moments(compute(frames), self._grids), _record_event()

    def _download(self, launched: Future[tuple[Tensor, Results[Tensor], torch.cuda.Event]]) -> Results[np.ndarray]:
        try:
            _frames, results, computed = launched.result()
            with torch.inference_mode(), torch.cuda.stream(self._download_stream):
                self._download_stream.wait_event(computed)
                pinned = map_results(lambda tensor: tensor.to("cpu", non_blocking=True), results)
                _record_event().synchronize()
        except RuntimeError as error:  # CUDA reports a kernel's fault at a later call, often this one
            raise MachineError(f"{self._device} failed: {describe(error)}. Check the GPU, and run again.") from error
        return map_results(Tensor.numpy, pinned)


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # waiting for it sleeps, which leaves the core to the decoders
    event.record()
    return event
