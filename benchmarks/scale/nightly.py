"""What one more episode costs as a LeRobot source grows. The source and the store both lie in SeaweedFS.

Episodes have one camera and two tiny frames, and the encoder is trivial. A real run publishes them first. Each night
then appends one as LeRobot does: it rewrites `meta`, and in v3.0 starts new files, each of which held 1,000 so far.
A night's run is a fresh process, and its time includes Python's imports. The source's listing takes a page for every
1,000 files, whatever reads it. So its requests are counted apart, and its time is measured alone and taken off.

python -m benchmarks.scale.nightly [--episodes 2000 20000]
"""

import io
import json
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import services
from benchmarks.common.measure import TRIVIAL, Targets, in_turn, isolated, parser_of, print_table, stopwatch
from benchmarks.common.proxy import Proxy
from benchmarks.scale.many_episodes import whole_run
from latentmill.filesystems import connect

CAMERA, FPS, FRAMES, PER_FILE = "observation.images.top", 10, 2, 1000
PATHS = {
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def video_of(episodes: range) -> bytes:
    frames = np.random.default_rng(episodes.start).integers(0, 256, (len(episodes) * FRAMES, 16, 16, 3), np.uint8)
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("libx264", FPS, {"g": str(FRAMES), "preset": "ultrafast", "threads": "1"})
        stream.height = stream.width = 16
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return buffer.getvalue()


def parquet(table: pa.Table) -> bytes:
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def rows_of(episodes: range) -> bytes:
    rows = len(episodes) * FRAMES
    actions = np.random.default_rng(episodes.start).normal(size=rows * 7).astype(np.float32)
    columns = {
        "action": pa.FixedSizeListArray.from_arrays(actions, 7),
        "timestamp": (np.arange(rows) % FRAMES / FPS).astype(np.float32),
        "episode_index": np.repeat(episodes, FRAMES),
        "task_index": np.zeros(rows, np.int64),
    }
    return parquet(pa.table(columns))


def entry_of(index: int) -> dict[str, Any]:
    return {"episode_index": index, "tasks": ["pick"], "length": FRAMES}


class Recorder:
    """Writes a LeRobot dataset into the bucket, and appends to it."""

    def __init__(self, version: str, name: str) -> None:
        self.version, self.uri = version, f"s3://lab/{name}"
        self._episodes = self._files = 0

    def append(self, count: int) -> set[str]:
        """Return the paths of the new files."""
        new = range(self._episodes, self._episodes + count)
        self._episodes = new.stop
        files = dict(self._v2_files(new) if self.version == "v2.1" else self._v3_files(new))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda path: connect(self.uri).create(f"{self.uri}/{path}", files[path]), files))
        for path, text in self._rewritten():
            connect(self.uri).delete([f"{self.uri}/{path}"])
            connect(self.uri).create(f"{self.uri}/{path}", text)
        return set(files)

    def _v2_files(self, new: range) -> Iterator[tuple[str, bytes]]:
        for index in new:
            place = {"episode_chunk": index // PER_FILE, "episode_index": index, "video_key": CAMERA}
            yield PATHS["v2.1"]["data_path"].format(**place), rows_of(range(index, index + 1))
            yield PATHS["v2.1"]["video_path"].format(**place), video_of(range(index, index + 1))

    def _v3_files(self, new: range) -> Iterator[tuple[str, bytes]]:
        for own in (new[start : start + PER_FILE] for start in range(0, len(new), PER_FILE)):
            place = {"chunk_index": 0, "file_index": self._files}
            yield PATHS["v3.0"]["data_path"].format(**place), rows_of(own)
            yield PATHS["v3.0"]["video_path"].format(**place, video_key=CAMERA), video_of(own)
            places = {f"{kind}/{key}": value for kind in ("data", f"videos/{CAMERA}") for key, value in place.items()}
            entries = [entry_of(index) | places for index in own]
            for position, entry in enumerate(entries):
                entry[f"videos/{CAMERA}/from_timestamp"] = position * FRAMES / FPS
                entry[f"videos/{CAMERA}/to_timestamp"] = (position + 1) * FRAMES / FPS
            yield f"meta/episodes/chunk-000/file-{self._files:03d}.parquet", parquet(pa.Table.from_pylist(entries))
            self._files += 1

    def _rewritten(self) -> Iterator[tuple[str, bytes]]:
        info = {"codebase_version": self.version, "fps": FPS, "chunks_size": PER_FILE, **PATHS[self.version]}
        info |= {"features": {CAMERA: {"dtype": "video"}}, "total_episodes": self._episodes}
        yield "meta/info.json", json.dumps(info | {"splits": {"train": f"0:{self._episodes}"}}).encode()
        task = {"task_index": 0, "task": "pick"}
        if self.version == "v2.1":
            yield "meta/tasks.jsonl", json.dumps(task).encode()
            yield "meta/episodes.jsonl", "\n".join(json.dumps(entry_of(n)) for n in range(self._episodes)).encode()
        else:
            yield "meta/tasks.parquet", parquet(pa.Table.from_pylist([task]))

    def job(self) -> dict[str, Any]:
        return {"source": {"path": self.uri}, "store": f"{self.uri}-store", "datasets": {"latents": TRIVIAL}}


class Night(NamedTuple):
    seconds: float
    without_imports: float
    listing_seconds: float
    requests: int
    pages: int  # of the source's listing
    old_videos: int


def listing_seconds(uri: str) -> float:
    connect(uri).stat(f"{uri}/meta/info.json")  # the client is set up, and has its connection
    with stopwatch() as seconds:
        connect(uri).walk(uri)
    return seconds[0]


def night(recorder: Recorder, proxy: Proxy) -> Night:
    new, proxy.requests = recorder.append(1), []
    whole, inner, report = isolated(whole_run, recorder.job())
    assert (report.encoded, report.published, report.failed) == (1, True, [])
    requests, name = list(proxy.requests), recorder.uri.rpartition("/")[2]
    pages = sum(f"prefix={name}%2F&" in request for request in requests)
    videos = {request.partition(f"/lab/{name}/")[2] for request in requests if request.endswith(".mp4")}
    return Night(whole, inner, isolated(listing_seconds, recorder.uri), len(requests) - pages, pages, len(videos - new))


def compare(version: str, sizes: list[int], rounds: int, proxy: Proxy, server: str, targets: Targets) -> None:
    recorders, nights = {size: Recorder(version, f"{version}-{size}") for size in sizes}, defaultdict(list)
    os.environ["AWS_ENDPOINT_URL"] = server
    for size, recorder in recorders.items():
        recorder.append(size)
        seconds, _, report = isolated(whole_run, recorder.job())
        assert report.encoded == size
        print(f"LeRobot {version}: the first run of {size:,} episodes took {seconds:,.0f} s.", flush=True)
    os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
    for size in in_turn(sizes, rounds):
        nights[size].append(night(recorders[size], proxy))
    few, many = (Night(*map(statistics.median, zip(*nights[size], strict=True))) for size in sizes)
    rows = (
        (name.replace("_", " "), f"{a:,.2f}", f"{b:,.2f}") for name, a, b in zip(Night._fields, few, many, strict=True)
    )
    print_table((f"LeRobot {version}, one more episode on", *(f"{size:,}" for size in sizes)), *rows)
    seconds = (many.seconds - many.listing_seconds) / (few.seconds - few.listing_seconds)
    targets.at_most(f"{version}: seconds, apart from the listing", seconds, 1.5)
    targets.at_most(f"{version}: requests, apart from the listing", many.requests / few.requests, 1.5)
    targets.at_most(f"{version}: old videos opened", sum(own.old_videos for size in sizes for own in nights[size]), 0)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, nargs=2, default=[2_000, 20_000])
    parser.add_argument("--versions", nargs="+", choices=list(PATHS), default=list(PATHS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        services.isolate(folder := Path(scratch))
        server = services.SeaweedFS(folder)
        try:
            for version in arguments.versions:
                compare(version, arguments.episodes, arguments.rounds, Proxy(server.endpoint), server.endpoint, targets)
        finally:
            server.stop()
    targets.finish()


if __name__ == "__main__":
    main()
