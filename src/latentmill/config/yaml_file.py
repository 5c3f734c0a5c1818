"""Read a job file's YAML into plain values, with the line of each key."""

import itertools
import os
import re
from typing import Any

import yaml

from latentmill.config.job import Key, is_factory_option
from latentmill.core.errors import JobError, describe

MAX_DEPTH = 16
MAX_VALUES = 200_000

_TAG = "tag:yaml.org,2002:"
_FLOAT = re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)$")
_SYNTAX_ADVICE = (
    "Indent with ordinary spaces throughout, and quote a value that starts with `*` or holds `: `, `{` or `\\`. "
    "Single quotes keep it as it is"
)


class _Loader(yaml.CSafeLoader):
    """Also reads `1e-3` and `-.5` as numbers, which YAML 1.1 takes for text."""


_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def parse(data: bytes | str, name: str, at: Key = ()) -> tuple[Any, dict[Key, int]]:
    """Return the value of `data`, and the line of each key in it. `at` is the value's place in the job.

    Scalars stay text until the job's model gives them a type, so the episode `007` is not 7 and the column `on` is not
    True. No model describes a factory's `options`, so there an unquoted scalar can be a number or a boolean.
    """
    lines: dict[Key, int] = {}
    counter = itertools.count()

    def plain(node: yaml.Node, key: Key, depth: int) -> Any:
        if depth > 2 * MAX_DEPTH or len(key) > MAX_DEPTH or next(counter) > MAX_VALUES:
            raise _problem(node, f"aliases expand to over {MAX_DEPTH} levels or {MAX_VALUES:,} values", "Use fewer")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _TAG + "null" else _typed(node) if is_factory_option(key) else node.value
        if isinstance(node, yaml.SequenceNode):
            lines.update({(*key, index): item.start_mark.line + 1 for index, item in enumerate(node.value)})
            return [plain(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        merged, own = _entries(node)
        values: dict[str, Any] = {}
        for mapping in reversed(merged):  # so that the first one wins
            values |= plain(mapping, key, depth + 1)
        for word, item in own:
            lines[*key, word.value] = word.start_mark.line + 1
            values[word.value] = plain(item, (*key, word.value), depth + 1)
        return values

    try:
        text = _indented_with_spaces(yaml.reader.Reader(data).prefix(len(data)).rstrip("\0"))
        _check_events(text)
        root = yaml.compose(text, _Loader)
        return root and plain(root, at, 0), lines
    except yaml.MarkedYAMLError as error:
        if "duplicate anchor" in (error.context or ""):
            error.problem, error.note = "an earlier anchor has the same name", "Rename one"
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{name}{line}: {error.problem}. {error.note or _SYNTAX_ADVICE}.") from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            raise JobError(f"{name} holds control characters. Save it as plain UTF-8 text.") from None
        line_number = os.fsencode(data).count(b"\n", 0, error.position) + 1
        raise JobError(f"{name}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:  # such as for a number with thousands of digits
        raise JobError(f"{name} cannot be read as YAML: {describe(error)}. Correct or simplify it.") from None


def _indented_with_spaces(text: str) -> str:
    """YAML forbids indenting with tabs. Accept a file that has no other indentation, and no `|` or `>` block."""
    if re.search(r"^\t* +[^\s#]|(^|\s)[|>][-+\d]*(\s+#.*)?\s*$", text, re.MULTILINE):
        return text
    return re.sub(r"^\t+", lambda tabs: tabs[0].expandtabs(2), text, flags=re.MULTILINE)


def _check_events(text: str) -> None:
    """Refuse deep nesting, through which composing would recurse, and scalars that do not mean what they seem to."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _problem(event, f"this nests more than {MAX_DEPTH} levels deep", "Flatten it")
        if isinstance(event, yaml.ScalarEvent):
            if event.tag not in (None, _TAG + "str"):
                raise _problem(event, "a value may have no tag but `!!str`", "Remove the tag")
            if not event.style and re.search(r"(?<!\w)\xa0|\xa0(?!\w)", event.value):
                raise _problem(event, "this has a no-break space", "Type an ordinary space, or quote the value")


def _entries(node: yaml.Node) -> tuple[list[yaml.Node], list[tuple[yaml.ScalarNode, yaml.Node]]]:
    """Return the mappings that a mapping merges in with `<<`, and its own keys and values."""
    merged, own, lines = list[yaml.Node](), [], dict[str, int]()
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a key must be plain text", "Put a value that holds `{` in quotes")
        is_merge = key.tag == _TAG + "merge"
        if key.value in lines:
            fix = "Join the two, as in `<<: [*a, *b]`" if is_merge else "Keep one of the two"
            raise _problem(key, f"`{key.value}` is already set on line {lines[key.value]}", fix)
        lines[key.value] = key.start_mark.line + 1
        if not is_merge:
            own.append((key, value))
            continue
        merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(part, yaml.MappingNode) for part in merged):
            raise _problem(key, "`<<` can only merge in keys", "Name their anchor, as in `<<: *base`")
    return merged, own


def _typed(node: yaml.ScalarNode) -> Any:
    """Give a factory's option its YAML type, except that `010` is ten, and `12:30` and dates are text."""
    if node.tag == _TAG + "int" and re.fullmatch(r"[-+]?0[0-7_]+", node.value):
        return int(node.value.replace("_", ""))
    is_typed = node.tag.removeprefix(_TAG) in ("bool", "int", "float") and ":" not in node.value
    return yaml.constructor.SafeConstructor().construct_object(node) if is_typed else node.value


def _problem(place: yaml.Node | yaml.Event, problem: str, fix: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark, note=fix)  # type: ignore[arg-type]
