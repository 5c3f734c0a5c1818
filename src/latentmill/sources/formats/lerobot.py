"""LeRobot v2.0, v2.1 and v3.0: rows in Parquet, and frames in videos or as pictures among the rows."""

import json
import math
import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.text import count, some
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import Defaults, Selection, usual_actions
from latentmill.sources.damage import explained
from latentmill.sources.formats.lerobot_meta import INFO, Listed, Meta
from latentmill.sources.readers import images, tables, video
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree
from latentmill.storage import storage_of


class LeRobot(Source):
    looks_for = "LeRobot's meta/info.json"
    reads_in_parallel = True

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._open: tuple[FileInfo, pa.Table] | None = None

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(_roots(tree))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        for root in _roots(tree):
            meta = Meta(tree, root)
            cameras = Defaults({key: key for key in meta.cameras}, {}, None, [])
            chosen = self.spec.model_copy(update={"actions": None, "columns": None})
            keys = Selection.of(chosen, cameras, meta.videos + meta.images, meta.file.uri, SourceError).cameras
            refs = [self._ref(tree, meta, listed, dict(keys)) for listed in meta.episodes]
            if self.spec.missing == "keep" and (gone := [ref.id for ref in refs if ref.problem]):
                self.warnings.append(f"The files of {count(len(gone), 'listed episode')} are gone: {some(gone)}.")
                refs = [ref for ref in refs if not ref.problem]
            yield from refs
            data = {name for name in tree.ending(".parquet") if name.startswith(posixpath.join(root, "data/"))}
            if unlisted := data - {listed.data for listed in meta.episodes}:
                self.warnings.append(f"No listed episode lies in {some(sorted(unlisted), 3)}, so it is not read.")

    def read(self, ref: EpisodeRef) -> Episode:
        notes, data, (index,) = json.loads(ref.notes), ref.files[0], ref.at
        table = self._table(data)
        own = np.flatnonzero(table["episode_index"].to_numpy() == index)
        if len(own) != ref.frames or not len(own) or own[-1] - own[0] >= len(own):
            raise EpisodeError(
                f"{data.uri} has {len(own)} rows for this episode, where meta lists {ref.frames} in one run. "
                "Copy the dataset again, or list the episode under `source.exclude`."
            )
        rows = range(own[0], own[-1] + 1)

        def column(key: str) -> np.ndarray:
            return tables.to_numpy(table[key].slice(rows.start, len(rows)), f"{data.uri}: `{key}`")

        names, videos = table.column_names, dict(zip(notes["videos"], ref.files[1:], strict=True))
        rewards = next((key for key in ("next.reward", "reward") if key in names), None)
        defaults = Defaults(notes["cameras"], usual_actions(names), rewards, names)
        chosen = self.spec.model_copy(update={"cameras": None})
        selection = Selection.of(chosen, defaults, [*names, *notes["cameras"].values()], data.uri, EpisodeError)

        def frames(key: str) -> Camera:
            if key not in videos:
                return images.Pictures(len(rows), lambda: _pictures(data, key, rows))
            start, stop = notes["videos"][key]
            times = start + column("timestamp").astype(np.float64).reshape(-1)
            return video.frames_at(videos[key], video.Timing(times, 1 / notes["fps"], (start, stop or math.inf)))

        cameras = {name: frames(key) for name, key in selection.cameras.items()}
        return Episode(cameras, selection.load(column), notes["task"], notes["split"])

    def close(self) -> None:
        self._open = None

    def _ref(self, tree: Tree, meta: Meta, listed: Listed, cameras: dict[str, str]) -> EpisodeRef:
        """All that meta says of the episode is in its notes, so a change to another's entry leaves its stamp alone."""
        videos = {key: listed.videos[key] for key in cameras.values() if key in listed.videos}
        paths = [listed.data, *(path for path, _, _ in videos.values())]
        problem = None
        if absent := [posixpath.join(self.spec.path, path) for path in paths if path not in tree.files]:
            problem = (
                f"It is listed with {listed.length} frames, but {len(absent)} of its {len(paths)} files are missing: "
                f"{some(absent, 2)}. Download them, or list the episode under `source.exclude`."
            )
        spans = {key: span for key, (_, *span) in videos.items()}
        notes = {"cameras": cameras, "videos": spans, "fps": meta.fps, "task": listed.task, "split": listed.split}
        files = tuple(tree.files[path] for path in paths if path in tree.files) or (meta.file,)
        name = posixpath.join(meta.root, str(listed.index))
        return EpisodeRef(name, files, (listed.index,), listed.length, problem, json.dumps(notes))

    def _table(self, info: FileInfo) -> pa.Table:
        """Without its pictures."""
        if (opened := self._open) is None or opened[0] != info:
            with explained(info), storage_of(info.uri).open(info.uri) as stream:
                file = pq.ParquetFile(stream)
                plain = [column.name for column in file.schema_arrow if tables.is_plain(column.type)]
                self._open = opened = info, file.read(plain, use_threads=False)
        return opened[1]


def _roots(tree: Tree) -> list[str]:
    return [name.removesuffix(INFO).rstrip("/") for name in tree.files if f"/{name}".endswith(f"/{INFO}")]


def _pictures(info: FileInfo, key: str, rows: range) -> Iterator[tuple[FileInfo, bytes]]:
    with explained(info), storage_of(info.uri).open(info.uri) as stream:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        ends = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))])
        groups = np.flatnonzero((ends[1:] > rows.start) & (ends[:-1] < rows.stop)).tolist()
        position = ends[groups[0]]
        for batch in file.iter_batches(32, groups, [key], use_threads=False):
            for cell in batch[key][max(0, rows.start - position) : rows.stop - position].to_pylist():
                if not (cell and cell["bytes"]):
                    raise EpisodeError(f"{info.uri}: `{key}` holds paths, and no pictures. Save it with them embedded.")
                yield info, cell["bytes"]
            if (position := position + len(batch)) >= rows.stop:
                return
