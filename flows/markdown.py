"""Writing Markdown and table cells for Prefect's UI, in which the users' own text stays text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from uuid import UUID

from latentmill.core.messages import printable

# An underscore between two letters means nothing in Markdown, and so keeps ordinary names readable in the raw text.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])")
_CODE = re.compile(r"(?<![^\s(])`([^`|]+)`(?![^\s.,:;)'])")
_ACTIVE_IN_CELL = re.compile(r"`|\\\W|([*~]).*\1|<[\w/!?]|\]\(|&#?\w+;|(?<![^\W_])_.*_(?![^\W_])|^[#>]")


def text(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(words))


def message(words: str, names: Iterable[str] = ()) -> str:
    """One of our messages. Its `keys` become code, while backticks inside the `names` that it quotes stay."""
    return "".join(f"`{printable(part)}`" if is_code else text(part) for part, is_code in _split(words, names))


def cell(words: str, names: Iterable[str] = ()) -> str:
    """A cell of a table artifact, which the current UI shows as text and the old one as Markdown.

    A cell that the old UI would turn into an image, a link or emphasis becomes a code span.
    """
    plain = printable("".join(f"“{part}”" if is_code else part for part, is_code in _split(words, names)))
    if not _ACTIVE_IN_CELL.search(plain):
        return plain
    fence = _fence(plain, 1)
    return f"{fence} {plain} {fence}"


def commands(by_sentence: Mapping[str, str]) -> Iterator[str]:
    for sentence, command in by_sentence.items():
        fence = _fence(command, 3)
        yield f"{sentence}\n\n{fence}\n{command}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def run_link(name: str, run: UUID | str) -> str:
    return page_link(name, f"runs/flow-run/{run}")


def page_link(name: str, page: str) -> str:
    """Relative, so that it stays in the reader's UI and host. Pages that show Markdown are all two folders deep."""
    return f"[{text(name)}](../../{page})"


def _split(words: str, names: Iterable[str]) -> list[tuple[str, bool]]:
    """Each part, and whether it was in backticks."""
    if any("`" in name and name in words for name in names):
        return [(words, False)]
    return [(part, index % 2 == 1) for index, part in enumerate(_CODE.split(words))]


def _fence(words: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", words))])
