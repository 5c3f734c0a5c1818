"""Factories for the `python` encoder, whose outputs NumPy can predict."""

import os
import signal
import sys
import time
from pathlib import Path

import torch


class Lambda(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, frames):
        return self.function(frames)


def channel_sums(frames):
    return frames.sum((-3, -2)).float()


def sums(weights, seconds_per_frame=0):
    """Each channel's sum, plus the number in the weights file. Exact in float32 for small frames."""
    offset = float(Path(weights).read_text()) if weights else 0

    def encode(frames):
        time.sleep(seconds_per_frame * len(frames))
        return channel_sums(frames) + offset

    return Lambda(encode)


def deadly(weights, seconds_per_frame=0):
    """Like `sums`, but a frame whose first pixel is 255 kills the process."""
    encode = sums(weights, seconds_per_frame)

    def encode_or_die(frames):
        if (frames[:, 0, 0, 0] == 255).any():
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(frames)

    return Lambda(encode_or_die)


def identity(weights):
    return Lambda(lambda frames: frames.clone())


def video_sums(weights, stride, layout="BTC"):
    """The channel sums of the last frame that each step has seen."""
    arrange = {"BTC": lambda x: x, "BCT": lambda x: x.mT, "TC": lambda x: x[0]}[layout]
    return Lambda(lambda video: arrange(channel_sums(video)[:, ::stride]))


def faulty(weights, fault):
    """A video model that misbehaves on episodes whose first pixel is 255."""

    def encode(video):
        good = channel_sums(video) / 1000
        if video[0, 0, 0, 0, 0] != 255:
            return {"mu": good, "logvar": good}
        bad = {
            "nan": good * torch.nan,
            "infinity": good * torch.inf,
            "overflow": good + 70_000,
            "steps": good[:, 1:],
            "empty": good[..., :0],
            "dtype": good > 0,
            "width": good[..., :2],
        }
        unpaired = {"unpaired": {"mu": good, "logvar": good[..., :2]}, "alone": {"mu": good}}
        return unpaired.get(fault) or {"mu": bad[fault], "logvar": bad[fault]}

    return Lambda(encode)


def convolutional(weights, flatten_with_view=False):
    torch.manual_seed(0)
    flatten = Lambda(lambda x: x.view(len(x), -1)) if flatten_with_view else torch.nn.Flatten()
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 4, 4), torch.nn.BatchNorm2d(4), torch.nn.Dropout(), flatten)


def shown_number(weights, bits=12):
    """Reads the bars of `formats.numbered`."""

    def read(frames):
        places = torch.arange(bits, device=frames.device)
        columns = (2 * places + 1) * frames.shape[2] // (2 * bits)
        return ((frames[:, frames.shape[1] // 2, columns, 0] > 127) * 2.0**places).sum(1, keepdim=True)

    return Lambda(read)


def corner(weights, stride):
    return Lambda(lambda video: video[:, ::stride, 0, 0, :2].float())


def posterior(weights):
    return Lambda(lambda frames: {"mu": channel_sums(frames) / 1e4, "logvar": frames[:, 0, 0] / 255 - 1})


def running_posterior(weights):
    """A causal video model with a time stride of 2. Each step depends on every frame before it."""

    def encode(video):
        steps = channel_sums(video).cumsum(1)[:, ::2]
        return {"mu": steps, "logvar": -steps / 2**20}

    return Lambda(encode)


def thumbnail(weights):
    return Lambda(lambda frames: torch.nn.functional.adaptive_avg_pool2d(frames, 6).flatten(1))


def constant(weights):
    return Lambda(lambda frames: torch.arange(6.0, device=frames.device).view(1, 2, 3).repeat(len(frames), 1, 1))


def one_short(weights):
    return Lambda(lambda frames: channel_sums(frames)[1:])


def raising(weights, error="RuntimeError"):
    """Like `sums`, but raises on a frame whose first pixel is 255."""

    def encode(frames):
        if (frames[..., 0, 0, 0] == 255).any():
            raise {"RuntimeError": RuntimeError, "memory": torch.OutOfMemoryError}[error]("on purpose")
        return channel_sums(frames)

    return Lambda(encode)


def freezing(weights, marker):
    """Like `sums`, but the first process to use it stops for good, and ignores SIGTERM."""

    def encode(frames):
        if not os.path.exists(marker):
            Path(marker).write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return channel_sums(frames)

    return Lambda(encode)


def gated(weights, gate):
    """Like `sums`. Until `<gate>.open` exists it is slow, and waits at a frame whose first pixel is 255."""
    gate += ".open"  # a file that an option names would be part of the recipe

    def encode(frames):
        if not os.path.exists(gate):
            time.sleep(0.025 * len(frames))
        while (frames[:, 0, 0, 0] == 255).any() and not os.path.exists(gate):
            time.sleep(0.1)
        return channel_sums(frames)

    return Lambda(encode)


def exiting(weights):
    sys.exit(0)


def overwriting(weights):
    """The sums of the halved frames. It halves them in place, and then fails if they are more than two."""

    def encode(frames):
        if len(frames.floor_divide_(2)) > 2:
            raise RuntimeError("on purpose")
        return channel_sums(frames)

    return Lambda(encode)


def with_plain_tensors(weights):
    """Like `sums`, plus four times the channel's number, from tensors that are no buffers."""
    model = Lambda(lambda frames: channel_sums(frames) + model.alone + model.listed[0] + model.pair[1] + model.named[0])
    model.alone = numbers = torch.arange(3)
    model.listed, model.pair, model.named = [numbers], (None, numbers), {0: numbers}
    return model


def amplifying(weights):
    """The first pixel, by way of a product that overflows float16 if that pixel is over 163."""
    return Lambda(lambda frames: (frames[:, 0, 0].float() @ (torch.eye(3, device=frames.device) * 401)).float() / 401)
