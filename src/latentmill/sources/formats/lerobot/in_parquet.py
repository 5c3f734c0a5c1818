"""LeRobot v2.0, v2.1 and v3.0: rows in Parquet, and frames in videos or as pictures among the rows."""

import json
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.messages import some
from latentmill.core.metadata import storable
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file, storage_of
from latentmill.sources.columns import Defaults, first_of, unsupported_type, usual_actions
from latentmill.sources.damage import explained, incomplete
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes import images, tables, video
from latentmill.sources.filetypes.timing import Timing
from latentmill.sources.formats.lerobot.data_files import DataFiles
from latentmill.sources.formats.lerobot.meta import (
    ListedEpisode,
    Meta,
    data_files,
    lance_roots,
    metas,
    read_tasks,
    roots,
)
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

GROUP_EPISODES = 100  # in a file group. After an append, the last group is listed again
_DEPTH = "It is a depth map, and the encoders take colour. Name it in `source.cameras` to encode it as a grey picture."
_SPARE = "The video has more frames than the episode has rows. Only those at the rows' timestamps are read."


class LeRobot(Source):
    looks_for = "LeRobot's meta/info.json"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(_roots(tree))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        for meta in metas(tree, _roots(tree)):
            self._check_filmed(tree, meta, cameras := self._chosen_cameras(meta))
            data = DataFiles(data_files(tree, meta.root), meta.episodes)
            if unlisted := data.unlisted():
                self.warnings.append(f"Not read: {some(unlisted, 3)}. {meta.episode_list} lists no episode there.")
            self.known_files.update(data.files, tree.starting(posixpath.join(meta.root, "meta/")))
            self.known_files.update(span.path for listed in meta.episodes for span in listed.videos.values())
            for _, episodes in groupby(meta.episodes, lambda listed: listed.number // GROUP_EPISODES):
                yield self._group(tree, meta, list(episodes), cameras, data)

    def read(self, ref: EpisodeRef) -> Episode:
        notes, data, (index,) = json.loads(ref.notes), ref.files[0], ref.at
        table = self._kept_open(data, partial(_table, pictures=notes["pictures"]))
        own = np.flatnonzero(table["episode_index"].to_numpy() == index)
        if len(own) != ref.frames or not len(own) or own[-1] - own[0] >= len(own):
            found = f"{data.uri} has {len(own)} rows for this episode"
            raise incomplete(f"{found}, but meta lists {ref.frames} consecutive rows")
        rows, videos = range(own[0], own[-1] + 1), dict(zip(notes["videos"], ref.files[1:], strict=False))
        return self._episode(
            notes,
            data.uri,
            table.slice(rows.start, len(rows)),
            videos,
            pictures=lambda key: images.EncodedPictures(len(rows), lambda: _pictures(data, key, rows)),
        )

    def _episode(
        self,
        notes: dict[str, Any],
        where: str,
        table: pa.Table,
        videos: Mapping[str, FileInfo],
        pictures: Callable[[str], Camera],
        shaped: Callable[[str, np.ndarray], np.ndarray] = lambda key, values: values,
    ) -> Episode:
        """Build an episode from its rows. `pictures` opens a camera that has no video."""

        def column(key: str) -> np.ndarray:
            values, order = shaped(key, tables.to_numpy(table[key], f"{where}: `{key}`")), notes["orders"].get(key)
            return values[:, order] if order and values.shape[1:] == (len(order),) else values

        def channels(key: str) -> list[str]:
            own = notes["channels"].get(key, [])
            return [own[place] for place in notes["orders"].get(key, range(len(own)))]

        names = [column.name for column in table.schema if tables.is_plain(column.type)]
        skipped = {column.name: unsupported_type(column.type) for column in table.schema if column.name not in names}
        rewards = first_of(("next.reward", "reward"), names)
        defaults = Defaults(notes["cameras"], usual_actions(names), rewards, names, skipped=skipped)
        spec = self.spec.model_copy(update={"cameras": None})  # the listing has chosen them
        chosen = defaults.choose(spec, [*names, *notes["cameras"].values()], where)
        unread = dict.fromkeys(notes["depth"], _DEPTH)

        def frames(key: str) -> Camera:
            if key not in videos:
                return pictures(key)
            if "timestamp" not in names:
                raise EpisodeError(f"{where} has no `timestamp` column to match its rows to the video. Add one.")
            start, stop, all_spans = notes["videos"][key]
            times = start + column("timestamp").astype(np.float64).reshape(-1)
            span = start, math.inf if stop is None else stop
            camera, spare = video.frames_at(videos[key], Timing(times, 1 / notes["fps"], span, all_spans))
            unread.update({f"spare frames of {key}": _SPARE} if spare else {})
            return camera

        task, (metadata, unread_metadata) = notes["task"]["listed"], notes["metadata"]
        if notes["task"]["file"] and "task_index" in names:  # LeRobot itself trains on this text
            indices = list(dict.fromkeys(column("task_index").ravel().tolist()))
            texts = self._task_texts(notes["task"], indices)
            if len(texts) == len(indices) or not task:
                task = "; ".join(filter(None, texts.values())) or task
            if len(texts) < len(indices) and not notes["task"]["listed"]:
                unread["task"] = f"{posixpath.basename(notes['task']['file'])} has no text for its `task_index`."
        episode = chosen.episode(frames, column, task, notes["split"], metadata, channels)
        times = None if self.spec.fps else np.arange(len(table)) / notes["fps"]
        if self.spec.fps and "timestamp" in names:
            times = column("timestamp").reshape(-1)
        return replace(episode, unread={**episode.unread, **unread, **unread_metadata}, times=times)

    def _task_texts(self, notes: dict[str, Any], indices: list[int]) -> dict[int, str]:
        """The table of tasks is opened only if the episode does not list all of its own."""
        texts, uri = dict(notes["texts"]), posixpath.join(self.spec.path, notes["file"])
        if not texts.keys() >= set(indices) and (file := storage_of(uri).stat(uri)):
            texts = read_tasks(file)
        return {index: texts[index] for index in indices if index in texts}

    def _chosen_cameras(self, meta: Meta) -> dict[str, str]:
        """The feature of each camera that the job reads."""
        defaults = Defaults({key: key for key in meta.cameras})
        spec = self.spec.model_copy(update={"actions": None, "columns": None})
        return dict(defaults.choose(spec, meta.videos + meta.images, meta.file.uri, SourceError).cameras)

    def _check_filmed(self, tree: Tree, meta: Meta, cameras: dict[str, str]) -> None:
        filmed = {key for listed in meta.episodes for key, span in listed.videos.items() if span.path in tree.files}
        absent = [key for key in cameras.values() if key in meta.videos and key not in filmed]
        if 0 < len(absent) < len(cameras) and self.spec.missing == "remove":
            raise SourceError(
                f"{meta.file.uri} declares the camera `{absent[0]}`, but none of its videos exists. Download them, or "
                f"set `source.cameras: [{', '.join(key for key in cameras.values() if key not in absent)}]`."
            )

    def _group(
        self, tree: Tree, meta: Meta, episodes: list[ListedEpisode], cameras: dict[str, str], data: DataFiles
    ) -> FileGroup:
        """Appending rewrites the `meta` files. So a group has, in their place, what they say about its episodes."""
        videos = (listed.videos[key].path for listed in episodes for key in cameras.values() if key in listed.videos)
        paths = dict.fromkeys([*data.that_may_hold(episodes), *videos])
        shared, texts = (
            self._notes(meta, episodes[0], cameras),
            sorted({text for own in episodes for text in own.tasks}),
        )
        return FileGroup(
            tuple(tree.files[path] for path in paths if path in tree.files),
            lambda: [self._ref(tree, meta, data.located(listed), cameras) for listed in episodes],
            repr([meta.root, shared, episodes, meta.task_rows(texts)]),
        )

    def _ref(self, tree: Tree, meta: Meta, listed: ListedEpisode, cameras: dict[str, str]) -> EpisodeRef:
        videos = {key: listed.videos[key] for key in cameras.values() if key in listed.videos}
        paths = [listed.data, *(span.path for span in videos.values())]
        problem = None
        if absent := [posixpath.join(self.spec.path, path) for path in paths if path not in tree.files]:
            problem = (
                f"It is listed with {listed.length} frames, but {len(absent)} of its {len(paths)} files are missing: "
                f"{some(absent, 2)}. Download them, or list the episode under `source.exclude`."
            )
        elif span := next((span for span in videos.values() if span.overlaps is not None), None):
            problem = span.problem(tree.files[span.path].uri)
        files = tuple(tree.files[path] for path in paths if path in tree.files) or (meta.file,)
        name, notes = posixpath.join(meta.root, str(listed.number)), self._notes(meta, listed, cameras)
        return EpisodeRef(name, files, (listed.number,), listed.length, problem, json.dumps(notes), bool(absent))

    def _notes(self, meta: Meta, listed: ListedEpisode, cameras: dict[str, str]) -> dict[str, Any]:
        """The episode's metadata goes into its notes, so that an edit to another episode leaves its stamp unchanged."""
        videos = {key: listed.videos[key] for key in cameras.values() if key in listed.videos}
        return {
            "cameras": cameras,
            "videos": {key: (span.start, span.stop, span.all_spans) for key, span in videos.items()},
            "pictures": meta.images,
            "depth": [] if self.spec.cameras else [key for key in meta.videos + meta.images if key not in meta.cameras],
            "fps": meta.fps,
            "task": meta.task_notes(listed),
            "orders": meta.orders,
            "channels": {key: names for key, names in meta.channels.items() if len(names) > 1},
            "split": listed.split,
            "metadata": storable(listed.metadata),
        }


def _table(info: FileInfo, pictures: list[str]) -> pa.Table:
    """Read a data file, except for the columns of `pictures`."""
    with explained(info), open_file(info) as stream:
        file = pq.ParquetFile(stream)
        return tables.read_columns(file, info, [name for name in file.schema_arrow.names if name not in pictures])


def _roots(tree: Tree) -> list[str]:
    in_lance = lance_roots(tree)
    return [root for root in roots(tree) if root not in in_lance]


def _pictures(info: FileInfo, key: str, rows: range) -> Iterator[tuple[FileInfo, bytes]]:
    with explained(info), open_file(info) as stream:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        ends = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))])
        groups = np.flatnonzero((ends[1:] > rows.start) & (ends[:-1] < rows.stop)).tolist()
        position = ends[groups[0]]
        for batch in file.iter_batches(32, groups, [key], use_threads=False):
            for cell in batch[key][max(0, rows.start - position) : rows.stop - position].to_pylist():
                if not (cell and cell["bytes"]):
                    raise EpisodeError(f"{info.uri}: `{key}` holds paths instead of pictures. Embed the pictures.")
                yield info, cell["bytes"]
            if (position := position + len(batch)) >= rows.stop:
                return
