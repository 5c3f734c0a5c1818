"""LeRobot in Lance: v3.0's `meta` folder, a table of rows, and the cameras as JPEG columns or in a table of videos."""

import json
import math
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.messages import some
from latentmill.sources.damage import incomplete
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes.lance_tables import Files, RowSpan, tables_in
from latentmill.sources.formats.lance_rows import LanceSource, RowIndex, beside, frame_tables
from latentmill.sources.formats.lerobot.in_parquet import LeRobot
from latentmill.sources.formats.lerobot.meta import ListedEpisode, Meta, lance_roots, metas
from latentmill.sources.read_errors import failing_the_source
from latentmill.sources.tree import Tree


class LeRobotLance(LeRobot, LanceSource):
    looks_for = "LeRobot's meta/info.json beside a Lance table"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(lance_roots(tree))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        found = tables_in(tree)
        for meta in metas(tree, lance_roots(tree)):
            folder = posixpath.dirname(posixpath.dirname(meta.file.uri))
            own = {uri: files for uri, files in found.items() if posixpath.dirname(uri) == folder}
            self._add_known_files(tree, own)
            self.known_files.update(tree.starting(posixpath.join(meta.root, "meta/")))
            files = [*tree.starting(posixpath.join(meta.root, "meta/")).values()]
            files += [file for table in own.values() for file in table.values()]
            yield FileGroup(tuple(files), partial(self._listed, meta, own), repr(meta.orders))

    def _listed(self, meta: Meta, found: dict[str, Files]) -> list[EpisodeRef]:
        with failing_the_source():
            return list(self._refs(meta, found))

    def read(self, ref: EpisodeRef) -> Episode:
        notes = json.loads(ref.notes)
        table, spans = (
            self._tables[posixpath.join(self.spec.path, notes["table"])],
            [RowSpan(*s) for s in notes["spans"]],
        )
        names = {key.replace(".", "_"): key for key in notes["shapes"]}  # Lance allows no dots
        stored = [name for name in table.schema.names if names.get(name) not in notes["pictures"]]
        rows = table.rows(spans, stored).rename_columns([names.get(name, name) for name in stored])
        videos = {key: self._video(table, span, key) for key, span in notes["blobs"].items()}
        return self._episode(
            notes,
            table.uri,
            rows,
            videos,
            pictures=lambda key: table.pictures(spans, key.replace(".", "_")),
            shaped=partial(_shaped, notes["shapes"]),
        )

    def _refs(self, meta: Meta, found: dict[str, Files]) -> Iterator[EpisodeRef]:
        if len(uris := frame_tables(found)) != 1:
            raise SourceError(f"{meta.file.uri} needs one table of rows beside `meta`. Found: {some(uris)}.")
        frames = RowIndex(self._tables[uris[0]], found[uris[0]], ["episode_index"])
        videos = self._index(found, uri := beside(frames.uri, "videos"), "video_key", "chunk_index", "file_index")
        if unlisted := frames.spans.keys() - {(listed.number,) for listed in meta.episodes}:
            numbers = some(sorted(str(number) for (number,) in unlisted))
            self.warnings.append(
                f"Not read: episodes {numbers} of {frames.uri}. {meta.episode_list} does not list them."
            )
        cameras, columns = self._chosen_cameras(meta), self._tables[frames.uri].schema.names
        # A camera is a column of JPEGs if the table has one, whatever info.json calls it.
        pictures = [key for key in meta.videos + meta.images if key.replace(".", "_") in columns]
        if (absent := [key for key in cameras.values() if key not in pictures]) and not videos:
            raise SourceError(
                f"{frames.uri} has no column for the camera `{absent[0]}`, and {uri} is missing. Restore it."
            )
        shared: dict[str, Any] = {
            "table": frames.uri.removeprefix(self.spec.path).lstrip("/"),
            "schema": frames.schema_hash,
            "pictures": pictures,
            "shapes": meta.shapes,
        }
        for listed in meta.episodes:
            own = listed._replace(videos={key: span for key, span in listed.videos.items() if key in absent})
            yield self._lance_ref(meta, own, self._notes(meta, own, cameras) | shared, frames, videos)

    def _lance_ref(
        self, meta: Meta, listed: ListedEpisode, notes: dict[str, Any], frames: RowIndex, videos: RowIndex | None
    ) -> EpisodeRef:
        ref = partial(EpisodeRef, posixpath.join(meta.root, str(listed.number)), frames=listed.length)
        try:
            spans = frames.find("the episode's rows", listed.number)
            if (rows := sum(span.stop - span.start for span in spans)) != listed.length:
                cause = f"{frames.uri} has {rows} rows for this episode, but meta lists {listed.length}"
                raise EpisodeError(frames.damage) if frames.damage else incomplete(cause)
            files, blobs = frames.files_of(spans), {}
            for key, span in listed.videos.items():
                assert videos  # `_refs` has refused a camera with neither a column nor videos
                blobs[key] = videos.find_one(f"the episode's video `{key}`", key, *span.file)
                files += videos.files_of([blobs[key]])
                if problem := span.problem(videos.uri):
                    raise EpisodeError(problem)
        except EpisodeError as error:
            return ref((meta.file,), problem=str(error))
        notes |= {"spans": spans, "blobs": blobs}
        return ref(files, notes=json.dumps(notes))


def _shaped(shapes: dict[str, list[int]], key: str, values: np.ndarray) -> np.ndarray:
    """Lance has each row as a flat list. Give it the shape that it has in LeRobot's Parquet files."""
    if not (shape := shapes.get(key)) or values.shape[1:] != (math.prod(shape),):
        return values
    return values[:, 0] if shape == [1] else values.reshape(len(values), *shape)
