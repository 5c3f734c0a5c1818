"""Compare two versions by their manifests and episode tables, without reading any shard file."""

from latentmill.store.records import EpisodeRecord
from latentmill.store.version import Version


def differences(before: Version, after: Version) -> dict[str, list[str]]:
    """Return the settings and fields that differ, and the episode ids for each kind of change."""
    old, new = ({record.id: record for record in version.records} for version in (before, after))
    both = [(old[name], record) for name, record in new.items() if name in old]
    failed_before = {failure["episode"] for failure in before.manifest.failures}
    is_realigned = before.manifest.alignment != after.manifest.alignment
    first, second = before.manifest.recipe, after.manifest.recipe
    old_texts, new_texts = ({name: own.recipe for name, own in v.manifest.extra_texts.items()} for v in (before, after))
    texts = [f"extra.{name}" for name in old_texts | new_texts if old_texts.get(name) != new_texts.get(name)]
    return {
        "settings": first.differences(second) + first.part_differences(second) + texts + ["alignment"] * is_realigned,
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "latents_changed": [b.id for a, b in both if _content(a, latent=True) != _content(b, latent=True)],
        "columns_changed": [
            b.id
            for a, b in both
            if (_content(a, latent=False), a.task, a.split) != (_content(b, latent=False), b.task, b.split)
        ],
        "newly_failed": [f["episode"] for f in after.manifest.failures if f["episode"] not in failed_before],
        "fields_added": [name for name in after.manifest.fields if name not in before.manifest.fields],
        "fields_removed": [name for name in before.manifest.fields if name not in after.manifest.fields],
    }


def _content(record: EpisodeRecord, latent: bool) -> dict[str, object]:
    chosen = ((name, stored) for name, stored in record.slices.items() if bool(stored.field.camera) == latent)
    return {name: (stored.field, stored.first_row, stored.checksum) for name, stored in chosen}
