"""Episodes of `formats.counting` in the layouts of simulators and labs. Lance and Minari write their own files."""

import json
import shutil
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pytest

from support import formats
from support.formats import picture, write_json, write_video

DROID_ROLES = ("wrist", "ext1", "ext2")


def rewards_of(episode):
    """One for each transition."""
    return episode["actions"][:-1, 0] + 0.5


def collected(episode):
    """The columns as stable-worldmodel's collector leaves them."""
    actions = np.concatenate([episode["actions"][:-1], np.full((1, 2), np.nan, np.float32)])
    return {"action": actions, "reward": np.insert(rewards_of(episode), 0, np.nan)}


def swm_hdf5(root, episodes):
    with h5py.File(formats.flat_hdf5(root, episodes) / "all.h5", "a") as file:
        del file["action"]
        for key in ("action", "reward"):
            file[key] = np.concatenate([collected(episode)[key] for episode in episodes])
    return root


def swm_folder(root, episodes, filmed=False):
    for index, episode in enumerate(episodes):
        for name, frames in episode["cameras"].items():
            (root / name).mkdir(parents=True, exist_ok=True)
            if filmed:
                write_video(root / f"{name}/ep_{index}.mp4", frames)
            for step, frame in enumerate(() if filmed else frames):
                (root / f"{name}/ep_{index}_step_{step}.jpeg").write_bytes(picture(frame))
    lengths = np.array([len(episode["actions"]) for episode in episodes])
    columns = {key: np.concatenate([collected(episode)[key] for episode in episodes]) for key in ("action", "reward")}
    columns["task"] = np.repeat([f"task {index}" for index in range(len(episodes))], lengths)
    for key, values in (columns | {"ep_len": lengths, "ep_offset": lengths.cumsum() - lengths}).items():
        np.savez(root / f"{key}.npz", values)
    return root


def lists(values):
    return pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), values[0].size)


def append(path, table, **options):
    import lance

    mode = "append" if path.exists() else "create"
    return lance.write_dataset(table, path, mode=mode, data_storage_version="2.2", **options)


def append_videos(path, keys, videos):
    import lance

    table, blobs = pa.Table.from_pylist(keys), lance.blob_array(videos)
    append(path, table.append_column(lance.blob_field("video_bytes"), blobs))


def video_bytes(root, frames):
    data = write_video(root / "scratch.mp4", frames).read_bytes()
    (root / "scratch.mp4").unlink()
    return data


def swm_lance(root, episodes, filmed=False, first=0, **options):
    """Appends to the tables if they exist. Odd episodes are successes."""
    rows, keys, videos = [], [], []
    for index, episode in enumerate(episodes, first):
        steps = np.arange(len(episode["actions"]), dtype=np.int32)
        columns = {"episode_idx": np.full_like(steps, index), "step_idx": steps}
        for name, frames in episode["cameras"].items():
            if filmed:
                keys.append({"episode_idx": index, "video_key": name})
                videos.append(video_bytes(root, frames))
            else:
                columns[name] = list(map(picture, frames))
        rows.append(pa.table(columns | {key: lists(values) for key, values in collected(episode).items()}))
    append(root / "push.lance", pa.concat_tables(rows), **options)
    numbers = range(first, first + len(episodes))
    described = [{"episode_idx": n, "task": f"task {n}", "success": n % 2 == 1} for n in numbers]
    append(root / "push_episodes.lance", pa.Table.from_pylist(described))
    if filmed:
        append_videos(root / "push_videos.lance", keys, videos)
    return root


def lerobot_lance(root, episodes, filmed=False):
    """A v3.0 dataset whose `meta` stays as it is, with a fragment for each episode."""
    dotted = [own | {"cameras": {f"images.{key}": v for key, v in own["cameras"].items()}} for own in episodes]
    formats.lerobot_v3(root, dotted)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= {"next.done": {"dtype": "bool", "shape": [1]}, "pose": {"dtype": "float32", "shape": [2, 1]}}
    write_json(root / "meta/info.json", info)
    for index, episode in enumerate(episodes):
        steps = np.arange(len(episode["actions"]))
        columns = {"episode_index": np.full_like(steps, index), "timestamp": (steps / formats.FPS).astype(np.float32)}
        columns |= {"action": lists(episode["actions"]), "pose": lists(episode["actions"]), "next_done": lists(steps)}
        for name, frames in () if filmed else episode["cameras"].items():
            columns[f"images_{name}"] = list(map(picture, frames))
        append(root / "pick.lance", pa.table(columns))
    for name in dotted[0]["cameras"] if filmed else ():
        video = (root / f"videos/{name}/chunk-000/file-000.mp4").read_bytes()
        append_videos(root / "pick_videos.lance", [{"video_key": name, "chunk_index": 0, "file_index": 0}], [video])
    shutil.rmtree(root / "data")
    shutil.rmtree(root / "videos")
    return root


def maniskill(root, episodes, name="trajectory"):
    """The JSON file lists the episodes backwards, and a preview lies beside it."""
    write_video(root / "0.mp4", formats.numbered([7, 7], (16, 16)))
    with h5py.File(root / f"{name}.h5", "w") as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"traj_{index}")
            group["actions"], group["rewards"] = episode["actions"][:-1], rewards_of(episode)
            group["obs/agent/qpos"] = episode["actions"]
            for camera, frames in episode["cameras"].items():
                group.create_dataset(f"obs/sensor_data/{camera}/rgb", data=frames, compression="gzip")
    listed = [
        {"episode_id": index, "elapsed_steps": len(episode["actions"]) - 1, "success": index % 2 == 1}
        for index, episode in enumerate(episodes)
    ]
    write_json(root / f"{name}.json", {"env_info": {"env_id": "Push-v1"}, "episodes": listed[::-1]})
    return root


