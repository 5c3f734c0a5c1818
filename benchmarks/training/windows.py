"""Windows against item-by-item loaders, memory maps and Lance, and a training step with and without them.

Each loader runs in one process on one thread, but Lance may use all cores. There are three kinds of window:
32 transitions with a draw of 16 values, one-hot actions and a state, where drawing the normals is the largest cost;
small latents with offsets, a goal, scaling, joined cameras and relative, normalised actions;
and eight steps of 256 x 384 patches.

python -m benchmarks.training.windows
"""

import re
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import latentmill
from benchmarks.common import against, lewm_model
from benchmarks.common.measure import Targets, in_turn, isolated, parser_of, print_table, spread, stopwatch
from benchmarks.training import loaders

FRAMES, LENGTH, BATCH, ROUNDS = 201, 32, 256, 3
PATCH_BATCH = 16


def publish(folder: Path, episodes: int) -> str:
    """Posteriors of 16 values, three actions and a state of six, as the Gaussian VAE's data has."""
    random = np.random.default_rng(0)
    folder.mkdir()
    np.save(folder / "frames.npy", random.integers(0, 255, (episodes, FRAMES, 5, 5, 3), np.uint8))
    np.save(folder / "actions.npy", random.integers(0, 3, (episodes, FRAMES - 1), np.int8))
    np.save(folder / "states.npy", random.normal(size=(episodes, FRAMES, 6)).astype(np.float32))
    dataset = {
        "encoder": "python",
        "factory": "benchmarks.common.plain_models:posterior",
        "input": "uint8",
        "dtype": "float32",
    }
    job = {"source": {"path": folder}, "store": folder.with_suffix(".out"), "datasets": {"set": dataset}}
    return latentmill.run(job).datasets["set"].uri


class ItemByItem(Dataset):
    def __init__(self, cache) -> None:
        episodes = list(cache)
        self.mu, self.logvar, self.actions, self.states = (
            np.stack([e[name] for e in episodes]) for name in ("mu", "logvar", "actions", "states")
        )
        self.index = [(episode, start) for episode in range(len(cache)) for start in range(FRAMES - LENGTH)]
        self.random, self.eye = np.random.default_rng(0), np.eye(3, dtype=np.float32)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> dict:
        episode, start = self.index[index]
        steps = slice(start, start + LENGTH + 1)
        noise = self.random.standard_normal((LENGTH + 1, 16), np.float32)
        return {
            "latents": torch.from_numpy(self.mu[episode, steps] + noise * np.exp(self.logvar[episode, steps] / 2)),
            "actions": torch.from_numpy(self.eye[self.actions[episode, start : start + LENGTH]]),
            "states": torch.from_numpy(self.states[episode, steps]),
            "episode": episode,
            "start": start,
        }


def private_megabytes() -> float:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def rate(uri: str, is_ours: bool) -> tuple[float, float]:
    """Windows/s once the loader is warm, and the private memory. Indices are drawn so that they take none."""
    torch.set_num_threads(1)
    cache = latentmill.open(uri)
    windows = (
        latentmill.Windows(cache, LENGTH, fields=["latents", "actions", "states"], one_hot=3)
        if is_ours
        else ItemByItem(cache)
    )
    batches = iter(DataLoader(windows, BATCH, sampler=torch.utils.data.RandomSampler(windows, True, 10**9)))
    sum(1 for _ in islice(batches, 1000 if is_ours else 50))  # each episode's checksum is checked on its first use
    with stopwatch() as seconds:
        count = sum(len(batch["latents"]) for batch in islice(batches, 1000 if is_ours else 200))
    return count / seconds[0], private_megabytes()


def rates_with_all_options(uri: str) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    cache, rates = latentmill.open(uri), defaultdict(list)
    field = {
        "Item by item": loaders.NaiveWithAllOptions(cache),
        "Windows": latentmill.Windows(cache, **loaders.ALL_OPTIONS),
    }
    assert torch.allclose(field["Item by item"][190]["actions"], field["Windows"][190]["actions"], atol=1e-5)
    for name in in_turn(list(field), ROUNDS + 2):
        batches = iter(DataLoader(field[name], BATCH, sampler=torch.utils.data.RandomSampler(field[name], True, 10**9)))
        sum(1 for _ in islice(batches, 3))
        with stopwatch() as seconds:
            count = sum(len(batch["latents"]) for batch in islice(batches, 20))
        rates[name].append(count / seconds[0])
    return dict(rates)


