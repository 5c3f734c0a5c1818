"""What `windows.py` compares `Windows` with: a naive loader with all options, memory maps, and Lance."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

import latentmill

FRAMES, PATCH_FRAMES, PATCH_LENGTH, PATCHES = 201, 64, 7, (256, 384)
ALL_OPTIONS = {
    "offsets": {"latents": [-8, -4, 0, 1], "actions": range(16)},
    "pad": "repeat",
    "goal": (1, 50),
    "scale": True,
    "layout": "cthw",
    "join_cameras": "width",
    "relative": {"actions": "state"},
    "absolute": {"actions": [-1]},
    "normalize": {"actions": "quantile"},
    "clamp": {"actions": 1.5},
    "pad_to": {"actions": 32},
}


def _publish(folder: Path, dataset: dict, episodes: int, frames: int, cameras: list[str]) -> str:
    random = np.random.default_rng(0)
    for episode in range(episodes):
        (own := folder / f"source/ep_{episode}").mkdir(parents=True)
        for camera in cameras:
            np.save(own / f"{camera}.npy", random.integers(0, 255, (frames, 8, 8, 3), np.uint8))
        for column in ("actions", "state"):
            np.save(own / f"{column}.npy", random.normal(size=(frames, 7)).astype(np.float32))
    job = {"source": {"path": folder / "source", "cameras": cameras}, "store": folder, "datasets": {"set": dataset}}
    return latentmill.run(job, progress=False).datasets["set"].uri


def publish_small(folder: Path, episodes: int) -> str:
    """Two cameras through a tiny VAE, whose latents are grids of 4 x 4 x 4."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks).save_pretrained(folder / "vae")
    dataset = {"encoder": "diffusers", "weights": folder / "vae", "resize": "none", "precision": "float32"}
    return _publish(folder, dataset, episodes, FRAMES, ["frames", "wrist"])


class NaiveWithAllOptions(torch.utils.data.Dataset):
    """ALL_OPTIONS, item by item, over arrays in RAM."""

    def __init__(self, cache) -> None:
        self.episodes, self.random = [dict(episode) for episode in cache], np.random.default_rng(0)
        stats = latentmill.Windows(cache, **ALL_OPTIONS).stats
        self.low, self.high = (np.float32(stats["actions"][key]) for key in ("q01", "q99"))
        self.factor = cache.recipe["scaling"]["scaling_factor"]

    def __len__(self) -> int:
        return len(self.episodes) * FRAMES

    def __getitem__(self, index: int) -> dict:
        number, start = divmod(index, FRAMES)
        episode, steps, rows = self.episodes[number], start + np.array([-8, -4, 0, 1]), start + np.arange(16)
        latents = self._latents(episode, np.append(steps, start + 1 + self.random.integers(1, 51)).clip(0, FRAMES - 1))
        actions = episode["actions"][rows.clip(0, FRAMES - 2)]
        actions[:, :-1] -= episode["state"][start, :-1]
        padded, mask = np.zeros((16, 32), np.float32), np.zeros((16, 32), bool)
        padded[:, :7], mask[:, :7] = (2 * (actions - self.low) / (self.high - self.low) - 1).clip(-1.5, 1.5), True
        item = {"latents": latents[:, :-1], "goal": latents[:, -1], "actions": padded, "actions_mask": mask}
        item |= {"latents_is_pad": (steps < 0) | (steps >= FRAMES), "actions_is_pad": rows >= FRAMES - 1}
        return {name: torch.from_numpy(values) for name, values in item.items()} | {"episode": number, "start": start}

    def _latents(self, episode: dict, steps: np.ndarray) -> np.ndarray:
        grids = []
        for camera in ("frames", "wrist"):
            mu, logvar = (episode[f"{name}.{camera}"][steps].astype(np.float32) for name in ("mu", "logvar"))
            drawn = mu + self.random.standard_normal(mu.shape, np.float32) * np.exp(logvar / 2)
            grids.append((drawn * self.factor).reshape(len(steps), 4, 4, 4))
        return np.concatenate(grids, 2).transpose(3, 0, 1, 2)


class _Patches(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return torch.randn(len(frames), *PATCHES, generator=torch.Generator().manual_seed(int(frames.sum())))


def patches(weights: None) -> nn.Module:
    return _Patches()


def publish_patches(folder: Path, episodes: int) -> str:
    """Random float16 latents of DINOv2-small's size. They are also saved as a .npy file, and for Lance."""
    dataset = {
        "encoder": "python",
        "factory": "benchmarks.training.loaders:patches",
        "input": "uint8",
        "precision": "float32",
    }
    uri = _publish(folder, dataset | {"dtype": "float16"}, episodes, PATCH_FRAMES, ["frames"])
    np.save(folder / "latents.npy", latents := np.concatenate([episode["latents"] for episode in latentmill.open(uri)]))
    try:
        import lance
    except ImportError:
        return uri
    rows = pa.FixedSizeListArray.from_arrays(pa.array(latents.ravel()), latents[0].size)
    lance.write_dataset(pa.table({"latents": rows}), folder / "latents.lance")
    return uri


def patch_loader(kind: str, folder: Path) -> Callable[[np.ndarray], object]:
    """A function from the numbers of some windows to their latents."""
    mapped, window = np.load(folder / "latents.npy", "r"), np.arange(PATCH_LENGTH + 1)

    def first_rows(numbers: np.ndarray) -> np.ndarray:
        return numbers + numbers // (PATCH_FRAMES - PATCH_LENGTH) * PATCH_LENGTH

    def as_stored(numbers: np.ndarray) -> np.ndarray:
        return np.stack([mapped[row : row + len(window)] for row in first_rows(numbers)])

    if kind == "Windows, as float32":
        windows = latentmill.Windows(latentmill.open(folder / "set"), PATCH_LENGTH, fields=["latents"])
        return lambda numbers: next(windows.batches(len(numbers), numbers.tolist()))["latents"]
    if kind == "Memory maps, as stored":
        return as_stored
    if kind == "Memory maps, as float32":
        return lambda numbers: torch.from_numpy(as_stored(numbers)).float()
    import lance

    table = lance.dataset(folder / "latents.lance")

    def take(numbers: np.ndarray) -> np.ndarray:
        column = table.take((first_rows(numbers)[:, None] + window).ravel().tolist())["latents"]
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return column.flatten().to_numpy().reshape(len(numbers), len(window), *PATCHES)

    return take
