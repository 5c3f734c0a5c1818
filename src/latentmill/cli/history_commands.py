"""The commands that manage a dataset's history: log, diff, tag, gc and compact."""

from dataclasses import asdict

import click

from latentmill.cli.output import json_option, print_json, say, table, wants_json
from latentmill.core.errors import JobError
from latentmill.core.messages import count, some


@click.command("log")
@click.argument("uri")
@json_option
def show_log(uri: str) -> None:
    """List the dataset's history (publishes, tags, gc runs and damage found), newest first."""
    from latentmill.store import log
    from latentmill.store.version import select, split_uri

    folder, _ = split_uri(uri)
    head, entries = log.at_head(folder, lambda head: (head, log.read_all(folder, head)[::-1]))
    select(folder, head, None)
    if wants_json():
        listed = [entry.model_dump(mode="json") for entry in entries]
        print_json({"versions": sorted(head.versions), "tags": head.tags, "entries": listed})
        return
    lines = [("entry", "time (UTC)", "kind", "version", "")]
    for entry in entries:
        version = ""
        if entry.kind == "publish":
            tags = [tag for tag, number in head.tags.items() if number == entry.current]
            marks = tags if entry.current in head.versions else ["removed"]
            version = f"v{entry.current}" + (f" ({', '.join(marks)})" if marks else "")
        lines.append((str(entry.number), f"{entry.time:%Y-%m-%d %H:%M:%S}", entry.kind, version, entry.note))
    say(table(lines))


@click.command()
@click.argument("before", metavar="URI")
@click.argument("after", metavar="URI")
@json_option
def diff(before: str, after: str) -> None:
    """Show what changed from the first version to the second."""
    from latentmill.cache.diff import differences
    from latentmill.store.version import Version

    old, new = Version.named(before), Version.named(after)
    changes = differences(old, new)
    if wants_json():
        print_json({"from": old.uri, "to": new.uri} | changes)
        return
    lines = [(kind.replace("_", " "), f"{len(names):,}", some(names)) for kind, names in changes.items() if names]
    say([f"{old.uri} to {new.uri}" + ("" if lines else ": no difference"), *table(lines)])


@click.command()
@click.argument("uri")
@click.argument("name")
@click.option("--delete", is_flag=True, help="Delete the tag.")
@json_option
def tag(uri: str, name: str, delete: bool) -> None:
    """Name a version, so that it opens as URI@NAME and gc keeps it."""
    from latentmill.store.marks import delete_tag, set_tag
    from latentmill.store.version import split_uri

    folder, selector = split_uri(uri)
    version = None
    if delete:
        delete_tag(folder, name)
    else:
        version = set_tag(folder, selector, name)
    say([f"{folder.uri}@{name} is " + (f"v{version}." if version else "deleted.")], err=True)
    print_json({"tag": name, "version": version})


@click.command()
@click.argument("uri")
@click.option("--keep", type=click.IntRange(1), required=True, metavar="N", help="Keep the newest N versions.")
@click.option(
    "--keep-days",
    type=click.FloatRange(0),
    default=7,
    show_default=True,
    metavar="DAYS",
    help="Also keep versions that were current, and files that were written, in the last DAYS days.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be removed. Write nothing.")
@json_option
def gc(uri: str, keep: int, keep_days: float, dry_run: bool) -> None:
    """Remove old untagged versions, and files that crashed runs left behind."""
    from latentmill.store.gc import collect
    from latentmill.store.version import split_uri

    folder, selector = split_uri(uri)
    if selector is not None:
        raise JobError(f"gc works on a whole dataset. Name {folder.uri}, and `tag` a version to keep it.")
    result = collect(folder, keep, keep_days, dry_run)
    removed, kept = (some(f"v{number}" for number in numbers[::-1]) for numbers in (result.removed, result.kept))
    files = _files(result.files, result.bytes)
    say([f"{'Would remove' if dry_run else 'Removed'} {files}. Versions removed: {removed}. Kept: {kept}."], err=True)
    print_json(asdict(result))


@click.command()
@click.argument("uri")
@json_option
def compact(uri: str) -> None:
    """Publish the same values again, without mostly dead or tiny shard files. Nothing is encoded."""
    from latentmill.store import compaction
    from latentmill.store.version import split_uri

    folder, selector = split_uri(uri)
    if selector is not None:
        raise JobError(f"compact works on the newest version. Name {folder.uri}, without @{selector}.")
    result = compaction.compact(folder)
    version, after = f"{folder.uri}@v{result.version}", _files(result.files_after, result.bytes_after)
    if result.published:
        before = _files(result.files_before, result.bytes_before)
        say([f"Published {version} with {after} in place of {before}. `latentmill gc` frees the old ones."], err=True)
    else:
        say([f"{version} is already compact: {after}."], err=True)
    print_json(asdict(result))


def _files(number: int, size: int) -> str:
    return f"{count(number, 'file')} ({size / 1e6:,.1f} MB)"
