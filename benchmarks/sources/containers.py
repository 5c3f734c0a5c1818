"""Reading DINO-WM, VPT, zipped Zarr, WebDataset and MCAP, against a bare loop over each format's own library.

python -m benchmarks.sources.containers [--cpu-time] [WORD ...]
"""

import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import zarr

from benchmarks.sources.reading_race import bare_video, decoded, frames_of_video, race
from support import containers


def push_t(root: Path, episodes: list[dict]) -> None:
    """With its lengths as a tensor, so that the job needs no `trust_pickle`."""
    import torch

    (containers.dino_wm(root, episodes) / "seq_lengths.pkl").unlink()
    torch.save(torch.tensor([len(episode["actions"]) for episode in episodes]), root / "seq_lengths.pth")


def bare_tensors(root: Path) -> Iterator[int]:
    import torch

    return (len(torch.load(path)) for path in root.glob("obses/*.pth"))


def bare_vpt(root: Path) -> Iterator[int]:
    for path in root.glob("*.jsonl"):
        assert [json.loads(line) for line in path.read_text().splitlines()]
    return bare_video(root)


def bare_zip(root: Path) -> Iterator[int]:
    with zarr.storage.ZipStore(root / "dataset.zarr.zip") as store:
        group = zarr.open_group(store, mode="r")
        ends = group["meta/episode_ends"][:]
        yield from (len(group["data/cam0"][start:stop]) for start, stop in zip([0, *ends], ends, strict=False))


def bare_tars(root: Path) -> Iterator[int]:
    import webdataset

    samples = webdataset.WebDataset([str(path) for path in root.glob("*.tar")], shardshuffle=False)
    return (frames_of_video(io.BytesIO(sample["cam0.mp4"])) for sample in samples)


def bare_bags(root: Path) -> Iterator[int]:
    """Like a job that names no topics, it decodes only the cameras."""
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    topics = [f"/cam{camera}/image_raw/compressed" for camera in range(2)]
    for path in root.glob("*.mcap"):
        with path.open("rb") as file:
            messages = make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages(topics)
            yield sum(decoded(message.decoded_message.data) is not None for message in messages)


CASES = {
    "DINO-WM, H.264": (push_t, bare_video, 1),
    "DINO-WM, tensors": (partial(containers.dino_wm, kind="maze"), bare_tensors, 1),
    "VPT": (containers.vpt, bare_vpt, 1),
    "WebDataset, H.264": (containers.webdataset, bare_tars, 1),
    "MCAP, two cameras of JPEG": (containers.mcap, bare_bags, 2),
    "UMI, JPEG XL in a zip": (containers.umi, bare_zip, 1),
}

if __name__ == "__main__":
    race(CASES, most_memory=1.3)
