"""RLDS datasets as TFDS stores them: one record for each episode, with its steps flattened."""

import math
import posixpath
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, BinaryIO

import numpy as np

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file, storage_of
from latentmill.sources.columns import Defaults, is_image, last_part, usual_actions
from latentmill.sources.damage import damaged, explained, unsupported
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes import arrays, images, tfrecord
from latentmill.sources.filetypes.tables import read_json
from latentmill.sources.filetypes.tfrecord import ByteRange, Feature
from latentmill.sources.instructions import task_in
from latentmill.sources.limits import check_size
from latentmill.sources.read_errors import failing_the_source
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

_INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_RECORDS = 1_000_000  # in one shard
_NO_FIXED_SHAPE = "It is a nested sequence or has no fixed shape, which is not supported."


@dataclass(frozen=True)
class _Leaf:
    """One step's value, as features.json describes it."""

    kind: str  # tensor, image, text, classLabel, or `unsupported`
    shape: tuple[int, ...]
    dtype: str
    encoding: str

    @property
    def is_picture(self) -> bool:
        return self.kind == "image" or is_image((1, *self.shape))


class Rlds(Source):
    looks_for = "RLDS shards (.tfrecord) with dataset_info.json and features.json"
    lists_concurrently = True

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(".tfrecord" in name for name in tree.files)

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        folders = sorted({posixpath.dirname(name) for name in tree.files if ".tfrecord" in name})
        for folder in folders:
            info, described = (tree.files.get(posixpath.join(folder, name)) for name in (_INFO, "features.json"))
            if not (info and described):
                where = self._uri_of(folder)
                raise SourceError(f"{where}: RLDS shards need {_INFO} and features.json. Put them beside the shards.")
            self.known_files.update(name for name in tree.ending(".json", ".txt") if posixpath.dirname(name) == folder)
            for shard in self._shards(tree, folder, info):
                files = tuple(filter(None, [tree.files.get(shard[0]), described]))
                yield FileGroup(files, partial(_records, tree, described, shard), repr(shard))

    def read(self, ref: EpisodeRef) -> Episode:
        shard, leaves = ref.files[0], _step_leaves(ref.files[1])
        with explained(shard), open_file(shard) as file:
            found = tfrecord.features(file, ByteRange(*ref.at))
            skipped = {key: _NO_FIXED_SHAPE for key, leaf in leaves.items() if leaf.kind == "unsupported"}
            steps = {key: found[f"steps/{key}"] for key in leaves if f"steps/{key}" in found and key not in skipped}
            seen = [key for key in steps if leaves[key].is_picture and leaves[key].shape[-1:] == (3,)]
            defaults = Defaults(
                cameras={last_part(key): key for key in sorted(seen) if leaves[key].dtype == "uint8"},
                actions=usual_actions(sorted(steps)),
                rewards="reward" if "reward" in steps else None,
                columns=sorted(key for key in steps if not leaves[key].is_picture),
                pictures=[key for key in steps if leaves[key].is_picture],
                skipped=skipped,
            )
            chosen = defaults.choose(self.spec, steps, shard.uri)

            def values(key: str) -> np.ndarray:
                return _values(file, steps[key], leaves[key], shard, key)

            def frames(key: str) -> Camera:
                if leaves[key].kind != "image":
                    return arrays.frames_of(values(key), shard.uri)
                return images.EncodedPictures(len(steps[key].values), partial(_pictures, shard, steps[key].values))

            task = task_in((key for key in steps if key.endswith("language_instruction")), values, {})
            return chosen.episode(frames, values, task, ref.notes, _metadata(file, found, *ref.files))

    def _shards(self, tree: Tree, folder: str, info: FileInfo) -> Iterator[tuple[str, str, int]]:
        """Each shard's path, its split, and the number of episodes that dataset_info.json gives for it."""
        with failing_the_source(), explained(info):
            described = read_json(info)
            for split in described["splits"]:
                lengths, words = split["shardLengths"], {"DATASET": described["name"], "SPLIT": split["name"]}
                if (most := max(map(int, lengths), default=0)) > _MAX_RECORDS:
                    raise EpisodeError(f"{info.uri} claims {most:,} episodes in one shard. Check `shardLengths`.")
                name = partial(split.get("filepathTemplate", _TEMPLATE).format, FILEFORMAT="tfrecord", **words)
                numbers = (f"{n:05d}" for n in range(len(lengths)))
                names = (name(SHARD_X_OF_Y=f"{n}-of-{len(lengths):05d}", SHARD_INDEX=n) for n in numbers)
                paths = [posixpath.join(folder, own) for own in names]
                if any(path in tree.files for path in paths):
                    yield from ((path, split["name"], int(n)) for path, n in zip(paths, lengths, strict=True))
                else:  # people often download only the split that they train on
                    self.warnings.append(f"{info.uri} lists the split `{split['name']}`, which has no shard here.")


