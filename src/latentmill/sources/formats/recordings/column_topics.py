"""Turn the messages that an episode's rows take from a topic into a column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import some
from latentmill.sources.filetypes.tables import reordering
from latentmill.sources.formats.recordings.message_decoders import Fields
from latentmill.sources.formats.recordings.topics import Topic

_NOT_VALUES = ("header", "layout")


def joints_of(topic: Topic, message: Fields) -> list[str]:
    """The names of the joints, if the message has them."""
    if topic.kind == "JointStates" and isinstance(joints := message.get("joints"), list):  # Foxglove's
        return [joint["name"] for joint in joints if "name" in joint]
    names = message.get("name") or message.get("joint_names")
    return names if isinstance(names, list) else []


def column_of(topic: Topic, field: str, messages: np.ndarray, order: Sequence[str]) -> np.ndarray:
    """The numbers of each message, or of its dotted `field`, in the order of its definition: [rows, numbers].

    Joints are put into `order`, unless the field ends in the name of one.
    """
    where = f"{topic.file.uri}: `{topic.name}{'.' if field else ''}{field}`"
    rows, layouts = [], set()
    for number in messages:
        joints = joints_of(topic, message := topic.message(number))
        if joint := next((name for name in (*joints, *order) if field.endswith(f".{name}")), None):
            path, chosen = field.removesuffix(f".{joint}"), [joints.index(joint)] if joint in joints else None
        else:
            path, chosen = field, reordering(joints, order)
        if chosen is None:
            raise EpisodeError(
                f"{where} has a message with the joints {some(joints)}, and others have {some(order)}. Name each joint "
                f"that you need, as in `{topic.name}.position.{(order or joints)[0]}`, or list the episode under "
                "`source.exclude`."
            )
        if not path and topic.stamp_path:  # the stamp is not one of the values
            message.pop(topic.stamp_path[0], None)
        numbers = list(_numbers(message, path.split(".") if path else [], where, len(joints), chosen))
        layouts.add(tuple(name for name, _ in numbers))
        rows.append([number for _, number in numbers])
    if len(layouts) > 1:
        change = "length" if len(set(map(len, rows))) > 1 else "fields"
        raise EpisodeError(
            f"{where} changes its {change} from message to message. Name a topic or field that does not."
        )
    if not rows[0]:
        raise EpisodeError(f"{where} holds no numbers. Name another topic or field.")
    return np.array(rows)


def _numbers(
    value: Any, path: list[str], where: str, joints: int, chosen: list[int], at: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each number, with the dotted name of its field.

    Of an outermost list with an item for each of the `joints`, only the `chosen` items are read, in that order.
    """
    fields = value if isinstance(value, dict) else {}
    if isinstance(value, list | bytes):
        yield from (number for item in value for number in _numbers(item, path, where, joints, chosen, at))
    elif path and path[0] not in fields:
        raise EpisodeError(f"{where}: there is no field `{path[0]}`. Choose from: {some(fields, 20)}.")
    elif isinstance(value, int | float):
        yield at, value
    else:
        for name in path[:1] or [name for name in fields if name not in _NOT_VALUES]:
            part = fields[name]
            # A trajectory's `points` are moments, however many there are.
            if joints and name != "points" and isinstance(part, list | bytes) and len(part) == joints:
                yield from _numbers([part[index] for index in chosen], path[1:], where, 0, [], f"{at}.{name}")
            else:
                yield from _numbers(part, path[1:], where, joints, chosen, f"{at}.{name}")
