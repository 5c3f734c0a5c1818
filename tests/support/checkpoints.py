"""Tiny checkpoints with random weights for every encoder family, each with an oracle that is not latentmill's code.

`FAMILIES[name](folder)` saves one. Its `dataset` goes into a job, and its `episodes` are frames that it takes.
"""

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from support import plain_networks
from support.data import draw

EXACT = {"dtype": "float32", "precision": "float32"}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@dataclass
class Tiny:
    dataset: dict
    size: tuple[int, int]  # of frames that need no resizing
    forward: Callable  # from float32 [T, 3, H, W] in 0..1, and the episode's columns, to the stored fields

    def episodes(self, *lengths):
        return [draw_episode(length, seed, self.size) for seed, length in enumerate(lengths)]

    @torch.no_grad()
    def expected(self, episode):
        """The fields that the dataset should store for an episode."""
        pixels = torch.from_numpy(episode["frames"]).permute(0, 3, 1, 2).contiguous() / 255
        return {name: values.numpy() for name, values in self.forward(pixels, episode).items()}


def draw_episode(length, seed, size):
    """With the columns that NavDreams' world model reads."""
    random = np.random.default_rng([length, seed])
    columns = {"actions": random.normal(size=(length, 3)), "robotstates": random.normal(size=(length, 5))}
    return {"frames": draw(length, seed, size)["frames"], **columns}


def seeded(make, *arguments, **options):
    """Build a model whose random weights do not hide mistakes."""
    torch.manual_seed(0)
    model = make(*arguments, **options).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():  # such as a bias of 0 or a scale of 1
            tensor += 0.1 * torch.randn_like(tensor)
        elif tensor.ndim >= 4:  # by default, each convolution shrinks the signal
            tensor *= 1.7
    return model


