"""Episodes in each outside format, written from its description. An episode is a dict of `cameras` and `actions`."""

import io
import json
import os
import struct
from fractions import Fraction
from functools import partial

import av
import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

FPS = 10
BITS = 12
CODECS = {
    "h264": ("libx264", {"crf": "20", "g": "7", "bf": "2", "sc_threshold": "0", "preset": "veryfast"}),
    "av1": ("libsvtav1", {"crf": "30", "g": "2", "preset": "12"}),
    "open_gop": ("libx264", {"crf": "20", "x264-params": "open-gop=1:keyint=8:bframes=3:b-adapt=0:scenecut=0"}),
}


def numbered(numbers, size):
    """Frames that show their numbers as bars, which survive compression."""
    bits = np.asarray(numbers)[:, None] >> (np.arange(size[1]) * BITS // size[1]) & 1
    return np.broadcast_to((bits * 255).astype(np.uint8)[:, None, :, None], (len(bits), *size, 3)).copy()


def counting(*lengths, sizes=((64, 96), (72, 120))):
    """Row n of the source has the action [n, -n], and its frame in camera c shows n + 1000c."""
    rows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return [
        {
            "cameras": {f"cam{c}": numbered(own + 1000 * c, size) for c, size in enumerate(sizes)},
            "actions": np.stack([own, -own], 1).astype(np.float32),
        }
        for own in rows
    ]


def picture(frame, kind="JPEG"):
    Image.fromarray(frame).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write_video(path, frames, codec="h264", times=None, **container):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(CODECS[codec][0], FPS, CODECS[codec][1])
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "yuv420p"
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = index if times is None else times[index], Fraction(1, FPS)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # under root, the AV1 encoder leaves us real-time
    return path


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = value if path.suffix == ".jsonl" else [value]
    path.write_text("".join(json.dumps(line, default=np.ndarray.tolist) + "\n" for line in lines))


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def _lerobot_rows(index, episode, codec):
    frames = np.arange(len(episode["actions"]))
    columns = {
        "action": pa.FixedSizeListArray.from_arrays(episode["actions"].ravel(), 2),
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.full(len(frames), index),
    }
    for name, pixels in episode["cameras"].items() if codec is None else ():
        columns[name] = [{"bytes": picture(frame, "PNG"), "path": "unused.png"} for frame in pixels]
    return pa.table(columns)


def _lerobot_info(root, episodes, version, codec, **paths):
    features = {name: {"dtype": "video" if codec else "image"} for name in episodes[0]["cameras"]}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features, "total_frames": 1}
    write_json(root / "meta/info.json", info | {"splits": {"train": "0:2", "val": "2:50"}} | paths)


