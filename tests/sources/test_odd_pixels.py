"""Mirrored and deep pixels, further streams, and frames that are named by their time."""

import struct
from fractions import Fraction

import av
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.sources.filetypes.picture_names import series
from support import containers, formats
from support.calls import IDENTITY, NUMBERS, job, publish, run
from support.formats import counting, numbered, picture, write_video

DEPTH = np.linspace(300, 5000, 3 * 16 * 24).reshape(3, 16, 24).astype(np.uint16)
SHOWN = np.rint(np.minimum(DEPTH, 4000) / 4000 * 255)[..., None].repeat(3, 3)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def write_streams(path, *streams, codec="libx264", pixels="yuv420p", source="rgb24", last_duration=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        added = [file.add_stream(codec, 10) for _ in streams]
        for stream, frames in zip(added, streams, strict=True):
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        for stream, frames in zip(added, streams, strict=True):
            packets = []
            for number, values in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(values, format=source)
                frame.pts, frame.time_base = number, Fraction(1, 10)
                packets += stream.encode(frame)
            packets += stream.encode()
            max(packets, key=lambda packet: packet.pts).duration = last_duration
            file.mux(packets)
    return path


def set_display_matrix(path, a, b, c, d):
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *(value << 16 for value in (a, b, 0, c, d)))
    path.write_bytes(data)


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0)])
def test_each_pixel_goes_where_the_display_matrix_puts_it(root, read, matrix):
    frames = np.random.default_rng(0).integers(0, 255, (2, 16, 32, 3), np.uint8)
    formats.lerobot_v2(root, [{"cameras": {"top": frames}, "actions": np.ones((2, 2))}], "h264")
    stored = read(root).episodes["0"]["frames"]
    set_display_matrix(next(root.rglob("*.mp4")), *matrix)
    a, b, c, d = matrix
    y, x = np.mgrid[:16, :32]
    rows, columns = b * x + d * y, a * x + c * y  # ISO 14496-12
    np.testing.assert_array_equal(
        read(root).episodes["0"]["frames"][:, rows - rows.min(), columns - columns.min()], stored
    )


def depth_pictures(root):
    (root / "a/depth").mkdir(parents=True)
    np.save(root / "a/actions.npy", np.ones(3))
    for number, frame in enumerate(DEPTH):
        (root / f"a/depth/{number}.png").write_bytes(picture(frame, "PNG"))


def twelve_bit_colour(root):
    depth_pictures(root)
    for number, frame in enumerate(DEPTH[..., None].repeat(3, 3)):
        codec = av.CodecContext.create("png", "w")
        codec.height, codec.width, codec.pix_fmt = 16, 24, "rgb48be"
        [packet] = [*codec.encode(av.VideoFrame.from_ndarray(frame, format="rgb48le")), *codec.encode(None)]
        (root / f"a/depth/{number}.png").write_bytes(bytes(packet))


def depth_video(root):
    write_streams(root / "a/depth.mkv", DEPTH, codec="ffv1", pixels="gray16le", source="gray16le")


def depth_in_parquet(root):
    formats.lerobot_v2(root, [{"cameras": {"depth": DEPTH}, "actions": np.ones((3, 2))}], codec=None)


def depth_array(root):
    formats.aloha(root, [{"cameras": {"depth": DEPTH}, "actions": np.ones((3, 2))}], compress=False)


def depth_topic(root):
    messages = [containers.image_message("/depth", 100 * n, frame, kind="PNG") for n, frame in enumerate(DEPTH)]
    containers.write_bag(root / "a.mcap", messages)


@pytest.mark.parametrize(
    "write", [depth_pictures, twelve_bit_colour, depth_video, depth_in_parquet, depth_array, depth_topic]
)
def test_sixteen_bits_that_would_be_almost_black_need_their_range(root, out, read, write):
    write(root)
    with pytest.raises(latentmill.Error, match=r"`source\.pixels\.range`"):
        run(job(root, out, IDENTITY))
    [episode] = read(root, pixels={"range": 4000}).episodes.values()
    np.testing.assert_allclose(episode["frames"], SHOWN, atol=1)


@pytest.mark.parametrize("write", [depth_pictures, depth_video])
def test_depth_beside_colour_is_named_and_encoded_on_request(root, out, write):
    write(root)
    colour = numbered(range(3), (16, 96))
    if write is depth_video:
        write_video(root / "a/rgb.mp4", colour)
        write_video(root / "b/rgb.mp4", colour[::-1])
        (root / "b/depth.mkv").write_bytes((root / "a/depth.mkv").read_bytes())
    else:
        (root / "a/rgb").mkdir()
        for number, frame in enumerate(colour):
            (root / f"a/rgb/{number}.png").write_bytes(picture(frame, "PNG"))
    report = run(job(root, out, NUMBERS))
    assert latentmill.open(report.uri).cameras == ["rgb"]
    assert any("`depth` is not read" in warning for warning in report.warnings)
    stored = publish(root, out, IDENTITY, cameras=["rgb", "depth"], pixels={"range": 4000})["a"]
    np.testing.assert_allclose(stored["latents.depth"], SHOWN, atol=1)
    np.testing.assert_allclose(stored["latents.rgb"][:, 8, 4::8], colour[:, 8, 4::8], atol=30)


