"""One set of tensor names for the original checkpoints and for diffusers'."""

import re

from latentmill.encoders.weights.checkpoint import Checkpoint

_FROM_ORIGINAL = (
    (r"encoder\.conv1\.", "encoder.conv_in."),
    (r"downsamples\.(\d+)\.downsamples\.\d+\.(resample|time_conv)", r"down_blocks.\1.downsampler.\2"),
    (r"downsamples\.(\d+)\.downsamples\.", r"down_blocks.\1.resnets."),
    (r"downsamples\.", "down_blocks."),
    (r"middle\.0\.", "mid_block.resnets.0."),
    (r"middle\.1\.", "mid_block.attentions.0."),
    (r"middle\.2\.", "mid_block.resnets.1."),
    (r"residual\.0\.", "norm1."),
    (r"residual\.2\.", "conv1."),
    (r"residual\.3\.", "norm2."),
    (r"residual\.6\.", "conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"head\.0\.", "norm_out."),
    (r"head\.2\.", "conv_out."),
)


def use_diffusers_names(checkpoint: Checkpoint) -> str:
    """Rename an original checkpoint's tensors. Return the prefix that a wrapper has added to the names, if any."""
    root = checkpoint.prefix_of("encoder.head.0.gamma")
    if f"{root}encoder.head.0.gamma" in checkpoint:
        checkpoint.rename([(rf"(?<=^{re.escape(root)})conv1\.", "quant_conv."), *_FROM_ORIGINAL])
        return root
    return checkpoint.prefix_of("encoder.norm_out.gamma")
