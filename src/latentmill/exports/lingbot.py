"""The `lingbot` layout of LingBot-VA: a .pth file of scaled latents and text for each camera of each span."""

import json
import posixpath
from typing import Any

import numpy as np
import torch

from latentmill.cache.task_embeddings import TaskEmbeddings, text_of
from latentmill.core.scaling import Scaling
from latentmill.core.storage_spec import StorageSpec
from latentmill.exports.exporting import ExportedVersion, Target
from latentmill.filesystems import connect
from latentmill.store.records import EpisodeRecord

TIME_STRIDE = 4  # both are built into its loader
TEXT_ROWS = 512


def write(dataset: ExportedVersion, target: Target) -> None:
    text, first = text_of(dataset.cache), dataset.records[0]
    if text is None or text.max_length > TEXT_ROWS:
        raise dataset.refusal(f"needs text embeddings. Give the dataset `text`, with `max_length: {TEXT_ROWS}`")
    if (first.time_stride, first.first_step_frames, dataset.manifest.alignment.rows_per_frame) != (TIME_STRIDE, 1, 1):
        raise dataset.refusal(f"needs a video VAE with a time stride of {TIME_STRIDE}, such as Wan's")
    info = _source_info(dataset)
    cameras = {_feature(dataset, camera, info): f"mu.{camera}" for camera in dataset.cache.cameras}
    grids = {name: dataset.field(name).grid for name in cameras.values()}
    scalings = {name: Scaling.of(dataset.manifest.recipe, grid) for name, grid in grids.items()}

    def save(name: str, value: Any) -> None:
        if target.path(name) in target.partials:
            raise dataset.refusal(f"has one file for each span, and two episodes need {name}. Encode without `augment`")
        with target.open(name) as file:
            torch.save(value, file)

    for record in dataset.records:
        index, frame_ids = int(record.episode), _frame_ids(dataset, record)
        stride, steps = frame_ids[1] - frame_ids[0], (len(frame_ids) - 1) // TIME_STRIDE + 1
        start, end = _span(dataset, record, stride)
        shared = {
            "latent_num_frames": steps,
            "frame_ids": frame_ids,
            "text_emb": _padded(text, record.task),
            "text": record.task or "",
            "start_frame": start,
            "end_frame": end,
            "fps": round(info["fps"] / stride),
            "ori_fps": round(info["fps"]),
            "video_num_frames": len(frame_ids),
        }
        for feature, name in cameras.items():
            scaled = scalings[name].apply(dataset.read(record, name)[:steps])
            height, width = grids[name] or (1, 1)
            latent = {"latent": torch.from_numpy(scaled).flatten(0, 1).bfloat16()}
            sizes = {"latent_height": height, "latent_width": width} | _video_size(info["features"][feature])
            folder = f"latents/chunk-{index // info['chunks_size']:03d}/{feature}"
            save(f"{folder}/episode_{index:06d}_{start}_{end}.pth", latent | sizes | shared)
    save("empty_emb.pt", _padded(text, None))


def _source_info(dataset: ExportedVersion) -> dict[str, Any]:
    """The file names need the source's chunk size and its full camera keys."""
    if dataset.manifest.source_format != "lerobot" or not all(record.episode.isdecimal() for record in dataset.records):
        raise dataset.refusal("needs one LeRobot dataset as the source. Name the folder that holds `meta`")
    uri = posixpath.join(dataset.manifest.source, "meta/info.json")
    try:
        info = json.loads(connect(uri, StorageSpec.recorded_in(dataset.manifest.source_settings)).read(uri))
        return {key: info[key] for key in ("fps", "chunks_size", "features")}
    except (FileNotFoundError, ValueError, KeyError):
        raise dataset.refusal(f"needs `fps`, `chunks_size` and `features` from {uri}. Restore that file") from None


def _feature(dataset: ExportedVersion, camera: str, info: dict[str, Any]) -> str:
    key = dataset.manifest.selection.get("cameras", {}).get(camera, camera)
    pictures = [name for name, feature in info["features"].items() if feature["dtype"] in ("video", "image")]
    matches = [key] if key in pictures else [name for name in pictures if name.endswith((f".{key}", f"/{key}"))]
    if len(matches) != 1:
        raise dataset.refusal(f"needs the source's own cameras, and `{camera}` is not one. Encode without `tile`")
    return matches[0]


def _frame_ids(dataset: ExportedVersion, record: EpisodeRecord) -> list[int]:
    """The source rows of the first 1 + 4k frames. A last latent step that was padded is left out."""
    steps = dataset.read(record, "steps")[: (record.length - 1) // TIME_STRIDE + 1]
    if len(steps) < 2:
        raise dataset.refusal(
            f"needs {TIME_STRIDE + 1} frames in each span, and {record.id} has {record.length}. Exclude its episode, "
            "or lengthen the span"
        )
    stride = int(steps[1]) // TIME_STRIDE
    if not stride or np.any(np.diff(steps) != stride * TIME_STRIDE):
        raise dataset.refusal(
            f"needs evenly spaced frames, or its loader misaligns the actions, and those of {record.id} are not. "
            "Encode with `source.frame_stride` in place of `source.fps`"
        )
    return list(range(record.first_frame, record.first_frame + int(steps[-1]) + 1, stride))


def _span(dataset: ExportedVersion, record: EpisodeRecord, stride: int) -> tuple[int, int]:
    """The `start_frame` and `end_frame` by which the loader looks for this record's files."""
    first, last = record.first_frame, record.first_frame + int(dataset.read(record, "steps")[-1])
    listed = record.metadata.get("action_config")
    if listed is None and record.id == record.episode:
        return 0, max([last + 1, *(stored.rows for stored in record.slices.values() if stored.follows == "frames")])
    for span in listed or ():
        start, end = span.get("start_frame", 0), span.get("end_frame", 0)
        if start == first and last < end <= last + stride:
            return start, end
    raise dataset.refusal(
        f"needs the spans of `action_config`, and {record.id} is none of them. Encode with `segments: action_config`, "
        "and without `clip`"
    )


def _padded(text: TaskEmbeddings, task: str | None) -> torch.Tensor:
    values = torch.from_numpy(text.embedding(task)).float()
    return torch.nn.functional.pad(values, (0, 0, 0, TEXT_ROWS - len(values))).bfloat16()


def _video_size(feature: dict[str, Any]) -> dict[str, int | None]:
    sides = dict(zip(feature.get("names") or (), feature.get("shape") or (), strict=False))
    return {"video_height": sides.get("height"), "video_width": sides.get("width")}
