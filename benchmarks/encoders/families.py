"""Each encoder family through a whole run, against a plain loop over the same model; and Cosmos's memory.

Models have their real sizes and random weights. Frames are 64 x 64, or 224 x 224 for ResNet-50. A plain loop loads each
episode, encodes it in batches of 64, and saves it. Only latentmill's time includes loading the model, and the jobs are
too short to use ONNX Runtime. A `python` model may keep state, so it gets one batch at a time and gains nothing on a
CPU. NavDreams' original loop encodes each window anew and decodes it twice. Cosmos's episodes have 400 frames.

python -m benchmarks.encoders.families
"""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import latentmill
from benchmarks.common import against, plain_models
from benchmarks.common.measure import (
    Targets,
    in_turn,
    isolated,
    parser_of,
    peak_mb,
    print_table,
    spread,
    stopwatch,
    timed_run,
)

BATCH = 64  # of the plain loops
CHUNKS = "diffusers, in chunks of 64 that overlap by 8"
Loop = Callable[[Path], Tensor]  # from an episode's folder to its latents


@dataclass
class Case:
    dataset: dict[str, Any]
    loops: dict[str, Loop]
    episodes: int
    frames: int
    side: int = 64


def draw(source: Path, episodes: int, frames: int, side: int) -> None:
    random = np.random.default_rng(0)
    for index in range(episodes):
        (folder := source / f"ep_{index:03d}").mkdir(parents=True)
        np.save(folder / "frames.npy", random.integers(0, 256, (frames, side, side, 3), np.uint8))
        np.save(folder / "actions.npy", random.normal(size=(frames, 3)).astype(np.float32))
        np.save(folder / "robotstates.npy", random.normal(size=(frames, 5)).astype(np.float32))


def load(folder: Path, name: str = "frames") -> Tensor:
    values = torch.from_numpy(np.load(folder / f"{name}.npy"))
    return values.permute(0, 3, 1, 2) if name == "frames" else values


def batched(model: Callable[[Tensor], Tensor]) -> dict[str, Loop]:
    return {"plain loop": lambda folder: torch.cat([model(frames) for frames in load(folder).split(BATCH)])}


def as_tokens(grid: Tensor) -> Tensor:
    return grid.flatten(2).mT


def gaussian(scratch: Path) -> Case:
    model = plain_models.GaussianVae()
    torch.save(model.state_dict(), scratch / "vae.pt")
    return Case({"encoder": "gaussian", "weights": scratch / "vae.pt"}, batched(lambda x: model(x / 255)), 200, 201)


def vq(scratch: Path) -> Case:
    from latentmill.encoders.models.vq import Tokenizer
    from latentmill.encoders.weights.checkpoint import Checkpoint

    torch.save(tensors := plain_models.iris_tensors(), scratch / "iris.pt")
    model = Tokenizer(Checkpoint(tensors, "iris.pt", "vq"))
    loops = batched(lambda frames: model(frames / 127.5 - 1)["tokens"].flatten(1))
    return Case({"encoder": "vq", "weights": scratch / "iris.pt"}, loops, 4, 100)


def navdreams(scratch: Path, output: str = "vae") -> Case:
    model = plain_models.WorldModel()
    torch.save(model.state_dict(), scratch / "world")
    dataset = {"encoder": "navdreams", "weights": scratch / "world", "output": output}
    if output == "vae":
        return Case(dataset, batched(lambda frames: model(frames / 255)), 60, 250)

    decoder = plain_models.image_decoder()

    def by_frame(folder: Path, keeps_mu: bool, decodes: int = 0) -> Tensor:
        frames, actions, states = load(folder) / 255, load(folder, "actions"), load(folder, "robotstates")
        kept, outputs = [], []
        for row in range(len(frames)):
            window = slice(max(0, row - 31), row + 1)
            kept.append(model(frames[row : row + 1]) if keeps_mu else None)
            mu = torch.cat(kept[window]) if keeps_mu else model(frames[window])
            for _ in range(decodes):
                decoder(mu)
            outputs.append(model.last_slot(mu, actions[window], states[window]))
        return torch.stack(outputs)

    loops = {
        "frame by frame as the original, which also decodes twice": lambda folder: by_frame(folder, False, 2),
        "frame by frame, encoding each window anew": lambda folder: by_frame(folder, False),
        "frame by frame, keeping the VAE's outputs": lambda folder: by_frame(folder, True),
    }
    return Case(dataset, loops, 40, 250)


def cosmos(scratch: Path) -> Case:
    from diffusers import AutoencoderKLCosmos

    vae = AutoencoderKLCosmos().eval()
    vae.decoder = torch.nn.Identity()
    vae.save_pretrained(scratch / "cosmos")

    def encode(frames: Tensor) -> Tensor:
        video = torch.cat([frames, frames[-1:].expand(-(len(frames) - 1) % 8, -1, -1, -1)]).transpose(0, 1)[None]
        return as_tokens(vae.encode(video / 127.5 - 1).latent_dist.mode()[0].transpose(0, 1))

    def in_chunks(folder: Path) -> Tensor:
        frames = load(folder)
        return torch.cat([encode(frames[start : start + 64])[bool(start) :] for start in range(0, len(frames) - 8, 56)])

    loops = {CHUNKS: in_chunks, "diffusers, whole episodes": lambda folder: encode(load(folder))}
    return Case({"encoder": "cosmos", "weights": scratch / "cosmos"}, loops, 2, 400)