def like_torch_hub(model):
    """Make a Dinov2Model resize its positions by the factor (side + 0.1) / their own side, as torch.hub's does."""
    positions, patch = model.embeddings.position_embeddings, model.config.patch_size
    side = model.config.image_size // patch

    def resized(tokens, height, width):
        grid = positions[:, 1:].mT.unflatten(2, (side, side))
        factors = [(pixels // patch + 0.1) / side for pixels in (height, width)]
        grid = nn.functional.interpolate(grid, scale_factor=factors, mode="bicubic")
        return torch.cat([positions[:, :1], grid.flatten(2).mT], 1)

    model.embeddings.interpolate_pos_encoding = resized
    return model


def _made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def lewm(folder, norm="BatchNorm1d"):
    import transformers

    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7, "image_size": 28}
    config = transformers.ViTConfig(intermediate_size=96, initializer_range=0.2, **sizes)
    encoder = seeded(transformers.ViTModel, config, add_pooling_layer=False)
    net = seeded(nn.Sequential, nn.Linear(24, 32), getattr(nn, norm or "Identity")(32), nn.GELU(), nn.Linear(32, 8))
    model = nn.ModuleDict({"encoder": encoder, "projector": nn.ModuleDict({"net": net}), "predictor": nn.Linear(2, 2)})
    torch.save(model.state_dict(), _made(folder) / "weights.pt")
    norm_fn = {} if norm == "LayerNorm" else {"norm_fn": norm and {"_target_": f"torch.nn.{norm}"}}
    projector = {"hidden_dim": 32, "output_dim": 8, **norm_fn}
    (folder / "config.json").write_text(json.dumps({"encoder": {"size": "tiny", **sizes}, "projector": projector}))

    def forward(pixels, _):
        return {"latents": net(encoder((pixels - MEAN) / STD, interpolate_pos_encoding=True).last_hidden_state[:, 0])}

    return Tiny(EXACT | {"encoder": "lewm", "weights": folder}, (28, 28), forward)


def vit(folder, encoder="vit", output="patches"):
    """A DINOv2, which both the `vit` and the `transformers` encoder load."""
    import transformers

    model = seeded(transformers.Dinov2Model, transformers.Dinov2Config(image_size=32, patch_size=8, **SMALL))
    model.save_pretrained(folder)
    processor = getattr(transformers, "ViTImageProcessorPil", None) or transformers.ViTImageProcessor  # in version 4
    processor(size={"height": 32, "width": 32}).save_pretrained(folder)

    def forward(pixels, _):
        tokens = model(2 * pixels - 1).last_hidden_state
        return {"latents": {"patches": tokens[:, 1:], "mean": tokens[:, 1:].mean(1)}.get(output, tokens[:, 0])}

    return Tiny(EXACT | {"encoder": encoder, "weights": folder, "output": output}, (32, 32), forward)


def as_video(pixels, stride):
    """Map [T, 3, H, W] in 0..1 to [1, 3, 1 + ks, H, W] in -1..1, by repeating the last frame."""
    padded = torch.cat([pixels, pixels[-1:].expand(-(len(pixels) - 1) % stride, -1, -1, -1)])
    return 2 * padded.transpose(0, 1)[None] - 1


def as_stored(latents):
    """Map [T, C, h, w] or [1, C, T, h, w] to [T, positions, C]."""
    return (latents[0].transpose(0, 1) if latents.ndim == 5 else latents).flatten(2).mT


def cosmos(folder):
    from diffusers import AutoencoderKLCosmos

    vae = seeded(AutoencoderKLCosmos, encoder_block_out_channels=(8, 16, 32, 32), decode_block_out_channels=(8,) * 4)
    vae.save_pretrained(folder / "vae")

    def forward(pixels, _):
        return {"latents": as_stored(vae.encode(as_video(pixels, 8)).latent_dist.mode())}

    return Tiny(EXACT | {"encoder": "cosmos", "weights": folder}, (16, 24), forward)


def image_vae(folder):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = seeded(AutoencoderKL, block_out_channels=(8, 8), norm_num_groups=4, scaling_factor=0.25, **blocks)
    vae.save_pretrained(folder / "vae")

    def forward(pixels, _):
        posterior = vae.encode(2 * pixels - 1).latent_dist
        return {"mu": as_stored(posterior.mean), "logvar": as_stored(posterior.logvar)}

    return Tiny(EXACT | {"encoder": "diffusers", "weights": folder, "subfolder": "vae"}, (16, 24), forward)


def navdreams(folder, output="vae"):
    model = seeded(plain_networks.Policy if output == "e2e" else plain_networks.WorldModel)
    if output == "e2e":
        torch.save(model.state_dict(), member := io.BytesIO())
        with zipfile.ZipFile(path := _made(folder) / "policy_ckpt.zip", "w") as archive:
            archive.writestr("policy.pth", member.getvalue())
    else:
        torch.save(model.state_dict(), path := _made(folder) / "transformer")

    def forward(pixels, episode):
        if output != "sequence":
            return {"latents": model(pixels)}
        columns = (torch.from_numpy(episode[name]).float() for name in ("actions", "robotstates"))
        return {"latents": model.sequence(pixels, *columns)}

    return Tiny(EXACT | {"encoder": "navdreams", "weights": path, "output": output}, (64, 64), forward)


def gaussian(folder, clamp=None):
    model = seeded(plain_networks.GaussianVae)
    model.to_latent.weight.data *= 20  # so that logvar reaches the clamp
    config = {"logvar_clamp": clamp} if clamp else {}
    torch.save({"model": model.state_dict(), "cfg": config, "epoch": 3}, path := _made(folder) / "vae.pt")

    def forward(pixels, _):
        mu, logvar = model(pixels)
        return {"mu": mu, "logvar": logvar.clamp(*clamp or (-6, 2))}

    return Tiny(EXACT | {"encoder": "gaussian", "weights": path}, (64, 64), forward)


def vq(folder, vocabulary=300, form="iris"):
    model = seeded(plain_networks.Tokenizer, vocabulary)
    model.embedding.weight.data *= 0.3  # as wide as the encoder's outputs, so that many codes are used
    if form == "iris":
        content = nn.ModuleDict({"tokenizer": model, "world_model": nn.Linear(2, 2)}).state_dict()
    else:
        content = {"model_state_dict": model.state_dict(), "config": {"encoder": {"config": {"resolution": 16}}}}
    torch.save(content, path := _made(folder) / "last.pt")
    return Tiny({"encoder": "vq", "weights": path}, (16, 16), lambda pixels, _: {"tokens": model(pixels)})


FAMILIES = {
    "lewm": lewm,
    "vit": vit,
    "cosmos": cosmos,
    "navdreams": navdreams,
    "gaussian": gaussian,
    "vq": vq,
    "transformers": partial(vit, encoder="transformers", output="pooled"),
    "diffusers": image_vae,
}


def write_stacked(folder, episodes=4, transitions=12):
    """The input of the Gaussian VAE's project: equal episodes, stacked on a first axis."""
    random = np.random.default_rng(0)
    coarse = random.integers(0, 256, (episodes, transitions + 1, 4, 4, 3), np.uint8)
    arrays = {
        "frames": coarse.repeat(16, 2).repeat(16, 3),
        "actions": random.integers(0, 3, (episodes, transitions), np.int8),
        "events": random.integers(0, 8, (episodes, transitions), np.uint8),
        "states": random.random((episodes, transitions + 1, 6), np.float32),
    }
    for name, values in arrays.items():
        np.save(_made(folder) / f"{name}.npy", values)
    (folder / "meta.json").write_text(json.dumps({"version": 1, "episodes": episodes, "steps": transitions, "res": 64}))
    return arrays


def write_navdreams(folder, episodes):
    """One archive with all the episodes. Returns its arrays."""
    arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    dones = np.concatenate([np.arange(len(episode["frames"]))[::-1] == 0 for episode in episodes])
    images = arrays.pop("frames")
    arrays |= {"images": images, "labels": images // 2, "depths": images // 3, "rewards": dones * 1.0, "dones": dones}
    np.savez(_made(folder) / "000_images_labels.npz", **arrays)
    return arrays
