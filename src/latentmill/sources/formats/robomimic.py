"""robomimic's HDF5 files, with a group `data/demo_N` for each episode, and LIBERO's variant of them."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import h5py

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.held_out import HeldOut
from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.columns import Defaults, Selection, is_image, last_part
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.formats.hdf5_layout import layout_of
from latentmill.sources.instructions import task_in
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

_SKIPPED = ("num_samples", "model_file")  # the episode's length, and the simulator's whole scene as XML


class Robomimic(Source):
    looks_for = "robomimic HDF5 files with `data/demo_N`"
    has_independent_files = True

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._open: Hdf5File | None = None

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return layout_of(tree) == "robomimic"

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        return tree.parts(tree.named(*suffixes.HDF5), _demos)

    def read(self, ref: EpisodeRef) -> Episode:
        if self._open is None or self._open.info != ref.files[0]:
            self._open = Hdf5File(ref.files[0])
        file, demo = self._open, f"data/{last_part(ref.id)}"
        file.drop_readers()
        arrays, skipped = file.contents(demo, depth=1)
        if any(key.startswith("next_obs/") for key in arrays):
            skipped["next_obs"] = "It repeats `obs` one step later. Name its arrays in `source.columns` to carry them."
        images = [key for key, array in arrays.items() if is_image(array.shape)]
        defaults = Defaults(
            cameras={last_part(key): key for key in images if key.startswith("obs/") and arrays[key].dtype == "u1"},
            actions={"actions": "actions"},
            rewards="rewards" if "rewards" in arrays else None,
            columns=[key for key in arrays if arrays[key].shape and key not in images and "next_obs/" not in key],
            pictures=[key for key in images if "next_obs/" not in key],
            skipped=skipped,
        )
        selection = Selection.of(self.spec, defaults, arrays, f"{file.info.uri}: `{demo}`", EpisodeError)
        cameras = {name: file.frames(f"{demo}/{key}") for name, key in selection.cameras.items()}
        metadata = {key: value for key, value in file.metadata(demo).items() if key not in _SKIPPED}
        task, split = _in_json(metadata.get("ep_meta"), "lang"), json.loads(ref.notes)["split"]  # as RoboCasa has it
        episode = selection.episode(cameras, lambda key: file.array(f"{demo}/{key}"), task, split, metadata)
        return replace(episode, task=episode.task or json.loads(ref.notes)["task"])

    def close(self) -> None:
        self._open = None


class Libero(Robomimic):
    looks_for = "LIBERO HDF5 files"
    alignment = "arriving"  # it stores the frame that each action returned
    doubts = (
        "LIBERO stores its frames upside down, and they are encoded so. Set `source.pixels.flip: vertical` to see "
        "them as LIBERO's videos do, or `both` as OpenVLA does.",
    )

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return layout_of(tree) == "libero"


def _demos(info: FileInfo) -> Iterator[EpisodeRef]:
    with explained(info), closing(Hdf5File(info)) as file:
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
