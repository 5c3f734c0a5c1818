"""Internal. Writing a version in the layout of the script that it replaces. A layout is one module and one row."""

import os
from pathlib import Path
from pkgutil import resolve_name

LAYOUTS = {
    "lewm": "latentmill.exports.lewm:write",
    "cosmos": "latentmill.exports.cosmos:write",
    "navdreams": "latentmill.exports.navdreams:write",
    "gaussian": "latentmill.exports.gaussian:write",
    "tokens": "latentmill.exports.tokens:write",
}


def export(uri: str, folder: str | os.PathLike[str], layout: str, suffix: str = "", force: bool = False) -> list[Path]:
    """Return the files written. They appear only once all are complete."""
    from latentmill.exports.dataset import Dataset
    from latentmill.exports.target import staged

    dataset = Dataset(uri, layout)
    with staged(folder, suffix, force) as target:
        resolve_name(LAYOUTS[layout])(dataset, target)
    return target.paths
