"""The files beside a video that hold its actions and columns."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError, JobError
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import ACTIONS, REWARDS, is_image
from latentmill.sources.formats import minerl
from latentmill.sources.readers import arrays, hdf5, tables
from latentmill.sources.readers.arrays import Array
from latentmill.sources.tree import Tree, stem

SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".npy", ".npz", *hdf5.SUFFIXES)
_TASK_KEYS = ("task", "texts", "language_instruction", "instruction")


class SideFiles:
    def __init__(self, tree: Tree, spec: SourceSpec) -> None:
        self._tree, self._spec = tree, spec
        self._in_folder: dict[str, list[FileInfo]] = defaultdict(list)
        self._by_stem: dict[str, list[FileInfo]] = defaultdict(list)
        self._by_lower_part: dict[str, list[FileInfo]] = defaultdict(list)
        for name, file in sorted(tree.ending(*SUFFIXES).items()):
            self._in_folder[posixpath.dirname(name)].append(file)
            self._by_stem[stem(name)].append(file)
            self._by_lower_part[stem(name).partition("/")[2]].append(file)

    def of(self, episode: str, is_folder: bool) -> list[FileInfo]:
        """As the job says; or else in its folder, under its name, or under its name in another top folder."""
        if self._spec.side_file:
            file = self._tree.beside.get(self.named_by_job(episode))
            return [file] if file else []
        own = self._by_stem[episode] + (self._in_folder[episode] if is_folder else [])
        top, _, lower = episode.partition("/")
        return own or (self._by_lower_part[lower] if lower and "video" in top.lower() else [])

    def named_by_job(self, episode: str) -> str:
        pattern = self._tree.side_pattern(self._spec)
        return pattern.replace("{id}", episode).replace("{name}", posixpath.basename(episode))


def read_side_files(files: Sequence[FileInfo], episode: str, spec: SourceSpec) -> dict[str, Array]:
    content: dict[str, Array] = {}
    for file in files:
        name = stem(posixpath.basename(file.uri))
        # A bare array under the episode's own name can only be its actions. Otherwise its file names it.
        found = _read(file, "actions" if name == posixpath.basename(episode) else name, spec)
        if twice := [key for key in found.keys() & content.keys() if found[key].shape]:
            raise EpisodeError(f"{file.uri} holds `{twice[0]}`, and so does another side file. Set `source.side_file`.")
        content |= found
    return content


def task_in(content: dict[str, Array]) -> str | None:
    texts = (arrays.load(content[key]) for key in _TASK_KEYS if key in content and content[key].dtype.kind == "U")
    return next((str(text.flat[0]) for text in texts if text.size), None) or None


def _read(file: FileInfo, name: str, spec: SourceSpec) -> dict[str, Array]:
    suffix = posixpath.splitext(file.uri)[1].lower()
    if suffix in hdf5.SUFFIXES:
        with closing(hdf5.Hdf5File(file)) as opened:
            keys = (key for key, array in opened.datasets(depth=3).items() if array.shape and not is_image(array.shape))
            return {key: opened.array(key) for key in keys}
    if suffix in (".csv", ".parquet"):
        table = tables.read_csv(file) if suffix == ".csv" else tables.read_parquet(file)
        plain = (column.name for column in table.schema if tables.is_plain(column.type))
        return {key: tables.to_numpy(table[key], f"{file.uri}: `{key}`") for key in plain}
    prefix = name if stem(posixpath.basename(file.uri)) in (*ACTIONS, *REWARDS) else ""
    if suffix in (".json", ".jsonl"):
        content = arrays.flatten(tables.read_json(file), prefix)
    elif suffix in arrays.SUFFIXES:
        content = arrays.read_arrays(file, prefix, spec.trust_pickle)
    else:
        raise JobError(f"`source.side_file` must end in one of {', '.join(SUFFIXES)} or .pt.")
    content = {key or name: values for key, values in content.items()}
    return minerl.modernised(content) if name == "rendered" else content
