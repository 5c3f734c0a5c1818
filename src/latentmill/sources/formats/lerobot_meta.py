"""The `meta` folder of a LeRobot dataset: which episodes it lists, and where their rows and frames lie."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from latentmill.core.errors import EpisodeError, SourceError, describe
from latentmill.sources.readers.tables import read_json, read_parquet
from latentmill.sources.tree import Tree

INFO = "meta/info.json"


@dataclass(frozen=True)
class Listed:
    index: int
    length: int
    task: str | None
    split: str | None
    data: str  # paths below the source
    videos: dict[str, tuple[str, float, float | None]]  # camera: path, and its span of seconds there


class Meta:
    """Totals and statistics are never read, since they are often wrong."""

    def __init__(self, tree: Tree, root: str) -> None:
        self.root, self._tree = root, tree
        self.file = tree.files[posixpath.join(root, INFO)]
        try:
            self._info = read_json(self.file)
            if not re.fullmatch(r"v(2|3)\.\d+", version := str(self._info["codebase_version"])):
                raise SourceError(f"{self.file.uri} is LeRobot {version}. Convert it to v2.0, v2.1 or v3.0.")
            self.fps = float(self._info["fps"])
            features = self._info["features"]
            self.videos, self.images = ([k for k, f in features.items() if f["dtype"] == d] for d in ("video", "image"))
            self.cameras = [
                key for key in features if key in self.videos + self.images and not _is_depth(features[key])
            ]
            self.episodes = list(self._packed() if version.startswith("v3") else self._one_by_one())
        except EpisodeError as error:
            raise SourceError(str(error)) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else describe(error)
            raise SourceError(f"{posixpath.dirname(self.file.uri)} is not valid: {cause}. Copy it again.") from None

    def _one_by_one(self) -> Iterator[Listed]:
        for row in read_json(self._tree.files[posixpath.join(self.root, "meta/episodes.jsonl")]):
            place = {
                "episode_index": row["episode_index"],
                "episode_chunk": row["episode_index"] // self._info["chunks_size"],
            }
            videos = {key: (self._path("video_path", video_key=key, **place), 0.0, None) for key in self.videos}
            yield self._listed(row, self._path("data_path", **place), videos)

    def _packed(self) -> Iterator[Listed]:
        folder = posixpath.join(self.root, "meta/episodes/")
        files = [file for name, file in self._tree.ending(".parquet").items() if name.startswith(folder)]
        if not files:
            raise KeyError(folder)
        for row in (row for file in files for row in read_parquet(file, skip="stats/").to_pylist()):
            videos = {
                key: (
                    self._path("video_path", video_key=key, **_file_of(row, f"videos/{key}")),
                    float(row[f"videos/{key}/from_timestamp"]),
                    float(row[f"videos/{key}/to_timestamp"]),
                )
                for key in self.videos
            }
            yield self._listed(row, self._path("data_path", **_file_of(row, "data")), videos)

    def _listed(self, row: dict[str, Any], data: str, videos: dict[str, Any]) -> Listed:
        index, tasks = int(row["episode_index"]), row.get("tasks") or []
        spans = ((name, re.fullmatch(r"(\d+):(\d+)", str(span))) for name, span in self._info.get("splits", {}).items())
        split = next((name for name, span in spans if span and int(span[1]) <= index < int(span[2])), None)
        task = tasks if isinstance(tasks, str) else "; ".join(map(str, tasks))
        return Listed(index, int(row["length"]), task or None, split, data, videos)

    def _path(self, template: str, **values: Any) -> str:
        return posixpath.join(self.root, self._info[template].format(**values))


def _file_of(row: dict[str, Any], prefix: str) -> dict[str, int]:
    return {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}


def _is_depth(feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    return any(key.endswith("is_depth_map") and value for key, value in details.items())
