"""Episodes as DINO-WM, VPT, UMI, WebDataset and MCAP store them. An episode is a dict of `cameras` and `actions`."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
import zarr

from support.formats import picture, write_json, write_video

START = 1_700_000_000 * 10**9
MILLISECOND = 10**6
_HEADER = "\n===\nMSG: std_msgs/Header\nbuiltin_interfaces/Time stamp\nstring frame_id"
DEFINITIONS = {
    "sensor_msgs/msg/CompressedImage": "std_msgs/Header header\nstring format\nuint8[] data" + _HEADER,
    "sensor_msgs/msg/Image": "std_msgs/Header header\nuint32 height\nuint32 width\nstring encoding\n"
    "uint8 is_bigendian\nuint32 step\nuint8[] data" + _HEADER,
    "sensor_msgs/msg/JointState": "std_msgs/Header header\nstring[] name\nfloat64[] position\nfloat64[] velocity"
    + _HEADER,
    "std_msgs/msg/Float64MultiArray": "MultiArrayLayout layout\nfloat64[] data\n===\nMSG: std_msgs/MultiArrayLayout\n"
    "uint32 data_offset",
    "lab/msg/JointTrajectory": "string[] joint_names\nPoint[] points\n===\nMSG: lab/Point\nfloat64[] positions",
    "std_msgs/msg/String": "string data",
    "geometry_msgs/msg/Twist": "Vector3 linear\nVector3 angular\n===\nMSG: geometry_msgs/Vector3\n"
    "float64 x\nfloat64 y\nfloat64 z",
}


def dino_wm(root, episodes, kind="pusht"):
    """`kind` is one of DINO-WM's environments. Those of `wall` and `rope` have episodes of one length."""
    import torch  # here, so that a benchmark's peak memory includes torch only where the layout needs it

    lengths = [len(episode["actions"]) for episode in episodes]
    actions = torch.full((len(episodes), max(lengths), 2), 9999.0)
    for number, episode in enumerate(episodes):
        actions[number, : lengths[number]] = torch.tensor(episode["actions"])
        path = root / (f"{number:06d}/obses.pth" if kind == "rope" else f"obses/episode_{number:03d}.pth")
        path.parent.mkdir(parents=True, exist_ok=True)
        frames = torch.tensor(episode["cameras"]["cam0"])
        if kind == "pusht":
            write_video(path.with_suffix(".mp4"), frames.numpy())
        else:
            torch.save(frames.permute(0, 3, 1, 2).float() if kind == "wall" else frames, path)
    torch.save(actions, root / ("rel_actions.pth" if kind == "pusht" else "actions.pth"))
    torch.save(2 * actions, root / "states.pth")
    if kind == "pusht":
        (root / "seq_lengths.pkl").write_bytes(pickle.dumps(lengths))
    if kind == "maze":
        torch.save(torch.tensor(lengths), root / "seq_lengths.pth")
    return root


def vpt_line(keys=(), buttons=(), new=(), hotbar=0, pitch=0.0, yaw=0.0):
    return {
        "mouse": {"dx": yaw / 0.15, "dy": pitch / 0.15, "buttons": list(buttons), "newButtons": list(new)},
        "keyboard": {"keys": [f"key.keyboard.{key}" for key in keys], "chars": ""},
        "hotbar": hotbar,
        "isGuiOpen": False,
        "inventory": [{"type": "dirt", "quantity": 1}] * (int(pitch) % 5),
        "stats": {f"minecraft.custom:minecraft.stat{n}": n for n in range(int(pitch) % 40)},
    }


def vpt(root, episodes):
    for number, episode in enumerate(episodes):
        write_video(root / f"player-{number}.mp4", episode["cameras"]["cam0"])
        lines = [vpt_line(pitch=pitch, yaw=yaw) for pitch, yaw in episode["actions"].tolist()]
        write_json(root / f"player-{number}.jsonl", lines)
        write_json(root / f"player-{number}-options.json", {"fov": 70})
    return root


