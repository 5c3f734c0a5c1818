"""Wan's encoder for a job, from diffusers' weights or from the original `.pth`."""

from dataclasses import replace
from typing import Any

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import EachFrame, Encoder, Model
from latentmill.encoders.models.wan.layers import Block
from latentmill.encoders.models.wan.network import WanEncoder
from latentmill.encoders.weights.checkpoint import Checkpoint, read_file
from latentmill.encoders.weights.files import Weights
from latentmill.encoders.weights.vae_facts import BATCH_PIXELS, is_image_qwen, safetensors_files
from latentmill.transforms.model_input import VAE_INPUT

CHUNK_FRAMES = 4  # on a CPU. Longer chunks make larger tensors, which is slower at 128 x 128 and above.


def load(model: Model, config: dict[str, Any]) -> Encoder:
    network = WanEncoder(_checkpoint(model.weights))
    _check_layers(network, config, model.weights)
    encoder = Encoder(
        network,
        VAE_INPUT,
        grids=True,
        batch_pixels=BATCH_PIXELS,
        suits_float16=not config.get("force_upcast"),
        multiple=network.multiple,
        stride=network.stride,
    )
    if is_image_qwen(config, model.recipe):
        return replace(encoder, model=EachFrame(network))
    return replace(encoder, time_stride=network.time_stride, chunk_frames=CHUNK_FRAMES, peak_bytes=network.peak_bytes)


def _checkpoint(weights: Weights) -> Checkpoint:
    if weights.path.suffix != ".json":
        return Checkpoint.read(weights, "diffusers")
    shards = (read_file(replace(weights, path=path)) for path in safetensors_files(weights))
    return Checkpoint.of({name: tensor for shard in shards for name, tensor in shard.items()}, weights, "diffusers")


def _check_layers(network: WanEncoder, config: dict[str, Any], weights: Weights) -> None:
    """The network is built from the tensors, so only a count shows that a whole layer is missing.

    The defaults are those of diffusers, and of both original versions.
    """
    found = sum(isinstance(layer, Block) for layer in network.modules()), network.time_stride
    levels = len(config.get("dim_mult", (1, 2, 4, 4)))
    halvings = sum(config.get("temperal_downsample", (False, True, True))[: levels - 1])
    if found != (wanted := (levels * config.get("num_res_blocks", 2) + 2, 2**halvings)):
        raise JobError(
            f"{weights.path} has {found[0]} residual blocks and a time stride of {found[1]}, and should have "
            f"{wanted[0]} and {wanted[1]}. Check the weights, and any config.json."
        )