def rates_with_patches(folder: Path, episodes: int) -> dict[str, list[float]]:
    """Every loader reads the same windows, from files that are in the page cache. Lance may use all cores."""
    torch.set_num_threads(1)
    names = [
        "Memory maps, as stored",
        "Memory maps, as float32",
        "Windows, as float32",
        *["Lance, as stored"] * (folder / "latents.lance").exists(),
    ]
    field, rates = {name: loaders.patch_loader(name, folder) for name in names}, defaultdict(list)
    windows = episodes * (loaders.PATCH_FRAMES - loaders.PATCH_LENGTH)
    batches = np.random.default_rng(0).integers(windows, size=(30, PATCH_BATCH))
    for load in field.values():
        assert np.array_equal(load(batches[0]), field[names[0]](batches[0]))
        for numbers in batches:
            load(numbers)
    for name in in_turn(names, ROUNDS + 2):
        with stopwatch() as seconds:
            for numbers in batches:
                field[name](numbers)
        rates[name].append(batches.size / seconds[0])
    return dict(rates)


def step_seconds(folder: Path) -> list[float]:
    """A GRU's step on 16 windows of 4 transitions: from LeWM's cache, and with LeWM run on frames in RAM."""
    import h5py

    from latentmill.cli.drawing import draw_episodes

    (folder / "discs.h5").write_bytes(draw_episodes([20] * 4, side=224))
    latentmill.run(
        folder / "discs.h5",
        encoder="lewm",
        weights=lewm_model.write_random_weights(folder / "lewm"),
        to=folder / "discs",
    )
    cache, pixels = latentmill.open(folder / "discs"), h5py.File(folder / "discs.h5")["pixels"][:]
    encode, model = cache.encoder(), torch.nn.GRU(194, 192, 2, batch_first=True)
    optimiser, seconds = torch.optim.AdamW(model.parameters()), defaultdict(list)
    loader = DataLoader(latentmill.Windows(cache, 4, fields=["latents", "actions"]), 16, shuffle=True)
    for is_live in in_turn([False, True], ROUNDS):
        with stopwatch() as watch:
            batch = next(iter(loader))
            latents = batch["latents"]
            if is_live:
                rows = (20 * batch["episode"] + batch["start"])[:, None] + torch.arange(5)
                latents = torch.from_numpy(encode(pixels[rows.flatten().numpy()])["latents"]).float().view(16, 5, -1)
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(
                model(torch.cat([latents[:, :-1], batch["actions"]], 2))[0], latents[:, 1:]
            ).backward()
            optimiser.step()
        seconds[is_live].append(watch[0])
    return [statistics.median(seconds[is_live]) for is_live in (False, True)]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, default=1000, help="and ten times as many")
    against.add_option(parser)
    episodes = parser.parse_args().episodes
    rates, memory = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (publish(Path(scratch, str(n)), n) for n in (episodes, 10 * episodes))
        field = {"Item by item": (small, False), "Windows": (small, True), "Windows, ten times the data": (large, True)}
        for name in in_turn(list(field), ROUNDS):
            trial = partial(isolated, rate, *field[name])
            found = against.compared(f"{name}, windows/s", trial, itemgetter(0)) if "Windows" in name else trial()
            for series, value in zip((rates, memory), found, strict=True):
                series[name].append(value)
        trial = partial(isolated, rates_with_all_options, loaders.publish_small(Path(scratch, "vae"), episodes // 10))
        options = against.compared("All options, windows/s", trial, lambda found: statistics.median(found["Windows"]))
        loaders.publish_patches(Path(scratch, "patches"), episodes // 30)
        trial = partial(isolated, rates_with_patches, Path(scratch, "patches"), episodes // 30)
        patches = against.compared(
            "Patches, windows/s", trial, lambda found: statistics.median(found["Windows, as float32"])
        )
        cached, live = step_seconds(Path(scratch))
    print_table(
        ("Loader", "Windows/s", "Private MB"), *((n, spread(rates[n], 0), f"{max(memory[n]):.0f}") for n in field)
    )
    for title, found in (("Small latents, all options", options), ("Patch latents", patches)):
        print_table((title, "Windows/s"), *((name, spread(values, 0)) for name, values in found.items()))
    print_table(
        ("A training step", "Milliseconds"),
        ("From the cache", f"{1000 * cached:.1f}"),
        ("Encoding on the fly", f"{1000 * live:,.0f}"),
    )
    plain, ours, ten = (statistics.median(rates[name]) for name in field)
    targets, (_, once, tenfold) = Targets(), (max(memory[name]) for name in field)
    targets.at_least("Windows over item by item", ours / plain, 5)
    targets.at_least("its rate at ten times the data", ten / ours, 0.85)
    targets.at_most("its private memory at ten times the data", tenfold / once, 1.1)
    naive, with_options = map(statistics.median, options.values())
    targets.at_least("with all options, over item by item", with_options / naive, 3)
    mapped, _, with_patches, *lance = map(statistics.median, patches.values())
    targets.at_least("with patches, over memory maps", with_patches / mapped, 0.7)
    if lance:
        targets.at_least("with patches, over Lance", with_patches / lance[0], 1)
    else:
        print('\nLance was not measured. It comes with `pip install ".[benchmarks]"`.')
    targets.at_least("the step's speed-up", live / cached, 1)
    targets.finish()


if __name__ == "__main__":
    main()
