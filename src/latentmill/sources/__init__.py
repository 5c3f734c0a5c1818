"""Internal. One module for each input format. A new format is one module and one row of FORMATS."""

from pkgutil import resolve_name

from latentmill.core.errors import JobError, SourceError
from latentmill.core.job import SourceSpec
from latentmill.core.text import some, suggest
from latentmill.sources.source import Source, Tree

FORMATS = {
    "flat_hdf5": "latentmill.sources.flat_hdf5:FlatHdf5",
    "navdreams": "latentmill.sources.navdreams:NavDreams",
    "stacked": "latentmill.sources.stacked:Stacked",
    "numbered": "latentmill.sources.numbered:Numbered",
    "episodes": "latentmill.sources.episodes:Episodes",
}
FALLBACK = "episodes"  # a stray picture or checkpoint is enough for it, so every other format comes first


def source_class(name: str) -> type[Source]:
    if name not in FORMATS:
        raise JobError(f"`source.format` cannot be {name!r}. {suggest(name, FORMATS)}")
    return resolve_name(FORMATS[name])


def detect(spec: SourceSpec, tree: Tree) -> str:
    """The name of the source's format."""
    if spec.format != "auto":
        return spec.format
    found = [name for name in FORMATS if source_class(name).recognises(tree)]
    found = [name for name in found if name != FALLBACK] or found
    if len(found) > 1:
        raise JobError(f"{spec.path} could be read as {' or '.join(found)}. Set `source.format` to one of them.")
    if found:
        return found[0]
    if packed := tree.ending(".zst", ".gz", ".tar", ".tgz", ".zip"):
        raise SourceError(f"{next(iter(packed.values())).uri} is packed. Unpack it, and name the result.")
    expected = "; ".join(source_class(name).looks_for for name in FORMATS)
    raise SourceError(
        f"{spec.path} holds no episodes in a known format. Found: {some(tree.files, 5)}. Looked for: {expected}. "
        "Check `source.path`."
    )
