"""The recording formats. An episode is a file, or a rosbag2 folder, whose recording may be split over several."""

import json
import posixpath
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import yaml

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.damage import explained
from latentmill.sources.embedded import read_file
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.formats.recordings import containers
from latentmill.sources.formats.recordings.bag_folders import BAG_INFO, BAG_KEY, BagFolder, in_natural_order
from latentmill.sources.formats.recordings.choice import choose, is_task, is_wanted
from latentmill.sources.formats.recordings.column_topics import column_of, joints_of
from latentmill.sources.formats.recordings.containers import Message, Metadata
from latentmill.sources.formats.recordings.picture_topics import PictureCamera
from latentmill.sources.formats.recordings.topic_rows import SECOND, latest, row_times, spread_repeated_stamps
from latentmill.sources.formats.recordings.topics import Recording, topics_in
from latentmill.sources.formats.recordings.video_topics import VideoTopic, codec_of
from latentmill.sources.read_errors import require
from latentmill.sources.source import Evidence, Source, outnumbers_loose_files
from latentmill.sources.tree import Tree, by_folder

_VOTING_BAGS = 5
_EARLY = "They come before the first message of another topic that the job reads."
_NO_KEY_FRAME = "The recording starts between two key frames, so they cannot be decoded."


class _Recordings(Source):
    file_suffixes: ClassVar[tuple[str, ...]]
    evidence = Evidence.CONTAINER
    lists_concurrently = True
    doubts = ("The first camera sets the rows, unless the job sets `source.fps`. Order them with `source.cameras`.",)

    @staticmethod
    @abstractmethod
    def container(file: FileInfo) -> Iterator[Message | Metadata]: ...

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        require("mcap_ros2", "mcap", self.spec.path)
        journals = by_folder(
            {name: file for name, file in tree.ending(".db3-wal", ".db3-journal").items() if file.size}
        )
        folders = [
            BagFolder(path, self._source_name, files, tree.files.get(posixpath.join(path, BAG_INFO)), journals[path])
            for path, files in by_folder(tree.named(*self.file_suffixes)).items()
        ]
        notes = json.dumps(self._joint_orders(ref for ref in in_natural_order(folders) if self._includes(ref.id)))
        return (FileGroup(folder.files, partial(folder.episodes, notes), notes) for folder in folders)

    def _joint_orders(self, refs: Iterable[EpisodeRef]) -> dict[str, tuple[str, ...]]:
        """The order of each named topic's joints in most of the first few bags that can be read."""
        wanted = {key.partition(".")[0].lstrip("/") for key in (*(self.spec.actions or ()), *(self.spec.columns or ()))}
        votes: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        readable = 0
        for ref in refs if wanted else ():
            with suppress(EpisodeError):
                left = set(wanted)
                for topic in topics_in(ref.files[0], self.container):
                    if (name := topic.name.lstrip("/")) in left:
                        joints = tuple(joints_of(topic, topic.first))  # first, since the topic may not decode
                        votes[topic.name][joints] += 1
                        if not (left := left - {name}):
                            break
                readable += 1
            if readable == _VOTING_BAGS:
                break
        return {name: order for name, counted in sorted(votes.items()) if (order := counted.most_common(1)[0][0])}

    def read(self, ref: EpisodeRef) -> Episode:
        parts = [file for file in ref.files if not file.uri.endswith(BAG_INFO)]
        custom = _custom_data(ref.files[-1], parts) if len(parts) < len(ref.files) else {}
        recording = Recording(parts, self.container, partial(is_wanted, self.spec))
        chosen, topics = choose(self.spec, recording.topics, parts[0].uri)
        cameras = dict.fromkeys(topics[key] for key in chosen.cameras.values())
        videos = {topic.name: VideoTopic(topic, codec) for topic in cameras if (codec := codec_of(topic))}
        topics |= {key: videos[topic.name].frames for key, topic in topics.items() if topic.name in videos}
        for topic in {topics[key] for key in chosen.cameras.values()}:
            spread_repeated_stamps(topic)
        first, fps, max_gap = topics[next(iter(chosen.cameras.values()))], self.spec.fps, self.spec.max_gap
        rows, early = row_times(first, list(topics.values()), fps, max_gap)
        taken = {key: latest(topic, rows, max_gap) for key, topic in topics.items()}
        usual, orders = json.loads(ref.notes), dict[str, list[str]]()

        def frames(key: str) -> Camera:
            video = videos.get(topics[key].name)
            return video.camera(taken[key]) if video else PictureCamera(topics[key], taken[key])

        def column(key: str) -> np.ndarray:
            topic = topics[key]
            orders[topic.name] = usual.get(topic.name) or joints_of(topic, topic.first)
            return column_of(topic, key.partition(".")[2], taken[key], orders[topic.name])

        facts = custom | _metadata(recording)
        episode = chosen.episode(frames, column, metadata=facts, names=lambda key: orders[topics[key].name])
        unread = {f"first frames of {first.name}": _EARLY} if early else {}
        unread |= {f"first packets of {name}": _NO_KEY_FRAME for name, video in videos.items() if video.lost}
        return replace(
            episode,
            unread={**episode.unread, **unread},
            metadata={**episode.metadata, **{f"{name}.joints": order for name, order in orders.items() if order}},
            times=np.arange(len(rows)) / fps if fps else (rows - rows[0]) / SECOND,
        )


