"""Apply `source.include` and `source.exclude`, and name the included files that no episode reads."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import translate

from latentmill.config.job import SourceSpec
from latentmill.core.messages import count, natural_key, some
from latentmill.core.uris import FileInfo
from latentmill.filesystems.disk import BROKEN_LINK
from latentmill.sources import suffixes
from latentmill.sources.tree import Tree, stem

# Documentation, code and an operating system's own files hold no episode data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|citation|changelog).*|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|html|py|pyc|ipynb|sh|log|ya?ml|toml)",
    re.IGNORECASE,
)


class Choice:
    """Tells whether the job includes an episode. A pattern also matches itself, even if it contains `[` or `*`."""

    def __init__(self, spec: SourceSpec) -> None:
        self._include, self._exclude = _compile(spec.include), _compile(spec.exclude)

    def __call__(self, episode: str) -> bool:
        return bool(self._include.match(episode)) and not self.excludes(episode)

    def excludes(self, name: str) -> bool:
        return bool(self._exclude.match(name))


def _compile(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(rf"{translate(text)}|{re.escape(text)}\Z" for text in patterns) or "(?!)")


def unread_file_warnings(
    tree: Tree, spec: SourceSpec, format: str, read: Iterable[FileInfo], known_files: Collection[str]
) -> Iterator[str]:
    """One warning for broken links, and one for each suffix. Files that the job itself leaves out get none."""
    used = {file.uri for file in read}
    choice, left_out = Choice(spec), _left_out_by(spec)
    links, by_suffix = [], defaultdict(list)
    for name, file in tree.files.items():
        if file.uri in used or name in known_files:
            continue
        folder = posixpath.dirname(name)
        if any(map(choice.excludes, (name, stem(name), folder))) or not (choice(stem(name)) or choice(folder)):
            continue
        if file.stamp == BROKEN_LINK:
            links.append(name)
        elif not (name.lower().endswith(left_out) or _NOT_DATA.fullmatch(posixpath.basename(name))):
            by_suffix[posixpath.splitext(name)[1].lower().strip(".0123456789")].append(name)
    if links:
        yield f"Not read: {_listed(links, 'broken link')}. Mount or restore the targets."
    for _, names in sorted(by_suffix.items()):
        cause = f"The `{format}` format finds no episode for such a file. Check `source.format`"
        if spec.manifest:
            cause = f"No row of {spec.manifest} names such a file. Add one"
        yield f"Not read: {_listed(names, 'file')}. {cause}, or list it under `source.exclude`."


def _left_out_by(spec: SourceSpec) -> tuple[str, ...]:
    """The suffixes of the files among which the job makes its own choice."""
    chooses_columns = spec.columns is not None or spec.actions is not None or spec.side_file
    cameras = (*suffixes.VIDEOS, *suffixes.PICTURES) if spec.cameras else ()
    return (*cameras, *(suffixes.COLUMN_DATA if chooses_columns else ()))


def _listed(names: list[str], noun: str) -> str:
    return f"{count(len(names), noun)} ({some(sorted(names, key=natural_key), 3)})"
