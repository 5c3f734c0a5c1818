"""Accept tabs and no-break spaces between the values of a job file. YAML refuses the first and misreads the second."""

import re
from bisect import bisect_left
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scanner import RoundTripScanner
from ruamel.yaml.tokens import ScalarToken

from latentmill.core.errors import JobError

_NO_BREAK = "\u00a0"
# Indentation, and the gaps after `:`, `,` or `-`, before a comment, and at the end of a line.
_GAP = re.compile(
    r"(?P<indent>^[ \t\xa0]+)|(?<=[:,-])[ \t\xa0]+|(?<![ \t\xa0])[ \t\xa0]+(?:$|(?<=[ \t])(?=#))", re.MULTILINE
)
_FIRST_INDENT = re.compile(r"^[ \t\xa0]*(?=[^ \t\xa0\n])", re.MULTILINE)


def with_plain_spaces(text: str, name: str) -> str:
    """Replace tabs and no-break spaces with spaces outside values, and leave every value as it was written."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\t" not in text and _NO_BREAK not in text:
        return text
    gaps = _gaps_and_their_values(text)
    indents = [gap for gap, value in gaps.values() if gap["indent"] and not value and _precedes_content(gap)]
    _check_one_kind(indents, name)
    indents_with_no_break = any(_NO_BREAK in gap[0] for gap in indents)

    def replacement(gap: re.Match[str]) -> str:
        _, value = gaps[gap.start()]
        if value is None:
            return _as_spaces(gap)
        if not (gap["indent"] and (gap[0][0] == "\t" or indents_with_no_break)):
            return gap[0]
        # A later line of a value. In a block scalar, whatever goes beyond the first line's indentation is text.
        width = value.block_indent or len(gap[0])
        return " " * len(gap[0][:width].expandtabs(2)) + gap[0][width:]

    return _GAP.sub(replacement, text)


class _TabScanner(RoundTripScanner):
    """Keeps a tab between the words of an unquoted value. YAML allows that, but ruamel.yaml does not."""

    def scan_plain_spaces(self, indent: Any, start_mark: Any) -> Any:
        length = 0
        while self.reader.peek(length) in " \t":
            length += 1
        if "\t" not in (gap := self.reader.prefix(length)):
            return super().scan_plain_spaces(indent, start_mark)
        self.reader.forward(length)
        return [gap]


def yaml_reader() -> YAML:
    reader = YAML()
    reader.Scanner = _TabScanner
    return reader


class _Value:
    """A scalar's place in the text whose gaps are all spaces. A block scalar starts after its `|` or `>` line."""

    def __init__(self, token: ScalarToken, spaced: str) -> None:
        self.is_block = token.style in ("|", ">")
        self.start = token.start_mark.index
        self.end = token.end_mark.index
        if self.is_block:
            self.start += len(spaced[self.start : self.end].partition("\n")[0])
        self.block_indent = 0  # in characters of the original text


def _gaps_and_their_values(text: str) -> dict[int, tuple[re.Match[str], _Value | None]]:
    """Map each gap's position to the gap and the value that it lies in. The YAML scanner says where values are."""
    spaced = _GAP.sub(_as_spaces, text)
    values = [_Value(token, spaced) for token in yaml_reader().scan(spaced) if isinstance(token, ScalarToken)]
    starts = [value.start for value in values]
    gaps: dict[int, tuple[re.Match[str], _Value | None]] = {}
    growth = 0  # how much longer `spaced` is than `text`, up to this gap
    for gap in _GAP.finditer(text):
        position = gap.start() + growth
        growth += len(_as_spaces(gap)) - len(gap[0])
        before = bisect_left(starts, position) - 1
        value = values[before] if before >= 0 and position < values[before].end else None
        if value and value.is_block and not value.block_indent and (first := _FIRST_INDENT.search(text, gap.start())):
            value.block_indent = len(first[0])
        gaps[gap.start()] = gap, value
    return gaps


def _as_spaces(gap: re.Match[str]) -> str:
    if not gap["indent"]:
        return " " if gap[0].strip(" ") else gap[0]
    if gap[0][0] == " " and _precedes_content(gap):  # a tab after spaces may be a block scalar's text
        return gap[0].replace(_NO_BREAK, " ")
    return " " * len(gap[0].expandtabs(2))


def _precedes_content(gap: re.Match[str]) -> bool:
    return gap.string[gap.end() : gap.end() + 1] not in ("", "\n", "#")


def _check_one_kind(indents: list[re.Match[str]], name: str) -> None:
    tab = next((gap for gap in indents if "\t" in gap[0]), None)
    space = next((gap for gap in indents if gap[0].strip("\t")), None)
    if tab and space:
        tab_line, space_line = (gap.string.count("\n", 0, gap.start()) + 1 for gap in (tab, space))
        raise JobError(
            f"{name}, line {tab_line}: this line is indented with a tab and line {space_line} with spaces, so its "
            "depth is unclear. Indent with spaces throughout."
        )
