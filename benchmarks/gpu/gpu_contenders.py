"""The usual job on one device, by an expert's script and by latentmill. Both use the same precision."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import latentmill
from benchmarks.common.measure import CORES
from benchmarks.common.robot_video import CAMERAS, decode

_WRITERS = 4


@dataclass(frozen=True)
class Work:
    model: Any  # a class of usual_models
    weights: Path
    source: Path
    episodes: int
    device: str
    store: Path  # the folder that temporary outputs go below

    @property
    def videos(self) -> list[Path]:
        return [folder / f"{name}.mp4" for folder in sorted(self.source.iterdir())[: self.episodes] for name in CAMERAS]


@dataclass(frozen=True)
class Result:
    started: float  # by time.time(), after loading, compiling and warming up
    ended: float
    latents: np.ndarray  # of the last episode's cameras, one after the other


@dataclass(frozen=True)
class Videos(torch.utils.data.Dataset):
    paths: list[Path]
    resize: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        batches = (torch.from_numpy(frames).permute(0, 3, 1, 2) for frames in decode(self.paths[index]))
        return torch.cat([self.resize(frames) for frames in batches])


def expert(work: Work) -> Result:
    """Loader workers that decode and resize, pinned memory, autocast, `torch.compile`, and threads that save."""
    on_gpu, videos = work.device != "cpu", Videos(work.videos, work.model.resize)
    torch.backends.cudnn.benchmark = True
    model = work.model(work.weights, compiles=on_gpu).to(work.device).eval()
    size, workers = model.videos_at_once, max(1, CORES - 2)
    loader = torch.utils.data.DataLoader(
        videos, size, num_workers=workers, pin_memory=on_gpu, multiprocessing_context="fork"
    )

    def encode(batch: Tensor) -> tuple[Tensor, Any]:
        """The latents on the host, and the event after which they are there."""
        with torch.inference_mode(), torch.autocast("cuda", torch.float16, enabled=on_gpu):
            latents = model(batch.to(work.device, non_blocking=True)).contiguous().to("cpu", non_blocking=True)
        return latents, torch.cuda.current_stream().record_event() if on_gpu else None

    def save(path: str, latents: Tensor, copied: Any) -> None:
        if copied:
            copied.synchronize()
        with open(path, "wb") as file:
            np.save(file, latents.numpy())
            file.flush()
            os.fsync(file.fileno())

    with tempfile.TemporaryDirectory(dir=work.store) as store, ThreadPoolExecutor(_WRITERS) as writers:
        first = torch.stack([videos[index] for index in range(size)])
        for _ in range(2 if on_gpu else 0):  # compiles, and lets cuDNN choose its kernels
            save(f"{store}/first.npy", *encode(first))
        started, saving = time.time(), deque[Future[None]]()
        for index, batch in enumerate(loader):
            saving.append(writers.submit(save, f"{store}/{index}.npy", *encode(batch)))
            if len(saving) > 2 * _WRITERS:
                saving.popleft().result()
        for future in saving:
            future.result()
        ended, last = time.time(), range(len(loader) - len(CAMERAS) // size, len(loader))
        return Result(started, ended, np.concatenate([x[0] for index in last for x in np.load(f"{store}/{index}.npy")]))


def ours(work: Work) -> Result:
    """Planning, hashing, checking, writing and publishing all count. Loading the model does not."""
    precision = "float32" if work.device == "cpu" else "float16"
    dataset = work.model.dataset | {"weights": work.weights, "precision": precision, "dtype": "float16"}

    def run(store: str, episodes: int) -> Any:
        job = {"source": {"path": work.source}, "store": store, "datasets": {"set": dataset}}
        return latentmill.run(job, device=work.device, limit_episodes=episodes, progress=False)

    with tempfile.TemporaryDirectory(dir=work.store) as store:
        if work.device != "cpu":
            run(f"{store}/first", 1)
        report, ended = run(store, work.episodes), time.time()
        published = report.datasets["set"]
        assert published.encoded == work.episodes, f"latentmill encoded {published.encoded} of {work.episodes} episodes"
        episode = latentmill.open(published.uri)[work.episodes - 1]
        latents = np.concatenate([episode[f"{work.model.field}.{name}"] for name in CAMERAS])
    return Result(ended - report.seconds + published.seconds["loading"], ended, latents)
