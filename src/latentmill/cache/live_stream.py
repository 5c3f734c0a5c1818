"""Encode an episode as its frames arrive, with the same results as for the whole episode."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from latentmill.cache.live import LiveEncoder, Outputs
from latentmill.core.errors import EpisodeError, JobError
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime.batching import CameraStream
from latentmill.encoders.runtime.runner import Runner
from latentmill.transforms.framing import Framed, each_framed

Arrays = dict[str, np.ndarray]


class LiveStream:
    def __init__(self, live: LiveEncoder) -> None:
        encoder, recipe = live.encoder, live.recipe
        if encoder.time_stride and not encoder.chunk_frames:
            problem = "is not causal" if recipe.causal is False else "keeps no state between calls"
            raise JobError(f"This `{recipe.encoder}` model {problem}, so it cannot stream. Give `encode` whole clips.")
        looks_back = encoder.time_stride or encoder.context
        self._most_frames = recipe.clip.frames if recipe.clip and looks_back else None
        self._live, self._frames = live, 0
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._cameras: dict[str, _WithState | _WithHistory] = {}
        self._is_broken = False

    def push(self, frames: Mapping[str, Any], columns: Mapping[str, Any]) -> Outputs:
        """Return the steps that these frames complete, which may be none. Frames that are refused change nothing."""
        live, chunks = self._live, self._live.chunks(frames)
        arrays = live.columns(columns, chunks)
        self._admit({camera: chunk.frames.shape for camera, chunk in chunks.items()})
        outputs: Outputs = {}
        self._is_broken = True  # an error on the way would leave the cameras at different frames
        with live.running() as runner:
            for camera, video in each_framed(live.recipe, chunks).items():
                if camera not in self._cameras:
                    self._cameras[camera] = (_WithState if live.encoder.time_stride else _WithHistory)(live.encoder)
                steps = self._cameras[camera].push(runner, video, arrays)
                outputs |= {(name, camera): live.encoder.as_stored(values) for name, values in steps.items()}
        self._is_broken = False
        return outputs

    def _admit(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if self._is_broken:
            raise JobError("An earlier push failed, so this stream lacks frames. Start a new `stream()`.")
        if len(counts := {shape[0] for shape in shapes.values()}) > 1:
            raise JobError("The cameras differ in their number of frames. Push equally many of each.")
        frames, sizes = self._frames + counts.pop(), {camera: shape[1:] for camera, shape in shapes.items()}
        if self._shapes not in (None, sizes):
            raise JobError(f"The frames were {self._shapes}, and are now {sizes}. Start a new `stream()`.")
        if self._most_frames and frames > self._most_frames:
            raise JobError(
                f"The dataset's model started anew for each clip of {self._most_frames} frames, so training saw no "
                "later step. Start a new `stream()` for each clip."
            )
        self._frames, self._shapes = frames, sizes


class _WithState:
    """One camera of a video model, which keeps what it needs of earlier frames in its stream's `state`."""

    def __init__(self, encoder: Encoder) -> None:
        self._first, self._stride = encoder.first_step_frames, encoder.time_stride or 1
        self._stream, self._sent = CameraStream(frames=0), 0
        self._waiting: list[np.ndarray] = []

    def push(self, runner: Runner, video: Framed, columns: Arrays) -> Arrays:
        self._waiting.extend(video.frames.copy())  # a camera's driver may use its buffer again
        total = self._sent + len(self._waiting)
        if (ready := len(self._waiting) - (total - self._first) % self._stride) <= 0:
            return {}
        frames, self._waiting = np.stack(self._waiting[:ready]), self._waiting[ready:]
        self._sent += ready
        # The batcher holds frames back until a stream ends, and the runner drops its state then. So the stream ends
        # here for the first, and never for the second.
        stream = self._stream
        stream.framing, stream.frames = video.framing, self._sent
        batches = [*runner.batcher.add(stream, frames), *runner.batcher.flush()]
        stream.frames = sys.maxsize
        parts = []
        for batch in batches:
            [outputs] = runner.submit(batch).result()
            if isinstance(outputs, EpisodeError):
                raise outputs
            parts.append(outputs)
        return {name: np.concatenate([part[name].values for part in parts]) for name in parts[0]}


class _WithHistory:
    """One camera of a model that looks back over a fixed number of frames, or none. Those are encoded again."""

    def __init__(self, encoder: Encoder) -> None:
        self._history = encoder.context.steps - 1 if encoder.context else 0
        self._kept: list[np.ndarray] = []  # the last rows of the frames, and of each column

    def push(self, runner: Runner, video: Framed, columns: Arrays) -> Arrays:
        new = [video.frames, *columns.values()]
        kept = self._kept or [rows[:0] for rows in new]
        frames, *rows = joined = [np.concatenate(pair) for pair in zip(kept, new, strict=True)]
        outputs = runner.encode(frames, dict(zip(columns, rows, strict=True)), video.framing)
        self._kept = [own[max(0, len(own) - self._history) :].copy() for own in joined]
        return {name: values[-len(video.frames) :] for name, values in outputs.items()}
