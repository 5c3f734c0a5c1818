"""The usual job's source: episodes of 640 x 480 H.264 from several cameras, as hard to decode as a real robot's."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

HEIGHT, WIDTH, FPS = 480, 640, 30
CAMERAS = ("cam_high", "cam_wrist", "cam_low")
NOISE = 3.0  # the sensor's standard deviation, in levels of 255
BATCH = 16  # frames that `decode` yields at once
# x264's defaults are CRF 23, B-frames and CABAC. AV1 is written as LeRobot does, with a faster preset.
CODECS = {"h264": ("libx264", {}), "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "10"})}
_MARGIN = 96  # how far a wrist camera can pan


def write_episodes(folder: Path, episodes: int, frames: int, cameras: int = 3, codec: str = "h264") -> Path:
    """Write `ep_0000/cam_high.mp4`, the other cameras and `actions.npy` for each episode, and return `folder`.

    Each camera is encoded once and copied. The episodes differ in their actions, so each has to be encoded.
    """
    folder, random = Path(folder), np.random.default_rng(0)
    names = [CAMERAS[index] if index < len(CAMERAS) else f"cam_{index}" for index in range(cameras)]
    for index in range(episodes):
        (episode := folder / f"ep_{index:04d}").mkdir(parents=True)
        np.save(episode / "actions.npy", random.normal(size=(frames, 7)).astype(np.float32))
        for seed, name in enumerate(names):
            if index == 0:
                write_video(episode / f"{name}.mp4", draw(frames, seed, pans=name == "cam_wrist"), codec=codec)
            else:
                shutil.copyfile(folder / f"ep_0000/{name}.mp4", episode / f"{name}.mp4")
    return folder


def write_video(
    path: Path,
    pictures: Iterable[np.ndarray],
    size: tuple[int, int] = (HEIGHT, WIDTH),
    codec: str = "h264",
    **tags: int,
) -> None:
    """Encode YUV 4:2:0 pictures in one of the `CODECS`. `tags` are set on the codec."""
    encoder, options = CODECS[codec]
    with av.open(path, "w") as container:
        stream = container.add_stream(encoder, FPS, options, height=size[0], width=size[1], pix_fmt="yuv420p")
        stream.thread_type = "FRAME"  # as the ffmpeg command has it. PyAV's default would cut each frame into slices
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv420p")))
        container.mux(stream.encode())


def decode(video: str | Path) -> Iterator[np.ndarray]:
    """How the other contenders read a video: RGB uint8 [n, H, W, 3], on one thread, with one converter for all."""
    converter = VideoReformatter()
    with av.open(video) as container:
        container.streams.video[0].thread_count = 1
        frames = (converter.reformat(frame, format="rgb24", threads=1) for frame in container.decode(video=0))
        while batch := [frame.to_ndarray() for frame in islice(frames, BATCH)]:
            yield np.stack(batch)


def draw(frames: int, seed: int, pans: bool = False) -> Iterator[np.ndarray]:
    """A cluttered table, a two-link arm that swings over it, and sensor noise. Yields uint8 [H * 3 / 2, W]."""
    random = np.random.default_rng(seed)
    scene, metal = _scene(random), _texture(random, HEIGHT, WIDTH) * 25 + 170
    noise = random.normal(0, NOISE, (2 * HEIGHT, 2 * WIDTH)).astype(np.float32)
    for index in range(frames):
        seconds = index / FPS + seed
        swing = (np.sin(seconds * 0.9), np.sin(seconds * 1.3)) if pans else (0, 0)
        top, left = (round(_MARGIN / 2 * (1 + share)) for share in swing)
        luma, blue, red = scene[:, top : top + HEIGHT, left : left + WIDTH]
        arm = _arm(seconds)
        luma = np.where(arm, np.roll(metal, round(60 * np.sin(seconds)), 1), luma)
        row, column = random.integers((HEIGHT, WIDTH))
        luma += noise[row : row + HEIGHT, column : column + WIDTH]
        chroma = (np.where(arm[::2, ::2], 128, plane[::2, ::2]) for plane in (blue, red))
        planes = np.concatenate([luma.ravel(), *(plane.ravel() for plane in chroma)])
        yield planes.clip(16, 235).astype(np.uint8).reshape(-1, WIDTH)


def _scene(random: np.random.Generator) -> np.ndarray:
    """Y, U and V at full size, as float32 [3, H + margin, W + margin]."""
    height, width = HEIGHT + _MARGIN, WIDTH + _MARGIN
    scene = np.full((3, height, width), 128, np.float32)
    for _ in range(40):
        (top, left), (tall, wide) = random.integers((height, width)), random.integers(15, 120, 2)
        scene[:, top : top + tall, left : left + wide] = random.uniform((50, 95, 95), (200, 160, 160))[:, None, None]
    return scene + np.stack([_texture(random, height, width) * contrast for contrast in (25, 5, 5)])


def _texture(random: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Detail at every scale, with a photograph's 1/f spectrum and a standard deviation of 1."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)).clip(0.005)
    texture = np.fft.irfft2(np.fft.rfft2(random.normal(size=(height, width))) / frequency)
    return ((texture - texture.mean()) / texture.std()).astype(np.float32)


def _arm(seconds: float) -> np.ndarray:
    """Which pixels the arm covers, as bool [H, W]."""
    rows, columns = np.ogrid[: HEIGHT // 4, : WIDTH // 4]
    points, covered = (columns + 1j * rows) * 4, np.zeros((HEIGHT // 4, WIDTH // 4), bool)
    joint, angle = WIDTH / 2 + HEIGHT * 1j, -np.pi / 2
    for length, radius, turn in ((240, 45, 0.6 * np.sin(seconds * 1.1)), (180, 30, 1.2 * np.sin(seconds * 1.7))):
        direction = np.exp(1j * (angle := angle + turn))
        along = (points - joint) / direction
        covered |= abs(along - along.real.clip(0, length)) < radius
        joint += length * direction
    return covered.repeat(4, 0).repeat(4, 1)
