"""The layouts of the five encoding scripts that `docs/migrating.md` describes."""

import json
import posixpath
from itertools import groupby
from typing import Any

import numpy as np

from latentmill.exports.exporting import ExportedVersion, Target
from latentmill.store.records import EpisodeRecord

# Parts of the file names of the `navdreams` layout.
_NAMES = {"e2e": "E2E", "vae": "N3D", "sequence": "sequenceN3D"}
_ENDING = "images_labels"


def write_lewm(dataset: ExportedVersion, target: Target) -> None:
    """All episodes end to end, with an action for every frame."""
    latents, actions = dataset.field("latents"), dataset.field("actions")
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    dataset.require_float16()
    if not actions.has_statistics or len(actions.shape) > 1:
        raise dataset.refusal("needs each action to be a vector of numbers. Choose them with `source.actions`")
    statistics = dataset.cache.stats["actions"]
    mean, std = statistics["mean"].reshape(-1), statistics["std"].reshape(-1)

    def leaving_actions(record: EpisodeRecord) -> np.ndarray:
        """Return the action taken at each frame. If the last frame has none, the layout uses the mean action."""
        known = dataset.read_leaving(record, "actions").reshape(-1, len(mean))
        return np.concatenate([known, np.tile(mean, (record.length - len(known), 1))])

    lengths = np.array([record.length for record in dataset.records])
    frames = int(lengths.sum())
    episodes = (dataset.read(record, "latents") for record in dataset.records)
    target.write_npy("latents.npy", (frames, *latents.shape), np.float16, episodes)
    target.write_npy("actions.npy", (frames, len(mean)), np.float32, map(leaving_actions, dataset.records))
    target.write_npy("ep_len.npy", lengths.shape, np.int64, [lengths])
    target.write_npy("ep_offset.npy", lengths.shape, np.int64, [lengths.cumsum() - lengths])
    summary = {
        "action_mean": mean.tolist(),
        "action_std": std.tolist(),
        "latent_dim": (latents.shape or (1,))[-1],
        "n_frames": frames,
        "n_episodes": len(lengths),
    }
    target.write_text("stats.json", json.dumps(summary, indent=2))


def write_cosmos(dataset: ExportedVersion, target: Target) -> None:
    """A folder of .pt files for each episode, numbered by position."""
    import torch  # the other layouts need not wait for it

    latents = dataset.field("latents")
    dataset.require_no_gap()
    dataset.require_float16()
    alignment, stride = dataset.manifest.alignment, dataset.records[0].time_stride
    if (alignment.frame_stride, alignment.rows_per_frame) != (1, 1) or dataset.manifest.recipe.skips_or_repeats_frames:
        raise dataset.refusal("needs one action for each encoded frame. Choose another layout")

    def save(name: str, value: Any) -> None:
        with target.open(name) as file:
            torch.save(value, file)

    def column(record: EpisodeRecord, name: str) -> Any:
        values = dataset.read_leaving(record, name)
        return values.tolist() if values.dtype.kind in "US" else torch.from_numpy(values.copy())

    for index, record in enumerate(dataset.records):
        folder = f"episode_{index:05d}"
        values = dataset.read(record, "latents")
        # Missing actions get no file. The original script writes zeros, which would look like real actions.
        actions = {
            name: column(record, name) for name, stored in record.slices.items() if stored.field.role == "actions"
        }
        if actions:
            keyed = {name.removeprefix("actions."): value for name, value in actions.items()}
            save(f"{folder}/actions.pt", actions.get("actions", keyed))
        if "rewards" in record.slices:
            save(f"{folder}/rewards.pt", column(record, "rewards"))
        save(f"{folder}/info.pt", {"num_frames": record.length, "num_latent_steps": len(values)})
        # Written last, because readers take this file to mean that the episode is complete.
        save(f"{folder}/latents.pt", torch.from_numpy(values.astype(np.float16)))
    metadata: dict[str, Any] = {
        "num_episodes": len(dataset.records),
        "total_frames": dataset.manifest.frames,
        "total_latent_steps": sum(record.slices["steps"].rows for record in dataset.records),
        "pool_tokens": dataset.manifest.recipe.options.get("pool_tokens"),
        "latent_dim": (latents.shape or (1,))[-1],
        "temporal_formula": f"T_lat = 1 + ceil((T - 1) / {stride})",
        "failed_episodes": [],
        "source_path": dataset.manifest.source,
    }
    save("metadata.pt", metadata)


