"""robomimic's HDF5 files, with a group `data/demo_N` for each episode, and LIBERO's variant of them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import h5py

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.held_out import HeldOut
from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, first_of, last_part
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Group, Hdf5Source, open_hdf5
from latentmill.sources.instructions import task_in
from latentmill.sources.tree import Tree

_SKIPPED = ("num_samples", "model_file")  # the episode's length, and the simulator's whole scene as XML
_REPEATED = "It repeats `obs` one step later. Name its arrays in `source.columns` to carry them."


class Robomimic(Hdf5Source):
    looks_for = "robomimic HDF5 files with `data/demo_N`"
    layout = "robomimic"

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        return tree.groups(tree.named(*suffixes.HDF5), _demos)

    def read(self, ref: EpisodeRef) -> Episode:
        file, notes = self._kept_open(ref.files[0], Hdf5File), json.loads(ref.notes)
        demo = Hdf5Group(file, f"data/{last_part(ref.id)}", depth=1)
        if any(key.startswith("next_obs/") for key in demo.arrays):
            demo.skipped["next_obs"] = _REPEATED
        repeated = [key for key in demo.arrays if "next_obs/" in key]
        demo.pictures = [key for key in demo.pictures if key not in repeated]
        cameras = {last_part(k): k for k in demo.pictures if k.startswith("obs/") and demo.arrays[k].dtype == "u1"}
        defaults = Defaults(cameras, {"actions": "actions"}, first_of(["rewards"], demo.arrays))
        metadata = {key: value for key, value in demo.metadata().items() if key not in _SKIPPED}
        task = _in_json(metadata.get("ep_meta"), "lang")  # where RoboCasa stores it
        chosen = demo.choose(self.spec, defaults, left_out=repeated)
        episode = chosen.episode(demo.frames, demo.column, task, notes["split"], metadata)
        return replace(episode, task=episode.task or notes["task"])


class Libero(Robomimic):
    looks_for = "LIBERO HDF5 files"
    layout = "libero"
    alignment = "arriving"  # it stores the frame that each action returned
    doubts = (
        "LIBERO stores its frames upside down, and they are encoded so. Set `source.pixels.flip: vertical` to see "
        "them as LIBERO's videos do, or `both` as OpenVLA does.",
    )


def _demos(info: FileInfo) -> Iterator[EpisodeRef]:
    with open_hdf5(info) as file:
        if not isinstance(data := file.root.get("data"), h5py.Group):
            raise EpisodeError(f"{info.uri} has no group `data`, so it is not a robomimic file. Move it elsewhere.")
        shared = {**file.root.attrs, **data.attrs}
        task = _in_json(shared.get("problem_info"), "language_instruction") or task_in((), file.array, shared)
        splits = _splits(file)
        for index, name in enumerate(sorted(data, key=natural_key)):
            actions = data.get(f"{name}/actions")
            notes = json.dumps({"task": task, "split": splits.get(name)})
            yield EpisodeRef(name, (info,), (index,), len(actions) if actions is not None else None, notes=notes)


def _in_json(attribute: Any, key: str) -> str | None:
    """A text in an attribute that holds a JSON object. LIBERO may store it in pieces."""
    with suppress(TypeError, ValueError, KeyError):
        return "".join(json.loads(attribute)[key]) or None
    return None


def _splits(file: Hdf5File) -> dict[str, str]:
    """The split of each demo. Of several masks, the one that holds it out most wins, and then `train` or `valid`."""
    masks = file.contents("mask").arrays if "mask" in file.root else {}
    order = sorted(masks, key=lambda name: (HeldOut.of(name), name in ("train", "valid")))
    return {demo: name for name in order for demo in file.array(f"mask/{name}").astype(str).tolist()}
