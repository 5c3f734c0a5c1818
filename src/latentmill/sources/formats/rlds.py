"""RLDS datasets as TFDS stores them: one record for each episode, with its steps flattened."""

import posixpath
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, BinaryIO

import numpy as np

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import Defaults, Selection, is_image, last_part, usual_actions
from latentmill.sources.damage import damaged, explained
from latentmill.sources.limits import MAX_ARRAY_BYTES
from latentmill.sources.readers import arrays, images, tfrecord
from latentmill.sources.readers.tables import read_json
from latentmill.sources.readers.tfrecord import Feature, Span
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree
from latentmill.storage import storage_of
from latentmill.storage.base import CONCURRENT_REQUESTS

_INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclass(frozen=True)
class _Leaf:
    """One step's value, as features.json describes it."""

    kind: str  # tensor, image or text
    shape: tuple[int, ...]
    dtype: str
    encoding: str

    @property
    def is_picture(self) -> bool:
        return self.kind == "image" or is_image((1, *self.shape))


class Rlds(Source):
    looks_for = "RLDS shards (.tfrecord) with dataset_info.json and features.json"
    reads_in_parallel = True

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(".tfrecord" in name for name in tree.files)

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        folders = sorted({posixpath.dirname(name) for name in tree.files if ".tfrecord" in name})
        for folder in folders:
            info, described = (tree.files.get(posixpath.join(folder, name)) for name in (_INFO, "features.json"))
            if not (info and described):
                where = posixpath.join(self.spec.path, folder).rstrip("/")
                raise SourceError(f"{where}: RLDS shards need {_INFO} and features.json. Name the folder with all.")
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                for refs in pool.map(partial(_records, tree, described), self._shards(tree, folder, info)):
                    yield from refs

    def read(self, ref: EpisodeRef) -> Episode:
        shard, leaves = ref.files[0], _step_leaves(ref.files[1])
        with explained(shard), storage_of(shard.uri).open(shard.uri) as file:
            found = tfrecord.features(file, Span(*ref.at))
            steps = {key: found[f"steps/{key}"] for key in leaves if f"steps/{key}" in found}
            seen = [key for key in steps if leaves[key].is_picture and leaves[key].shape[-1:] == (3,)]
            defaults = Defaults(
                cameras={last_part(key): key for key in sorted(seen) if leaves[key].dtype == "uint8"},
                actions=usual_actions(sorted(steps)),
                rewards="reward" if "reward" in steps else None,
                columns=sorted(key for key in steps if not leaves[key].is_picture),
            )
            selection = Selection.of(self.spec, defaults, steps, shard.uri, EpisodeError)

            def values(key: str) -> np.ndarray:
                return _values(file, steps[key], leaves[key])

            def frames(key: str) -> Camera:
                if leaves[key].kind != "image":
                    return arrays.frames_of(values(key), shard.uri)
                return images.Pictures(len(steps[key].values), partial(_pictures, shard, steps[key].values))

            texts = (values(key) for key in steps if key.endswith("language_instruction") and not leaves[key].shape)
            task = next((str(text[0]) for text in texts if text.dtype.kind == "U" and len(text)), None)
            cameras = {name: frames(key) for name, key in selection.cameras.items()}
            return Episode(cameras, selection.load(values), task or None, ref.notes)

    def _shards(self, tree: Tree, folder: str, info: FileInfo) -> Iterator[tuple[str, str, int]]:
        """Each shard's path, its split, and the episodes that it is said to hold."""
        try:
            with explained(info):
                described = read_json(info)
                for split in described["splits"]:
                    lengths, words = split["shardLengths"], {"DATASET": described["name"], "SPLIT": split["name"]}
                    name = partial(split.get("filepathTemplate", _TEMPLATE).format, FILEFORMAT="tfrecord", **words)
                    numbers = (f"{n:05d}" for n in range(len(lengths)))
                    names = (name(SHARD_X_OF_Y=f"{n}-of-{len(lengths):05d}", SHARD_INDEX=n) for n in numbers)
                    paths = [posixpath.join(folder, own) for own in names]
                    if any(path in tree.files for path in paths):
                        yield from ((path, split["name"], int(n)) for path, n in zip(paths, lengths, strict=True))
                    else:  # people often download only the split that they train on
                        self.warnings.append(f"{info.uri} lists the split `{split['name']}`, which has no shard here.")
        except EpisodeError as error:
            raise SourceError(str(error)) from None


def _records(tree: Tree, described: FileInfo, shard: tuple[str, str, int]) -> list[EpisodeRef]:
    """Hop from record to record. Those that are listed and not found are failures."""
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
    return refs + [EpisodeRef(f"{path}/{n}", (info or described,), problem=problem) for n in range(len(refs), expected)]


@lru_cache(8)
def _step_leaves(described: FileInfo) -> dict[str, _Leaf]:
    with explained(described):
        steps = read_json(described)["featuresDict"]["features"]["steps"]
        return dict(_leaves((steps.get("sequence") or steps["dataset"])["feature"], ""))


def _leaves(node: dict[str, Any], name: str) -> Iterator[tuple[str, _Leaf]]:
    """Nested sequences have no fixed shape, and are left out."""
    for key, child in node.get("featuresDict", {}).get("features", {}).items():
        yield from _leaves(child, posixpath.join(name, key))
    for kind in node.keys() & {"tensor", "image", "text", "classLabel"}:
        shape = tuple(int(side) for side in node[kind].get("shape", {}).get("dimensions", ()))
        dtype = node[kind].get("dtype", "string" if kind == "text" else "int64")
        if kind == "image" or min(shape, default=0) >= 0:
            yield name, _Leaf(kind, shape, dtype, node[kind].get("encoding", "none"))


def _values(file: BinaryIO, feature: Feature, leaf: _Leaf) -> np.ndarray:
    if feature.kind != tfrecord.BYTES:
        return tfrecord.numbers(file, feature).astype(leaf.dtype).reshape(-1, *leaf.shape)
    parts = [span.read(file) for span in feature.values]
    if leaf.dtype == "string":
        return np.array([part.decode(errors="backslashreplace") for part in parts], str).reshape(-1, *leaf.shape)
    if leaf.encoding == "zlib":
        parts = [zlib.decompressobj().decompress(part, MAX_ARRAY_BYTES // len(parts)) for part in parts]
    return np.frombuffer(b"".join(parts), leaf.dtype).reshape(len(parts), *leaf.shape)


def _pictures(shard: FileInfo, spans: list[Span]) -> Iterator[tuple[FileInfo, bytes]]:
    with storage_of(shard.uri).open(shard.uri) as file:
        yield from ((shard, span.read(file)) for span in spans)
