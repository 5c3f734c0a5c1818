"""All that has to be checked on a GPU, on data and random weights that it makes itself. It needs no network.

Parity of each family with its plain loop on the CPU, the choice of precision, running out of memory, and then the table
of `peers.py`. With no GPU it does the same on the CPU, at a small size.

python benchmarks/gpu.py
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import h5py
import hdf5plugin
import numpy as np
import torch

import contenders
import families
import latentmill
import peers
from latentmill.cli.drawing import draw_episodes
from latentmill.core.precision import DEFAULT_TOLERANCE as MAX_ERROR
from latentmill.encoders.runtime.precision import relative_error
from measure import print_table, timed_run

EXACT = 1e-3  # the error allowed in float32, next to the variation between frames


def write_lewm(folder: Path) -> Path:
    import transformers

    torch.manual_seed(0)
    vit = transformers.ViTModel(transformers.ViTConfig(**contenders.TINY), add_pooling_layer=False)
    parts = {"encoder.": vit, "projector.net.": contenders.projector()}
    folder.mkdir()
    torch.save(
        {f"{at}{name}": x for at, part in parts.items() for name, x in part.state_dict().items()}, folder / "weights.pt"
    )
    config = {"encoder": {"size": "tiny", "patch_size": 14, "image_size": 224}, "projector": {"norm_fn": "BatchNorm1d"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def lewm(scratch: Path) -> families.Case:
    model = contenders.Model(weights := write_lewm(scratch / "lewm"), "cpu")
    loops = families.batched(lambda frames: model.exact(frames.permute(0, 2, 3, 1)))
    return families.Case({"encoder": "lewm", "weights": weights}, loops, 1, 9, side=224)


def vit(scratch: Path) -> families.Case:
    import transformers

    model = transformers.Dinov2Model(
        transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=224)
    ).eval()
    model.save_pretrained(scratch / "vit")
    transformers.ViTImageProcessorPil().save_pretrained(scratch / "vit")
    loops = families.batched(lambda frames: model(frames / 127.5 - 1).pooler_output)
    return families.Case({"encoder": "vit", "weights": scratch / "vit"}, loops, 1, 9, side=224)


def check_family(make, device: str) -> tuple[str, ...]:
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        case = make(scratch := Path(name))
        families.draw(scratch / "source", 1, 17 if case.side == 64 else 9, case.side)
        expected = {"": list(case.loops.values())[-1](scratch / "source/ep_000").numpy()}
        errors = []
        for precision in ("float32", "auto"):
            _, report = timed_run(families.job_of(case.dataset | {"precision": precision}, scratch), device=device)
            found = next(iter(latentmill.open(report.uri)[0].values()))
            errors.append(
                relative_error({"": found}, expected) if found.dtype.kind == "f" else np.mean(found != expected[""])
            )
        [receipt] = Path(report.uri.rpartition("@")[0], "receipts").iterdir()
        chosen = json.loads(receipt.read_text())["precision"]
    is_good = errors[0] <= (EXACT if found.dtype.kind == "f" else MAX_ERROR) and errors[1] <= 2 * MAX_ERROR
    return make.__name__, f"{errors[0]:.4%}", chosen, f"{errors[1]:.4%}", "yes" if is_good else "NO"


def check_out_of_memory(scratch: Path, device: str) -> bool:
    families.draw(scratch / "source", 1, 64, 64)
    dataset = {"encoder": "python", "factory": "plain_models:greedy", "input": "uint8"}
    _, report = timed_run(families.job_of(dataset, scratch), device=device, batch_size=64)
    batch_sizes, corners = np.hsplit(latentmill.open(report.uri)[0]["latents"], [1])
    print(f"\nOut of memory at 64 frames, it went on with batches of {batch_sizes.max():.0f}.")
    return batch_sizes.max() < 16 and (corners == np.load(scratch / "source/ep_000/frames.npy")[:, 0, 0]).all()


def write_source(path: Path, episodes: int, frames: int) -> Path:
    """Drawn like PushT, and stored as it is: Blosc chunks of 100 frames."""
    path.write_bytes(draw_episodes([frames] * min(episodes, 4), side=224))
    with h5py.File(path) as file:
        drawn = file["pixels"][:].reshape(-1, frames, 224, 224, 3)
    with h5py.File(path, "w") as file:
        layout = {"chunks": (min(100, episodes * frames), 224, 224, 3), **hdf5plugin.Blosc()}
        pixels = file.create_dataset("pixels", (episodes * frames, 224, 224, 3), np.uint8, **layout)
        for index in range(episodes):
            pixels[index * frames : (index + 1) * frames] = np.roll(drawn[index % 4], index // 4, 2)
        file["action"] = np.random.default_rng(0).normal(size=(episodes * frames, 2))
        file["ep_len"], file["ep_offset"] = [frames] * episodes, np.arange(episodes) * frames
    return path


def main() -> None:
    started, device = time.perf_counter(), "cuda:0" if torch.cuda.is_available() else "cpu"
    print(f"On {torch.cuda.get_device_name() if device != 'cpu' else 'the CPU'}, with PyTorch {torch.__version__}.")
    rows = [check_family(make, device) for make in (lewm, vit, *families.FAMILIES)]
    print_table(("Family", "Error in float32", "`auto` chose", "Its error", "Within tolerance"), *rows)
    with tempfile.TemporaryDirectory() as name:
        recovered = check_out_of_memory(scratch := Path(name), device)
        torch.cuda.empty_cache()
        episodes, frames, rounds = (2, 8, 1) if device == "cpu" else (600, 100, 2)
        source = write_source(scratch / "discs.h5", episodes, frames)
        peers.race(source, write_lewm(scratch / "lewm"), device, rounds, tuning_frames=episodes * frames // 8)
    is_good = recovered and all(row[-1] == "yes" for row in rows)
    print(f"{'Every check passed' if is_good else 'A CHECK FAILED'}, in {time.perf_counter() - started:.0f} s.")
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
