"""That a device gives the right results: each family's latents, the colour conversion, and running out of memory."""

import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

import latentmill
from benchmarks.common import lewm_model, robot_video
from benchmarks.common.measure import print_table, timed_run
from benchmarks.encoders import families
from latentmill.core.precision import DEFAULT_TOLERANCE
from latentmill.encoders.runtime.precision import relative_error

EXACT = 1e-3  # the error allowed in float32, as a share of the variation between frames
_MATRICES, _RANGES = {"BT.601": 5, "BT.709": 1}, {"limited": 1, "full": 2}  # FFmpeg's numbers


def lewm(scratch: Path) -> families.Case:
    model = lewm_model.Lewm(weights := lewm_model.write_random_weights(scratch / "lewm"))
    loops = families.batched(lambda frames: model(frames.permute(0, 2, 3, 1)))
    return families.Case({"encoder": "lewm", "weights": weights}, loops, 1, 9, side=224)


def vit(scratch: Path) -> families.Case:
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=224)
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(scratch / "vit")
    transformers.ViTImageProcessorPil().save_pretrained(scratch / "vit")
    loops = families.batched(lambda frames: model(frames / 127.5 - 1).pooler_output)
    return families.Case({"encoder": "vit", "weights": scratch / "vit"}, loops, 1, 9, side=224)


def check_families(device: str) -> bool:
    rows = [_check_family(make, device) for make in (lewm, vit, *families.FAMILIES)]
    print_table(("Family", "Error in float32", "`auto` chose", "Its error", "Within tolerance"), *rows)
    return all(row[-1] == "yes" for row in rows)


def _check_family(make: Callable[[Path], families.Case], device: str) -> tuple[str, ...]:
    """Against the family's plain loop on the CPU."""
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        case = make(scratch := Path(name))
        families.draw(scratch / "source", 1, 17 if case.side == 64 else 9, case.side)
        expected = list(case.loops.values())[-1](scratch / "source/ep_000").numpy()
        errors, are_tokens = [], expected.dtype.kind != "f"
        for precision in ("float32", "auto"):
            _, report = timed_run(families.job_of(case.dataset | {"precision": precision}, scratch), device=device)
            found = next(iter(latentmill.open(report.uri)[0].values()))
            errors.append(np.mean(found != expected) if are_tokens else relative_error({"": found}, {"": expected}))
    [worker] = report.workers.values()
    is_good = errors[0] <= (DEFAULT_TOLERANCE if are_tokens else EXACT) and errors[1] <= 2 * DEFAULT_TOLERANCE
    return make.__name__, f"{errors[0]:.4%}", worker["precision"], f"{errors[1]:.4%}", "yes" if is_good else "NO"


def check_colours(device: str) -> bool:
    """On the CPU, FFmpeg converts a video's frames to RGB. A GPU gets the YUV planes, and converts them itself."""
    dataset = {"encoder": "python", "factory": "benchmarks.common.plain_models:identity", "input": "uint8"}
    # Random planes hold every level, and many colours outside the RGB cube.
    planes = np.random.default_rng(0).integers(0, 256, (2, 96, 64), np.uint8)
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "source")).mkdir()
        for matrix, levels in product(_MATRICES, _RANGES):
            tags = {"colorspace": _MATRICES[matrix], "color_range": _RANGES[levels]}
            robot_video.write_video(source / f"{matrix}, {levels}.mp4", planes, size=(64, 64), **tags)
        reports = [timed_run(families.job_of(dataset, Path(name)), device=each)[1] for each in ("cpu", device)]
        host, found = (latentmill.open(report.uri) for report in reports)
        videos = [path.stem for path in sorted(source.iterdir())]
        assert len({host[video]["latents"].tobytes() for video in videos}) == len(videos), "the tags were ignored"
        errors = {video: np.abs(found[video]["latents"] - host[video]["latents"]).max() for video in videos}
    rows = [(video, f"{error:.0f}", "NO" if error else "yes") for video, error in errors.items()]
    print_table(("Video", "Largest difference from the host's pixels", "Equal"), *rows)
    return not any(errors.values())


def check_out_of_memory(device: str) -> bool:
    dataset = {"encoder": "python", "factory": "benchmarks.common.plain_models:greedy", "input": "uint8"}
    with tempfile.TemporaryDirectory() as name:
        families.draw(source := Path(name, "source"), 1, 64, 64)
        _, report = timed_run(families.job_of(dataset, Path(name)), device=device, batch_size=64)
        batch_sizes, corners = np.hsplit(latentmill.open(report.uri)[0]["latents"], [1])
        are_right = (corners == np.load(source / "ep_000/frames.npy")[:, 0, 0]).all()
    print(f"\nOut of memory at 64 frames, it went on with batches of {batch_sizes.max():.0f}.")
    return batch_sizes.max() < 16 and are_right


def check_all(device: str) -> bool:
    verdicts = [check(device) for check in (check_families, check_colours, check_out_of_memory)]
    return all(verdicts)
