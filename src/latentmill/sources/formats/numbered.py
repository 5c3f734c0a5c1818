"""Numbered shards of one stream: `frames_N.npy` with `actions_N.npy`. Each shard is an episode."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import SourceError
from latentmill.core.uris import FileInfo
from latentmill.sources.assemble import assemble, read_folder, wanted_files
from latentmill.sources.inclusion import Choice
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_NAME = re.compile(r"(?P<key>.+)_(?P<number>[0-9]+)\.npy", re.IGNORECASE)


class Numbered(Source):
    looks_for = "shards named frames_N.npy"
    alignment = "arriving"  # action t is the prompt for frame t

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any(re.search(r"(^|/)frames_[0-9]+\.npy$", name.lower()) for name in tree.files)

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        # Pair the files by number. If they were paired by position, one lost file would shift all later ones.
        shards: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        for name in sorted(tree.files):
            if match := _NAME.fullmatch(posixpath.basename(name)):
                shard = shards[posixpath.dirname(name), int(match["number"])]
                if (other := shard.setdefault(_plain_name(name), name)) != name:
                    raise SourceError(f"{self.spec.path}: {other} and {name} have the same number. Remove one.")
        ids = {
            (folder, number): stem(shard.get("frames.npy", posixpath.join(folder, f"frames_{number}.npy")))
            for (folder, number), shard in shards.items()
        }
        is_included = Choice(self.spec)
        with_actions = {key[0] for key, shard in shards.items() if "actions.npy" in shard and is_included(ids[key])}
        for (folder, number), shard in shards.items():
            files = wanted_files({plain: tree.files[name] for plain, name in shard.items()}, self.spec)
            needed = ["frames", *(["actions"] if folder in with_actions and self.spec.actions is None else [])]
            absent = [f"{key}_{number}.npy" for key in needed if f"{key}.npy" not in files]
            if len(absent) < len(needed):
                first = next(iter(files.values())).uri
                problem = f"{first} has no {absent[0]} beside it. Restore that file." if absent else None
                yield EpisodeRef(
                    ids[folder, number], tuple(files.values()), problem=problem, files_missing=bool(absent)
                )

    def read(self, ref: EpisodeRef) -> Episode:
        files: dict[str, FileInfo] = {_plain_name(file.uri): file for file in ref.files}
        return assemble(self.spec, read_folder(files, self.spec), files["frames.npy"].uri)


def _plain_name(path: str) -> str:
    return _NAME.sub(r"\g<key>.npy", posixpath.basename(path)).lower()