class McapBags(_Recordings):
    looks_for = "recordings in .mcap files"
    file_suffixes = (".mcap",)
    container = staticmethod(containers.read_mcap)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return outnumbers_loose_files(tree, ".mcap")


class RosBags(_Recordings):
    looks_for = "ROS bags in .bag or .db3 files"
    file_suffixes = (".bag", ".db3")

    @staticmethod
    def container(file: FileInfo) -> Iterator[Message]:
        return containers.read_sqlite_bag(file) if file.uri.lower().endswith(".db3") else containers.read_ros1_bag(file)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(tree.ending(*RosBags.file_suffixes))

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        """Bags are often kept beside the files that they were converted to, which are then the source."""
        converted = tree.ending(".mcap", *suffixes.VIDEOS, *suffixes.ARRAYS, *suffixes.PICTURES, *suffixes.HDF5)
        return cls.evidence if len(tree.ending(*cls.file_suffixes)) > len(converted) else Evidence.NONE


def _metadata(recording: Recording) -> dict[str, Any]:
    """The metadata records except rosbag2's own, and the first text on each topic that is named like a task."""
    records = {name: values for name, values in recording.metadata.items() if name != "rosbag2"}
    metadata = {f"{name}.{key}": value for name, values in records.items() for key, value in values.items()}
    return metadata | {name: topic.first["data"] for name, topic in recording.topics.items() if is_task(topic)}


def _custom_data(info: FileInfo, parts: Sequence[FileInfo]) -> dict[str, Any]:
    """What was given to `ros2 bag record --custom-data`. Fail unless the folder holds exactly the bag's parts."""
    with explained(info):
        bag = yaml.safe_load(read_file(info))[BAG_KEY]
        listed = set(map(posixpath.basename, bag["relative_file_paths"]))
        custom = {str(key): value for key, value in (bag.get("custom_data") or {}).items()}
    if str(bag.get("compression_mode")).lower() == "message":
        raise EpisodeError(f"{info.uri}: the bag's messages are compressed. Unpack them with `ros2 bag convert`.")
    present = {posixpath.basename(file.uri) for file in parts}
    if listed != present:
        problem = "its folder lacks" if listed - present else "it does not list"
        raise EpisodeError(
            f"{info.uri} does not fit its bag: {problem} {some(sorted(listed - present or present - listed))}. "
            "Copy the bag again, or run `ros2 bag reindex`."
        )
    return custom