def write_navdreams(dataset: ExportedVersion, target: Target) -> None:
    """One .npz archive for each input archive, with encodings in place of its images."""
    recipe = dataset.manifest.recipe
    dataset.field("latents")
    if recipe.encoder != "navdreams" or recipe.clip:
        raise dataset.refusal("is for whole episodes from the `navdreams` encoder. Choose another layout")
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    columns = [name for name, field in dataset.cache.fields.items() if field.role not in ("latent", "steps")]
    columns = [name for name in columns if not dataset.cache.fields[name].made_by]
    # The original script concatenates the encodings with the robot's state, which gives them the state's dtype.
    dtype = np.result_type(np.float32, dataset.field("robotstates").dtype)
    only_file = posixpath.splitext(posixpath.basename(dataset.manifest.source))[0]

    for archive, group in groupby(dataset.records, lambda record: posixpath.dirname(record.id) or only_file):
        records = list(group)
        if not archive.lower().endswith(_ENDING):
            raise dataset.refusal(f"names its files after inputs that end in {_ENDING}.npz. Choose another layout")
        dataset.require_numbered(records)
        arrays = {"encodings": np.concatenate([dataset.read(record, "latents") for record in records], dtype=dtype)}
        for name in columns:
            if any(name not in record.slices or record.slices[name].rows != record.length for record in records):
                raise dataset.refusal(f"needs `{name}` for every frame of {archive}. Choose another layout")
            arrays[name] = np.concatenate([dataset.read(record, name) for record in records])
        name = f"{archive[: -len(_ENDING)]}{_NAMES[recipe.options['output']]}encodings_labels.npz"
        with target.open(name) as file:
            np.savez_compressed(file, modelpath=np.array(dataset.manifest.weights), **arrays)  # type: ignore[arg-type]


def write_gaussian(dataset: ExportedVersion, target: Target) -> None:
    """`mu.npy` and `logvar.npy`, each of shape [episodes, frames, z_dim]."""
    row_shape = dataset.field("mu").shape
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    if all(record.id.isdecimal() for record in dataset.records):
        dataset.require_numbered(dataset.records)
    if len(lengths := {record.length for record in dataset.records}) > 1:
        raise dataset.refusal(
            f"needs episodes of one length, not {min(lengths)} to {max(lengths)}. Choose another layout"
        )
    shape = (len(dataset.records), *lengths, *row_shape)
    for name in ("mu", "logvar"):
        target.write_npy(f"{name}.npy", shape, np.float32, (dataset.read(record, name) for record in dataset.records))
    note = f"Exported by latentmill from {dataset.cache.uri}."
    meta = {"ckpt": dataset.manifest.weights, "z_dim": shape[-1], "shape": shape, "note": note}
    target.write_text("latent_meta.json", json.dumps(meta, indent=2))


def write_tokens(dataset: ExportedVersion, target: Target) -> None:
    """One stream of tokens, and the action that leads into each frame."""
    tokens, actions = dataset.field("tokens"), dataset.field("actions")
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    if dataset.manifest.alignment.direction != "arriving" or not actions.has_statistics:
        raise dataset.refusal("needs numeric actions that lead into each frame (`alignment: arriving`)")
    if short := [record.id for record in dataset.records if record.slices["actions"].rows != record.length]:
        raise dataset.refusal(f"needs an action for every frame, and episode {short[0]} has none for its first")
    frames = dataset.manifest.frames
    for name, field, dtype in (("tokens", tokens, np.int64), ("actions", actions, actions.dtype)):
        episodes = (dataset.read(record, name) for record in dataset.records)
        target.write_npy(f"{name}.npy", (frames, *field.shape), dtype, episodes)
