"""Sources and tiny pipelines for the recipes. They are written in the working folder, as `source` and `model`."""

from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import torch

from support import formats
from support.text import save_text_model
from support.vaes import save_vae


def save_pipeline(vae_name, text_kind=None, **changes):
    """Laid out like a diffusers repository. Returns the VAE, and the text model with its tokenizer."""
    root = Path("model").absolute()
    vae = save_vae(root / "vae", vae_name, **changes)[1]
    return vae, text_kind and save_text_model(root / "text_encoder", text_kind, root / "tokenizer")


def draw_rows(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def draw_video(length, size, block=2, seed=0):
    """Random blocks, whose sharp edges tell one resizing kernel from another."""
    shape = (length, size[0] // block, size[1] // block, 3)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).repeat(block, 1).repeat(block, 2)


def decoded(path, which=slice(None)):
    """A video's frames as float32 [T, 3, H, W] in 0..1."""
    with av.open(str(path)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in list(file.decode(video=0))[which]])
    return torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous() / 255


def write_robot(cameras, length, size, shapes=None, **metadata):
    """One LeRobot episode, with a column for each of `shapes`. Returns its decoded videos and its columns."""
    columns = {name: draw_rows(length, *shape) for name, shape in (shapes or {}).items()}
    videos = {name: draw_video(length, size, 4, seed) for seed, name in enumerate(cameras)}
    actions = draw_rows(length, 2)
    actions[length // 2, 0] = 100  # an outlier, without which no clamp would change anything
    root = formats.lerobot_v2(Path("source"), [{"cameras": videos, "actions": actions}], "h264")
    table = pq.read_table(path := root / "data/chunk-000/episode_000000.parquet")
    for name, values in columns.items():
        table = table.append_column(name, [values.tolist()])
    pq.write_table(table, path)
    entry = {"episode_index": 0, "tasks": ["stack"], "length": length} | metadata
    formats.write_json(root / "meta/episodes.jsonl", [entry])
    videos = {name: decoded(root / f"videos/chunk-000/{name}/episode_000000.mp4") for name in cameras}
    return videos, columns | {"action": actions}
