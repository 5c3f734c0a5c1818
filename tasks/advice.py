"""Rewording the command line's advice for a flow, which has parameters in place of flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from latentmill.core.errors import Error

_SET = re.compile(r"--set (checks\.max_\w+)=(\d+%)")
_FLAGS = {
    "--as NAME": "the parameter `as_name`",
    "--as cannot": "`as_name` cannot",
    "with --force": "with the parameter `force`",
    "with --episodes": "with the parameter `episodes`",
    "`latentmill show` or --json lists": "The artifact `failed-episodes` lists",
}


def for_flow(message: str) -> str:
    for flag, parameter in _FLAGS.items():
        message = message.replace(flag, parameter)
    return _SET.sub(r'`{"\1": "\2"}` in the parameter `overrides`', message)


def advised_overrides(message: str) -> dict[str, str]:
    return dict(_SET.findall(message))


@contextmanager
def errors_for_flow() -> Iterator[None]:
    """Prefect copies an error's message into the state and the log of the task or flow that raised it."""
    try:
        yield
    except Error as error:
        error.args = (for_flow(str(error)),)
        raise
