"""How two versions differ, from their tables alone."""

from latentmill.store.records import EpisodeRecord
from latentmill.store.version import Version


def differences(before: Version, after: Version) -> dict[str, list[str]]:
    """The settings that differ, and the ids of the episodes in each kind of change."""
    old, new = ({row.id: row for row in version.rows} for version in (before, after))
    both = [(old[name], row) for name, row in new.items() if name in old]
    failed_before = {failure["episode"] for failure in before.manifest.failures}
    is_realigned = before.manifest.alignment != after.manifest.alignment
    return {
        "settings": before.manifest.recipe.differences(after.manifest.recipe) + ["alignment"] * is_realigned,
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "latents_changed": [b.id for a, b in both if _content(a, latent=True) != _content(b, latent=True)],
        "columns_changed": [
            b.id for a, b in both if (_content(a, False), a.task, a.split) != (_content(b, False), b.task, b.split)
        ],
        "newly_failed": [f["episode"] for f in after.manifest.failures if f["episode"] not in failed_before],
    }


def _content(row: EpisodeRecord, latent: bool) -> dict[str, object]:
    chosen = ((name, stored) for name, stored in row.slices.items() if (stored.field.role == "latent") == latent)
    return {name: (stored.field, stored.first_row, stored.checksum) for name, stored in chosen}
