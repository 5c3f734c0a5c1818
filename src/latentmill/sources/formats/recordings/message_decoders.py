"""Decode a message of ROS 1, ROS 2, Protobuf or JSON into plain fields: dicts, lists, numbers, text and bytes."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from latentmill.sources.read_errors import require

Fields = dict[str, Any]
Decoder = Callable[[bytes], Fields]

STANDARD_TYPES = "standard"  # in place of a language, for a ROS 2 bag that names its types and does not define them


class Schema(NamedTuple):
    encoding: str  # of the messages
    name: str  # of their type
    language: str  # of the definition
    definition: bytes


@lru_cache(256)
def decoder_of(schema: Schema) -> Decoder | None:
    """None if such messages are not read. Parsing a definition takes long, and a source's bags share theirs."""
    match schema.encoding, schema.language:
        case "cdr", "ros2msg":
            decode = _mcap_decoder("mcap_ros2", schema)
            return lambda data: _from_ros(decode(data))
        case ("ros1", "ros1msg") | ("cdr", "ros2idl" | "standard"):
            return _rosbags_decoder(schema)
        case "protobuf", "protobuf":
            decode = _mcap_decoder("mcap_protobuf", schema)
            return lambda data: _from_protobuf(decode(data))
        case "json", _:
            return _from_json
    return None


def _mcap_decoder(package: str, schema: Schema) -> Callable[[bytes], Any]:
    record = SimpleNamespace(id=1, name=schema.name, encoding=schema.language, data=schema.definition)
    return require(f"{package}.decoder", "mcap", schema.name).DecoderFactory().decoder_for(schema.encoding, record)


def _rosbags_decoder(schema: Schema) -> Decoder | None:
    types, text = require("rosbags.typesys", "mcap", schema.name), schema.definition.decode(errors="replace")
    name = "{0}/msg/{2}".format(*schema.name.partition("/")) if schema.name.count("/") == 1 else schema.name
    # Humble is the last release whose bags have no definitions.
    store = types.get_typestore(types.Stores.ROS2_HUMBLE if schema.language == STANDARD_TYPES else types.Stores.EMPTY)
    if schema.language == "ros1msg":
        store.register(types.get_types_from_msg(text, name))
    elif schema.language == "ros2idl":
        files = filter(str.strip, re.split(r"(?m)^={80}\nIDL: .*\n", text))
        store.register({key: own for file in files for key, own in types.get_types_from_idl(file).items()})
    if name not in store.types:
        return None
    decode = store.deserialize_ros1 if schema.encoding == "ros1" else store.deserialize_cdr
    return lambda data: _from_ros(decode(data, name))


def _from_ros(value: Any) -> Any:
    """rosbags gives dataclasses and arrays, and mcap-ros2-support gives objects with slots and lists."""
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, list):
        return list(map(_from_ros, value))
    names = [own.name for own in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else value.__slots__
    return {name: _from_ros(getattr(value, name)) for name in names}


def _from_protobuf(value: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Protobuf does not store zeros, so a field that is not set has its default value."""
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, Mapping):
        return {str(key): _from_protobuf(value[key], enclosing) for key in sorted(value)}
    if isinstance(value, Sequence):
        return [_from_protobuf(item, enclosing) for item in value]
    enclosing, stored = (*enclosing, value.DESCRIPTOR), {field.name for field, _ in value.ListFields()}
    return {
        field.name: _from_protobuf(getattr(value, field.name), enclosing)
        for field in value.DESCRIPTOR.fields
        # An optional field has no default, and that of a type which contains itself would never end.
        if field.name in stored or not (field.containing_oneof or field.message_type in enclosing)
    }


def _from_json(data: bytes) -> Fields:
    """Neither the order of keys nor whether 1.0 is written as 1 is fixed, so neither may decide a column's layout."""
    value = json.loads(data, parse_int=float, object_hook=lambda fields: dict(sorted(fields.items())))
    return value if isinstance(value, dict) else {"data": value}
