"""The table of source formats, and format detection."""

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name

from latentmill.config.job import SourceSpec
from latentmill.core.errors import JobError, SourceError, describe
from latentmill.core.text import some, suggest
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

FORMATS = {
    "flat_hdf5": "latentmill.sources.formats.flat_hdf5:FlatHdf5",
    "navdreams": "latentmill.sources.formats.navdreams:NavDreams",
    "stacked": "latentmill.sources.formats.stacked:Stacked",
    "numbered": "latentmill.sources.formats.numbered:Numbered",
    "lerobot": "latentmill.sources.formats.lerobot:LeRobot",
    "robomimic": "latentmill.sources.formats.robomimic:Robomimic",
    "libero": "latentmill.sources.formats.robomimic:Libero",
    "aloha": "latentmill.sources.formats.aloha:Aloha",
    "zarr": "latentmill.sources.formats.replay_buffer:ReplayBuffer",
    "dreamer": "latentmill.sources.formats.dreamer:DreamerEpisodes",
    "dreamer_chunks": "latentmill.sources.formats.dreamer:DreamerChunks",
    "drq": "latentmill.sources.formats.dreamer:DrqEpisodes",
    "rlds": "latentmill.sources.formats.rlds:Rlds",
    "camera_folders": "latentmill.sources.formats.videos:CameraFolders",
    "videos": "latentmill.sources.formats.videos:Videos",
    "episodes": "latentmill.sources.formats.episodes:Episodes",
}
# One stray file is enough for these to match, so they are chosen only if no other format does, and in this order.
FALLBACKS = ("camera_folders", "videos", "episodes")
ENTRY_POINTS = "latentmill.sources"


@cache
def formats() -> dict[str, str]:
    """The built-in formats, and those that other packages add."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)} | FORMATS


def source_class(name: str) -> type[Source]:
    if name not in formats():
        raise JobError(f"`source.format` cannot be {name!r}. {suggest(name, formats())}")
    try:
        return resolve_name(formats()[name])
    except (ImportError, AttributeError) as error:
        raise JobError(f"The format `{name}` does not load: {describe(error)}. Fix or remove its package.") from error


def detect(spec: SourceSpec, tree: Tree) -> str:
    """The name of the source's format."""
    if spec.format != "auto":
        return spec.format
    found = [name for name in formats() if source_class(name).recognises(tree)]
    found = [name for name in found if name not in FORMATS] or found  # a plugin wins over a built-in format
    found = [name for name in found if name not in FALLBACKS] or found[:1]
    if len(found) > 1:
        raise JobError(f"{spec.path} could be read as {' or '.join(found)}. Set `source.format` to one of them.")
    if found:
        return found[0]
    if packed := tree.ending(".zst", ".gz", ".tar", ".tgz", ".zip"):
        raise SourceError(f"{next(iter(packed.values())).uri} is packed, which is not supported. Unpack it first.")
    expected = "; ".join(source_class(name).looks_for for name in formats())
    raise SourceError(
        f"{spec.path} holds no episodes in a known format. Found: {some(tree.files, 5)}. Looked for: {expected}. "
        "Check `source.path`."
    )
