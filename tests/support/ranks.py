"""One rank under torchrun. It trains with each kind of loader, and stops after some batches or resumes.

python -m torch.distributed.run --nproc-per-node N -m support.ranks DATASET FOLDER stop|resume
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch.distributed
from accelerate import Accelerator
from lightning_fabric import Fabric
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import latentmill

BATCH, STEPS = 2, 7


def main(uri, folder, stage):
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]))
    fabric.launch()
    accelerator, rank = Accelerator(cpu=True), torch.distributed.get_rank()
    cache = latentmill.open(uri, cache_dir=folder / "copies", cache_size=6000)
    found = {}
    for kind in ("plain", "stateful", "accelerate", "lightning"):
        windows = latentmill.Windows(cache, 2, fields=["latents"], seed=3)
        sampler, saved = windows.sampler(), folder / f"{kind}.pt"
        loader_class = StatefulDataLoader if kind == "stateful" else DataLoader
        loader = loader_class(windows, BATCH, sampler=sampler, num_workers=int(kind in ("plain", "stateful")))
        if kind == "accelerate":
            loader = accelerator.prepare(loader)
        if kind == "lightning":
            loader = fabric.setup_dataloaders(loader)
        if stage == "resume":
            (loader if kind == "stateful" else sampler).load_state_dict(torch.load(saved, weights_only=False))
        found[kind] = []
        for batch in islice(loader, STEPS if stage == "stop" else None):
            torch.distributed.all_reduce(torch.ones(1))  # as for gradients: it fails if a rank has fewer batches
            found[kind] += zip(batch["episode"].tolist(), batch["start"].tolist(), strict=True)
        if stage == "stop" and rank == 0:
            torch.save(loader.state_dict() if kind == "stateful" else sampler.state_dict(BATCH * STEPS), saved)
    (folder / f"{stage}.{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