def umi(root, episodes, name="dataset.zarr.zip", codec="Jpegxl", compression=zipfile.ZIP_STORED):
    """The actions are stored as `robot0_eef_pos`."""
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    compressor = codecs.Jpegxl(level=99, effort=3) if codec == "Jpegxl" else codecs.Jpeg2k()
    group = zarr.create_group(folder := root / "unpacked", zarr_format=2)
    for camera in episodes[0]["cameras"]:
        frames = np.concatenate([episode["cameras"][camera] for episode in episodes])
        layout = {"chunks": (1, *frames.shape[1:]), "config": {"write_empty_chunks": True}}
        group.create_array(f"data/{camera}", data=frames, compressors=compressor, **layout)
    group.create_array("data/robot0_eef_pos", data=np.concatenate([episode["actions"] for episode in episodes]))
    group.create_array("meta/episode_ends", data=np.cumsum([len(episode["actions"]) for episode in episodes]))
    with zipfile.ZipFile(root / name, "w", compression) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    shutil.rmtree(folder)
    return root


def video_bytes(root, frames):
    data = write_video(path := root / "scratch.mp4", frames).read_bytes()
    path.unlink()
    return data


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pytest.importorskip("webdataset").TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def webdataset(root, episodes, first=0):
    """Two episodes to a tar, numbered from `first`."""
    samples = [
        {
            "__key__": f"episode_{number}",
            **{f"{name}.mp4": video_bytes(root, frames) for name, frames in episode["cameras"].items()},
            "actions.npy": episode["actions"],
            "json": {"task": f"task {number}", "success": number != 1},
        }
        for number, episode in enumerate(episodes, first)
    ]
    for start in range(0, len(samples), 2):
        write_tar(root / f"shard-{(first + start) // 2}.tar", samples[start : start + 2])
    return root


def stamped(milliseconds, **fields):
    seconds, nanoseconds = divmod(START + round(milliseconds * MILLISECOND), 10**9)
    return {"header": {"stamp": {"sec": seconds, "nanosec": nanoseconds}}, **fields}


def image_message(topic, milliseconds, frame, delay=5, kind="JPEG"):
    """A message is its time of logging in milliseconds, its topic, its type and its fields."""
    fields = stamped(milliseconds, format=f"rgb8; {kind.lower()} compressed bgr8", data=picture(frame, kind))
    return milliseconds + delay, topic, "sensor_msgs/msg/CompressedImage", fields


def array_message(topic, milliseconds, values):
    return milliseconds, topic, "std_msgs/msg/Float64MultiArray", {"layout": {"data_offset": 7}, "data": list(values)}


def write_bag(path, messages, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = pytest.importorskip("mcap_ros2.writer").Writer(file, **options)
        schemas = {name: writer.register_msgdef(name, text) for name, text in DEFINITIONS.items()}
        for logged, topic, kind, fields in sorted(messages, key=lambda message: message[0]):
            writer.write_message(topic, schemas[kind], fields, START + round(logged * MILLISECOND))
        if metadata:
            writer.add_metadata("episode", metadata)
        writer.finish()
    return path


def bag_messages(episode):
    """Rows are 100 ms apart. The second camera is logged 150 ms late, and wrong actions lie just around the right."""
    for row, action in enumerate(episode["actions"].tolist()):
        for index, (name, frames) in enumerate(episode["cameras"].items()):
            yield image_message(f"/{name}/image_raw/compressed", 100 * row - 10 * index, frames[row], 5 + 145 * index)
        yield array_message("/command", 100 * row, action)
        yield from (array_message("/command", 100 * row + offset, [-1, -1]) for offset in (-20, 1, 30, 55))


def mcap(root, episodes, first=0):
    for number, episode in enumerate(episodes, first):
        metadata = {"task": f"task {number}", "success": str(number != 1).lower()}
        write_bag(root / f"episode_{number}.mcap", bag_messages(episode), metadata)
    return root