def transformers(scratch: Path) -> Case:
    from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetModel

    processor, model = ConvNextImageProcessorPil(size={"shortest_edge": 224}), ResNetModel(ResNetConfig()).eval()
    for part in (processor, model):
        part.save_pretrained(name := scratch / "resnet-50")
    loops = batched(lambda frames: model(**processor(list(frames), return_tensors="pt")).pooler_output.flatten(1))
    return Case({"encoder": "transformers", "weights": name}, loops, 2, 96, side=224)


def diffusers(scratch: Path) -> Case:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).eval()
    vae.save_pretrained(scratch / "sd")
    loops = batched(lambda frames: as_tokens(vae.encode(frames / 127.5 - 1).latent_dist.mean))
    return Case({"encoder": "diffusers", "weights": scratch / "sd"}, loops, 1, 64)


def python(scratch: Path) -> Case:
    model = plain_models.own_model(None)
    dataset = {"encoder": "python", "factory": "benchmarks.common.plain_models:own_model"}
    return Case(dataset, batched(lambda frames: model(frames / 255)), 24, 200)


def navdreams_sequence(scratch: Path) -> Case:
    return navdreams(scratch, "sequence")


FAMILIES = (navdreams_sequence, navdreams, gaussian, vq, cosmos, transformers, diffusers, python)


def job_of(dataset: dict[str, Any], scratch: Path) -> dict[str, Any]:
    datasets = {"latents": {"dtype": "float32", "precision": "float32", **dataset}}
    return {"source": {"path": scratch / "source"}, "store": tempfile.mkdtemp(dir=scratch), "datasets": datasets}


def race(make: Callable[[Path], Case], rounds: int) -> dict[str, list[float]]:
    """Frames/s of each contender. Only latentmill's time includes loading the model."""
    rates, outputs = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        scratch = Path(name)
        case = make(scratch)
        draw(scratch / "source", case.episodes, case.frames, case.side)
        for contender in in_turn([*case.loops, "latentmill"], rounds):
            if contender == "latentmill":
                seconds, report = timed_run(job_of(case.dataset, scratch), device="cpu")
                outputs[contender] = next(iter(latentmill.open(report.uri)[0].values()))
                rates[contender].append(report.frames / seconds)
                continue
            folders = sorted((scratch / "source").iterdir())[: 1 if "frame by frame" in contender else None]
            with stopwatch() as watch:
                for folder in folders:
                    np.save(scratch / folder.name, case.loops[contender](folder).numpy())
            outputs[contender] = np.load(scratch / "ep_000.npy")
            rates[contender].append(len(folders) * case.frames / watch[0])
    for contender, output in outputs.items():
        shared = 8 if contender == CHUNKS else None  # after the first chunk, its steps lack their history
        output, ours = output[:shared], outputs["latentmill"][:shared]
        agreeing = np.isclose(output, ours, atol=2e-2 * output.std()).mean()
        assert agreeing > 0.995, f"{make.__name__}: only {agreeing:.1%} of the values agree with `{contender}`"
    return dict(rates)


def rate_of(job: dict[str, Any]) -> float:
    seconds, report = timed_run(job, device="cpu")
    return report.frames / seconds


def race_checkouts(make: Callable[[Path], Case], rounds: int) -> None:
    """Each run is a fresh process, so its time also includes importing the model's library."""
    with tempfile.TemporaryDirectory() as name:
        case = make(scratch := Path(name))
        draw(scratch / "source", case.episodes, case.frames, case.side)
        for _ in range(rounds):
            against.compared(f"{make.__name__}, frames/s", lambda: isolated(rate_of, job_of(case.dataset, scratch)))


def cosmos_memory(targets: Targets) -> None:
    peaks = {}
    with tempfile.TemporaryDirectory() as name:
        dataset = cosmos(Path(name)).dataset
        for frames in (400, 4000):
            draw(Path(name, str(frames), "source"), 1, frames, 64)
            peak = peak_mb(timed_run, job_of(dataset, Path(name, str(frames))))
            peaks[frames] = peak, (1 + -(-(frames - 1) // 8)) * 2 * 64 * 512 * 4 / 1e6
    rows = [(f"{frames:,}", f"{peak:,.0f}", f"{cache:,.0f}") for frames, (peak, cache) in peaks.items()]
    print_table(("Frames in a Cosmos episode", "Peak MB", "Attention cache, MB"), *rows)
    short, long = (peak - cache for peak, cache in peaks.values())
    targets.at_most("Cosmos's memory without that cache, 4,000 frames over 400", long / short, 1.3)


def main() -> None:
    cases = {make.__name__: make for make in FAMILIES}
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*cases, "memory"], default=[*cases, "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    against.add_option(parser)
    arguments = parser.parse_args()

    targets, rows = Targets(), []
    for name in (name for name in arguments.only if name in cases):
        if arguments.against:
            race_checkouts(cases[name], arguments.rounds)
        rates = isolated(race, cases[name], arguments.rounds)
        ours = rates.pop("latentmill")
        for loop, theirs in rates.items():
            ratio = statistics.median(ours) / statistics.median(theirs)
            rows.append((name, loop, spread(theirs), spread(ours), f"{ratio:.2f}"))
            targets.at_least(f"{name} over {loop}", ratio, 20 if "original" in loop else 1.3 if loop == CHUNKS else 1)
    print_table(("Family", "Loop", "Its frames/s", "latentmill's", "Ratio"), *rows)
    if "memory" in arguments.only:
        cosmos_memory(targets)
    targets.finish()


if __name__ == "__main__":
    main()
