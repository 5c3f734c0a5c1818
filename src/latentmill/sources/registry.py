"""The table of source formats, and format detection."""

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name

from latentmill.config.job import SourceSpec
from latentmill.core.errors import JobError, SourceError, describe
from latentmill.core.messages import some, suggest
from latentmill.sources.evidence import Evidence
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

# A source that one of these reads must not change its format, and so its ids, when another format is added.
_ESTABLISHED = {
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
FORMATS = {
    **_ESTABLISHED,
    "dino_wm": "latentmill.sources.formats.dino_wm:DinoWm",
    "vpt": "latentmill.sources.formats.vpt:Vpt",
    "zarr_zip": "latentmill.sources.formats.zipped_buffer:ZippedBuffer",
    "webdataset": "latentmill.sources.formats.webdataset:WebDataset",
    "mcap": "latentmill.sources.formats.mcap_bags:McapBags",
    "swm_folder": "latentmill.sources.formats.swm_folder:SwmFolder",
    "swm_lance": "latentmill.sources.formats.swm_lance:SwmLance",
    "lerobot_lance": "latentmill.sources.formats.lerobot_lance:LeRobotLance",
    "maniskill": "latentmill.sources.formats.maniskill:ManiSkill",
    "droid": "latentmill.sources.formats.droid:Droid",
    "robotwin": "latentmill.sources.formats.robotwin:RoboTwin",
    "xpolicylab": "latentmill.sources.formats.robotwin:XPolicyLab",
    "minari": "latentmill.sources.formats.minari:Minari",
}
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


def candidates(tree: Tree) -> dict[str, Evidence]:
    """Every format that could read these files."""
    return {name: evidence for name in formats() if (evidence := source_class(name).evidence_in(tree))}


def detect(spec: SourceSpec, tree: Tree) -> str:
    """The name of the source's format."""
    if spec.format != "auto":
        return spec.format
    found = _strongest(spec, candidates(tree))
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


def _strongest(spec: SourceSpec, found: dict[str, Evidence]) -> list[str]:
    """A plugin wins over a built-in format. Otherwise the strongest evidence wins, and then an established format."""
    if plugins := [name for name in found if name not in FORMATS]:
        return plugins
    names = list(found)
    if "videos" in found:
        names = [name for name in names if name in _ESTABLISHED or not source_class(name).yields_to_videos(spec)]
    strongest = [name for name in names if found[name] == max(map(found.__getitem__, names))]
    return [name for name in strongest if name in _ESTABLISHED] or strongest
