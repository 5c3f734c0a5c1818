"""The report's player: a few episodes, with each camera's frames, the decoded latents, and curves on one clock."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat

import numpy as np

from latentmill.checking.sample import SampledEpisode, evenly_spaced, latent_names
from latentmill.report.decoding import Decoding, psnr
from latentmill.report.pictures import Pictures, data_uri
from latentmill.store.records import Manifest

EPISODES = 3
MAX_FRAMES = 300  # of one episode
MAX_PIXELS = 2**27  # of all source frames together, which keeps the page within about 20 MB
MAX_CURVES = 32  # of one field


@dataclass
class Screen:
    """One camera. Pictures are data URIs, one for each of the first frames."""

    camera: str
    seen: list[str] = field(default_factory=list)
    decoded: list[str] = field(default_factory=list)
    psnrs: list[str] = field(default_factory=list)  # of each decoded frame
    psnr: str = ""  # of all of them


@dataclass(frozen=True)
class Curves:
    name: str
    is_action: bool
    columns: int
    lines: list[str]  # SVG points: x is the row, and y runs from 0 at the column's maximum to 100 at its minimum


@dataclass(frozen=True)
class Player:
    id: str
    task: str | None
    length: int  # of the whole episode, in encoded frames
    frames: list[int]  # the source frames that can be played
    rows: list[int]  # the row of each, counted from the record's first
    steps: list[int]  # the row that each latent step ends on
    screens: list[Screen]
    curves: list[Curves]


def players(
    manifest: Manifest, sample: Sequence[SampledEpisode], pictures: Pictures, weights: str | None
) -> tuple[list[Player], list[str]]:
    """Return the players, and notes on what they lack."""
    shown = evenly_spaced(sample, EPISODES)
    names = latent_names(sample[0].record)
    decoding = Decoding(manifest, weights, len(shown), len(names))
    pixels = MAX_PIXELS // (len(shown) * len(names) * (1 + decoding.is_possible))
    return [_player(manifest, episode, pictures, decoding, pixels) for episode in shown], decoding.notes


def _player(manifest: Manifest, episode: SampledEpisode, pictures: Pictures, decoding: Decoding, pixels: int) -> Player:
    record, rate, steps = episode.record, manifest.alignment.rows_per_frame, episode.fields["steps"]
    frames, screens = pictures.encoded_frames(record)[:MAX_FRAMES], []
    for name in latent_names(record) if frames else ():
        camera = manifest.fields[name].camera or ""
        seen = pictures.seen(record, camera, frames)
        if (first := next(seen, None)) is not None:
            frames = frames[: max(2, pixels // first[..., 0].size)]
            decoded = decoding.frames(episode, name, len(frames), first[..., 0].size)
            screens.append(_screen(camera, islice(chain([first], seen), len(frames)), decoded))
    frames = frames[: min((len(screen.seen) for screen in screens), default=0)]
    frames = frames or (record.first_frame + steps[:MAX_FRAMES] // rate).tolist()
    rows = [(frame - record.first_frame) * rate for frame in frames]
    curves = list(_curves(manifest, episode, rows[-1]))
    return Player(
        record.id, record.task, record.length, list(frames), rows, steps[steps <= rows[-1]].tolist(), screens, curves
    )


def _screen(camera: str, seen: Iterator[np.ndarray], decoded: Sequence[np.ndarray]) -> Screen:
    screen, errors = Screen(camera), []
    for frame, back in zip(seen, chain(decoded, repeat(None)), strict=False):
        screen.seen.append(data_uri(frame))
        if back is not None and back.shape == frame.shape:
            screen.decoded.append(data_uri(back))
            errors.append(float(np.square(back.astype(np.float32) - frame).mean()))
    screen.psnrs = [f"{psnr(error):.1f}" for error in errors]
    screen.psnr = f"{psnr(float(np.mean(errors))):.1f}" if errors else ""
    return screen


def _curves(manifest: Manifest, episode: SampledEpisode, last_row: int) -> Iterator[Curves]:
    """Each column is scaled to its range in the whole dataset, so that one which rests looks flat."""
    for name, values in episode.fields.items():
        stored = episode.record.slices[name]
        if stored.field.role in ("actions", "column") and (statistics := manifest.statistics.get(name)):
            rate = manifest.alignment.rows_per_frame if stored.follows == "frames" else 1
            rows = (stored.first_row + np.arange(len(values))) * rate
            shown, rows = values[rows <= last_row].astype(float), rows[rows <= last_row]
            low, high = np.array(statistics.min, float), np.array(statistics.max, float)
            heights = 100 * (high - shown) / np.where(high > low, high - low, 1) + 50 * (high == low)
            columns = heights.reshape(len(rows), int(np.prod(stored.field.shape))).T
            lines = [
                " ".join(f"{x},{y:.1f}" for x, y in zip(rows, column, strict=True) if np.isfinite(y))
                for column in columns[:MAX_CURVES]
            ]
            yield Curves(name, stored.field.role == "actions", len(columns), lines)