def _records(tree: Tree, described: FileInfo, shard: tuple[str, str, int]) -> list[EpisodeRef]:
    """List a shard's records by reading their headers. Each expected record that is absent is a failed episode."""
    path, split, listed = shard
    refs: list[EpisodeRef] = []
    info, position = tree.files.get(path), 0
    problem = f"{posixpath.join(posixpath.dirname(described.uri), last_part(path))} is missing. Download it."
    while info and position < info.size:
        try:
            size = tfrecord.payload_size(storage_of(info.uri).read(info.uri, position, tfrecord.HEADER_BYTES))
        except ValueError:
            break
        start = position + tfrecord.HEADER_BYTES
        if start + size + tfrecord.FOOTER_BYTES > info.size:
            break
        refs.append(EpisodeRef(f"{path}/{len(refs)}", (info, described), (start, size), notes=split))
        position = start + size + tfrecord.FOOTER_BYTES
    expected = max(listed, len(refs) + bool(info and position < info.size))
    if info and len(refs) < expected:
        problem = str(damaged(info, f"it holds {len(refs)} whole records of {expected}"))
    absent = partial(EpisodeRef, files=(info or described,), problem=problem, files_missing=info is None)
    return refs + [absent(f"{path}/{number}") for number in range(len(refs), expected)]


@lru_cache(8)
def _step_leaves(described: FileInfo) -> dict[str, _Leaf]:
    with explained(described):
        steps = read_json(described).get("featuresDict", {}).get("features", {}).get("steps")
        if steps is None:
            raise unsupported(described.uri, "it describes no `steps`, so this dataset is not RLDS")
        return dict(_leaves((steps.get("sequence") or steps["dataset"])["feature"], ""))


@lru_cache(8)
def _episode_leaves(described: FileInfo) -> dict[str, _Leaf]:
    """The features beside `steps` that can be metadata."""
    with explained(described):
        leaves = _leaves(read_json(described), "")
        return {key: leaf for key, leaf in leaves if leaf.kind != "unsupported" and not leaf.is_picture}


def _metadata(file: BinaryIO, found: dict[str, Feature], shard: FileInfo, described: FileInfo) -> dict[str, Any]:
    leaves = {key: leaf for key, leaf in _episode_leaves(described).items() if key in found and found[key].values}
    return {
        key.removeprefix("episode_metadata/").replace("/", "."): _values(file, found[key], leaf, shard, key)[0]
        for key, leaf in leaves.items()
    }


def _leaves(node: dict[str, Any], name: str) -> Iterator[tuple[str, _Leaf]]:
    if not node.keys() & {"featuresDict", "tensor", "image", "text", "classLabel"}:
        yield name, _Leaf("unsupported", (), "", "")
    for key, child in node.get("featuresDict", {}).get("features", {}).items():
        yield from _leaves(child, posixpath.join(name, key))
    for kind in node.keys() & {"tensor", "image", "text", "classLabel"}:
        shape = tuple(int(side) for side in node[kind].get("shape", {}).get("dimensions", ()))
        dtype = node[kind].get("dtype", "string" if kind == "text" else "int64")
        is_fixed = kind == "image" or min(shape, default=0) >= 0
        yield name, _Leaf(kind if is_fixed else "unsupported", shape, dtype, node[kind].get("encoding", "none"))


def _values(file: BinaryIO, feature: Feature, leaf: _Leaf, shard: FileInfo, key: str) -> np.ndarray:
    if feature.kind != tfrecord.BYTES:
        return tfrecord.numbers(file, feature).astype(leaf.dtype).reshape(-1, *leaf.shape)
    parts = [span.read(file) for span in feature.values]
    if leaf.dtype == "string":
        return np.array([part.decode(errors="backslashreplace") for part in parts], str).reshape(-1, *leaf.shape)
    if leaf.encoding == "zlib":
        step_bytes = math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize
        check_size(step_bytes * len(parts), f"{shard.uri}: `{key}`", shard.size)
        parts = [zlib.decompressobj().decompress(part, step_bytes + 1) for part in parts]
    return np.frombuffer(b"".join(parts), leaf.dtype).reshape(len(parts), *leaf.shape)


def _pictures(shard: FileInfo, spans: list[ByteRange]) -> Iterator[tuple[FileInfo, bytes]]:
    with open_file(shard) as file:
        yield from ((shard, span.read(file)) for span in spans)
