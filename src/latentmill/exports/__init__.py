"""Write a version in the file layout of another project. Each layout is a function, listed in LAYOUTS."""

import os
from pathlib import Path
from pkgutil import resolve_name

LAYOUTS = {
    "lewm": "latentmill.exports.script_layouts:write_lewm",
    "cosmos": "latentmill.exports.script_layouts:write_cosmos",
    "navdreams": "latentmill.exports.script_layouts:write_navdreams",
    "gaussian": "latentmill.exports.script_layouts:write_gaussian",
    "tokens": "latentmill.exports.script_layouts:write_tokens",
    "webdataset": "latentmill.exports.tar_layout:write",
    "lingbot": "latentmill.exports.lingbot:write",
}


def export(uri: str, folder: str | os.PathLike[str], layout: str, suffix: str = "", force: bool = False) -> list[Path]:
    """Export a version and return the files written. They get their names only once all are complete."""
    from latentmill.exports.exporting import ExportedVersion, staged

    dataset = ExportedVersion(uri, layout)
    with staged(folder, suffix, force) as target:
        resolve_name(LAYOUTS[layout])(dataset, target)
    return list(target.partials)
