"""Internal. Writing a version in the layout of the script that it replaces. A layout is one module and one row."""

import os
from pathlib import Path
from pkgutil import resolve_name

LAYOUTS = {
    "lewm": "latentmill.reading.exports.lewm:write",
    "cosmos": "latentmill.reading.exports.cosmos:write",
    "navdreams": "latentmill.reading.exports.navdreams:write",
    "gaussian": "latentmill.reading.exports.gaussian:write",
    "tokens": "latentmill.reading.exports.tokens:write",
}


def export(uri: str, folder: str | os.PathLike[str], layout: str, suffix: str = "", force: bool = False) -> list[Path]:
    """Return the files written. They appear only once all are complete."""
    from latentmill.reading.exports.dataset import Dataset
    from latentmill.reading.exports.target import staged

    dataset = Dataset(uri, layout)
    with staged(folder, suffix, force) as target:
        resolve_name(LAYOUTS[layout])(dataset, target)
    return target.paths
