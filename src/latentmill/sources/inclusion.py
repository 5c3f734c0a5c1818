"""Apply `source.include` and `source.exclude`."""

import re
from fnmatch import translate

from latentmill.config.job import SourceSpec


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
