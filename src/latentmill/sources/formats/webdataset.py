"""WebDataset tars, read in place. A sample is an episode: the members whose names agree up to their first dot."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.sources import suffixes
from latentmill.sources.assemble import FRAME_NAMES
from latentmill.sources.evidence import Evidence, outnumbers_loose_files
from latentmill.sources.filetypes import images
from latentmill.sources.filetypes.tar_archive import Member, embedded, members
from latentmill.sources.formats.webdataset_fields import episode_of
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree


class WebDataset(Source):
    looks_for = "WebDataset tars with a video, or other frames, in each sample"
    evidence = Evidence.CONTAINER
    doubts = ("WebDataset does not say whether an action leaves its frame or led to it. Check `source.alignment`.",)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        tars = [file for _, file in sorted(tree.ending(".tar").items())[:3]]
        return outnumbers_loose_files(tree, ".tar") and any(map(_starts_with_episodes, tars))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            listings = {file: pool.submit(_samples, file) for file in tree.named(".tar").values()}
            yield from tree.parts(tree.named(".tar"), lambda file: listings[file].result())

    def read(self, ref: EpisodeRef) -> Episode:
        own = [Member(*member) for member in json.loads(ref.notes)]
        fields = {_split(member.name)[1]: embedded(ref.files[0], member) for member in own}
        return episode_of(self.spec, fields, f"{ref.files[0].uri}/{_split(own[0].name)[0]}")


def _split(name: str) -> tuple[str, str]:
    """A member's key and its field, with the dot: `a/7` and `.wrist.mp4` for a/7.wrist.mp4."""
    folder, base = posixpath.split(name)
    key, dot, field = base.partition(".")
    return posixpath.join(folder, key), dot + field.lower()


def _is_field(member: Member) -> bool:
    """WebDataset skips the same members: hidden ones, those with no suffix, and its own `__meta__`."""
    return "." in (base := posixpath.basename(member.name)) and not base.startswith(".") and member.name[:2] != "__"


def _starts_with_episodes(tar: FileInfo) -> bool:
    """False for an ordinary archive of some other layout, and for a dataset with one picture in each sample."""
    has_frames: dict[str, bool] = defaultdict(bool)
    with suppress(EpisodeError):
        for key, field in (_split(member.name) for member in islice(filter(_is_field, members(tar)), 64)):
            is_array = field == ".npz" or (field.endswith((".npy", ".npz")) and field.split(".")[1] in FRAME_NAMES)
            has_frames[key] |= is_array or field.endswith(suffixes.VIDEOS) or images.is_frame(field)
    return any(has_frames.values()) and 2 * sum(has_frames.values()) >= len(has_frames)


def _samples(tar: FileInfo) -> list[EpisodeRef]:
    samples: dict[str, list[Member]] = defaultdict(list)
    problems, key = {}, None
    try:
        for member in filter(_is_field, members(tar)):
            samples[key := _split(member.name)[0]].append(member)
    except EpisodeError as error:
        if key is None:
            raise
        problems[key] = str(error)  # the last sample may lack some of its members
    for key, own in samples.items():
        if len({_split(member.name)[1] for member in own}) < len(own):
            problems[key] = f"{tar.uri} has several samples with the key `{key}`. Give each its own key."
        for member in (member for member in own if member.is_link):
            problems[key] = f"{tar.uri}/{member.name} is a link or a sparse file. Write the tar with plain files."
    return [EpisodeRef(key, (tar,), problem=problems.get(key), notes=json.dumps(own)) for key, own in samples.items()]
