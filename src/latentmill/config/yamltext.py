"""YAML as people type it, read into plain values that remember their lines."""

import codecs
import re
from typing import Any

import yaml

from latentmill.core.errors import JobError

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000

Key = tuple[str | int, ...]


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise JobError(f"{name} is larger than a job file may be (1 MiB). Check that it is the right file.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse(text: str, name: str, at: Key = ()) -> tuple[Any, dict[Key, int]]:
    """Return the value, and the line of each key in it.

    Scalars stay text until a model gives them a type, so the episode `007` is not 7 and the column `on` is not True.
    Only below `options`, which no model describes, does YAML choose the types.
    """
    text = _without_tabs(text, name)
    try:
        _check_depth(text, name)
        root = yaml.compose(text, yaml.SafeLoader)
        builder = _Builder(name)
        return (None if root is None else builder.build(root, at)), builder.lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise JobError(
            f"{name}{line}: {error.problem}. Check the indentation, and put a value that starts with `*` or holds "
            "`: `, `{` or `\\` in single quotes."
        ) from None
    except yaml.YAMLError:
        raise JobError(f"{name} holds control characters. Save it as plain UTF-8 text.") from None


def _without_tabs(text: str, name: str) -> str:
    """YAML refuses tabs and misreads no-break spaces. Where they can only mean spaces, take them as that."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    first_used: dict[bool, int] = {}
    for number, line in enumerate(lines, 1):
        body = line.strip(" \t\u00a0")
        indent = line[: line.index(body)] if body and not body.startswith("#") else ""
        for char in indent:
            first_used.setdefault(char == "\t", number)
        body = re.sub(r"(?<=[:,-])[ \u00a0]*[\t\u00a0]\s*|\s+(?=\s#)|\t(?=#)", " ", body)
        lines[number - 1] = " " * len(indent.expandtabs(2)) + body
    if len(first_used) == 2:
        raise JobError(
            f"{name}, line {first_used[True]}: this line is indented with a tab and line {first_used[False]} with "
            "spaces, so its depth is unclear. Indent with spaces throughout."
        )
    return "\n".join(lines)


def _check_depth(text: str, name: str) -> None:
    """Composing recurses, so the depth is measured first, on the flat stream of events."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise JobError(f"{name} nests more than {MAX_DEPTH} levels deep. Flatten it.")


class _Builder:
    def __init__(self, name: str) -> None:
        self.lines: dict[Key, int] = {}
        self._name = name
        self._values = 0

    def build(self, node: yaml.Node, key: Key) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(key) > MAX_DEPTH:
            raise self._error(node, f"aliases expand to over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use fewer")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None
        if "options" in key[2:3] and node.tag.endswith((":int", ":float", ":bool")):
            return yaml.safe_load(node.value)
        if "options" in key[2:3] and not getattr(node, "style", None) and re.fullmatch(r"\d+e[-+]?\d+", node.value):
            return float(node.value)  # YAML 1.1 takes 1e-6 for text
        return node.value

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, "a key must be plain text. Put a value that holds `{` in quotes")
            if name.tag.endswith(":merge"):
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(part, yaml.MappingNode) or part is node:
                        raise self._error(name, "`<<` takes another mapping. Point it at one")
                    merged = self.build(part, (*key, "<<")) | merged
            elif name.value in own:
                first = self.lines[(*key, name.value)]
                raise self._error(name, f"`{name.value}` is already set on line {first}. Keep one of the two")
            else:
                self.lines[(*key, name.value)] = name.start_mark.line + 1
                own[name.value] = self.build(value, (*key, name.value))
        return merged | own

    def _error(self, node: yaml.Node, message: str) -> JobError:
        return JobError(f"{self._name}, line {node.start_mark.line + 1}: {message}.")
