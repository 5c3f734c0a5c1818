"""The report's player: whole episodes, with each camera's frames, the decoded latents, and curves on one clock."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from latentmill.checking.audit.idle import Ranges, runs
from latentmill.checking.audit.reading import WholeEpisodes
from latentmill.checking.sample import evenly_spaced, is_original, latent_names
from latentmill.report.audited_episodes import AuditedEpisode
from latentmill.report.curves import Plot, plots_of
from latentmill.report.decoding import Decoding, psnr
from latentmill.report.pictures import Pictures, data_uri
from latentmill.store.queries import is_among, records_at
from latentmill.store.records import EpisodeRecord
from latentmill.store.version import Version

MAX_PICTURES = 1000  # of one camera of one episode
MAX_PIXELS = 2**28  # of the encoder's inputs, for all players together. It bounds the time that they take
MAX_POINTS = 240_000  # of all players' curves together
MAX_STEPS = 5000


class Shot(NamedTuple):
    """A source frame. The pictures are data URIs."""

    frame: int
    seen: str
    decoded: str | None
    psnr: str | None


@dataclass(frozen=True)
class Screen:
    camera: str
    size: tuple[int, int]  # the width and height of the encoder's input
    shots: list[Shot]  # from the episode's first encoded frame to its last
    encoded: int  # the frames that they are chosen from
    psnr: str | None  # of all frames that were decoded
    decoded: int


@dataclass(frozen=True)
class Player:
    episode: AuditedEpisode
    clips: int
    frames: range  # of the source, from the first that is stored to the last
    fps: float | None  # the source's
    rows_per_frame: int
    steps: list[int]  # the frame that each latent step ends on. Empty if there are several clips, or too many steps
    idle: Ranges
    screens: list[Screen]
    plots: list[Plot]

    @property
    def data(self) -> dict[str, Any]:
        """What the page's script plays."""
        clock = {"first": self.frames[0], "last": self.frames[-1], "fps": self.fps, "rowsPerFrame": self.rows_per_frame}
        parts = {"screens": [screen.shots for screen in self.screens], "plots": list(map(asdict, self.plots))}
        return {"id": self.episode.id, "steps": self.steps, "idle": self.idle} | clock | parts


class Players:
    """Makes the players of one page, which share `most_bytes` of it."""

    def __init__(self, version: Version, pictures: Pictures, weights: str | None, number: int, most_bytes: int) -> None:
        self._version, self._pictures, self._episodes = version, pictures, WholeEpisodes(version, with_latents=False)
        self._names = latent_names(records_at(version.table, version.manifest.fields, np.array([0]))[0])
        self._decoding = Decoding(version, weights, number, len(self._names))
        self._bytes, self._points = most_bytes // number, MAX_POINTS // number
        self._pixels = MAX_PIXELS // (number * len(self._names))
        self._is_original = is_original(version.table)
        self.notes = self._decoding.notes

    def __call__(self, listed: AuditedEpisode) -> Player:
        table, manifest = self._version.table, self._version.manifest
        positions = np.flatnonzero(is_among(table["episode"], [listed.id]) & self._is_original)
        [record] = records_at(table, manifest.fields, positions[:1])
        episode = self._episodes[self._episodes.ids.index(listed.id)]
        plots = plots_of(manifest, self._episodes, episode, self._points)
        room = (self._bytes - len(json.dumps(list(map(asdict, plots))))) // len(self._names)
        encoded = self._pictures.episode_frames(record)
        screens = [screen for name in self._names if encoded and (screen := self._screen(record, name, encoded, room))]
        return Player(
            episode=listed,
            clips=len(positions),
            frames=range(episode.record.first_frame, episode.length),
            fps=record.frame_rate or manifest.source_settings.get("recorded_fps"),
            rows_per_frame=manifest.alignment.rows_per_frame,
            steps=episode.frames.tolist() if len(positions) == 1 and len(episode.frames) <= MAX_STEPS else [],
            idle=_idle(listed.active, episode.length),
            screens=screens,
            plots=plots,
        )

    def _screen(self, record: EpisodeRecord, name: str, encoded: list[int], room: int) -> Screen | None:
        """Where `room` bytes cannot hold every frame, frames are skipped evenly, so that the last is still reached."""
        camera = record.slices[name].field.camera or ""
        if (first := next(self._pictures.seen(record, camera, encoded[:1]), None)) is None:
            return None
        height, width, _ = first.shape
        most = max(2, min(MAX_PICTURES, self._pixels // (height * width), room // len(data_uri(first))))
        back = self._decoding.frames(record, name, max(2, most // 3), height * width)
        decoded = dict(zip(self._pictures.encoded_frames(record), back, strict=False)) if back else {}
        wanted = sorted({*decoded, *evenly_spaced(encoded, max(2, most - 2 * len(decoded)))})
        shots, errors = _shots(zip(wanted, self._pictures.seen(record, camera, wanted), strict=False), decoded)
        while len(shots) > 2 and (size := _size(shots)) > room:  # later frames may compress worse than the first
            shots = evenly_spaced(shots, max(2, len(shots) * room // size))
        mean = f"{psnr(float(np.mean(errors))):.1f}" if errors else None
        return Screen(camera, (width, height), shots, len(encoded), mean, len(errors)) if shots else None


def _shots(frames: Iterable[tuple[int, np.ndarray]], decoded: dict[int, np.ndarray]) -> tuple[list[Shot], list[float]]:
    """Also return the mean squared error of each frame that was decoded."""
    shots, errors = [], []
    for frame, seen in frames:
        if (back := decoded.get(frame)) is not None and back.shape == seen.shape:
            errors.append(float(np.square(back.astype(np.float32) - seen).mean()))
            shots.append(Shot(frame, data_uri(seen), data_uri(back), f"{psnr(errors[-1]):.1f}"))
        else:
            shots.append(Shot(frame, data_uri(seen), None, None))
    return shots, errors


def _size(shots: Sequence[Shot]) -> int:
    return len(json.dumps(shots))


def _idle(active: list[list[int]] | None, frames: int) -> Ranges:
    is_idle = np.full(frames, active is not None)
    for first, end in active or ():
        is_idle[first:end] = False
    return runs(is_idle)
