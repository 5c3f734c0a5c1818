"""Group a folder's pictures into series, and order each by the number or the time in their names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo
from latentmill.sources.tree import stem

_NUMBER = re.compile(r"[-_. ]*[0-9]+[-_. ]*(?=\D*$)")
_SECONDS = r"(?<![0-9])[12][0-9]{9}"  # since 1970
_DATE = r"(?<![0-9])20[0-9]{2}(?:[-_]?[0-9]{2}){2}[-_T ]?[0-9]{2}(?:[-_:.]?[0-9]{2}){2}"
_TIME = re.compile(
    rf"[-_. ]*(?:(?P<seconds>{_SECONDS}|^[0-9]+(?=\.))|{_DATE})(?:[-_.](?P<part>[0-9]+))?[-_. ]*(?=\D*$)"
)


def series(files: Mapping[str, FileInfo]) -> dict[str, list[FileInfo]]:
    """The pictures in order, by their name without its number or time: `rgb` for rgb_0.png."""
    # If a frame exists as both PNG and JPEG, the PNG sorts last and replaces the JPEG.
    by_stem = {stem(name): files[name] for name in sorted(files, key=lambda name: name.lower().endswith(".png"))}
    names = sorted(by_stem, key=natural_key)
    times = {name: match for name in names if (match := _TIME.search(name))}
    are_times = len(times) == len(names) and not _are_counters(list(times.values()))
    groups = _grouped(names, _NUMBER)
    if len(groups) > 1 and are_times:
        groups = _grouped(names, _TIME)
    if len(groups) > 1 and all(len(group) == 1 for group in groups.values()):  # such as a number and then a time
        groups = {"": names}
    if are_times:
        groups = {key: _in_time([times[name] for name in group]) for key, group in groups.items()}
    return {key: [by_stem[name] for name in group] for key, group in groups.items()}


def _grouped(names: list[str], varying: re.Pattern[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[varying.sub("", name, count=1)].append(name)
    return groups


def _are_counters(times: list[re.Match[str]]) -> bool:
    """In 1700000000_001 or 2.1, the first number is a recording or a camera if the second counts frames."""
    parts = [int(time["part"]) for time in times if time["part"] and (len(time["part"]) > 2 or len(time[0]) < 10)]
    return 2 * sum(after - before == 1 for before, after in pairwise(parts)) >= len(times)


def _in_time(times: list[re.Match[str]]) -> list[str]:
    """Unpadded, 7.5 may be half a second or 5 ns after 7. The right reading gives the steadier frame rate."""
    widths = {len(time["part"] or "") for time in times}
    if len(widths) == 1 or not all(time["seconds"] for time in times):
        return [time.string for time in times]
    width, first = max(widths), int(times[0]["seconds"])
    readings = [
        [int(time["seconds"]) - first + int(pad(time["part"] or "", width, "0")) / 10**width for time in times]
        for pad in (str.ljust, str.rjust)
    ]
    steadier = min(readings, key=lambda seconds: float(np.diff(np.sort(seconds)).std()))
    return [times[index].string for index in np.argsort(steadier, kind="stable")]
