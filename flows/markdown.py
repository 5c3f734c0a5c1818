"""Writing Markdown for Prefect's UI, in which the users' own text stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from uuid import UUID

from latentmill.core.messages import printable
from latentmill.flows.commands import Command, as_json
from latentmill.tasks.wording import split_code

# An underscore between two letters means nothing in Markdown, and so keeps ordinary names readable in the raw text.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])")


def text(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(words))


def message(words: str, names: Iterable[str] = ()) -> str:
    """One of our messages. Its `keys` become code, while backticks inside the `names` that it quotes stay."""
    return "".join(f"`{printable(part)}`" if is_code else text(part) for part, is_code in split_code(words, names))


def commands(listed: Iterable[Command]) -> Iterator[str]:
    for command in listed:
        fence = _fence(command.line, 3)
        yield f"{command.purpose}:\n\n{fence}\n{command.line}\n{fence}"
        if command.form:
            values = (f"{_code(name)} to {_code(as_json(value))}" for name, value in command.form.items())
            yield f"Or, in the run form, set {' and '.join(values)}."


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def run_link(name: str, run: UUID | str) -> str:
    return page_link(name, f"runs/flow-run/{run}")


def page_link(name: str, page: str) -> str:
    """Relative, so that it stays in the reader's UI and host. Pages that show Markdown are all two folders deep."""
    return f"[{text(name)}](../../{page})"


def _code(words: str) -> str:
    fence = _fence(words, 1)
    return f"{fence}{words}{fence}"


def _fence(words: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", words))])
