"""Say what changed since the version before."""

from latentmill.cache.diff import differences
from latentmill.core.errors import Error
from latentmill.store import log
from latentmill.store.records import Manifest
from latentmill.store.version import Version


def changes_of(version: Version) -> tuple[str, dict[str, list[str]]]:
    """Return a sentence, and the names of what changed for each kind of change."""
    head = log.head(version.folder)
    if not (earlier := [number for number in head.versions if number < version.manifest.version]):
        return "There is no earlier version.", {}
    try:
        before = Version.at(version.folder, head, max(earlier))
        changes = _layout_changes(before.manifest, version.manifest) | differences(before, version)
    except Error as error:
        return f"v{max(earlier)} cannot be read. {error}", {}
    changes = {kind.replace("_", " "): names for kind, names in changes.items() if names}
    return f"Since v{max(earlier)}" + (":" if changes else ", nothing differs."), changes


def _layout_changes(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    old_cameras, new_cameras = (
        dict.fromkeys(field.camera for field in manifest.fields.values() if field.camera) for manifest in (old, new)
    )
    old_types, new_types = (
        {name: f"{field.dtype} {field.shape}" for name, field in manifest.fields.items()} for manifest in (old, new)
    )
    old_text, new_text = (manifest.text and manifest.text.recipe for manifest in (old, new))
    return {
        "cameras dropped": [name for name in old_cameras if name not in new_cameras],
        "cameras added": [name for name in new_cameras if name not in old_cameras],
        "fields dropped": [name for name in old_types if name not in new_types],
        "fields added": [name for name in new_types if name not in old_types],
        "fields changed": [
            f"{name} from {old_types[name]} to {now}"
            for name, now in new_types.items()
            if old_types.get(name, now) != now
        ],
        "source keys": [
            f"source.{key} from {_chosen(old, key)} to {_chosen(new, key)}"
            for key in ("cameras", "actions")
            if old.selection.get(key) != new.selection.get(key)
        ],
        "text embeddings": ["changed" if old_text and new_text else "added" if new_text else "dropped"]
        * (old_text != new_text),
    }


def _chosen(manifest: Manifest, key: str) -> str:
    if (chosen := manifest.selection.get(key)) is None:
        return "the default"
    return f"[{', '.join(chosen.values() if isinstance(chosen, dict) else chosen)}]"
