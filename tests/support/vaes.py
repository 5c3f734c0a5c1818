"""Tiny diffusers autoencoders of the real architectures, with random weights."""

import diffusers
import numpy as np
import torch

from support.checkpoints import EXACT, Tiny, as_stored, as_video, seeded

_STATISTICS = {"latents_mean": [0.5, -1, 0, 2], "latents_std": [2, 0.5, 1.5, 3]}
_WAN = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, **_STATISTICS}
_DOWN = {"down_block_types": ["DownEncoderBlock2D"] * 2, "latent_channels": 4}
_KL = {"up_block_types": ["UpDecoderBlock2D"] * 2, "block_out_channels": (8, 8), "norm_num_groups": 4, **_DOWN}
_VIDEO = {"block_out_channels": (8,) * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
_LTX = {
    "latent_channels": 4,
    "block_out_channels": (8,) * 4,
    "decoder_block_out_channels": (8,) * 4,
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 5,
    "scaling_factor": 1.0,
}
_DC = {"block_out_channels": (8, 8, 8), "layers_per_block": (1, 1, 1), "qkv_multiscales": ((), (), ())}

# Each one's class, its config, its time stride, and a frame size that it takes.
VAES = {
    "wan 2.1": ("KLWan", _WAN, 4, (16, 24)),
    "wan 2.2": (
        "KLWan",
        _WAN
        | {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True, "scale_factor_spatial": 16},
        4,
        (32, 48),
    ),
    "qwen-image": ("KLQwenImage", _WAN, None, (16, 24)),
    "ltx": ("KLLTXVideo", _LTX | {"timestep_conditioning": True}, 8, (32, 64)),
    "cogvideox": ("KLCogVideoX", _VIDEO, 4, (16, 24)),
    "hunyuanvideo": ("KLHunyuanVideo", _VIDEO, 4, (16, 24)),
    "flux2": ("KLFlux2", _KL | {"layers_per_block": 1}, None, (8, 12)),
    "flux": ("KL", _KL | {"scaling_factor": 0.36, "shift_factor": 0.11}, None, (8, 12)),
    "svd": ("KLTemporalDecoder", _DOWN | {"block_out_channels": (32, 32)}, None, (8, 12)),
    "dc-ae": (
        "DC",
        {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in _DC.items()}
        | {"latent_channels": 4, "scaling_factor": 0.41},
        None,
        (8, 12),
    ),
    "taesd": ("Tiny", {f"{half}_block_out_channels": (8,) * 4 for half in ("encoder", "decoder")}, None, (16, 24)),
}


def save_vae(folder, name, **changes):
    """Returns the checkpoint and diffusers' own model."""
    kind, config, stride, size = VAES[name]
    vae = seeded(getattr(diffusers, f"Autoencoder{kind}"), **config | changes)
    vae.save_pretrained(folder)

    def forward(pixels, _):
        inputs = as_video(pixels, stride) if stride else 2 * pixels - 1
        result = vae.encode(inputs[:, :, None] if name == "qwen-image" else inputs)[0]
        outputs = {"latents": result} if torch.is_tensor(result) else {"mu": result.mean, "logvar": result.logvar}
        return {key: as_stored(x[:, :, 0] if name == "qwen-image" else x) for key, x in outputs.items()}

    return Tiny(EXACT | {"encoder": "diffusers", "weights": folder}, size, forward), vae


def as_grids(stored, grid):
    """Map stored latents [steps, positions, C] to a tensor [steps, C, h, w]."""
    return torch.from_numpy(np.array(stored)).mT.unflatten(2, grid)
