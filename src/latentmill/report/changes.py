"""Say what changed since the version before."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from latentmill.cache.diff import differences
from latentmill.core.errors import Error
from latentmill.store import log
from latentmill.store.records import Manifest
from latentmill.store.version import Version

_TITLES = {
    "added": "episodes added",
    "removed": "episodes removed",
    "columns_changed": "columns, instruction or split changed",
}


def changes_of(version: Version) -> tuple[str, dict[str, list[str]]]:
    """Return a sentence, and the names of what changed for each kind of change."""
    head = log.head(version.folder)
    if not (earlier := [number for number in head.versions if number < version.manifest.version]):
        return "There is no earlier version.", {}
    try:
        before = Version.at(version.folder, head, max(earlier))
        changes = differences(before, version) | _metadata_changes(before, version)
    except Error as error:
        return f"v{max(earlier)} cannot be read. {error}", {}
    old, new = before.manifest, version.manifest
    changes["settings"] = list(_setting_changes(old, new, changes["settings"]))
    changes |= _layout_changes(old, new)
    changes = {_TITLES.get(kind, kind.replace("_", " ")): names for kind, names in changes.items() if names}
    return f"Since v{max(earlier)}" + (":" if changes else ", nothing differs."), changes


def _setting_changes(old: Manifest, new: Manifest, differing: list[str]) -> Iterator[str]:
    """Add the values to the names of the recipe's settings that differ, and add the source's settings."""
    before, after = _settings(old), _settings(new)
    for name in differing:
        yield from list(_described(name, before.get(name), after.get(name))) or [name]
    yield from _described("source", before["source"], after["source"])


def _settings(manifest: Manifest) -> dict[str, Any]:
    digest = manifest.recipe.weights
    return manifest.recipe.model_dump(mode="json") | {
        "weights": digest and f"{manifest.weights} ({digest[:12]})",
        "alignment": asdict(manifest.alignment),
        "source": {"path": manifest.source} | manifest.selection | manifest.source_settings,
    }


def _described(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old or {}, Mapping) and isinstance(new or {}, Mapping) and (old or new):
        for key in {**(old or {}), **(new or {})}:
            yield from _described(f"{name}.{key}", (old or {}).get(key), (new or {}).get(key))
    elif old != new:
        yield f"{name} from {_as_in_job(old)} to {_as_in_job(new)}"


def _as_in_job(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_in_job, value))}]"
    return "the default" if value is None else value if isinstance(value, str) else json.dumps(value)


def _metadata_changes(before: Version, after: Version) -> dict[str, list[str]]:
    old, new = ({record.episode: record.metadata for record in version.records} for version in (before, after))
    changed = [name for name, own in new.items() if old.get(name, own) != own]
    keys = (key for name in changed for key in old[name] | new[name] if old[name].get(key) != new[name].get(key))
    return {"metadata_changed": changed, "metadata_keys": list(dict.fromkeys(keys))}


def _layout_changes(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    old_cameras, new_cameras = (
        dict.fromkeys(field.camera for field in manifest.fields.values() if field.camera) for manifest in (old, new)
    )
    old_types, new_types = (
        {name: f"{field.dtype} {field.shape}" for name, field in manifest.fields.items()} for manifest in (old, new)
    )
    old_text, new_text = (manifest.text and manifest.text.recipe for manifest in (old, new))
    return {
        "cameras_removed": [name for name in old_cameras if name not in new_cameras],
        "cameras_added": [name for name in new_cameras if name not in old_cameras],
        "fields_changed": [
            f"{name} from {old_types[name]} to {now}"
            for name, now in new_types.items()
            if old_types.get(name, now) != now
        ],
        "text_embeddings": ["changed" if old_text and new_text else "added" if new_text else "dropped"]
        * (old_text != new_text),
    }