def droid(root, episodes, spare_frame=True):
    """Each robot has its own serials. Episode 0 has a surplus row, and in episode 1 only the wrist has its frame."""
    for index, episode in enumerate(episodes):
        folder = root / f"LAB/{index}"
        serials = [str(900 + 10 * index + (c or 9)) for c in range(len(episode["cameras"]))]
        actions = np.pad(episode["actions"], [(0, int(index < 2)), (0, 0)])
        for serial, frames in zip(serials, episode["cameras"].values(), strict=True):
            spare = int(spare_frame and index == 1 and serial == serials[0])
            write_video(folder / f"recordings/MP4/{serial}.mp4", np.concatenate([frames, frames[:spare]]))
            (folder / f"recordings/MP4/{serial}-stereo.mp4").write_bytes(b"never opened")
        with h5py.File(folder / "trajectory.h5", "w") as file:
            file.attrs.update(current_task=f"task {index}", success=index % 2 == 1)
            file["action/joint_position"], file["action/robot_state/joint_positions"] = actions, actions + 1
            for serial in serials:
                file[f"observation/camera_type/{serial}"] = np.full(len(actions), serial != serials[0], int)
                file[f"observation/timestamp/cameras/{serial}_frame_received"] = 10**12 + 50 * np.arange(len(actions))
        if index != 2:  # its cameras are found by their types
            roles = {f"{role}_cam_serial": serial for role, serial in zip(DROID_ROLES, serials, strict=False)}
            write_json(folder / "metadata_LAB+1.json", roles | {"lab": "LAB"})
    return root


def _swapped_jpegs(frames):
    return np.array([picture(np.ascontiguousarray(frame[..., ::-1])) for frame in frames])


def robotwin(root, episodes):
    for index, episode in enumerate(episodes):
        write_json(root / f"instructions/episode{index}.json", {"seen": [f"task {index}", "other"], "unseen": ["new"]})
        write_video(root / f"video/episode{index}.mp4", episode["cameras"]["cam0"][:, :16, :16].copy())
        (root / "data").mkdir(exist_ok=True)
        with h5py.File(root / f"data/episode{index}.hdf5", "w") as file:
            file["joint_action/vector"] = np.roll(episode["actions"], 1, axis=0)
            file["pointcloud"] = np.zeros((len(episode["actions"]), 0))
            for name, frames in episode["cameras"].items():
                file[f"observation/{name}/rgb"] = _swapped_jpegs(frames)
    return root


def xpolicylab(root, episodes):
    root.mkdir(exist_ok=True)
    for index, episode in enumerate(episodes):
        with h5py.File(root / f"episode{index}.hdf5", "w") as file:
            file["data_format_version"], file["additional_info/frequency"] = "v1.0", 15
            file["instructions"], file["action/joints"] = json.dumps([f"task {index}", "other"]), episode["actions"]
            for name, frames in episode["cameras"].items():
                file[f"vision/{name}/colors"] = _swapped_jpegs(frames)
    return root


def minari(root, episodes, data_format="hdf5", jpeg=True):
    """Appends to the dataset if it exists."""
    pytest.importorskip("minari", "0.5.4")  # which needs NumPy 2. Earlier ones cannot choose whether to write JPEG
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    seen = {name: spaces.Box(0, 255, frames.shape[1:], np.uint8) for name, frames in episodes[0]["cameras"].items()}
    seen |= {"mission": spaces.Text(9), "pair": spaces.Tuple([spaces.Box(-1e9, 1e9, (2, 1)), spaces.Discrete(2)])}
    if (data := root / "data").exists():
        storage = MinariStorage.read(data)
    else:
        root.mkdir(exist_ok=True)
        actions = spaces.Box(-1e9, 1e9, (2,))
        storage = MinariStorage.new(data, spaces.Dict(seen), actions, data_format=data_format, jpeg_encoding=jpeg)
    for index, episode in enumerate(episodes, storage.total_episodes):
        rows = len(episode["actions"])
        others = {"mission": [f"task {index}"] * rows, "pair": (episode["actions"][..., None], np.ones(rows, int))}
        ends = np.arange(1, rows) == rows - 1
        steps = episode["cameras"] | others, episode["actions"][:-1], rewards_of(episode), ends, ends
        storage.update_episodes([EpisodeBuffer(index, index % 2, None, *steps)])
    return root


# Each name starts with the `source.format` that is detected.
WRITERS = {
    "swm_lance JPEG": swm_lance,
    "swm_lance videos": partial(swm_lance, filmed=True),
    "lerobot_lance JPEG": lerobot_lance,
    "lerobot_lance videos": partial(lerobot_lance, filmed=True),
    "swm_folder JPEG": swm_folder,
    "swm_folder videos": partial(swm_folder, filmed=True),
    "flat_hdf5 collected": swm_hdf5,
    "maniskill": maniskill,
    "droid": droid,
    "robotwin": robotwin,
    "xpolicylab": xpolicylab,
    "minari HDF5": minari,
    "minari HDF5, raw": partial(minari, jpeg=False),
    "minari Arrow": partial(minari, data_format="arrow"),
    "minari Arrow, raw": partial(minari, data_format="arrow", jpeg=False),
    "minari Parquet": partial(minari, data_format="parquet"),
    "minari Parquet, raw": partial(minari, data_format="parquet", jpeg=False),
}
