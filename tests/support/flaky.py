"""A video model that fails on episodes of one length, while a file exists."""

import os

from support.calls import SUMS
from support.models import Lambda, channel_sums

FLAKY = SUMS | {"factory": "support.flaky:load", "time_stride": 1}


def load(weights, switch, on):
    def encode(video):
        if video.shape[1] == on and os.path.exists(f"{switch}.on"):
            raise RuntimeError("a passing failure")
        return channel_sums(video)

    return Lambda(encode)
