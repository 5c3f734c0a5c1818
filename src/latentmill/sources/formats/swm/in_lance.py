"""stable-worldmodel in Lance: a table with a row for each frame, and perhaps tables of videos and metadata."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.metadata import storable
from latentmill.filesystems import read_file
from latentmill.sources.columns import REWARDS, Defaults, first_of, unsupported_type, usual_actions
from latentmill.sources.damage import explained
from latentmill.sources.file_groups import FileGroup, named_group
from latentmill.sources.filetypes import tables
from latentmill.sources.filetypes.lance_tables import Files, RowSpan, manifests, tables_in
from latentmill.sources.formats.lance_rows import LanceSource, RowIndex, beside, frame_tables
from latentmill.sources.formats.lerobot.meta import lance_roots
from latentmill.sources.formats.swm.collector import video_of_rows, with_rewards_leaving
from latentmill.sources.source import Evidence
from latentmill.sources.tree import Tree

_EPISODE, _STEP = "episode_idx", "step_idx"


class SwmLance(LanceSource):
    looks_for = "Lance tables"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(".manifest") and tables_in(tree)) and not lance_roots(tree)

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        if not cls.recognises(tree):
            return Evidence.NONE
        return Evidence.LAYOUT if any(map(_has_steps, tables_in(tree).values())) else Evidence.UNKNOWN_TABLE

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        found = tables_in(tree)
        self._add_known_files(tree, found)
        for uri in frame_tables(found):
            path = uri.removeprefix(self.spec.path).lstrip("/")
            own = [found.get(name, {}) for name in (uri, beside(uri, "videos"), beside(uri, "episodes"))]
            list_refs = partial(self._refs, uri, path, found)
            others = (file for files in own for file in files.values())
            yield named_group(path.removesuffix(".lance"), sum(map(manifests, own), ()), list_refs, others)

    def read(self, ref: EpisodeRef) -> Episode:
        notes = json.loads(ref.notes)
        table = self._tables[self._uri_of(notes["table"])]
        spans, videos = [RowSpan(*span) for span in notes["spans"]], notes["videos"]
        kinds = {field.name: field.type for field in table.schema if field.name not in (_EPISODE, _STEP)}
        plain = [name for name, kind in kinds.items() if tables.is_plain(kind)]
        pictures = [name for name, kind in kinds.items() if tables.is_binary(kind)]
        defaults = Defaults(
            cameras={key: key for key in (*pictures, *videos)},
            actions=usual_actions(plain),
            rewards=first_of(REWARDS, plain),
            columns=plain,
            skipped={name: unsupported_type(kind) for name, kind in kinds.items() if name not in (*plain, *pictures)},
        )
        chosen = defaults.choose(self.spec, [*plain, *defaults.cameras], table.uri)
        rows = table.rows(spans, [_STEP, *plain])

        def column(key: str) -> np.ndarray:
            values = tables.to_numpy(rows[key], f"{table.uri}: `{key}`")
            return values[:, 0] if key == defaults.rewards and values.shape[1:] == (1,) else values

        def frames(key: str) -> Camera:
            if key not in videos:
                return table.pictures(spans, key)
            if isinstance(videos[key], str):
                raise EpisodeError(videos[key])
            return video_of_rows(self._video(table, videos[key], key), len(rows))

        _check_whole(table.uri, rows, notes["damage after"])
        metadata, unread = notes["metadata"]
        task = metadata.pop("task") if isinstance(metadata.get("task"), str) else None
        episode = chosen.episode(frames, column, task, metadata=metadata)
        return with_rewards_leaving(replace(episode, unread={**episode.unread, **unread}))

    def _refs(self, uri: str, path: str, found: dict[str, Files]) -> Iterator[EpisodeRef]:
        if "episode_index" in (names := self._tables[uri].schema.names) and _EPISODE not in names:
            raise EpisodeError(
                f"{uri} is a LeRobot table. Name the folder that holds both it and `meta` as the source."
            )
        frames = RowIndex(self._tables[uri], found[uri], [_EPISODE])
        videos = self._index(found, beside(uri, "videos"), _EPISODE, "video_key")
        described = self._index(found, beside(uri, "episodes"), _EPISODE)
        cameras = sorted({str(camera) for _, camera in videos.spans}) if videos else []
        metadata = self._metadata(described) if described else {}
        yield from frames.failures()
        for (number,), spans in frames.spans.items():
            files, problem = frames.files_of(spans), described.damage if described and number not in metadata else None
            own_videos = {camera: _video_of(videos, number, camera) for camera in cameras} if videos else {}
            if videos:
                files += videos.files_of(span for span in own_videos.values() if isinstance(span, RowSpan))
                problem = problem or (None if cameras else videos.damage)
            notes = {
                "table": path,
                "schema": frames.schema_hash,
                "spans": spans,
                "videos": own_videos,
                "metadata": storable(metadata.get(number, {})),
                "damage after": frames.damage_after.get((spans[-1].fragment, spans[-1].stop)),
            }
            length = sum(span.stop - span.start for span in spans)
            yield EpisodeRef(str(number), files, (), length, problem, json.dumps(notes))

    def _metadata(self, index: RowIndex) -> dict[object, dict[str, Any]]:
        table, spans = self._tables[index.uri], [fragment.span for fragment in index.fragments if len(fragment.rows)]
        return {row.pop(_EPISODE): row for span in spans for row in table.rows([span], table.schema.names).to_pylist()}


def _video_of(videos: RowIndex, episode: object, camera: str) -> RowSpan | str:
    """The video's row, or why there is none. That fails the episode only if the job reads this camera."""
    try:
        return videos.find_one(f"the episode's video `{camera}`", episode, camera)
    except EpisodeError as error:
        return str(error)


def _has_steps(files: Files) -> bool:
    """A manifest has the names of the columns as plain text, so Lance need not be installed."""
    with suppress(EpisodeError), explained(manifest := manifests(files)[0]):
        return _STEP.encode() in read_file(manifest)
    return False


def _check_whole(uri: str, rows: pa.Table, damage_after: str | None) -> None:
    steps = tables.to_numpy(rows[_STEP], f"{uri}: `{_STEP}`").ravel()
    if len(wrong := np.flatnonzero(steps != np.arange(len(steps)))):
        raise EpisodeError(
            f"{uri}: row {wrong[0]} of the episode has the `{_STEP}` {steps[wrong[0]]}, so rows are missing or "
            "repeated. Write it again, or list it under `source.exclude`."
        )
    # The collector ends an episode with an action of NaN. Without it, the episode may go on in the damaged file.
    if damage_after and not ("action" in rows.column_names and np.isnan(rows["action"][-1].as_py()).all()):
        raise EpisodeError(f"The episode may continue in the next file. {damage_after}")
