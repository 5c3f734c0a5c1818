"""Find and read the files beside a video that hold its actions and other columns."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError, JobError, SourceError
from latentmill.core.metadata import MAX_VALUE_BYTES
from latentmill.core.uris import FileInfo, resolve
from latentmill.sources import suffixes
from latentmill.sources.columns import ACTIONS, REWARDS, below, is_image, unsupported_type
from latentmill.sources.damage import ColumnError, explained
from latentmill.sources.file_finder import FileFinder
from latentmill.sources.filetypes import arrays, csv_files, hdf5, images, tables
from latentmill.sources.filetypes.arrays import Array
from latentmill.sources.formats.video_folders import minerl
from latentmill.sources.tree import Tree, stem

ACTION_WORD = re.compile(r"(?<![a-z])actions?(?![a-z])", re.IGNORECASE)
_MOST_OPENED = 8  # files that are opened to see whether they hold actions
_ROW_FILES = (".json", *suffixes.ARRAYS, *suffixes.PICKLES)
_ROW_OF_NUMBERS = re.compile(r"(?=.*\d)[-+\d.e,;\s]+", re.IGNORECASE)


@dataclass
class SideData:
    columns: dict[str, Array] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # what is not read, and why
    attributes: dict[str, Any] = field(default_factory=dict)  # of an HDF5 file
    lists: dict[str, list[Any]] = field(default_factory=dict)  # of a JSON file, as written. Short ones are metadata
    caption: str | None = None
    starts_at_one: bool = False  # whether there is a file for each row, and the first has the number 1

    def add_all(self, other: "SideData", where: str) -> None:
        if twice := [key for key in other.columns.keys() & self.columns.keys() if other.columns[key].shape]:
            raise EpisodeError(f"{where} holds `{twice[0]}`, and so does another side file. Set `source.side_file`.")
        self.columns |= other.columns
        self.skipped |= other.skipped
        self.attributes |= other.attributes
        self.lists |= other.lists
        self.caption = self.caption or other.caption

    def add(self, key: str, read: Callable[[], np.ndarray]) -> None:
        try:
            self.columns[key] = read()
        except ColumnError as error:
            self.skipped[key] = error.summary


class SideFiles:
    def __init__(self, tree: Tree, spec: SourceSpec) -> None:
        self._tree, self._spec = tree, spec
        self._named = FileFinder(tree.beside.values())
        self._in_folder: dict[str, list[FileInfo]] = defaultdict(list)
        self._by_stem: dict[str, list[FileInfo]] = defaultdict(list)
        self._below_top: dict[str, list[FileInfo]] = defaultdict(list)  # by the stem without its first folder
        self._captions: dict[str, list[FileInfo]] = defaultdict(list)
        for name, file in sorted(tree.ending(suffixes.CAPTION).items()):
            self._captions[stem(name)].append(file)
        for name, file in sorted(tree.ending(*suffixes.SIDE_FILES).items()):
            self._in_folder[posixpath.dirname(name)].append(file)
            self._by_stem[stem(name)].append(file)
            self._below_top[stem(name).partition("/")[2]].append(file)

    def of(self, episode: str, is_folder: bool) -> list[FileInfo]:
        """The files that the job names. Otherwise those in the episode's folder, or with its name in any top folder."""
        if self._spec.side_file:
            return self._named.find(self._tree.side_file_of(self._spec, episode))
        if self._tree.is_one_file:
            return [file for file in self._tree.beside.values() if not _is_caption(file)]
        own = self._by_stem[episode] + (self._in_folder[episode] if is_folder else [])
        top, _, rest = episode.partition("/")
        return own or (self._below_top[rest] if rest and "video" in top.lower() else [])

    def caption_of(self, episode: str) -> list[FileInfo]:
        """The text file with the episode's name, if there is one."""
        if self._tree.is_one_file:
            return self._named.find(resolve(stem(self._spec.path) + suffixes.CAPTION))
        return self._captions[episode][:1]


def _is_caption(file: FileInfo) -> bool:
    return file.uri.lower().endswith(suffixes.CAPTION)


def file_with_actions(files: Mapping[str, FileInfo], spec: SourceSpec) -> FileInfo | None:
    """A file whose path or keys mention actions. Of files whose names differ only in numbers, one is opened."""
    kinds: dict[str, FileInfo] = {}
    for name in sorted(name for name in files if name.lower().endswith(suffixes.COLUMN_DATA)):
        if ACTION_WORD.search(name):
            return files[name]
        kinds.setdefault(re.sub("[0-9]+", "", posixpath.basename(name)), files[name])
    by_size = sorted(kinds.values(), key=lambda file: -file.size)  # per-step data is larger than metadata
    return next((file for file in by_size[:_MOST_OPENED] if _has_action_key(file, spec)), None)


def _has_action_key(file: FileInfo, spec: SourceSpec) -> bool:
    if file.uri.lower().endswith(suffixes.PICKLES):  # only a pickle that the job names is loaded
        return False
    with suppress(EpisodeError, SourceError, JobError), explained(file):
        if file.uri.lower().endswith(suffixes.HDF5):
            with closing(hdf5.Hdf5File(file)) as opened:
                return bool(opened.root.visit(ACTION_WORD.search))
        data = _read(file, stem(posixpath.basename(file.uri)), spec)
        numeric = (key for key, array in data.columns.items() if array.shape and array.dtype.kind in "biuf")
        return any(map(ACTION_WORD.search, (*numeric, *data.skipped)))
    return False


