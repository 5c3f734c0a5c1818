"""Made episodes, and the faults that tests plant in them."""

import av
import numpy as np
from PIL import Image

from support.reports import later


def drawn(velocities, seed, start=None):
    """A fixed camera on a disc that the actions move, beside a square that the seed places."""
    random = np.random.default_rng(seed)
    square, own_start = random.uniform(0.2, 0.8, (2, 2))
    state = (own_start if start is None else start) + velocities.cumsum(0) - velocities
    y, x = np.mgrid[:24, :24] / 24
    disc = np.exp(-((x - state[:, :1, None]) ** 2 + (y - state[:, 1:, None]) ** 2) / 0.03)
    scene = np.exp(-((x - square[0]) ** 2 + (y - square[1]) ** 2) / 0.02)
    frames = np.stack(np.broadcast_arrays(disc, scene, 0.5), -1)
    return {"frames": (20 + 200 * frames).astype("u1"), "actions": velocities.astype("f4"), "state": state.astype("f4")}


def by_hand(seed, rows=80):
    return drawn(np.random.default_rng([seed, 1]).normal(0, 0.02, (rows, 2)), seed)


def trimmed(episode, first, end):
    return {key: values[first:end] for key, values in episode.items()}


def paused(episode, row, rows):
    """Every array holds this row for so many more."""
    order = np.sort(np.concatenate([np.arange(len(episode["frames"])), np.full(rows, row)]))
    return {key: values[order] for key, values in episode.items()}


def rescaled(episode):
    size = episode["frames"].shape[2:0:-1]
    small = (Image.fromarray(frame).resize((size[0] // 2, size[1] // 2)) for frame in episode["frames"])
    return episode | {"frames": np.stack([frame.resize(size) for frame in small])}


def recompressed(episode):
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    encoder.height, encoder.width = episode["frames"].shape[1:3]
    encoder.pix_fmt, encoder.options = "yuv420p", {"crf": "30", "preset": "ultrafast"}
    frames = [av.VideoFrame.from_ndarray(frame) for frame in episode["frames"]]
    packets = [packet for frame in [*frames, None] for packet in encoder.encode(frame)]
    decoded = [frame.to_ndarray(format="rgb24") for packet in [*packets, None] for frame in decoder.decode(packet)]
    return episode | {"frames": np.stack(decoded)}


def with_value(episode, key, index, value):
    values = episode[key].copy()
    values[index] = value
    return episode | {key: values}


def shifted(episode, rows):
    return episode | {"actions": later(episode["actions"], rows)}
