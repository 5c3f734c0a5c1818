"""How long a trainer waits for a dataset that is ten times its disk cache, with `Windows` and with LitData.

The data lies in SeaweedFS, behind a proxy that adds 30 ms to each request and limits the link. The trainer asks for
half of the rate that eight plain downloads reach on it. Its step takes no processor and, as on a GPU, runs while the
next batch is taken from the loader. It waits from the end of one step to the start of the next. The wait for the run's
first batch, with an empty disk cache and workers to start, is shown apart. The starts of later epochs count in full.

Both loaders have two persistent workers and files of one size, and give the same float32 windows. These do not overlap,
since LitData would store each one whole. LitData runs with each value of `--pre-download`, and its best median counts.

python -m benchmarks.training.streaming
"""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import latentmill
import services
from benchmarks.common.measure import Targets, in_turn, parser_of, print_table, spread, stopwatch
from benchmarks.common.proxy import Proxy
from benchmarks.sources.distant_bucket import DELAY_SECONDS
from latentmill.filesystems import connect

FRAMES, STEPS, SHAPE = 64, 8, (32, 256)  # an episode has 1 MB of float16, and eight windows
FILE_EPISODES, BATCH, WORKERS = 2, 16, 2
WINDOW_BYTES = STEPS * SHAPE[0] * SHAPE[1] * 2
WINDOWS = {"length": STEPS - 1, "hop": STEPS, "fields": ["latents"]}


class Link(Proxy):
    """A proxy whose connections share one rate."""

    def __init__(self, server: str, bytes_per_second: float) -> None:
        self._rate, self._free_at = bytes_per_second, 0.0
        super().__init__(server)
        self.delay = DELAY_SECONDS

    async def _pass_replies(self, from_server: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await from_server.read(2**20):
                self.bytes += len(data)
                self._free_at = max(self._free_at, time.monotonic()) + len(data) / self._rate
                await asyncio.sleep(self._free_at - time.monotonic())
                to_client.write(data)
                await to_client.drain()
        to_client.close()


class _Noise(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return torch.rand(len(frames), *SHAPE, generator=torch.Generator().manual_seed(int(frames.sum())))


def noise(weights: None) -> nn.Module:
    return _Noise()


def publish(folder: Path, episodes: int) -> None:
    """With small shard files, so that a short run has as many as a large dataset."""
    from latentmill.pipeline.worker import writer
    from support.processes import unsupervised

    (source := folder / "source").mkdir()
    np.save(source / "frames.npy", np.random.default_rng(0).integers(0, 255, (episodes, FRAMES, 5, 5, 3), np.uint8))
    np.save(source / "actions.npy", np.random.default_rng(1).random((episodes, FRAMES - 1, 2), np.float32))
    dataset = {"encoder": "python", "factory": "benchmarks.training.streaming:noise", "input": "uint8"}
    dataset |= {"precision": "float32", "dtype": "float16"}
    with patch.object(writer, "SHARD_EPISODES", FILE_EPISODES), unsupervised():
        latentmill.run({"source": {"path": source}, "store": folder, "datasets": {"ours": dataset}}, progress=False)


def write_litdata(folder: Path) -> None:
    """In a shuffled order, as LitData advises, since it shuffles only within a file."""
    from litdata.streaming import Cache

    windows = latentmill.Windows(latentmill.open(folder / "ours"), **WINDOWS, framework="numpy")
    chunks = Cache(str(folder / "litdata"), chunk_size=FILE_EPISODES * FRAMES // STEPS)
    for position, index in enumerate(np.random.default_rng(0).permutation(len(windows))):
        chunks[position] = {"latents": windows[index]["latents"].astype(np.float16)}
    chunks.done()
    chunks.merge()


def upload(folder: Path, name: str) -> dict[str, int]:
    """Return the size of each file of latents, by its URI."""
    files = {f"s3://lab/{path.relative_to(folder)}": path for path in (folder / name).rglob("*") if path.is_file()}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda uri: connect(uri).create(uri, files[uri].read_bytes()), files))
    return {uri: path.stat().st_size for uri, path in files.items() if ".latents." in uri or uri.endswith(".bin")}


def link_rate(uris: list[str]) -> float:
    storage = connect("s3://")
    with stopwatch() as seconds, ThreadPoolExecutor(8) as pool:
        size = sum(pool.map(lambda uri: len(storage.read(uri)), uris))
    return size / seconds[0]


def as_float32(items: list[dict]) -> dict:
    batch = torch.empty(len(items), STEPS, *SHAPE).share_memory_()
    for target, item in zip(batch, items, strict=True):
        target.copy_(torch.from_numpy(item["latents"]))
    return {"latents": batch}


def loader_of(pre_download: int | None, folder: Path, size: int) -> DataLoader:
    options = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True}
    options["multiprocessing_context"] = "fork"  # Linux's default, which a spawned process does not have
    if pre_download is None:
        windows = latentmill.Windows(latentmill.open("s3://lab/ours", folder, size), **WINDOWS)
        return DataLoader(windows, sampler=windows.sampler(), **options)
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for a server without TLS
    dataset = litdata.StreamingDataset(
        "s3://lab/litdata",
        cache_dir=str(folder),
        shuffle=True,
        max_cache_size=size,
        max_pre_download=pre_download,
        storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
    )
    return litdata.StreamingDataLoader(dataset, collate_fn=as_float32, **options)


