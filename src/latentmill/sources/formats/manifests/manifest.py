"""A table lists the episodes, and the job's patterns over its columns say where their files lie."""

import json
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, JobError, SourceError
from latentmill.core.messages import some, suggest
from latentmill.core.uris import FileInfo, absolute, is_remote, resolve
from latentmill.filesystems.disk import BROKEN_LINK
from latentmill.sources import patterns, suffixes
from latentmill.sources.assemble import usual_cameras
from latentmill.sources.file_finder import WILDCARD, FileFinder, as_written
from latentmill.sources.filetypes import arrays, images, picture_names, video
from latentmill.sources.filetypes.episode_tables import Row, check_ids, find_table, read_rows
from latentmill.sources.formats.manifests.proposals import keys_for
from latentmill.sources.formats.video_folders.side_files import SideData, json_leaves, read_side_files
from latentmill.sources.formats.video_folders.videos import with_side_data
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_CAMERA_FILES = (*suffixes.VIDEOS, *suffixes.PICTURES, *suffixes.ARRAYS)


class ManifestSource(Source):
    """An episode's `notes` hold its row, and its files leave the table out, so an edit changes only one stamp."""

    looks_for = "a table of episodes that `source.manifest` names"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return False  # only the job can say what a table's columns mean

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        if not self.spec.manifest:
            raise JobError("The format `manifest` needs `source.manifest`, the table that lists the episodes.")
        if tree.is_one_file:
            raise JobError(
                f"{self.spec.path} is a file. With a manifest, `source.path` is the folder that paths start at."
            )
        table = find_table(resolve(self.spec.manifest, self._root), "source.manifest")
        self.known_files.add(absolute(table.uri).removeprefix(absolute(self._root) + "/"))
        if not (rows := read_rows(table)):
            raise SourceError(f"{table.uri} lists no episodes. Add a row for each, or check `source.manifest`.")
        self._check_patterns(rows, table, tree)
        has_ids = any("id" in row.written for row in rows)
        ids = [row.id if has_ids else self._id_from_path(row, table) for row in rows]
        check_ids(rows, ids, table, "Remove one, or give each a name of its own in the column `id`.")
        finder = FileFinder(tree.files.values(), looks_further=True)
        return (self._ref(str(name), row, table, finder) for name, row in zip(ids, rows, strict=True))

    def read(self, ref: EpisodeRef) -> Episode:
        notes, remaining = json.loads(ref.notes), iter(ref.files)
        camera_files = {name: list(islice(remaining, number)) for name, number in notes["cameras"]}
        side = read_side_files(side_files := list(remaining), ref.id, self.spec)
        leaves = dict(json_leaves(notes["row"]))
        lists = {key: value for key, value in leaves.items() if isinstance(value, list)}
        side.add_all(SideData(arrays.flatten(lists), lists=lists), "The manifest")
        facts = {key: None for key, value in notes["row"].items() if value is None}
        facts |= {key: value for key, value in leaves.items() if key not in lists}
        side.attributes |= facts
        cameras = {name: self._camera(name, files, side) for name, files in camera_files.items()}
        spec = self.spec.model_copy(update={"cameras": {name: name for name in cameras}})
        frames = min(camera.count for camera in cameras.values())
        where = side_files[0].uri if side_files else f"Its row of {self.spec.manifest}"
        episode = with_side_data(spec, {name: _opener(own) for name, own in cameras.items()}, frames, side, where)
        # The row wins over a side file, but an empty cell says nothing.
        stated = {key: value for key, value in facts.items() if value is not None}
        return replace(episode, metadata={**episode.metadata, **stated})

    @cached_property
    def _root(self) -> str:
        return resolve(self.spec.path)

    @cached_property
    def _cameras(self) -> dict[str, str]:
        """The pattern of each camera. A bare word is a column, and a camera with no name is named after its column."""
        cameras = {}
        for name, text in (self.spec.cameras or {}).items():
            pattern = text if patterns.names_in(text) else f"{{{text}}}"
            cameras["_".join(patterns.names_in(pattern)) if name == text else name] = pattern
        if len(cameras) < len(self.spec.cameras or {}):
            raise JobError('Give each of `source.cameras` a name, as in `{wrist: "{id}/wrist.mp4"}`.')
        return cameras

    def _check_patterns(self, rows: Sequence[Row], table: FileInfo, tree: Tree) -> None:
        columns = list(dict.fromkeys(name for row in rows for name in row.written))
        if not self._cameras:
            example = json.dumps(keys_for(rows, tree).get("cameras", {"main": "videos/{id}.mp4"}))
            raise JobError(
                f"`source.manifest` needs `source.cameras`, with a path pattern for each, as in `cameras: {example}`. "
                f"The columns of {table.uri} are: {some(columns, 20)}."
            )
        used = [("cameras", pattern, columns) for pattern in self._cameras.values()]
        for key, pattern, known in [*used, ("side_file", self.spec.side_file or "", [*columns, "id", "name"])]:
            for name in patterns.names_in(pattern):
                if not any(f"{name}.".startswith(f"{column}.") for column in known):
                    advice = suggest(name, columns)
                    raise JobError(f"`source.{key}` names `{name}`, and {table.uri} has no such column. {advice}")

    def _uri(self, path: str) -> str:
        try:
            uri = resolve(path, self._root)
        except JobError as error:
            raise EpisodeError(str(error)) from None
        if "\0" in uri or (is_remote(self._root) and not is_remote(uri)):
            raise EpisodeError(f"{path!r} is no path in the source. Write it relative to `source.path`.")
        return uri

    def _id_from_path(self, row: Row, table: FileInfo) -> str:
        try:
            path = _path(next(iter(self._cameras.values())), row.written, "source.cameras")
        except EpisodeError:  # `_ref` fails it
            return f"{stem(posixpath.basename(table.uri))}/row_{row.number}"
        if WILDCARD in path:
            path = posixpath.dirname(path)
        elif path.lower().endswith(_CAMERA_FILES):
            path = stem(path)
        inside = path.removeprefix(absolute(self._root) + "/").rpartition("://")[2]
        return posixpath.normpath("/" + inside).lstrip("/") or self._source_name  # with no `..` at its start

    def _ref(self, name: str, row: Row, table: FileInfo, finder: FileFinder) -> EpisodeRef:
        cells = {"name": posixpath.basename(name)} | row.written | {"id": name}

        def files_at(pattern: str, key: str) -> Sequence[FileInfo]:
            files = finder.find(uri := self._uri(_path(pattern, cells, key)))
            if not files and key == "source.cameras":
                files = [file for file in finder.inside(uri) if images.is_frame(file.uri)]
            if not files or any(file.stamp == BROKEN_LINK for file in files):
                raise FileNotFoundError(f"{as_written(uri)} is missing. Restore it, or check the row and `{key}`.")
            return files

        try:
            cameras = {camera: files_at(pattern, "source.cameras") for camera, pattern in self._cameras.items()}
            side_files = files_at(self.spec.side_file, "source.side_file") if self.spec.side_file else []
        except (EpisodeError, FileNotFoundError) as error:
            # No row number is in the notes, so that the failure is not new each time that a row is added above it.
            absent, is_missing = FileInfo(self._root, 0, 0, BROKEN_LINK), isinstance(error, FileNotFoundError)
            problem = f"Its row of {table.uri}: {error}"
            return EpisodeRef(name, (absent,), problem=problem, notes=str(error), files_missing=is_missing)
        values = {key: value for key, value in row.values.items() if key != "id"}
        notes = json.dumps(
            {"cameras": [(key, len(own)) for key, own in cameras.items()], "row": values}, sort_keys=True
        )
        return EpisodeRef(name, (*chain(*cameras.values()), *side_files), notes=notes)

    def _camera(self, name: str, files: Sequence[FileInfo], side: SideData) -> Camera:
        """A file of several arrays adds its others to `side`."""
        first = files[0]
        if first.uri.lower().endswith(suffixes.PICTURES):
            series = picture_names.series({posixpath.basename(file.uri): file for file in files})
            if len(series) > 1:
                raise EpisodeError(
                    f"{posixpath.dirname(first.uri)} holds several series of pictures: {some(series)}. Choose one with "
                    f"a `*` in `source.cameras`, as in `/{next(iter(series))}*`."
                )
            return images.frames_of(next(iter(series.values())))
        if len(files) > 1:
            raise EpisodeError(f"The camera `{name}` matches {some(file.uri for file in files)}. Name only one file.")
        if not first.uri.lower().endswith(suffixes.ARRAYS):
            return video.all_frames(first)
        content = arrays.read_arrays(first, "", self.spec.trust_pickle)
        keys = [name] if name in content else list(content) if len(content) == 1 else usual_cameras(content)
        if len(keys) != 1:
            raise EpisodeError(f"{first.uri} holds {some(content)}. Name the camera after the array with its frames.")
        side.columns = {key: own for key, own in content.items() if key not in (*keys, *self._cameras)} | side.columns
        return arrays.frames_of(content[keys[0]], first.uri)


def _path(pattern: str, cells: Mapping[str, Any], key: str) -> str:
    if empty := [name for name in patterns.names_in(pattern) if not patterns.fill(f"{{{name}}}", cells, key)]:
        raise EpisodeError(f"`{empty[0]}` is empty. Fill it in, or remove the row.")
    return patterns.fill(pattern.replace("*", WILDCARD), cells, key).replace("\\", "/")  # as written on Windows


def _opener(camera: Camera) -> Callable[[], Camera]:
    return lambda: camera
