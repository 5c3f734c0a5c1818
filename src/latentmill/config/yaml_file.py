"""Read a job file's YAML into plain values, with the line of each key."""

import codecs
import math
import re
from typing import Any

from ruamel.yaml import events
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.constructor import ConstructorError, RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from latentmill.config.job import Key, is_factory_option
from latentmill.config.yaml_spacing import with_plain_spaces, yaml_reader
from latentmill.core.errors import JobError, describe

MAX_DEPTH = 16
MAX_VALUES = 200_000

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def decode(data: bytes, name: str) -> str:
    """Decode UTF-8, or UTF-16 with a byte order mark, as the YAML standard asks."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse(text: str, name: str, at: Key = ()) -> tuple[Any, dict[Key, int]]:
    """Return the value of `text`, and the line of each key in it. `at` is the value's place in the job.

    Scalars stay text until the job's model gives them a type, so the episode `007` is not 7 and the column `on` is not
    True. No model describes a factory's `options`, so there an unquoted scalar can be a number or a boolean.
    """
    lines: dict[Key, int] = {}

    def plain(value: Any, key: Key) -> Any:
        if len(key) > MAX_DEPTH:
            raise JobError(f"{name}: aliases expand to over {MAX_DEPTH} levels. Use fewer.")
        if isinstance(value, CommentedMap):
            lines.update({(*key, str(own)): value.lc.key(own)[0] + 1 for own, _ in value.non_merged_items()})
            return {str(part): plain(value[part], (*key, str(part))) for part in _merged_keys_first(value)}
        if isinstance(value, list):
            return [plain(item, (*key, index)) for index, item in enumerate(value)]
        if not isinstance(value, _Unquoted):
            return value
        return None if value in _NULLS else _typed(str(value)) if is_factory_option(key) else str(value)

    try:
        text = with_plain_spaces(text, name)
        _check_size(text, name)
        loader = yaml_reader()
        loader.Constructor = _Constructor
        return plain(loader.load(text), at), lines
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        advice = "Check the indentation, and quote a value that starts with `*` or holds `: `, `{` or `\\`"
        advice = error.note if isinstance(error, _KeyError) else f"{advice}. Single quotes keep it as it is"
        raise JobError(f"{name}{line}: {error.problem}. {advice}.") from None
    except YAMLError:
        raise JobError(f"{name} holds control characters. Save it as plain UTF-8 text.") from None
    except (AssertionError, OverflowError, RecursionError, ValueError) as error:  # such as for the escape "\U99999999"
        raise JobError(f"{name} cannot be read as YAML: {describe(error)}. Correct or simplify it.") from None


class _Unquoted(str):
    """A scalar whose type depends on where in the job it stands."""


class _KeyError(ConstructorError):
    """A bad key, with the fix as its note."""


class _Constructor(RoundTripConstructor):
    """ruamel.yaml's constructor, changed to leave scalars as text and to ignore tags such as `!!python/tuple`."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if not isinstance(node, ScalarNode):
            node.tag = "tag:yaml.org,2002:" + ("map" if isinstance(node, MappingNode) else "seq")
            return super().construct_object(node, deep=True)
        is_text = node.style or (node.ctag.handle and node.ctag.suffix == "str")
        return str(node.value) if is_text else _Unquoted(node.value)

    def flatten_mapping(self, node: Any) -> Any:
        """Read several `<<` keys as one list of mappings. ruamel.yaml would refuse the second."""
        merges = [pair for pair in node.value if pair[0].tag.endswith(":merge")]
        if len(merges) > 1:
            parts = [part for _, v in merges for part in (v.value if isinstance(v, SequenceNode) else [v])]
            joined = SequenceNode("tag:yaml.org,2002:seq", parts, node.start_mark, node.end_mark)
            node.value = [(merges[0][0], joined), *(pair for pair in node.value if pair not in merges)]
        return super().flatten_mapping(node)

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any) -> bool:
        if not isinstance(key, str):
            problem, fix = "a key must be plain text", "Put a value that holds `{` in quotes"
        elif key in mapping:
            problem, fix = f"`{key}` is already set on line {mapping.lc.key(key)[0] + 1}", "Keep one of the two"
        else:
            return True
        raise _KeyError(problem=problem, problem_mark=key_node.start_mark, note=fix)


def _check_size(text: str, name: str) -> None:
    """Measure the nesting, and what aliases expand to, on the parser's events. Loading would recurse through both."""
    values = 0.0
    sizes: dict[str | None, float] = {}  # the number of values under each anchor
    parents: list[tuple[str | None, float]] = []  # each open collection's anchor, and the count at its start
    for event in yaml_reader().parse(text):
        if isinstance(event, events.CollectionEndEvent):
            anchor, before = parents.pop()
            sizes[anchor] = values - before
        elif isinstance(event, events.CollectionStartEvent):
            parents.append((event.anchor, values))
            sizes[event.anchor] = math.inf  # an alias inside its own anchor never ends
        values += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        where = f"{name}, line {event.start_mark.line + 1}"
        if len(parents) > MAX_DEPTH:
            raise JobError(f"{where}: this nests more than {MAX_DEPTH} levels deep. Flatten it.")
        if values > 3 * MAX_VALUES:  # a value takes up to three events: its key, its start and its end
            raise JobError(f"{where}: aliases expand to over {MAX_VALUES:,} values. Use fewer.")


def _merged_keys_first(mapping: CommentedMap) -> list[str]:
    """List the keys from `<<` before a mapping's own, unlike ruamel.yaml. The order of `cameras` is stored."""
    merged = [key for part in reversed(list(mapping.merge)) for key in _merged_keys_first(part)]
    return list(dict.fromkeys([*merged, *mapping]))


def _typed(text: str) -> bool | int | float | str:
    """Give an unquoted factory option its type.

    This is YAML 1.1 (`yes`, `off`, `1_000`, `0x1F`; `08` is text), on which the recipe hashes of published datasets
    rest, except where that changes what was written: `010` is ten, `12:30` is text, and `-1e-3` is a number.
    """
    if text in (text.lower(), text.title(), text.upper()) and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    digits = text.replace("_", "")
    if re.fullmatch(r"[-+]?(0[0-7_]*|[1-9][0-9_]{0,999})", text):
        return int(digits)
    if re.fullmatch(r"[-+]?0(x_*[0-9a-fA-F][0-9a-fA-F_]*|b_*[01][01_]*)", text):
        return int(digits, 0)
    if re.fullmatch(r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", text):
        return float(digits)
    if re.fullmatch(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", text):
        return float(text.replace(".", ""))
    return text
