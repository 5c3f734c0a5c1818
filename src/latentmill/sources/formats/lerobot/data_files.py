"""Find each episode's Parquet file. LeRobot's converter to v3.0 listed a file's first episode under the file before."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise

import pyarrow.parquet as pq

from latentmill.core.errors import EpisodeError
from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file
from latentmill.sources.damage import explained
from latentmill.sources.formats.lerobot.meta import ListedEpisode
from latentmill.sources.tree import concurrently


class DataFiles:
    """A file is opened only when one of its episodes is looked for."""

    def __init__(self, files: Mapping[str, FileInfo], episodes: Sequence[ListedEpisode]) -> None:
        self.files, self._episodes = files, episodes
        self._named = {listed.data for listed in episodes}
        # Nothing can be misplaced if there is no other file, or each episode has its own.
        is_certain = len(files) < 2 or len(self._named) == len(episodes) <= len(files)
        self._following = {} if is_certain else dict(pairwise(sorted(files, key=natural_key)))
        self._held = cache(lambda name: _episodes_in(files[name]) if name in files else range(0))

    def unlisted(self) -> list[str]:
        """The files that hold no listed episode."""
        if not (unnamed := self.files.keys() - self._named):
            return []
        return sorted(unnamed - {self.located(listed).data for listed in self._episodes})

    def that_may_hold(self, episodes: Iterable[ListedEpisode]) -> Iterator[str]:
        for name in dict.fromkeys(listed.data for listed in episodes):
            yield from (name, self._following.get(name, name))

    def located(self, listed: ListedEpisode) -> ListedEpisode:
        if not self._following or not (held := self._held(listed.data)) or listed.number in held:
            return listed
        if (following := self._following.get(listed.data)) and listed.number in self._held(following):
            return listed._replace(data=following)
        all_held = zip(self.files, concurrently(self._held, self.files), strict=True)
        others = [name for name, indices in all_held if listed.number in indices]
        return listed._replace(data=others[0]) if len(others) == 1 else listed


def _episodes_in(info: FileInfo) -> range:
    """The range of episodes in a data file, or an empty range if it is damaged. Usually the footer is enough."""
    with suppress(EpisodeError), explained(info), open_file(info) as stream:
        file = pq.ParquetFile(stream)
        column = [leaf.path for leaf in file.schema].index("episode_index")
        found = [file.metadata.row_group(group).column(column).statistics for group in range(file.num_row_groups)]
        if all(own and own.has_min_max for own in found):
            return range(min(own.min for own in found), max(own.max for own in found) + 1)
        indices = file.read(["episode_index"], use_threads=False)[0].to_numpy()
        return range(indices.min(), indices.max() + 1)
    return range(0)
