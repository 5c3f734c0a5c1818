"""Choose the topics that a job reads, and name its cameras."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError
from latentmill.core.messages import some
from latentmill.sources.columns import ChosenArrays, Defaults
from latentmill.sources.formats.recordings.picture_topics import has_pictures, is_raw_bayer
from latentmill.sources.formats.recordings.topics import Topic
from latentmill.sources.formats.recordings.video_topics import codec_of
from latentmill.sources.instructions import instruction_keys

_IMAGE_TRANSPORT = re.compile(r"(/(color|rgb))?(/image(_[a-z_]+)?)?(/compressed)?$")
_VIDEO_TRANSPORT = re.compile(r"/(ffmpeg|foxglove|(compressed_)?video|h26[45])$")
_OTHER_CAMERA = "It may show one of the other cameras in another form. Name it in `source.cameras` to encode it."


def _keys(spec: SourceSpec) -> list[str]:
    return [*(spec.cameras or {}).values(), *(spec.actions or ()), *(spec.columns or ())]


def is_wanted(spec: SourceSpec, topic: Topic) -> bool:
    return any(_names(key, topic) for key in _keys(spec)) or (not spec.cameras and _is_camera(topic))


def choose(spec: SourceSpec, found: Mapping[str, Topic], where: str) -> tuple[ChosenArrays, dict[str, Topic]]:
    """What the job reads, and the topic of each key in it."""
    usual = [] if spec.cameras else _preferred(filter(_is_camera, found.values()))
    cameras = sorted(topic.name for topic in usual)
    topics = {name: found[name] for name in cameras}
    for key in _keys(spec):
        matches = [topic for topic in found.values() if _names(key, topic)]
        exact = [topic for topic in matches if topic.name.lstrip("/") == key.partition(".")[0].lstrip("/")]
        if len(matches := exact or _preferred(matches)) != 1:
            listed = some(sorted(topic.name for topic in matches or found.values()), 20)
            problem = "several topics for" if matches else "no topic"
            raise EpisodeError(f"{where} has {problem} `{key}`. Choose from: {listed}.")
        topics[key] = matches[0]
    if not (cameras or spec.cameras):
        listed = some((f"{name} ({_kind(topic)})" for name, topic in sorted(found.items())), 20)
        raise EpisodeError(f"{where} has no topic of colour pictures or video. It has: {listed}. Check the recording.")
    are_short = len(set(map(_short_name, usual))) == len(cameras)
    others = [topic for _, topic in sorted(found.items()) if topic not in topics.values() and not is_task(topic)]
    pictures = [topic.name for topic in others if _is_camera(topic)]
    advice = "Name it in `source.actions` or `source.columns` if it holds numbers that you need."
    defaults = Defaults(
        cameras={_short_name(found[name]) if are_short else name: name for name in cameras},
        pictures=pictures,
        skipped={own.name: f"It is a topic of {_kind(own)}. {advice}" for own in others if not _is_camera(own)},
    )
    chosen = defaults.choose(spec, topics, where)
    reasons = {name: _OTHER_CAMERA if name in pictures else reason for name, reason in chosen.unread.items()}
    chosen = replace(chosen, unread=reasons)
    if spec.actions is None:
        reason = "A recording does not say which topics they are. Set `source.actions`, to `none` for plain video."
        chosen = replace(chosen, unread={"actions": reason, **chosen.unread})
    return chosen, topics


def _is_camera(topic: Topic) -> bool:
    return has_pictures(topic) or codec_of(topic) is not None


def _preferred(cameras: Iterable[Topic]) -> list[Topic]:
    """The cameras of the best kind. A topic of a later kind is usually one of them again, in another form."""

    def rank(topic: Topic) -> tuple[bool, bool, bool]:
        if codec_of(topic):
            return True, True, True
        is_ros2_standard = topic.schema.encoding == "cdr" and topic.schema.name.startswith("sensor_msgs/")
        return False, not is_ros2_standard, is_raw_bayer(topic)

    ranks = {topic: rank(topic) for topic in cameras}
    return [topic for topic in ranks if ranks[topic] == min(ranks.values())]


def _short_name(camera: Topic) -> str:
    """`wrist` for /wrist/image_raw/compressed, and for the video /wrist/image_raw/ffmpeg."""
    name = _VIDEO_TRANSPORT.sub("", camera.name) if codec_of(camera) else camera.name
    return _IMAGE_TRANSPORT.sub("", name, count=1).strip("/").replace("/", "_") or "frames"


def _names(key: str, topic: Topic) -> bool:
    """Whether one of the job's keys, such as `/joint_states.position` or `wrist`, names this topic."""
    is_short_name = _is_camera(topic) and key == _short_name(topic)
    return is_short_name or key.partition(".")[0].lstrip("/") == topic.name.lstrip("/")


def _kind(topic: Topic) -> str:
    return topic.schema.name if topic.schema.encoding == "cdr" else f"{topic.schema.name} in {topic.schema.encoding}"


def is_task(topic: Topic) -> bool:
    is_text = topic.schema.name in ("std_msgs/msg/String", "std_msgs/String")
    return is_text and bool(instruction_keys([topic.name])) and topic.is_readable
