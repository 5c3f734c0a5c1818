"""Flat HDF5, as stable-worldmodel writes it: one array per column, with all episodes end to end."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import SourceError
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.columns import ChosenArrays, Defaults, first_of, is_image, last_part
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes.hdf5 import GroupContents, Hdf5File
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Source, known_layouts, open_hdf5
from latentmill.sources.formats.swm.collector import failing_overlaps, with_rewards_leaving
from latentmill.sources.instructions import instruction_keys
from latentmill.sources.limits import MAX_EPISODES
from latentmill.sources.source import Evidence
from latentmill.sources.tree import Tree

_INDEX = ("ep_offset", "ep_len")
_COLLECTED = ("id", "step_idx")  # stable-worldmodel adds these to whatever an environment returns


class FlatHdf5(Hdf5Source):
    looks_for = "HDF5 files with `ep_len` and `ep_offset`"
    layout = "flat"

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        # Also claim an unknown layout, so that the error says what it lacks. But beside videos it may be a side file.
        is_unknown = tree.ending(*suffixes.HDF5) and not any(known_layouts(tree))
        return Evidence.UNKNOWN_HDF5 if is_unknown and not tree.ending(*suffixes.VIDEOS) else super().evidence_in(tree)

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        groups = tree.groups(tree.named(*suffixes.HDF5), self._refs)
        return (group.then(partial(failing_overlaps, is_included=self._includes)) for group in groups)

    def read(self, ref: EpisodeRef) -> Episode:
        file, chosen, metadata, instructions = self._kept_open(ref.files[0], self._open)
        offset, length = ref.at
        rows = range(offset, offset + length)
        if not length:
            return Episode({name: file.frames(key, rows) for name, key in chosen.cameras.items()}, metadata=metadata)
        number = int(last_part(ref.id))
        own = metadata | {key: file.array(key, range(number, number + 1))[0] for key in instructions}
        episode = chosen.episode(partial(file.frames, rows=rows), partial(file.array, rows=rows), metadata=own)
        # Other programs write this layout too. stable-worldmodel leaves its own columns, or a first reward of NaN.
        rewards = episode.columns.get("rewards")
        starts_with_nan = rewards is not None and rewards.dtype.kind == "f" and np.isnan(rewards[0]).all()
        is_collected = starts_with_nan or all(key in file.root for key in _COLLECTED)
        return with_rewards_leaving(episode) if is_collected else episode

    def _open(self, info: FileInfo) -> tuple[Hdf5File, ChosenArrays, dict[str, Any], list[str]]:
        file = Hdf5File(info)
        instructions = [key for key in instruction_keys(file.root) if _is_for_each_episode(file.root, key)]
        return file, self._choose(file.contents(), info.uri), file.metadata(), instructions

    def _choose(self, contents: GroupContents, uri: str) -> ChosenArrays:
        arrays = contents.arrays
        images = [key for key, array in arrays.items() if is_image(array.shape)]
        pixels = [key for key in arrays if key == "pixels" or (key.startswith("pixels") and key in images)]
        cameras = list(self.spec.cameras.values()) if self.spec.cameras else pixels or ["pixels"]
        rows = arrays[cameras[0]].shape[:1] if cameras[0] in arrays else None
        others = [key for key in arrays if key not in (*_INDEX, *images) and arrays[key].shape]
        uneven = {key: "It does not have a row for each frame." for key in others if arrays[key].shape[:1] != rows}
        listed = [key for key in instruction_keys(uneven) if _is_for_each_episode(arrays, key)]
        defaults = Defaults(
            cameras={key: key for key in cameras},
            actions={"actions": "actions" if "actions" in arrays and "action" not in arrays else "action"},
            rewards=first_of(("reward", "rewards"), arrays),
            columns=[key for key in others if key not in uneven],
            pictures=images,
            skipped=contents.skipped | {key: why for key, why in uneven.items() if key not in listed},
        )
        return defaults.choose(self.spec, arrays, uri, SourceError)

    def _refs(self, info: FileInfo) -> list[EpisodeRef]:
        with open_hdf5(info) as file:
            return [EpisodeRef(str(n), (info,), span, span[1]) for n, span in enumerate(self._checked_spans(file))]

    def _checked_spans(self, file: Hdf5File) -> list[tuple[int, int]]:
        """Each episode's first row and length, checked against every array that will be read."""
        uri, contents = file.info.uri, file.contents()
        arrays = contents.arrays
        for key in _INDEX:
            if key not in arrays:
                raise SourceError(
                    f"{uri} has no `{key}`, so its episodes cannot be told apart. It has: {some(file.root, 20)}. "
                    "Add `ep_offset` and `ep_len`, with each episode's first row and length. HDF5 layouts that "
                    "docs/sources.md does not list are not supported."
                )
            if arrays[key].ndim != 1 or arrays[key].dtype.kind not in "iu" or len(arrays[key]) > MAX_EPISODES:
                raise SourceError(
                    f"{uri}: `{key}` is {arrays[key].dtype} {arrays[key].shape}. "
                    f"Store one integer for each episode, for at most {MAX_EPISODES:,} episodes."
                )
        offsets, lengths = (file.array(key).tolist() for key in _INDEX)
        if len(offsets) != len(lengths):
            raise SourceError(f"{uri} has {len(offsets)} offsets for {len(lengths)} lengths. Write the file again.")

        sizes = {key: len(arrays[key]) if arrays[key].ndim else 0 for key in self._choose(contents, uri).keys}
        shortest = min(sizes, key=sizes.__getitem__)
        for index, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
            if not 0 <= offset <= offset + length <= sizes[shortest]:
                raise SourceError(
                    f"{uri}: episode {index} has `ep_offset` {offset} and `ep_len` {length}, which lies outside the "
                    f"{sizes[shortest]} rows of `{shortest}`. Correct those two arrays, or write the file again."
                )
        return list(zip(offsets, lengths, strict=True))


def _is_for_each_episode(arrays: Mapping[str, Any], key: str) -> bool:
    return getattr(arrays.get(key), "shape", None) == arrays["ep_len"].shape
