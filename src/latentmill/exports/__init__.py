"""Write a version in the file layout of another project. Each layout is a module, listed in LAYOUTS."""

import os
from pathlib import Path
from pkgutil import resolve_name

LAYOUTS = {
    "lewm": "latentmill.exports.lewm:write",
    "cosmos": "latentmill.exports.cosmos:write",
    "navdreams": "latentmill.exports.navdreams:write",
    "gaussian": "latentmill.exports.gaussian:write",
    "tokens": "latentmill.exports.tokens:write",
    "webdataset": "latentmill.exports.webdataset:write",
    "lingbot": "latentmill.exports.lingbot:write",
}


def export(uri: str, folder: str | os.PathLike[str], layout: str, suffix: str = "", force: bool = False) -> list[Path]:
    """Export a version and return the files written. They get their names only once all are complete."""
    from latentmill.exports.exported import Dataset
    from latentmill.exports.target import staged

    dataset = Dataset(uri, layout)
    with staged(folder, suffix, force) as target:
        resolve_name(LAYOUTS[layout])(dataset, target)
    return target.paths
