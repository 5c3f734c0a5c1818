"""Download a model's files from the Hugging Face Hub, all at one commit.

Files are asked for by name, as transformers does, since mirrors and proxies often cannot list a repository.
"""

import fnmatch
import json
import os
import posixpath
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars

from latentmill.core.errors import JobError, MachineError, describe, raise_if_machine_fault
from latentmill.core.messages import some

# Nearly every model of its kind has these, and would load with other settings without them.
_USUAL = ("preprocessor_config.json", "tokenizer_config.json")


def download(model: str, choices: Sequence[str], beside: Sequence[str]) -> tuple[str, str]:
    """Fetch the first of `choices` that the model has, and the files beside it. Return the folder and the pinned id."""
    snapshot = _Snapshot(model)
    with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
        is_found = any(snapshot.fetch_group(pattern, beside) for pattern in choices)
    if snapshot.folder and is_found:
        return str(snapshot.folder), f"{snapshot.repository}@{snapshot.revision}"
    with suppress(Exception):
        snapshot.problem = f"it has {some(hub.list_repo_files(snapshot.repository, revision=snapshot.revision))}"
    raise JobError(
        f"The weights {model} are not a path here, and the Hugging Face Hub did not provide {' or '.join(choices)}: "
        f"{snapshot.problem}. Check the name, `subfolder` and the network, and log in for a private model."
    )


class _Snapshot:
    def __init__(self, model: str) -> None:
        self.repository, _, revision = model.partition("@")
        self.revision = revision or "main"  # a commit, from the first file on
        self.folder: Path | None = None
        self.problem = "no file matches"
        self._unknown: set[str] = set()  # files that are not in the cache, and that the Hub gave no answer about

    @property
    def listed(self) -> set[str]:
        """The commit's files, if the cache has its listing."""
        with suppress(Exception):  # it has none
            if self._is_pinned or not self._is_reachable:  # a branch may have moved since
                return {file.path for file in hub.get_cached_repo_tree(self.repository, revision=self.revision)}
        return set()

    def fetch_group(self, pattern: str, beside: Sequence[str]) -> bool:
        """Whether the model has tensors that match. If so, they and their side files are now all in the cache."""
        inner = posixpath.dirname(pattern)
        patterns = [pattern, *(posixpath.join(inner, name) for name in beside)]
        names = [name for name in patterns if "*" not in name]
        if pattern in names and not self._fetch(pattern):
            self._check_whole([pattern])
            return False
        found = [name for name in names if self._fetch(name)]
        self._fetch_matching(patterns)
        if self.folder is None or not any(self.folder.glob(pattern)):
            return False
        lacking = tuple(name for name in _USUAL if not any(own.endswith(name) for own in found))
        usual = [name for name in names if name in self._unknown and posixpath.basename(name) in lacking]
        shards = [posixpath.join(inner, name) for name in _shards_of(self.folder / pattern)]
        self._check_whole(names, [*shards, *([] if self.listed else usual)])
        return True

    def _check_whole(self, names: Sequence[str], needed: Sequence[str] = ()) -> None:
        """Going on without a file that the model has would change the weights' hash, and perhaps the latents."""
        for name in [*sorted(self.listed.intersection(names)), *needed]:
            if not self._fetch(name):
                raise MachineError(
                    f"The cache lacks {name} of {self.repository}, and the Hugging Face Hub did not provide it: "
                    f"{self.problem}. Run `hf download {self.repository}` where the Hub can be reached."
                )

    def _fetch(self, name: str) -> bool:
        cached = None
        try:
            if self._is_pinned:
                cached = hub.try_to_load_from_cache(self.repository, name, revision=self.revision)
                if cached is None and (listed := self.listed) and name not in listed:
                    return False
            if cached is None:
                is_local = not self._is_reachable
                cached = hub.hf_hub_download(self.repository, name, revision=self.revision, local_files_only=is_local)
        except Exception as error:
            self._note(error)
            if (status := _status_of(error)) == 404:
                return False
            if status not in (400, 401, 403) and self._is_reachable:  # the file may well exist
                raise MachineError(
                    f"Downloading {name} of {self.repository} failed: {self.problem}. Run again."
                ) from None
            self._unknown.add(name)
        if isinstance(cached, str):  # anything else marks a file that the commit is known to lack
            self._pin(Path(cached).parents[name.count("/")])
        return isinstance(cached, str)

    def _fetch_matching(self, patterns: list[str]) -> None:
        """Without a listing, this finds only what the cache has."""
        try:
            self._pin(Path(hub.snapshot_download(self.repository, revision=self.revision, allow_patterns=patterns)))
        except Exception as error:
            self._note(error)
            if self.listed:
                self._check_whole([name for pattern in patterns for name in fnmatch.filter(self.listed, pattern)])

    def _pin(self, folder: Path) -> None:
        self.folder, self.revision = folder, folder.name

    def _note(self, error: Exception) -> None:
        if getattr(error, "errno", None):
            raise_if_machine_fault(error, f"Downloading {self.repository}")
        self.problem = describe(error.__cause__ or error)

    @property
    def _is_pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision))

    @cached_property
    def _is_reachable(self) -> bool:
        """Asked once, since a download tries for half a minute before it gives up."""
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.repository, "config.json", revision=self.revision))
        except Exception as error:
            return 0 < _status_of(error) < 500
        return True


def _status_of(error: BaseException) -> int:
    replies = (link.response for link in (error, error.__cause__) if isinstance(link, HfHubHTTPError))
    return next((reply.status_code for reply in replies if reply is not None), 0)


def _shards_of(index: Path) -> list[str]:
    if index.name.endswith(".index.json"):
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # loading the model reports the damage
            return sorted({os.path.basename(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    return []
