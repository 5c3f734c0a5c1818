"""Which episodes a flow run looks at. Beside ids, `episodes` takes the words `(all)` and `(failed)`."""

from collections.abc import Sequence

from latentmill.config.job import Job, Request
from latentmill.core.errors import JobError
from latentmill.core.report import Fix
from latentmill.pipeline.planning.planner import make_plan
from latentmill.store.folder import Folder, unique_name
from latentmill.store.version import Version
from latentmill.tasks.wording import ALL

FAILED = "(failed)"  # Prefect refuses parameters above 512 KiB, so their ids may not fit


def request_for(job: Job, force: bool, episodes: Sequence[str] | None, limit: int | None, dry_run: bool) -> Request:
    # The run form leaves out an empty list, so a missing one does not show that all were meant.
    if force and not (episodes or (episodes is None and (limit or dry_run))):
        raise JobError(
            "`force` has nothing to encode, since `episodes` is empty. Name some.",
            fixes=[Fix("To encode every episode again", "force", True)],
        )
    if episodes and ALL in episodes:
        episodes = None
    elif episodes and FAILED in episodes:
        named = [name for name in episodes if name != FAILED]
        force = force and bool(named)  # failed episodes are read again without it
        failing = _failing(job, with_unpublished=not force)
        episodes = None if failing is None else list(dict.fromkeys([*named, *failing]))
    return Request.checked(force=force, episodes=episodes, limit_episodes=limit)


def _failing(job: Job, with_unpublished: bool) -> list[str] | None:
    """The episodes that are set aside, and all that a blocked run left unpublished. None if that is every episode.

    A blocked run's failures are in no version. Its other episodes cost nothing, and a version must not lack them.
    """
    names: list[str] = []
    for dataset in make_plan(job, Request(), unique_name()).datasets.values():
        if version := Version.newest(Folder(dataset.uri)):
            names += [failure["episode"] for failure in version.manifest.failures]
        if with_unpublished and dataset.receipts:
            if not (version and dataset.carries_over):
                return None
            names += [*dataset.to_read, *dataset.adopted]
    return names
