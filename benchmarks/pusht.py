"""LeWM on a flat HDF5 file: latentmill against the usual script, that script tuned, and its own model alone.

python benchmarks/pusht.py pusht.h5 MODEL_FOLDER
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import torch

import latentmill
from measure import TRIVIAL, Targets, in_turn, isolated, print_table, spread, stopwatch, timed_run


def transformers_model(weights: Path, scratch: Path) -> torch.nn.Module:
    import transformers
    from safetensors.torch import save_file

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tensors = torch.load(weights / "weights.pt", weights_only=True)
    assert json.loads((weights / "config.json").read_text())["encoder"]["size"] == "tiny"
    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "patch_size": 14}
    transformers.ViTConfig(**sizes).save_pretrained(scratch)

    def part(prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    save_file(part("encoder."), scratch / "model.safetensors")
    vit = transformers.ViTModel.from_pretrained(scratch, add_pooling_layer=False)
    nn = torch.nn
    projector = nn.Sequential(nn.Linear(192, 2048), nn.BatchNorm1d(2048), nn.GELU(), nn.Linear(2048, 192))
    projector.load_state_dict(part("projector.net."))
    return nn.ModuleList([vit, projector]).eval()


def script(source: Path, weights: Path, batch: int, limit: int | None = None) -> tuple[float, np.ndarray]:
    """Reads and computes in turn. Loading the model is not counted."""
    with tempfile.TemporaryDirectory() as scratch:
        vit, projector = transformers_model(weights, Path(scratch))
    mean, std = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    # The chunk cache is for the tuned script, whose small batches would decompress each chunk many times.
    with stopwatch() as seconds, h5py.File(source, rdcc_nbytes=2**26) as file, torch.no_grad():
        pixels, latents = file["pixels"], []
        for start in range(0, limit or len(pixels), batch):
            frames = torch.from_numpy(pixels[start : start + batch]).permute(0, 3, 1, 2).float() / 255
            latents.append(projector(vit((frames - mean) / std).last_hidden_state[:, 0]).half().numpy())
    return seconds[0], np.concatenate(latents)


def best_batch(source: Path, weights: Path) -> int:
    batches = (1, 2, 4, 8, 16, 32, 64)
    seconds = defaultdict(float)
    for batch in in_turn(batches, 2):
        seconds[batch] += script(source, weights, batch, limit=64)[0]
    return min(batches, key=seconds.__getitem__)


def ours(source: Path, weights: Path) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as store:
        datasets = {"pusht": {"encoder": "lewm", "weights": weights}}
        seconds, report = timed_run({"source": {"path": source}, "store": store, "datasets": datasets}, device="cpu")
        return seconds, np.concatenate([episode["latents"] for episode in latentmill.open(report.uri)])


def model_alone(source: Path, weights: Path) -> tuple[float, np.ndarray]:
    """The same model, batches and threads, on frames that are already in memory."""
    from latentmill.encoders.encoder import Model
    from latentmill.encoders.runner import Runner
    from latentmill.pipeline.jobs import find_weights, load_job, recipe_of, short_job

    job = load_job(short_job(source, "lewm", weights, "unused"))
    found = find_weights(job.datasets["unused"])
    recipe = recipe_of(job.datasets["unused"], job, found)
    runner = Runner(Model(recipe, found).load(), recipe, torch.device("cpu"))
    with h5py.File(source) as file:
        frames = file["pixels"][:]
    runner.calibrate(lambda: frames[:: len(frames) // 32])
    with stopwatch() as seconds:
        track = runner.track(len(frames), {})
        track.feed(frames)
        runner.flush()
        latents = track.result()["latents"]
    return seconds[0], latents


def trivial(source: Path) -> int:
    with tempfile.TemporaryDirectory() as store:
        return timed_run({"source": {"path": source}, "store": store, "datasets": {"trivial": TRIVIAL}})[1].frames


def repeat_file(source: Path, target: Path, times: int) -> None:
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        rows = len(old["pixels"])
        for name in old.keys() - {"ep_len", "ep_offset"}:
            values = old[name][:]
            shape = (times * rows, *values.shape[1:])
            array = new.create_dataset(name, shape, values.dtype, chunks=old[name].chunks, **hdf5plugin.Blosc())
            for index in range(times):
                array[index * rows : (index + 1) * rows] = values
        new["ep_len"] = np.tile(old["ep_len"], times)
        new["ep_offset"] = np.concatenate([old["ep_offset"][:] + index * rows for index in range(times)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    inputs = arguments.source, arguments.weights

    batch, _ = isolated(best_batch, *inputs)
    usual, tuned, whole, alone = (
        "usual script, batches of 512",
        f"that script, batches of {batch}",
        "latentmill",
        "model",
    )
    contenders = {usual: (script, 512), tuned: (script, batch), whole: (ours,), alone: (model_alone,)}
    rates, peaks, expected = defaultdict(list), defaultdict(list), None
    for name in in_turn(list(contenders), arguments.rounds):
        function, *extra = contenders[name]
        (seconds, latents), peak = isolated(function, *inputs, *extra)
        expected = latents if expected is None else expected
        np.testing.assert_allclose(latents, expected, atol=4e-3)
        rates[name].append(len(latents) / seconds)
        peaks[name].append(peak)
    rows = [(name, spread(rates[name]), f"{max(peaks[name]):,.0f}") for name in contenders]
    print_table(("Contender", "Frames/s", "Peak MB"), *rows)

    with tempfile.TemporaryDirectory() as scratch:
        repeat_file(arguments.source, Path(scratch, "ten.h5"), 10)
        small, large = (isolated(trivial, path) for path in (arguments.source, Path(scratch, "ten.h5")))
    print_table(("Frames, trivial encoder", "Peak MB"), *((f"{n:,}", f"{peak:,.0f}") for n, peak in (small, large)))

    targets, rate = Targets(), {name: statistics.median(values) for name, values in rates.items()}
    targets.at_least("latentmill over the usual script", rate[whole] / rate[usual], 2.2)
    targets.at_least("over that script at its best batch size", rate[whole] / rate[tuned], 1)
    targets.at_least("over its model alone", rate[whole] / rate[alone], 0.95)
    targets.at_most("peak memory, GB", max(peaks[whole]) / 1000, 1.5)
    targets.at_most("peak memory at ten times the episodes, ratio", large[1] / small[1], 1.1)
    targets.finish()


if __name__ == "__main__":
    main()
