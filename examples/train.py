"""A Prefect flow that trains a small action-conditioned world model on one version of a dataset.

It takes VAE or patch latents. It saves the model with the dataset's pinned URI and statistics, and where the dataset
has a decoder, a picture of true frames above predicted ones. With its processor, `drive.py` runs it on new frames.

Deploy it as `train/world-model` and name that under a job's `deploy.then`, to train on each new version.
To run it by hand: python examples/train.py URI
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

import latentmill

BATCH, ROLLOUT = 32, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class WorldModel(nn.Module):
    """Predicts the next grid of latents with residual convolutions. The actions scale and shift their features."""

    def __init__(self, channels: int, actions: int, width: int, depth: int = 2) -> None:
        super().__init__()
        self.sizes = channels, actions, width, depth
        self.embed, self.change = nn.Conv2d(channels, width, 3, padding=1), nn.Conv2d(width, channels, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.conditions = nn.ModuleList(nn.Linear(actions, 2 * width) for _ in range(depth))
        for parameter in self.change.parameters():  # so that it starts by predicting no change
            nn.init.zeros_(parameter)

    def forward(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Map latents [B, C, H, W] and the actions [B, A] of one transition to the next latents."""
        features = self.embed(latents)
        for block, condition in zip(self.blocks, self.conditions, strict=True):
            scale, shift = condition(actions)[..., None, None].chunk(2, 1)
            features = features + nn.functional.gelu(block(features) * (1 + scale) + shift)
        return latents + self.change(features)


def unpack(batch: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """Latents [B, T + 1, C, H, W] and actions [B, T, A]. Latents with no grid count as a grid of one position."""
    latents = batch[name] if batch[name].ndim == 5 else batch[name].flatten(2)[..., None, None]
    actions = [values.reshape(*values.shape[:2], -1) for key, values in batch.items() if key.startswith("actions")]
    return latents.to(DEVICE), torch.cat(actions, 2).float().to(DEVICE)


def fit(windows: latentmill.Windows, name: str, steps: int, width: int) -> WorldModel:
    torch.manual_seed(0)
    latents, actions = unpack(next(windows.batches(1)), name)
    model = WorldModel(latents.shape[2], actions.shape[2], width).to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), 0.2 / width)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in DataLoader(windows, BATCH, sampler=RandomSampler(windows, num_samples=steps * BATCH)):
        latents, actions = unpack(batch, name)
        optimiser.zero_grad()
        nn.functional.mse_loss(model(latents[:, 0], actions[:, 0]), latents[:, 1]).backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def losses_of(model: WorldModel, windows: latentmill.Windows, name: str) -> dict[str, float]:
    """The model's error, beside two that show whether it has learnt anything, and whether it uses the actions."""
    totals = dict.fromkeys(("model", "no change", "shuffled actions"), 0.0)
    for batch in windows.batches(4 * BATCH):
        latents, actions = unpack(batch, name)
        now, actions = latents[:, 0], actions[:, 0]
        for key, predicted in zip(totals, (model(now, actions), now, model(now, actions.roll(1, 0))), strict=True):
            totals[key] += nn.functional.mse_loss(predicted, latents[:, 1]).item() * len(now) / len(windows)
    return totals


@torch.no_grad()
def draw_rollout(model: WorldModel, windows: latentmill.Windows, name: str, decode) -> Image.Image:
    """The first window's true frames, above those that the model predicts from its first step and its actions."""
    latents, actions = unpack(next(windows.batches(1, [0])), name)
    predicted = [latents[:, 0]]
    for own in actions.unbind(1):
        predicted.append(model(predicted[-1], own))
    videos = (decode(windows.denormalize(name, own).permute(0, 2, 3, 1)) for own in (latents[0], torch.cat(predicted)))
    return Image.fromarray(np.vstack([np.hstack(list(frames)) for frames in videos]))


@flow(name="train", persist_result=False)
def train(uri: str, folder: str = "models", steps: int = 1500, width: int = 64) -> dict[str, float]:
    cache = latentmill.open(uri)  # pinned to this version, even if a newer one is published during training
    name = "latents" if len(cache.cameras) == 1 else f"latents.{cache.cameras[0]}"
    options = {"fields": [name, "actions"], "normalize": [name, "actions"], "sample": False, "val_fraction": 0.2}
    options["layout"] = "tchw" if any(field.grid for field in cache.fields.values()) else None
    training = latentmill.Windows(cache, 1, split="train", **options)
    options |= {"split": "val", "stats": training.stats}
    model = fit(training, name, steps, width)
    losses = losses_of(model, latentmill.Windows(cache, 1, **options), name)

    path = Path(folder, f"dynamics-v{cache.version}.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    actions = {key: tuple(values.shape[1:]) for key, values in training[0].items() if key.startswith("actions")}
    shapes = {"sizes": model.sizes, "actions": actions}
    torch.save({"model": model.state_dict(), "dataset": cache.uri, "stats": training.stats, **shapes}, path)
    create_table_artifact([{"dataset": cache.uri, **losses}], key="validation-loss")
    get_run_logger().info("Validation losses on %s: %s", cache.uri, losses)
    try:
        decode = partial(cache.decoder(), camera=cache.cameras[0])
        rollouts = latentmill.Windows(cache, ROLLOUT, **options)
    except latentmill.Error as error:
        get_run_logger().info("No frames are drawn. %s", error)
    else:
        draw_rollout(model, rollouts, name, decode).save(path.with_suffix(".png"))
    training.processor().save(path.with_suffix(".processor"))
    return losses


if __name__ == "__main__":
    train(sys.argv[1])
