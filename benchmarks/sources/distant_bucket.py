"""What 30 ms on every request costs a LeRobot source on S3, and how many of its bytes are fetched.

It reads episodes of three 640 x 480 cameras, 5.8 MB each, from SeaweedFS through a proxy that adds the delay. The
encoder is trivial. On few cores decoding is the limit, so more cores would show more of the delay. It sets
`precision: float32`, since the sample of `auto` fetches eight episodes once more, however long the job is.

python -m benchmarks.sources.distant_bucket
"""

import json
import os
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from operator import itemgetter
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import services
from benchmarks.common import against
from benchmarks.common.measure import (
    TRIVIAL,
    Targets,
    in_turn,
    isolated,
    parser_of,
    print_table,
    spread,
    timed_run,
    warm_up,
)
from benchmarks.common.proxy import Proxy
from benchmarks.common.robot_video import CAMERAS, FPS, draw, write_video

FRAMES = 300
DELAY_SECONDS = 0.03


def rows(episode: int) -> pa.Table:
    actions = np.random.default_rng(episode).normal(size=FRAMES * 7).astype(np.float32)
    columns = {"timestamp": np.arange(FRAMES, dtype=np.float32) / FPS, "episode_index": np.full(FRAMES, episode)}
    return pa.table(columns | {"action": pa.FixedSizeListArray.from_arrays(actions, 7)})


def write_info(root: Path, version: str, **paths: str) -> None:
    features = {camera: {"dtype": "video"} for camera in CAMERAS}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 1000, "features": features}
    made(root / "meta/info.json").write_text(json.dumps(info | paths))


def write_v2(root: Path, clip: Path, episodes: int) -> None:
    """A file for each episode and camera."""
    data, video = "data/episode_{episode_index:06d}.parquet", "videos/{video_key}/episode_{episode_index:06d}.mp4"
    write_info(root, "v2.1", data_path=data, video_path=video)
    for index in range(episodes):
        pq.write_table(rows(index), made(root / data.format(episode_index=index)))
        for camera in CAMERAS:
            os.link(clip, made(root / video.format(video_key=camera, episode_index=index)))
    listed = ({"episode_index": index, "tasks": ["pick"], "length": FRAMES} for index in range(episodes))
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))


def write_v3(root: Path, clip: Path, episodes: int) -> None:
    """One file for each camera, with all episodes."""
    data, video = "data/file-{file_index:03d}.parquet", "videos/{video_key}/file-{file_index:03d}.mp4"
    write_info(root, "v3.0", data_path=data, video_path=video)
    pq.write_table(pa.concat_tables(map(rows, range(episodes))), made(root / data.format(file_index=0)))
    repeat_video(clip, packed := clip.with_name("packed.mp4"), episodes)
    index, seconds = np.arange(episodes), FRAMES / FPS
    place = {"chunk_index": 0 * index, "file_index": 0 * index}
    listed = {"episode_index": index, "length": [FRAMES] * episodes, "tasks": [["pick"]] * episodes}
    listed |= {f"data/{key}": values for key, values in place.items()}
    place |= {"from_timestamp": index * seconds, "to_timestamp": (index + 1) * seconds}
    for camera in CAMERAS:
        os.link(packed, made(root / video.format(video_key=camera, file_index=0)))
        listed |= {f"videos/{camera}/{key}": values for key, values in place.items()}
    pq.write_table(pa.table(listed), made(root / "meta/episodes/chunk-000/file-000.parquet"))


def repeat_video(clip: Path, target: Path, times: int) -> None:
    with av.open(target, "w") as packed:
        for index in range(times):
            with av.open(clip) as one:
                stream = packed.streams.video[0] if index else packed.add_stream_from_template(one.streams.video[0])
                for packet in (packet for packet in one.demux() if packet.size):
                    shift = round(index * FRAMES / FPS / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    packed.mux(packet)


def made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def frames_per_second(local: Path, endpoint: str) -> float:
    import botocore.session  # noqa: F401  (imports are not timed)

    warm_up(local)
    with tempfile.TemporaryDirectory() as store:
        source = {"path": f"s3://lab/{local.name}", "storage": {"endpoint_url": endpoint}}
        job = {"source": source, "store": store, "datasets": {"set": TRIVIAL | {"precision": "float32"}}}
        seconds, report = timed_run(job, device="cpu")
    return report.encoded * FRAMES * len(CAMERAS) / seconds


def main() -> None:
    from latentmill.filesystems import connect

    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    against.add_option(parser)
    arguments, targets, table = parser.parse_args(), Targets(), []
    episodes = arguments.episodes

    def trial(root: Path, proxy: Proxy) -> tuple[float, int, int]:
        proxy.requests, proxy.bytes = [], 0
        return isolated(frames_per_second, root, proxy.endpoint), len(proxy.requests), proxy.bytes

    with tempfile.TemporaryDirectory() as scratch:
        services.isolate(folder := Path(scratch))
        server = services.SeaweedFS(folder)
        try:
            os.environ["AWS_ENDPOINT_URL"], proxy = server.endpoint, Proxy(server.endpoint)
            write_video(clip := folder / "clip.mp4", draw(FRAMES, seed=0, pans=True))
            for name, write in (("v2.1", write_v2), ("v3.0", write_v3)):
                write(root := folder / name, clip, episodes)
                for file in (files := [path for path in root.rglob("*") if path.is_file()]):
                    connect("s3://").create(f"s3://lab/{file.relative_to(folder)}", file.read_bytes())
                size, rates, shares = sum(file.stat().st_size for file in files), defaultdict(list), []
                for delay in in_turn([0, DELAY_SECONDS], arguments.rounds):
                    proxy.delay, label = delay, f"LeRobot {name}, {delay * 1000:.0f} ms, frames/s"
                    rate, requests, fetched = against.compared(label, partial(trial, root, proxy), itemgetter(0))
                    rates[delay].append(rate)
                    shares.append(fetched / size)
                    print(f"{label}: {rate:,.0f}", flush=True)
                kept = statistics.median(rates[DELAY_SECONDS]) / statistics.median(rates[0])
                each = f"{size / episodes / 1e6:.1f}", f"{requests / episodes:.1f}"
                table.append((name, spread(rates[0], 0), spread(rates[DELAY_SECONDS], 0), *each))
                targets.at_least(f"{name}: share of the rate that is kept with 30 ms", kept, 0.8)
                targets.at_most(f"{name}: bytes fetched for each byte of the source", max(shares), 1.3)
        finally:
            server.stop()
    print_table(("LeRobot", "Frames/s", "With 30 ms", "MB an episode", "Requests an episode"), *table)
    targets.finish()


if __name__ == "__main__":
    main()
