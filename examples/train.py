"""A Prefect flow that trains a small dynamics model on one version of a dataset, and records that version.

Deploy it as `train/world-model` and name that under a job's `deploy.then`, to train on each new version.
To run it by hand: python examples/train.py URI
"""

import sys
from pathlib import Path

import torch
from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

import latentmill

STEPS, BATCH = 1500, 128
WINDOWS = {"length": 1, "fields": ["latents", "actions"], "normalize": ["latents", "actions"], "val_fraction": 0.2}


class Dynamics(nn.Module):
    """Predicts the next latent. The action scales the hidden units, since its effect depends on the state."""

    def __init__(self, latents: int, actions: int, width: int = 256) -> None:
        super().__init__()
        self.state = nn.Sequential(nn.Linear(latents, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.action, self.change = nn.Linear(actions, width), nn.Linear(width, latents)

    def forward(self, latents: Tensor, actions: Tensor) -> Tensor:
        return latents + self.change(self.state(latents) * self.action(actions))


def transitions(batch: dict[str, Tensor], shuffle_actions: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    latents, actions = batch["latents"].flatten(2), batch["actions"].flatten(1).float()
    return latents[:, 0], actions[torch.randperm(len(actions))] if shuffle_actions else actions, latents[:, 1]


def fit(windows: latentmill.Windows, shuffle_actions: bool = False) -> Dynamics:
    torch.manual_seed(0)
    model = Dynamics(windows[0]["latents"][0].numel(), windows[0]["actions"].numel())
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for batch in DataLoader(windows, BATCH, sampler=RandomSampler(windows, num_samples=STEPS * BATCH)):
        latents, actions, following = transitions(batch, shuffle_actions)
        optimiser.zero_grad()
        nn.functional.mse_loss(model(latents, actions), following).backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def loss_of(predict, windows: latentmill.Windows, shuffle_actions: bool = False) -> float:
    total = 0.0
    for batch in DataLoader(windows, 1024):
        latents, actions, following = transitions(batch, shuffle_actions)
        total += nn.functional.mse_loss(predict(latents, actions), following).item() * len(latents)
    return total / len(windows)


@flow(name="train", persist_result=False)
def train(uri: str, folder: str = "models") -> dict[str, float]:
    cache = latentmill.open(uri)  # pinned to this version, even if a newer one is published during training
    training = latentmill.Windows(cache, split="train", seed=0, **WINDOWS)
    validation = latentmill.Windows(cache, split="val", stats=training.stats, sample=False, **WINDOWS)
    model = fit(training)
    losses = {
        "model": loss_of(model, validation),
        "no change": loss_of(lambda latents, actions: latents, validation),
        "shuffled actions": loss_of(fit(training, shuffle_actions=True), validation, shuffle_actions=True),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    saved = {"model": model.state_dict(), "dataset": cache.uri, "stats": training.stats}
    torch.save(saved, Path(folder, f"dynamics-v{cache.version}.pt"))
    create_table_artifact([{"dataset": cache.uri, **losses}], key="validation-loss")
    get_run_logger().info("Validation losses on %s: %s", cache.uri, losses)
    return losses


if __name__ == "__main__":
    train(sys.argv[1])
