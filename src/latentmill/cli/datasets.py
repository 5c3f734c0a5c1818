"""The commands that read a published dataset."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from latentmill.cli.output import json_option, say, table
from latentmill.core.text import count, some
from latentmill.reading.exports import LAYOUTS

if TYPE_CHECKING:
    from latentmill.store.records import Statistics
    from latentmill.store.version import Version


@click.command()
@click.argument("uri")
@json_option
def show(uri: str, as_json: bool) -> None:
    """Show a version's recipe, fields, statistics and failed episodes."""
    from latentmill.store.version import Version

    version = Version.named(uri)
    if as_json:
        shown = version.manifest.model_dump_json(exclude={"table", "stamps", "receipts"})
        click.echo(json.dumps({"uri": version.uri} | json.loads(shown)))
    else:
        say(describe_version(version))


@click.command()
@click.argument("uri")
@click.argument("folder", metavar="DIR")
@click.option("--layout", type=click.Choice(list(LAYOUTS)), required=True, help="The script whose files to write.")
@click.option("--suffix", default="", metavar="S", help="Add to each file's name, as in mu_S.npy.")
@click.option("--force", is_flag=True, help="Replace files that exist.")
def export(uri: str, folder: str, layout: str, suffix: str, force: bool) -> None:
    """Write a version in the layout that existing training code reads."""
    from latentmill.reading import exports

    paths = exports.export(uri, folder, layout, suffix, force)
    say([f"Wrote {count(len(paths), 'file')}: {some(map(str, paths), 5)}."], err=True)


def describe_version(version: "Version") -> Iterator[str]:
    from latentmill.reading.cache import Cache

    manifest, recipe = version.manifest, version.manifest.recipe
    settings = recipe.model_dump(exclude_defaults=True, exclude={"options", "weights", "revision"})
    settings |= {key: value for key, value in recipe.options.items() if value is not None}
    yield f"{version.uri}: {count(manifest.episodes, 'episode')}, {count(manifest.frames, 'frame')}"
    yield from table(
        [
            ("published", f"{manifest.created:%Y-%m-%d %H:%M} UTC by latentmill {manifest.release}"),
            ("source", f"{manifest.source} (actions {manifest.alignment.direction})"),
            ("weights", f"{manifest.weights} ({recipe.weights[:12]})" if recipe.weights else "none"),
            ("recipe", f"{recipe.hash[:12]}: " + ", ".join(f"{key}={value}" for key, value in settings.items())),
            ("computed in", some(manifest.precisions)),
        ]
    )
    yield ""
    rows = [("field", "dtype", "row shape", "min", "max", "mean", "std", "NaN")]
    for name, (stored, field) in zip(Cache(version).fields, manifest.fields.items(), strict=True):
        rows.append((name, field.dtype, str(field.shape), *_overall(manifest.statistics.get(stored))))
    yield from table(rows)
    if manifest.failures:
        yield ""
        yield f"{count(len(manifest.failures), 'episode')} failed:"
        yield from (
            f"  {failure['episode']} ({failure['stage']}): {failure['reason']}" for failure in manifest.failures
        )


def _overall(statistics: "Statistics | None") -> tuple[str, str, str, str, str]:
    """Min, max, mean, standard deviation and NaN count over all of a field's channels."""
    import numpy as np

    if statistics is None:
        return "", "", "", "", ""
    weights = statistics.count - np.array(statistics.nan)
    if not weights.any():
        return "", "", "", "", f"{sum(statistics.nan):,}"
    parts = (statistics.min, statistics.max, statistics.mean, statistics.std)
    low, high, means, stds = (np.array(part, float)[weights > 0] for part in parts)
    mean = np.average(means, weights=weights[weights > 0])
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=weights[weights > 0]))
    return f"{low.min():.4g}", f"{high.max():.4g}", f"{mean:.4g}", f"{std:.4g}", f"{sum(statistics.nan):,}"
