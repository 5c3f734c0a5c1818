"""`--against PATH`: also run latentmill's contenders with another checkout's package, and print the ratios.

The benchmark and its data are this checkout's, so a trial can use only the names that both packages have.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

other_src: Path | None = None
_figures: dict[str, list[tuple[float, float]]] = defaultdict(list)


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=_choose, metavar="PATH", help="compare with this checkout of latentmill")


def _choose(checkout: str) -> Path:
    global other_src
    other_src = Path(checkout, "src").resolve()
    if not (other_src / "latentmill/__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{checkout} has no src/latentmill. Name the root of a checkout.")
    return other_src


@contextmanager
def other_checkout() -> Iterator[None]:
    """Processes that start here import the other package. A spawned one gets its path from `sys.path`."""
    variable = os.pathsep.join(filter(None, [str(other_src), os.environ.get("PYTHONPATH")]))
    with patch.object(sys, "path", [str(other_src), *sys.path]), patch.dict(os.environ, PYTHONPATH=variable):
        yield


def compared(name: str, trial: Callable[[], Any], figure: Callable[[Any], float] = float) -> Any:
    """Return the trial's result with this checkout. With `--against`, also record both checkouts' figures.

    The trial must run latentmill in a fresh process, and start from the same state at each call. The checkouts take
    turns to go first.
    """
    if other_src is None:
        return trial()
    other_trial = other_checkout()(trial)
    if len(_figures[name]) % 2:
        other, own = other_trial(), trial()
    else:
        own, other = trial(), other_trial()
    _figures[name].append((figure(own), figure(other)))
    return own


def rows() -> list[tuple[str, ...]]:
    """For each name, the median of each checkout's figures, and the median and range of their ratios."""
    table = []
    for name, pairs in _figures.items():
        medians = (f"{statistics.median(figures):,.2f}" for figures in zip(*pairs, strict=True))
        ratios = [own / other for own, other in pairs]
        table.append((name, *medians, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"))
    return table
