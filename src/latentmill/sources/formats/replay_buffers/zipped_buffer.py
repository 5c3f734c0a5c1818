"""Zarr replay buffers in zip archives, as UMI writes them. They are read in place."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.file_groups import FileGroup, episodes_of
from latentmill.sources.filetypes.zip_archive import ZipArchive
from latentmill.sources.formats.replay_buffers.zarr_buffer import ReplayBuffer
from latentmill.sources.source import Evidence, Source, outnumbers_loose_files
from latentmill.sources.tree import Tree, stem


class ZippedBuffer(Source):
    looks_for = "a Zarr group with meta/episode_ends in a .zarr.zip"
    evidence = Evidence.CONTAINER
    doubts = (
        "UMI stores poses and no actions. Its trainer's are "
        "`source.actions: [robot0_eef_pos, robot0_eef_rot_axis_angle, robot0_gripper_width]`.",
    )

    @staticmethod
    def recognises(tree: Tree) -> bool:
        if tree.is_one_file and tree.ending(".zip") and not tree.ending(".zarr.zip"):
            with suppress(EpisodeError):
                return ReplayBuffer.recognises(ZipArchive(*tree.files.values()).tree())
        return outnumbers_loose_files(tree, ".zarr.zip")

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        files = tree.named(".zarr.zip") or tree.ending(".zip")
        return tree.groups(files, self._refs, lambda name: stem(name).removesuffix(".zarr"))

    def read(self, ref: EpisodeRef) -> Episode:
        buffer = self._kept_open(ref.files[0], partial(_BufferInZip, self.spec))
        names, notes = json.loads(ref.notes)
        return buffer.read(replace(ref, files=tuple(map(buffer.archive.member, names)), notes=notes))

    def _refs(self, info: FileInfo) -> Iterator[EpisodeRef]:
        buffer = _BufferInZip(self.spec, info)
        if not ReplayBuffer.recognises(members := buffer.archive.tree()):
            raise EpisodeError(f"{info.uri} holds no replay buffer: it has no meta/episode_ends. Check the file.")
        for ref in episodes_of(buffer.episodes(members)):
            # An episode may have thousands of chunks, so only the metadata of its arrays goes into the plan.
            heads = ref.files[: len(json.loads(ref.notes)["keys"])]
            notes = json.dumps([[file.uri.removeprefix(f"{info.uri}/") for file in heads], ref.notes])
            yield replace(ref, files=(info,), notes=notes, files_missing=False)
        self.warnings += buffer.warnings


class _BufferInZip(ReplayBuffer):
    def __init__(self, spec: SourceSpec, info: FileInfo) -> None:
        super().__init__(spec.model_copy(update={"path": info.uri}))
        self.archive = ZipArchive(info)

    def _files(self, metadata: FileInfo) -> ZipArchive:
        return self.archive
