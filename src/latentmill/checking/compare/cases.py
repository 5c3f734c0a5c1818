"""Choose the episodes to compare, and pair what the other side gives with our records and cameras."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from latentmill.checking.compare.ours import Case, Ours
from latentmill.checking.compare.theirs import Files, Given, Script, arrays_in
from latentmill.checking.sample import evenly_spaced
from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.store.records import EpisodeRecord
from latentmill.store.version import by_episode

EPISODES = 3  # unless the call names them
MOST_LOOKED_FOR = 1000  # episodes, where only some have a file
STAGES = ("frames", "pixels", "latents", "actions", "text")

Records = Sequence[EpisodeRecord]


def find_cases(ours: Ours, theirs: Files | Script, named: Sequence[str]) -> list[Case]:
    episodes = by_episode(record for record in ours.version.records if not record.is_augmented)
    if unknown := [name for name in named if name not in episodes]:
        raise JobError(f"{ours.version.uri} has no episode {unknown[0]}. Choose from: {some(episodes)}.")
    names = list(episodes)
    tried = list(dict.fromkeys(named or [*evenly_spaced(names, EPISODES), *evenly_spaced(names, MOST_LOOKED_FOR)]))
    if isinstance(theirs, Script):
        return [case for name in named or tried[:EPISODES] for case in _from_script(ours, theirs, episodes[name])]
    each = (list(_from_files(ours, theirs, episodes[name])) for name in tried)
    found = list(islice(filter(None, each), len(named) or EPISODES))
    missing = [name for name in tried if name not in {cases[0].records[0].episode for cases in found}]
    if not found or (named and missing):
        first_frame = episodes[missing[0]][0].first_frame
        path = theirs.path(id=missing[0], camera=ours.cache.cameras[0], first_frame=first_frame)
        raise JobError(f"There is no file {path}. Check --against, in which {{id}} stands for: {some(missing, 3)}.")
    return [case for cases in found for case in cases]


def _from_files(ours: Ours, files: Files, records: Records) -> Iterator[Case]:
    """A file holds one clip, or else all clips of its episode."""
    for camera in ours.cache.cameras if "{camera}" in files.pattern else [None]:
        is_found = False
        for record in records:
            name = record.episode if "{first_frame}" in files.pattern else record.id
            if (content := files.read(files.path(id=name, camera=camera, first_frame=record.first_frame))) is not None:
                is_found = True
                yield from _cases(ours, [record], camera, content)
        if not is_found and (content := files.read(files.path(id=records[0].episode, camera=camera))) is not None:
            yield from _cases(ours, records, camera, content)


def _from_script(ours: Ours, script: Script, records: Records) -> Iterator[Case]:
    """It is called for each camera, or with `{camera: frames}` where cameras are tiled or treated differently."""
    recipe, first, episode = ours.recipe, records[0], ours.episode(records[0])
    facts = {**episode.columns, "id": first.episode, "task": episode.task}
    if len(recipe.named_cameras) > 1 and (recipe.tile or recipe.special_cameras):
        frames = {camera: ours.frames_as_stored(first, camera) for camera in recipe.named_cameras}
        yield from _cases(ours, records, None, script(frames, facts))
        return
    for camera in ours.cache.cameras:
        own = ours.frames_as_stored(first, ours.source_cameras(camera)[0])
        yield from _cases(ours, records, camera, script(own, facts | {"camera": camera}))


def _cases(ours: Ours, records: Records, camera: str | None, result: Any) -> Iterator[Case]:
    if isinstance(result, list) and result and isinstance(result[0], Mapping):  # a dict for each clip
        if len(result) != len(records):
            raise JobError(f"Episode {records[0].episode} has {len(records)} clips here, and {len(result)} are given.")
        for record, own in zip(records, result, strict=True):
            yield from _cases(ours, [record], camera, own)
        return
    arrays, cameras = arrays_in(result), ours.cache.cameras
    for own in [camera] if camera else cameras:
        given = _of_camera(arrays, own, cameras)
        if len(given) == 1 and (key := next(iter(given))) not in STAGES:
            is_field = ours.stored_name(Case(records, own, given), key)
            given = given if is_field else {"latents": given[key]}  # the only array in a file, whatever its name
        is_shared = any(given.get("latents") is array for array in _of_camera(arrays, None, cameras).values())
        if is_shared and not camera and len(cameras) > 1:
            raise JobError(
                f"The latents of episode {records[0].episode} do not say which camera they are of. Put {{camera}} "
                f"in the pattern, or name them like `latents.{cameras[0]}`."
            )
        yield Case(_with_their_frames(ours, records, given.get("frames")), own, given)


def _of_camera(arrays: Mapping[str, Given], camera: str | None, cameras: Sequence[str]) -> dict[str, Given]:
    """The arrays whose key names this camera or none, without the camera in their keys."""
    own = {}
    for key, given in arrays.items():
        # A camera may itself be called `pixels` or `frames`.
        named = [name for name in cameras if f".{name}." in f".{key}." and key not in STAGES]
        if not named:
            own[key] = given
        elif max(named, key=len) == camera:
            own[f".{key}.".replace(f".{camera}.", ".", 1).strip(".") or "latents"] = given
    return own


def _with_their_frames(ours: Ours, records: Records, frames: Given | None) -> Records:
    """A script may encode only one of an episode's clips, and say which."""
    if frames is None or len(records) == 1:
        return records
    same = (record for record in records if np.array_equal(ours.frame_numbers(record), frames.values.ravel()))
    return list(islice(same, 1)) or records