def read_side_files(files: Sequence[FileInfo], episode: str, spec: SourceSpec) -> SideData:
    """A table that cannot be understood fails the episode, unless the other files have all that the job needs."""
    data, refusal = SideData(), None
    if "*" in (spec.side_file or ""):
        data = _read_rows([file for file in files if not _is_caption(file)], spec)
        files = list(filter(_is_caption, files))
    for file in files:
        name = stem(posixpath.basename(file.uri))
        try:
            # A bare array is named after its file. If the file has the episode's name, the array is the actions.
            found = _read(file, "actions" if name == posixpath.basename(episode) else name, spec)
        except ColumnError as error:
            data.skipped[posixpath.basename(file.uri)], refusal = error.summary, error
            continue
        data.add_all(found, file.uri)
    has_actions = spec.actions is not None or below(data.columns, ACTIONS)
    if refusal and not (has_actions and data.columns.keys() >= {*(spec.actions or ()), *(spec.columns or ())}):
        raise refusal
    return data


def _read_rows(files: Sequence[FileInfo], spec: SourceSpec) -> SideData:
    """Stack files that hold a row each. A bare array is named after the pattern's last word: `pose` in `pose/*.npy`."""
    if not files or not all(file.uri.lower().endswith(_ROW_FILES) for file in files):
        raise JobError(f"With a `*`, `source.side_file` must end in one of {', '.join(_ROW_FILES)}.")
    images.check_numbers(files)
    words = re.findall(r"[^\W\d_]+", re.sub(r"\{.*?\}", "", stem(spec.side_file or "")))
    rows = (_read(file, words[-1] if words else "actions", spec).columns for file in files)
    steps = [{key: arrays.load(array) for key, array in row.items()} for row in rows]
    return SideData(arrays.flatten(steps), starts_at_one=images.number_of(files[0]) == 1)


def _read_caption(file: FileInfo) -> SideData:
    """A text file that is no caption is named as unread, since the job may not have asked for it."""
    if file.size > MAX_VALUE_BYTES:
        return SideData(skipped={"caption": f"Its text file has more than {MAX_VALUE_BYTES // 1024} KiB."})
    text = "\n".join(tables.read_text(file, errors="replace").splitlines()).strip()
    if csv_files.UNDECODED in text:
        return SideData(skipped={"caption": "Its text file is not UTF-8. Save it as UTF-8."})
    if "\n" in text and _ROW_OF_NUMBERS.fullmatch(text.rpartition("\n")[2]):
        return SideData(skipped={"caption": "Its text file holds rows of numbers. To read them, save them as CSV."})
    return SideData(caption=text or None)


def _read(file: FileInfo, name: str, spec: SourceSpec) -> SideData:
    suffix = posixpath.splitext(file.uri)[1].lower()
    if suffix == suffixes.CAPTION:
        return _read_caption(file)
    if suffix in suffixes.HDF5:
        return _read_hdf5(file)
    if suffix == ".csv":
        # Only the file's own name can say what rows without a header are.
        bare = name.lower() if stem(posixpath.basename(file.uri)).lower() in (*ACTIONS, *REWARDS) else None
        return _read_table(csv_files.read_csv(file, [*(spec.actions or ()), *(spec.columns or ())], bare), file)
    if suffix == ".parquet":
        return _read_table(tables.read_parquet(file), file)
    prefix = name if stem(posixpath.basename(file.uri)) in (*ACTIONS, *REWARDS) else ""
    document = None
    if suffix in (".json", ".jsonl"):
        content = arrays.flatten(document := tables.read_json(file), prefix)
    elif suffix in suffixes.ARRAYS:
        content = arrays.read_arrays(file, prefix, spec.trust_pickle)
    elif suffix in suffixes.PICKLES:
        content = arrays.read_pickle(file, prefix, spec.trust_pickle)
    else:
        raise JobError(f"`source.side_file` must end in one of {', '.join(suffixes.SIDE_FILES)}, .pt, .pkl or .txt.")
    content = {key or name: values for key, values in content.items()}
    return SideData(minerl.modernised(content) if name == "rendered" else content, lists=lists_in(document, prefix))


def lists_in(document: Any, name: str) -> dict[str, list[Any]]:
    return {key: value for key, value in json_leaves(document, name) if key and isinstance(value, list)}


def json_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested JSON objects, by their dotted names."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_leaves(item, f"{name}.{key}" if name else key)
    elif value is not None:
        yield name, value


def _read_hdf5(file: FileInfo) -> SideData:
    with closing(hdf5.Hdf5File(file)) as opened:
        found, skipped = opened.contents(depth=3)
        data = SideData(skipped=skipped, attributes=opened.metadata())
        for key, array in found.items():
            if is_image(array.shape):
                data.skipped[key] = "It holds pictures, and only the videos are read as cameras."
            elif array.shape:
                data.add(key, partial(opened.array, key))
        return data


def _read_table(table: pa.Table, file: FileInfo) -> SideData:
    data = SideData()
    for key, column in zip(table.column_names, table.columns, strict=True):
        if not tables.is_plain(column.type):
            data.skipped[key] = unsupported_type(column.type)
        elif column.type == pa.string() and any(csv_files.UNDECODED in (text or "") for text in column.to_pylist()):
            data.skipped[key] = "Its text is not UTF-8. Save the file as CSV UTF-8."
        elif csv_files.UNDECODED in key:
            data.skipped[key] = "Its name is not UTF-8. Save the file as CSV UTF-8."
        else:
            data.add(key, partial(tables.to_numpy, column, f"{file.uri}: `{key}`"))
    return data