def test_float_depth_with_holes(root, read):
    formats.aloha(root, [{"cameras": {"depth": DEPTH / 1000}, "actions": np.ones((3, 2))}], compress=False)
    with h5py.File(root / "episode_0.hdf5", "a") as file:
        file["observations/images/depth"][0, 0, :2] = np.nan, np.inf
    frames = read(root, pixels={"range": 4}).episodes["episode_0"]["frames"]
    assert frames[0, 0, :2, 0].tolist() == [0, 255]
    np.testing.assert_allclose(frames[1:], SHOWN[1:], atol=1)


@pytest.mark.parametrize("layout", ["folder", "tar"])
def test_each_video_stream_with_the_same_frames_is_a_camera(root, out, read, layout):
    streams = (numbered(numbers, (16, 96)) for numbers in ([0, 1, 2], [10, 11, 12], [20]))
    path = write_streams(root / "a/wrist.mkv", *streams)
    if layout == "tar":
        containers.write_tar(root / "a.tar", [{"__key__": "a", "wrist.mkv": path.read_bytes()}])
        path.unlink()
    stored = publish(root, out, NUMBERS)[0]
    assert [stored[f"latents.{name}"][:, 0].tolist() for name in ("wrist", "wrist.1")] == [[0, 1, 2], [10, 11, 12]]
    assert list(read(root).unread) == ["wrist.2"]
    found = read(root, cameras={"side": "wrist.1"})
    assert (list(found.numbers.values()), found.said) == ([[10, 11, 12]], "")


def test_a_layout_that_lists_its_cameras_names_a_further_stream(root, read):
    [episode] = counting(3, sizes=[(16, 96)])
    write_streams(next(formats.lerobot_v2(root, [episode], "h264").rglob("*.mp4")), *[episode["cameras"]["cam0"]] * 2)
    assert list(read(root).unread) == ["cam0.1"]


@pytest.mark.parametrize(("suffix", "codec"), [("mkv", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")])
def test_a_last_frame_that_is_held_is_told_from_a_cut(root, read, suffix, codec):
    path = write_streams(root / f"a.{suffix}", numbered(range(8), (16, 96)), codec=codec, last_duration=30)
    assert read(root).numbers == {"a": list(range(8))}
    with av.open(str(path)) as file:
        cut = [packet.pos for packet in file.demux() if packet.size][5]
    data = path.read_bytes()
    for broken in (data[:cut], data[:cut].ljust(len(data), b"\0")):
        path.write_bytes(broken)
        assert "truncated" in read(root).failed["a"]


def test_a_jpeg_past_the_size_limit_is_not_called_damaged(root, read):
    formats.aloha(root, counting(1, sizes=[(16, 16)]))
    with h5py.File(root / "episode_0.hdf5", "a") as file:
        data = bytearray((rows := file["observations/images/cam0"])[0])
        struct.pack_into(">2H", data, data.index(b"\xff\xc0") + 5, 17_000, 17_000)
        rows[0] = np.frombuffer(data, np.uint8)
    assert "each side must be from 1 to 16,384" in read(root).failed["episode_0"]


NAMES = [
    lambda s, ns: f"{1_700_000_000 + s}.{ns:09d}",
    lambda s, ns: f"{1_700_000_000 + s}.{ns}",
    lambda s, ns: f"left_{1_700_000_000 + s}_{ns // 1000:06d}",
    lambda s, ns: str(round(1_700_000_000 + s + ns / 1e9, 4)),
    lambda s, ns: str(round(s + ns / 1e9, 3)),
    lambda s, ns: f"2024-05-01_12-00-{s:02d}.{ns // 10**6:03d}",
]


@settings(max_examples=30)
@given(st.sampled_from(NAMES), st.integers(0, 10**9), st.sampled_from([4, 15, 30]), st.integers(12, 70))
def test_pictures_named_by_their_time_are_one_series_in_order(name, start, rate, count):
    names = [name(*divmod(start + n * 10**9 // rate, 10**9)) + ".png" for n in range(count)]
    assert list(series({own: own for own in sorted(names)}).values()) == [names]


@pytest.mark.parametrize("name", ["{}.{}", "cam_{}_{:03d}", "170000000{}_{:04d}", "12345678901{}_{}"])
def test_numbered_pictures_of_two_cameras_stay_apart(name):
    names = [[name.format(camera, number) + ".png" for number in range(12)] for camera in (0, 1)]
    assert list(series({own: own for own in names[1] + names[0]}).values()) == names
