"""The table of source formats, and format detection."""

from collections.abc import Collection
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name

from latentmill.config.job import SourceSpec
from latentmill.core.errors import JobError, SourceError, describe
from latentmill.core.messages import some, suggest
from latentmill.sources.source import Evidence, Source
from latentmill.sources.tree import Tree

FORMATS = {
    "lerobot": "latentmill.sources.formats.lerobot.in_parquet:LeRobot",
    "lerobot_lance": "latentmill.sources.formats.lerobot.in_lance:LeRobotLance",
    "rlds": "latentmill.sources.formats.rlds:Rlds",
    "robomimic": "latentmill.sources.formats.hdf5_layouts.robomimic:Robomimic",
    "libero": "latentmill.sources.formats.hdf5_layouts.robomimic:Libero",
    "aloha": "latentmill.sources.formats.hdf5_layouts.aloha:Aloha",
    "droid": "latentmill.sources.formats.hdf5_layouts.droid:Droid",
    "maniskill": "latentmill.sources.formats.hdf5_layouts.maniskill:ManiSkill",
    "robotwin": "latentmill.sources.formats.hdf5_layouts.robotwin:RoboTwin",
    "xpolicylab": "latentmill.sources.formats.hdf5_layouts.robotwin:XPolicyLab",
    "hdf5": "latentmill.sources.formats.hdf5_layouts.plain:PlainHdf5",
    "minari": "latentmill.sources.formats.minari:Minari",
    "zarr": "latentmill.sources.formats.replay_buffers.zarr_buffer:ReplayBuffer",
    "zarr_zip": "latentmill.sources.formats.replay_buffers.zipped_buffer:ZippedBuffer",
    "dreamer": "latentmill.sources.formats.replay_buffers.dreamer:DreamerEpisodes",
    "dreamer_chunks": "latentmill.sources.formats.replay_buffers.dreamer:DreamerChunks",
    "drq": "latentmill.sources.formats.replay_buffers.dreamer:DrqEpisodes",
    "flat_hdf5": "latentmill.sources.formats.swm.in_hdf5:FlatHdf5",
    "swm_lance": "latentmill.sources.formats.swm.in_lance:SwmLance",
    "swm_folder": "latentmill.sources.formats.swm.in_folders:SwmFolder",
    "webdataset": "latentmill.sources.formats.webdataset_tars:WebDataset",
    "mcap": "latentmill.sources.formats.recordings.bags:McapBags",
    "rosbag": "latentmill.sources.formats.recordings.bags:RosBags",
    "vpt": "latentmill.sources.formats.video_folders.vpt:Vpt",
    "camera_folders": "latentmill.sources.formats.video_folders.videos:CameraFolders",
    "videos": "latentmill.sources.formats.video_folders.videos:Videos",
    "dino_wm": "latentmill.sources.formats.array_files.dino_wm:DinoWm",
    "stacked": "latentmill.sources.formats.array_files.sequences:Stacked",
    "numbered": "latentmill.sources.formats.array_files.sequences:Numbered",
    "navdreams": "latentmill.sources.formats.array_files.sequences:NavDreams",
    "episodes": "latentmill.sources.formats.array_files.per_episode:Episodes",
    "manifest": "latentmill.sources.formats.manifests.manifest:ManifestSource",
}
ENTRY_POINTS = "latentmill.sources"

# Raise a revision when a reader now lists or reads something else. The next run then reads each episode of that format
# once more, and frames that come out the same keep their latents. A new release alone makes it read nothing.
SHARED_REVISION = 2  # for a change to what all formats use
REVISIONS: dict[str, int] = {}  # added to it, by format


def revision_of(format: str) -> int:
    return SHARED_REVISION + REVISIONS.get(format, 0)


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


def detect(spec: SourceSpec, tree: Tree, recorded: Collection[str] = ()) -> str:
    """The name of the source's format. `recorded` has the formats of the job's published datasets.

    Episode ids depend on the format, so a recorded one is kept for as long as it recognises the files.
    """
    if spec.manifest:
        return "manifest"
    if spec.format != "auto":
        return spec.format
    kept = sorted(name for name in set(recorded) & formats().keys() if source_class(name).recognises(tree))
    if len(kept) > 1:
        raise JobError(
            f"The job's datasets were published as {' and '.join(kept)}, and a run reads {spec.path} in one format. "
            "Give each its own job, or set `source.format`."
        )
    return kept[0] if kept else _strongest(spec, tree)


def _strongest(spec: SourceSpec, tree: Tree) -> str:
    """A plugin wins over a built-in format. Otherwise the strongest evidence wins."""
    found = candidates(tree)
    if spec.side_file and "videos" in found:  # only these formats read it, and the others would ignore it in silence
        found = {name: found[name] for name in found if name in ("videos", "camera_folders") or name not in FORMATS}
    plugins = [name for name in found if name not in FORMATS]
    best = plugins or [name for name in found if found[name] == max(found.values())]
    if len(best) > 1:
        raise JobError(f"{spec.path} could be read as {' or '.join(best)}. Set `source.format` to one of them.")
    if best:
        return best[0]
    if packed := tree.ending(".zst", ".gz", ".tar", ".tgz", ".zip"):
        raise SourceError(f"{next(iter(packed.values())).uri} is packed, which is not supported. Unpack it first.")
    expected = "; ".join(source_class(name).looks_for for name in formats())
    raise SourceError(
        f"{spec.path} holds no episodes in a known format. Found: {some(tree.files, 5)}. Looked for: {expected}. "
        "Check `source.path`."
    )