def lerobot_v2(root, episodes, codec="av1", version="v2.1"):
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    _lerobot_info(root, episodes, version, codec, data_path=data, video_path=video)
    for index, episode in enumerate(episodes):
        place = {"episode_chunk": index // 2, "episode_index": index}
        write_parquet(root / data.format(**place), _lerobot_rows(index, episode, codec), row_group_size=100)
        for name, frames in episode["cameras"].items() if codec else ():
            write_video(root / video.format(video_key=name, **place), frames, codec)
    listed = [{"episode_index": n, "tasks": [f"task {n}"], "length": len(e["actions"])} for n, e in enumerate(episodes)]
    write_json(root / "meta/episodes.jsonl", listed)
    return root


def lerobot_v3(root, episodes, codec="h264"):
    """Camera c has 3c frames of no episode first, so the cameras' offsets differ. Two episodes share a data file."""
    data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    _lerobot_info(root, episodes, "v3.0", codec, data_path=data, video_path=video)
    tables = [_lerobot_rows(index, episode, codec) for index, episode in enumerate(episodes)]
    for index in range(0, len(tables), 2):
        path = root / data.format(chunk_index=0, file_index=index // 2)
        write_parquet(path, pa.concat_tables(tables[index : index + 2]), row_group_size=16)
    lengths, indices = np.array(list(map(len, tables))), np.arange(len(tables))
    listed = {"episode_index": indices, "length": lengths, "tasks": [[f"task {n}"] for n in indices]}
    listed |= {"data/chunk_index": 0 * indices, "data/file_index": indices // 2}
    for c, name in enumerate(episodes[0]["cameras"] if codec else ()):
        parts = [episode["cameras"][name] for episode in episodes]
        frames = np.concatenate([0 * parts[0][:1].repeat(3 * c, 0), *parts])
        write_video(root / video.format(video_key=name, chunk_index=0, file_index=0), frames, codec)
        ends = (3 * c + lengths.cumsum()) / FPS
        place = {"chunk_index": 0 * indices, "file_index": 0 * indices}
        place |= {"from_timestamp": ends - lengths / FPS + 2e-4, "to_timestamp": ends - 2e-4}  # they drift
        listed |= {f"videos/{name}/{key}": values for key, values in place.items()}
    write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", pa.table(listed))
    return root


def robomimic(root, episodes, **attributes):
    root.mkdir(exist_ok=True)
    with h5py.File(root / "demos.hdf5", "w") as file:
        file.create_group("data").attrs.update(attributes)
        file["mask/valid"], file["mask/20_percent"] = [b"demo_2"], [b"demo_2"]
        for index, episode in enumerate(episodes):
            demo = file.create_group(f"data/demo_{index}")
            demo["actions"], demo["obs/eef"], demo["next_obs/eef"] = [episode["actions"]] * 3
            for name, frames in episode["cameras"].items():
                demo.create_dataset(f"obs/{name}", data=frames, compression="gzip", chunks=(1, *frames.shape[1:]))
                demo[f"next_obs/{name}"] = frames[:1]
    return root / "demos.hdf5"


def libero(root, episodes):
    return robomimic(root, episodes, problem_info=json.dumps({"language_instruction": "task 2"}))


def aloha(root, episodes, compress=True):
    root.mkdir(exist_ok=True)
    for index, episode in enumerate(episodes):
        with h5py.File(root / f"episode_{index}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = [episode["actions"]] * 2
            file["compress_len"] = np.zeros((2, len(episode["actions"])), np.float32)
            for name, frames in episode["cameras"].items():
                rows = np.array([picture(frame) for frame in frames]) if compress else None
                file[f"observations/images/{name}"] = rows.view(np.uint8).reshape(len(rows), -1) if compress else frames
    return root


def droid(root, episodes):
    for index, episode in enumerate(episodes):
        notes = {"texts": [f"task {index}"], "action": episode["actions"], "videos": [{"video_path": "unused"}] * 2}
        write_json(root / f"annotation/val/{index}.json", notes)
        for name, frames in episode["cameras"].items():
            write_video(root / f"videos/val/{index}/{name}.mp4", frames)
    return root


def videos(root, episodes, suffix=".mp4"):
    """At a variable rate, each with another kind of side file."""
    for index, episode in enumerate(episodes):
        times = np.cumsum(1 + 3 * (np.arange(len(episode["actions"])) % 4 == 3)).tolist()
        write_video(root / f"ep_{index}{suffix}", episode["cameras"]["cam0"], times=times)
        if index % 2:
            np.save(root / f"ep_{index}.npy", episode["actions"])
        else:
            write_parquet(root / f"ep_{index}.parquet", pa.table({"action": list(episode["actions"])}))
    return root


def minerl(root, episodes):
    """The video starts five frames early, and the last frame has no action."""
    for index, episode in enumerate(episodes):
        frames = episode["cameras"]["cam0"]
        write_video(root / f"run_{index}/recording.mp4", np.concatenate([0 * frames[:1].repeat(5, 0), frames]))
        key = "action$camera" if index else "action_camera"
        np.savez(root / f"run_{index}/rendered.npz", reward=np.ones(len(frames) - 1), **{key: episode["actions"][:-1]})
        write_json(root / f"run_{index}/metadata.json", {"true_video_frame_count": len(frames) + 5})
    return root


def replay_buffer(root, episodes, version=2, chunk=8, filmed=False):
    group = zarr.create_group(root / "replay_buffer.zarr", zarr_format=version, overwrite=True)
    arrays = {"action": np.concatenate([episode["actions"] for episode in episodes])}
    arrays |= {"reward": np.zeros(rows := len(arrays["action"])), "timestamp": 1.7e9 + np.arange(rows) * 2 / FPS}
    for name in episodes[0]["cameras"]:
        parts = [episode["cameras"][name] for episode in episodes]
        for index, frames in enumerate(parts) if filmed else ():  # at twice the rate of the rows
            write_video(
                root / f"videos/{index}/{name}.mp4", np.stack([frames, 0 * frames], 1).reshape(-1, *frames.shape[1:])
            )
        arrays |= {} if filmed else {name: np.concatenate(parts)}
    for name, values in arrays.items():
        shards = {"shards": (2 * chunk, *values.shape[1:])} if version == 3 else {}
        group.create_array(f"data/{name}", data=values, chunks=(chunk, *values.shape[1:]), **shards)
    group.create_array("meta/episode_ends", data=np.cumsum([len(episode["actions"]) for episode in episodes]))
    return root if filmed else root / "replay_buffer.zarr"


def _dreamer_rows(episode):
    is_first = np.arange(len(episode["actions"])) == 0
    return {"image": episode["cameras"]["cam0"], "action": episode["actions"], "is_first": is_first}


def dreamer(root, episodes):
    root.mkdir(exist_ok=True)
    for index, episode in enumerate(episodes):
        name = f"20240101T00000{index}-abc{index}-{len(episode['actions'])}.npz"
        np.savez_compressed(root / name, **_dreamer_rows(episode))
    return root


def dreamer_chunks(root, episodes, size=8):
    root.mkdir(exist_ok=True)
    parts = list(map(_dreamer_rows, episodes))
    rows = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    for index, start in enumerate(range(0, len(rows["action"]), size)):
        for length in (2, size):  # saved once before it was full
            own = {key: values[start : start + length] for key, values in rows.items()}
            name = f"20240101T000000F{index:06d}-id{index}-id{index + 1}-{len(own['action'])}.npz"
            np.savez_compressed(root / name, **own, **{"dyn/deter": own["action"]})
    return root


def drq(root, episodes):
    """The first action of `counting` is zero, as DrQ's filler is."""
    root.mkdir(exist_ok=True)
    for index, episode in enumerate(episodes):
        frames, ones = episode["cameras"]["cam0"].transpose(0, 3, 1, 2), np.ones((len(episode["actions"]), 1))
        name = f"20220101T00000{index}_{index}_{len(ones) - 1}.npz"
        np.savez(root / name, observation=frames, action=episode["actions"], reward=ones, discount=ones)
    return root


def flat_hdf5(root, episodes):
    root.mkdir(exist_ok=True)
    lengths = np.array([len(episode["actions"]) for episode in episodes])
    with h5py.File(root / "all.h5", "w") as file:
        file["ep_len"], file["ep_offset"] = lengths, lengths.cumsum() - lengths
        file["action"] = np.concatenate([episode["actions"] for episode in episodes])
        for name in episodes[0]["cameras"]:
            file[f"pixels_{name}"] = np.concatenate([episode["cameras"][name] for episode in episodes])
    return root


def episode_files(root, episodes):
    root.mkdir(exist_ok=True)
    for index, episode in enumerate(episodes):
        np.savez(root / f"ep_{index}.npz", frames=episode["cameras"]["cam0"], actions=episode["actions"])
    return root


def episode_pictures(root, episodes):
    for index, episode in enumerate(episodes):
        (root / f"ep_{index}").mkdir(parents=True)
        np.save(root / f"ep_{index}/actions.npy", episode["actions"])
        for row, frame in enumerate(episode["cameras"]["cam0"]):
            (root / f"ep_{index}/{row}.png").write_bytes(picture(frame, "PNG"))
    return root


def stacked(root, episodes):
    root.mkdir(exist_ok=True)
    np.save(root / "frames.npy", [episode["cameras"]["cam0"] for episode in episodes])
    np.save(root / "actions.npy", [episode["actions"] for episode in episodes])
    return root


def numbered_shards(root, episodes):
    root.mkdir(exist_ok=True)
    for index, episode in enumerate(episodes):
        np.save(root / f"frames_{index}.npy", episode["cameras"]["cam0"])
        np.save(root / f"actions_{index}.npy", episode["actions"])
    return root


def navdreams(root, episodes):
    """Two episodes share an archive."""
    root.mkdir(exist_ok=True)
    for index in range(0, len(episodes), 2):
        parts = episodes[index : index + 2]
        np.savez_compressed(
            root / f"{index:03d}_images_labels.npz",
            images=np.concatenate([part["cameras"]["cam0"] for part in parts]),
            actions=np.concatenate([part["actions"] for part in parts]),
            dones=np.concatenate([np.arange(len(part["actions"]))[::-1] == 0 for part in parts]),
        )
    return root


def varint(number):
    number %= 2**64
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def _field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def _framed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def rlds(root, episodes):
    root.mkdir(exist_ok=True)
    records = []
    for index, episode in enumerate(episodes):
        steps = {
            "action": _field(2, _field(1, episode["actions"].tobytes())),
            "count": _field(3, _field(1, b"".join(varint(int(value)) for value in episode["actions"][:, 1]))),
            "language_instruction": _field(1, _field(1, b"task %d" % index) * len(episode["actions"])),
        }
        for name, frames in episode["cameras"].items():
            steps[f"observation/{name}"] = _field(1, b"".join(_field(1, picture(frame)) for frame in frames))
        found = {f"steps/{key}": value for key, value in steps.items()}
        found["episode_metadata/success"] = _field(3, _field(1, varint(index % 2)))
        found["episode_metadata/file_path"] = _field(1, _field(1, b"raw/%d" % index))
        entries = (_field(1, _field(1, key.encode()) + _field(2, value)) for key, value in found.items())
        payload = _field(1, b"".join(entries))
        records.append(_framed(struct.pack("<Q", len(payload))) + _framed(payload))
    shards = list(filter(None, [records[:2], records[2:]]))
    for index, shard in enumerate(shards):
        (root / f"set-train.tfrecord-{index:05d}-of-{len(shards):05d}").write_bytes(b"".join(shard))
    splits = [{"name": "train", "shardLengths": [str(len(shard)) for shard in shards]}]
    write_json(root / "dataset_info.json", {"name": "set", "fileFormat": "tfrecord", "splits": splits})

    def group(**features):
        return {"featuresDict": {"features": features}}

    image = {"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}}
    step = group(
        action={"tensor": {"shape": {"dimensions": ["2"]}, "dtype": "float32"}},
        count={"tensor": {"shape": {}, "dtype": "int32"}},
        language_instruction={"text": {}},
        observation=group(**dict.fromkeys(episodes[0]["cameras"], image)),
    )
    metadata = group(success={"tensor": {"shape": {}, "dtype": "bool"}}, file_path={"text": {}})
    write_json(root / "features.json", group(steps={"sequence": {"feature": step}}, episode_metadata=metadata))
    return root


# Each name starts with the `source.format` that is detected.
WRITERS = {
    "lerobot v2.1, AV1": lerobot_v2,
    "lerobot v2.0, H.264": partial(lerobot_v2, codec="h264", version="v2.0"),
    "lerobot v2.1, pictures": partial(lerobot_v2, codec=None),
    "lerobot v3, H.264": lerobot_v3,
    "lerobot v3, open GOP": partial(lerobot_v3, codec="open_gop"),
    "lerobot v3, AV1": partial(lerobot_v3, codec="av1"),
    "lerobot v3, pictures": partial(lerobot_v3, codec=None),
    "robomimic": robomimic,
    "libero": libero,
    "aloha JPEG": aloha,
    "aloha pixels": partial(aloha, compress=False),
    "camera_folders DROID": droid,
    "camera_folders MineRL": minerl,
    "videos mp4": videos,
    "videos mkv": partial(videos, suffix=".mkv"),
    "zarr 2": replay_buffer,
    "zarr 3, sharded": partial(replay_buffer, version=3),
    "zarr beside videos": partial(replay_buffer, filmed=True),
    "dreamer": dreamer,
    "dreamer_chunks": dreamer_chunks,
    "drq": drq,
    "rlds": rlds,
    "flat_hdf5": flat_hdf5,
    "episodes in files": episode_files,
    "episodes in pictures": episode_pictures,
    "stacked": stacked,
    "numbered": numbered_shards,
    "navdreams": navdreams,
}
