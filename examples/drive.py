"""Drive a robot towards a goal picture, frame by frame, with a world model from `train.py`. It opens no dataset.

A video stands in for the camera here, and its last frame for the goal:
python examples/drive.py models/dynamics-v1.pt episode.mp4
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
from train import DEVICE, WorldModel, unpack

import latentmill

CANDIDATES = 256


@torch.no_grad()
def drive(checkpoint: Path, camera: Iterable[np.ndarray], goal: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """At each latent step, yield the random actions that the model expects to get closest, in the robot's units."""
    saved, processor = torch.load(checkpoint, DEVICE), latentmill.Processor.load(checkpoint.with_suffix(".processor"))
    model = WorldModel(*saved["sizes"]).to(DEVICE).eval()
    model.load_state_dict(saved["model"])
    stream, target = processor.stream(), processor.encode(goal)
    for frame in islice(camera, 0, None, processor.frame_stride):  # with `source.fps`, run the camera at that rate
        if (now := stream.push(frame)) is None:  # a video model needs several frames for a step
            continue
        candidates = {name: torch.randn(CANDIDATES, 1, *shape) for name, shape in saved["actions"].items()}
        latents, actions = unpack({"latents": torch.cat([now, target])[None], **candidates}, "latents")
        predicted = model(latents[:, 0].expand(CANDIDATES, -1, -1, -1), actions[:, 0])
        best = int((predicted - latents[:, 1]).square().flatten(1).mean(1).argmin())
        yield {name: processor.denormalize(name, own[best, 0]).numpy() for name, own in candidates.items()}


if __name__ == "__main__":
    with av.open(sys.argv[2]) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    for command in drive(Path(sys.argv[1]), frames, goal=frames[-1]):
        print(command)