class Run(NamedTuple):
    first_batch: float  # all three are seconds
    waited: float
    total: float  # from the first batch on
    windows: int


def train(pre_download: int | None, folder: Path, size: int, rate: float, epochs: int) -> Run:
    torch.set_num_threads(1)
    loader, waits, windows = loader_of(pre_download, folder, size), [], 0
    started = step_ends = time.perf_counter()
    for _ in range(epochs):
        for batch in loader:
            waits.append(max(0.0, (now := time.perf_counter()) - step_ends))
            time.sleep(max(0.0, step_ends - now))
            step_ends += waits[-1] + len(batch["latents"]) * WINDOW_BYTES / rate
            windows += len(batch["latents"])
    return Run(waits[0], sum(waits[1:]), step_ends - started - waits[0], windows)


def disk_use(folder: Path, process: psutil.Process) -> int:
    """With deleted files that are still mapped. It is 0 if the folder changed while it was counted."""

    def listing() -> dict[int, int]:
        return {(status := path.stat()).st_ino: status.st_size for path in folder.rglob("*") if path.is_file()}

    with suppress(OSError, psutil.Error):
        sizes, deleted = listing(), {}
        for member in (process, *process.children()):
            for line in Path(f"/proc/{member.pid}/maps").read_text().splitlines():
                if line.endswith("(deleted)") and str(folder) in line:
                    start, end = (int(address, 16) for address in line.split()[0].split("-"))
                    deleted[int(line.split()[4])] = end - start
        return sum((deleted | sizes).values()) if sizes == listing() else 0
    return 0


def watched(pre_download: int | None, size: int, rate: float, epochs: int) -> tuple[Run, int]:
    """A run in a fresh process, and the most that its disk cache took."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        result = pool.submit(train, pre_download, Path(folder), size, rate, epochs)
        while not wait([result], 0.1).done:
            peak = max(peak, disk_use(Path(folder), process))
        return result.result(), peak


class Figures(NamedTuple):
    waited: float  # in %
    first_batch: float
    waited_with_it: float
    downloaded: float
    peak: float


def measured(pre_download: int | None, link: Link, size: int, rate: float, episodes: int, epochs: int) -> Figures:
    link.bytes, limit = 0, size // 10
    run, peak = watched(pre_download, limit, rate / 2, epochs)
    if run.windows != (expected := epochs * episodes * FRAMES // STEPS):
        raise RuntimeError(f"The loader gave {run.windows:,} of {expected:,} windows.")
    with_first = 100 * (run.waited + run.first_batch) / (run.total + run.first_batch)
    return Figures(100 * run.waited / run.total, run.first_batch, with_first, link.bytes / epochs / size, peak / limit)


def report(runs: dict[int | None, list[Figures]]) -> None:
    heads = "Waited, %", "First batch, s", "Waited with it, %", "Downloaded over dataset", "Peak over limit"
    rows = (
        (
            f"LitData, {ahead} ahead" if ahead else "Windows",
            *(spread(column, 2) for column in zip(*own, strict=True)),
        )
        for ahead, own in runs.items()
    )
    print_table(("Loader", *heads), *rows)
    targets, shares = Targets(), {ahead: statistics.median(run.waited for run in own) for ahead, own in runs.items()}
    targets.at_most("share of the time waited after the first batch, in %", ours := shares.pop(None), 2)
    targets.at_most("bytes downloaded in an epoch, over the dataset", max(run.downloaded for run in runs[None]), 1.1)
    targets.at_most("the folder's peak, over `cache_size`", max(run.peak for run in runs[None]), 1)
    if shares:
        targets.at_most("share waited, less that of LitData's best setting, in %", ours - min(shares.values()), 0)
    targets.finish()


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, default=480, help="each has 1 MB")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--link", type=float, default=125, help="its limit, in MB/s")
    parser.add_argument("--pre-download", type=int, nargs="*", default=[4, 10], help="LitData's files for each worker")
    arguments, runs = parser.parse_args(), defaultdict(list)

    with tempfile.TemporaryDirectory() as scratch:
        services.isolate(folder := Path(scratch))
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        publish(folder, arguments.episodes)
        server = services.SeaweedFS(folder)
        try:
            os.environ["AWS_ENDPOINT_URL"] = server.endpoint
            files = upload(folder, "ours")
            if arguments.pre_download:
                write_litdata(folder)
                upload(folder, "litdata")
            link, size = Link(server.endpoint, arguments.link * 1e6), sum(files.values())
            os.environ["AWS_ENDPOINT_URL"] = link.endpoint
            rate = link_rate(list(files)[:96])
            print(f"{size / 1e6:,.0f} MB in {len(files)} files. The link gives {rate / 1e6:.0f} MB/s.", flush=True)
            for ahead in in_turn([None, *arguments.pre_download], arguments.rounds):
                runs[ahead].append(measured(ahead, link, size, rate, arguments.episodes, arguments.epochs))
        finally:
            server.stop()
    report(runs)


if __name__ == "__main__":
    main()
