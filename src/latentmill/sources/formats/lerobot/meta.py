"""Read the `meta` folder of a LeRobot dataset: its episodes, their tasks, and the files that hold them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

from latentmill.core.errors import EpisodeError, SourceError, describe
from latentmill.core.hashing import hash_json
from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.tables import read_json, read_parquet, reordering
from latentmill.sources.formats.lerobot.video_spans import VideoSpan, check_spans
from latentmill.sources.tree import Tree, concurrently

INFO = "meta/info.json"
# The keys of an episode's entry that say where it lies. The others are its metadata.
_BOOKKEEPING = re.compile(r"episode_index|length|tasks|dataset_(from|to)_index|stats|(data|videos|meta|stats)/.*")


class ListedEpisode(NamedTuple):
    number: int
    length: int
    tasks: list[str]  # as listed. The rows' `task_index` decides
    split: str | None
    data: str  # the path of its Parquet file, below the source
    videos: dict[str, VideoSpan]  # by camera
    metadata: dict[str, Any]


class Meta:
    """One dataset's `meta` folder. Its totals and statistics are never read, since they are often wrong."""

    def __init__(self, tree: Tree, root: str) -> None:
        self.root, self._tree = root, tree
        self.orders: dict[str, list[int]] = {}  # for each feature whose channels are to be read in another order
        self.file = tree.files[posixpath.join(root, INFO)]
        task_files = (tree.files.get(posixpath.join(root, "meta", name)) for name in ("tasks.parquet", "tasks.jsonl"))
        self.task_file = next(filter(None, task_files), None)
        try:
            self._info = read_json(self.file)
            if not re.fullmatch(r"v(2|3)\.\d+", version := str(self._info["codebase_version"])):
                raise SourceError(
                    f"{self.file.uri} is LeRobot {version}, which is not supported. Convert it to v2.0, v2.1 or v3.0."
                )
            self.fps = float(self._info["fps"])
            features = self._info["features"]
            self.videos, self.images = ([k for k, f in features.items() if f["dtype"] == d] for d in ("video", "image"))
            self.channels = {key: _flat(feature.get("names")) for key, feature in features.items()}
            self.shapes = {key: feature.get("shape") for key, feature in features.items()}
            self.cameras = [
                key for key in features if key in self.videos + self.images and not _is_depth(features[key])
            ]
            is_v3 = version.startswith("v3")
            self.episode_list = posixpath.join(root, "meta/episodes/" if is_v3 else "meta/episodes.jsonl")
            self.episodes = list(self._v3_episodes() if is_v3 else self._v2_episodes())
            if is_v3:
                self._check_shared_videos()
            self.tasks = read_tasks(self.task_file) if self.task_file else {}
        except EpisodeError as error:
            raise SourceError(str(error)) from None
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else describe(error)
            raise SourceError(f"{posixpath.dirname(self.file.uri)} is not valid: {cause}. Copy it again.") from None

    def task_notes(self, listed: ListedEpisode) -> dict[str, Any]:
        """The part of the task table that goes into an episode's stamp. Adding an episode leaves it unchanged.

        Editing a text changes either the episode's own `texts`, or the hash of the texts that no episode lists.
        """
        return {
            "listed": "; ".join(listed.tasks) or None,
            "texts": self.task_rows(listed.tasks),
            "file": self.task_file and posixpath.join(self.root, "meta", posixpath.basename(self.task_file.uri)),
            "unlisted": self._unlisted_tasks,
        }

    def task_rows(self, texts: Iterable[str]) -> list[tuple[int, str]]:
        return [(index, text) for text in texts for index in self._task_indices.get(text, ())]

    @cached_property
    def _task_indices(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, text in self.tasks.items():
            indices[text].append(index)
        return indices

    @cached_property
    def _unlisted_tasks(self) -> str:
        listed = {text for episode in self.episodes for text in episode.tasks}
        return hash_json([(index, text) for index, text in self.tasks.items() if text not in listed])

    @cached_property
    def _splits(self) -> list[tuple[str, range]]:
        spans = ((name, re.fullmatch(r"(\d+):(\d+)", str(span))) for name, span in self._info.get("splits", {}).items())
        return [(name, range(int(span[1]), int(span[2]))) for name, span in spans if span]

    def _v2_episodes(self) -> Iterator[ListedEpisode]:
        for row in read_json(self._tree.files[self.episode_list]):
            place = {
                "episode_index": row["episode_index"],
                "episode_chunk": row["episode_index"] // self._info["chunks_size"],
            }
            videos = {key: (self._path("video_path", video_key=key, **place),) for key in self.videos}
            yield self._listed(row, self._path("data_path", **place), videos)

    def _v3_episodes(self) -> Iterator[ListedEpisode]:
        files = [file for name, file in self._tree.ending(".parquet").items() if name.startswith(self.episode_list)]
        if not files:
            raise KeyError(self.episode_list)
        path_of = cache(self._path)  # many episodes share a file
        for row in (
            row for table in concurrently(partial(read_parquet, skip="stats/"), files) for row in table.to_pylist()
        ):
            videos = {}
            for key in self.videos:
                chunk, file = _file_of(row, f"videos/{key}")
                path = path_of("video_path", video_key=key, chunk_index=chunk, file_index=file)
                start, stop = float(row[f"videos/{key}/from_timestamp"]), float(row[f"videos/{key}/to_timestamp"])
                videos[key] = path, start, stop, (chunk, file)
            chunk, file = _file_of(row, "data")
            yield self._listed(row, path_of("data_path", chunk_index=chunk, file_index=file), videos)

    def _listed(self, row: dict[str, Any], data: str, videos: dict[str, Any]) -> ListedEpisode:
        index, tasks = int(row["episode_index"]), row.get("tasks") or []
        split = next((name for name, indices in self._splits if index in indices), None)
        texts = [tasks] if isinstance(tasks, str) else list(map(str, tasks))
        length = int(row["length"])
        video_spans = {key: VideoSpan(index, length, *place) for key, place in videos.items()}
        metadata = {key: value for key, value in row.items() if _is_metadata(key)}
        return ListedEpisode(index, length, texts, split, data, video_spans, metadata)

    def _check_shared_videos(self) -> None:
        by_file = defaultdict(list)
        for episode in self.episodes:
            for span in episode.videos.values():
                by_file[span.path].append(span)
        for spans in by_file.values():
            check_spans(spans, 1 / self.fps)

    def _path(self, template: str, **values: Any) -> str:
        return posixpath.join(self.root, self._info[template].format(**values))


def metas(tree: Tree, folders: Iterable[str]) -> Iterator[Meta]:
    """The datasets in these folders. A feature whose channels are an earlier one's in another order gets that order."""
    usual: dict[tuple[str, frozenset[str]], list[str]] = {}
    for folder in sorted(folders, key=natural_key):
        meta = Meta(tree, folder)
        for key, names in meta.channels.items():
            first = usual.setdefault((key, frozenset(names)), names)
            if first != names and (order := reordering(names, first)):
                meta.orders[key] = order
        yield meta


def roots(tree: Tree) -> list[str]:
    """The folders below the source that hold a dataset."""
    return [name.removesuffix(INFO).rstrip("/") for name in tree.files if f"/{name}".endswith(f"/{INFO}")]


def lance_roots(tree: Tree) -> list[str]:
    """The folders of the datasets whose rows lie in a Lance table, and not in Parquet files."""
    folders = {posixpath.dirname(name.partition(".lance/_versions/")[0]) for name in tree.ending(".manifest")}
    return [root for root in roots(tree) if root in folders and not data_files(tree, root)]


def data_files(tree: Tree, root: str) -> dict[str, FileInfo]:
    prefix = posixpath.join(root, "data/")
    return {name: file for name, file in tree.ending(".parquet").items() if name.startswith(prefix)}


@lru_cache(4)
def read_tasks(file: FileInfo) -> dict[int, str]:
    """The text of each `task_index`. In Parquet the text is a pandas index, which may have no name."""
    rows = read_parquet(file).to_pylist() if file.uri.endswith(".parquet") else read_json(file)
    with explained(file):
        texts = (
            (row.get("task_index", n), row.get("task", row.get("__index_level_0__"))) for n, row in enumerate(rows)
        )
        return {index: text for index, text in texts if isinstance(text, str)}


@lru_cache(1024)
def _is_metadata(key: str) -> bool:
    return not _BOOKKEEPING.fullmatch(key)


def _file_of(row: dict[str, Any], prefix: str) -> tuple[int, int]:
    return int(row[f"{prefix}/chunk_index"]), int(row[f"{prefix}/file_index"])


def _flat(names: Any) -> list[str]:
    """A feature's `names` are null, a list, a list inside a list, or lists in a dict such as {"motors": [...]}."""
    if isinstance(names, dict | list):
        return [name for part in (names.values() if isinstance(names, dict) else names) for name in _flat(part)]
    return [names] if isinstance(names, str) else []


def _is_depth(feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    return any(key.endswith("is_depth_map") and value for key, value in details.items())
