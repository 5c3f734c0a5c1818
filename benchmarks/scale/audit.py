"""How the audit's time and memory grow with the episodes, and how large the report gets.

Each episode has 100 frames, 64 latent values in a step, and 7 channels each of actions and state. All are random walks
of their own, but every hundredth episode is a noisy, trimmed copy of the one before, which the audit must find.
A real run publishes one episode. The others are written straight into shard files, in the stored format.
The report gets the audit's columns as metadata, as annotations would bring them. It has no source frames to show.
"""

import csv
import json
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import latentmill
from benchmarks.common.measure import TRIVIAL, Targets, isolated, parser_of, print_table, stopwatch
from latentmill.core.alignment import Column
from latentmill.core.spreadsheet import from_cell
from latentmill.core.statistics import Moments
from latentmill.store import log
from latentmill.store.folder import encode_record, unique_name
from latentmill.store.records import Statistics
from latentmill.store.shards import Piece, write_shard
from latentmill.store.table import to_table, write_parquet
from latentmill.store.version import Version

PER_FILE, FRAMES, LATENT, CHANNELS, COPY_EVERY, TRIM = 1000, 100, 64, 7, 100, 15


def episodes_of_file(number: int) -> list[dict[str, np.ndarray]]:
    random = np.random.default_rng(number)
    actions = random.standard_normal((PER_FILE, FRAMES, CHANNELS), np.float32)
    latents = random.standard_normal((PER_FILE, FRAMES, LATENT), np.float32).cumsum(1)
    fields = {"actions": actions, "state": actions.cumsum(1) - actions, "latents.frames": latents.astype(np.float16)}
    episodes = [{name: values[index] for name, values in fields.items()} for index in range(PER_FILE)]
    for index in range(1, PER_FILE, COPY_EVERY):
        episodes[index] = copy = {name: values[TRIM:].copy() for name, values in episodes[index - 1].items()}
        copy["latents.frames"] += random.normal(0, 0.5, (FRAMES - TRIM, LATENT))
    return episodes


def build(root: Path, episodes: int) -> None:
    (source := root / "source/first").mkdir(parents=True)
    np.save(source / "frames.npy", np.random.default_rng(0).integers(0, 256, (FRAMES, 8, 8, 3), np.uint8))
    job = {"source": {"path": source.parent}, "store": root, "datasets": {"latents": TRIVIAL}}
    first = Version.named(latentmill.run(job, progress=False).datasets["latents"].uri)
    folder, tables, frames = first.folder, [], 0
    for number in range(episodes // PER_FILE):
        pieces = [_pieces(episode) for episode in episodes_of_file(number)]
        records = []
        for index, slices in enumerate(write_shard(folder, f"shards/{unique_name()}.latents.safetensors", pieces)):
            name, length = f"part_{number}/{index}", slices["steps"].rows
            records.append(replace(first.records[0], id=name, episode=name, content=name, length=length, slices=slices))
            frames += length
        fields = {name: piece.field for name, piece in pieces[0].items()}
        tables.append(to_table(records, fields))
    statistics = {name: Statistics.of(Moments.of(values)) for name, values in episodes_of_file(0)[0].items()}
    _publish(first, pa.concat_tables(tables), episodes=episodes, frames=frames, fields=fields, statistics=statistics)


def _publish(last: Version, table: pa.Table, **changes: Any) -> None:
    folder, number = last.folder, last.manifest.version + 1
    changes |= {"version": number, "table": write_parquet(folder, "episodes", table)}
    manifest = folder.write(f"versions/{unique_name()}.json", encode_record(last.manifest.model_copy(update=changes)))
    head = log.head(folder)
    log.append(folder, head, current=number, versions=head.versions | {number: manifest.path})


def _pieces(episode: dict[str, np.ndarray]) -> dict[str, Piece]:
    return {
        "latents.frames": Piece.of(Column(episode["latents.frames"]), "latent", camera="frames"),
        "steps": Piece.of(Column(np.arange(len(episode["state"]))), "steps"),
        "actions": Piece.of(Column(episode["actions"], follows="rows"), "actions"),
        "state": Piece.of(Column(episode["state"], follows="frames"), "column"),
    }


def measure(root: Path, episodes: int) -> tuple[float, float, float]:
    """The command's seconds, processor seconds and peak MB."""
    import pandas as pd

    from latentmill.cli.main import cli

    before = time.process_time()
    with stopwatch() as seconds:
        cli(["audit", f"{root}/latents", "--out", f"{root}/audit.csv"], standalone_mode=False)
    busy = time.process_time() - before
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    found = pd.read_csv(root / "audit.csv")
    joined = found.index[found.id != found.group].tolist()
    assert joined == list(range(1, episodes, COPY_EVERY)), f"{len(joined)} episodes joined another"
    return seconds[0], busy, peak


def measure_report(root: Path) -> tuple[float, float]:
    """The command's seconds, and the page's MB."""
    from latentmill.cli.main import cli

    with open(root / "audit.csv", encoding="utf-8-sig") as file:
        cells = [
            json.dumps({key: from_cell(cell) for key, cell in row.items() if cell}) for row in csv.DictReader(file)
        ]
    last = Version.named(root / "latents")
    place = last.table.column_names.index("metadata")
    _publish(last, last.table.set_column(place, "metadata", pa.array(cells, pa.large_string())))
    with stopwatch() as seconds:
        cli(["report", f"{root}/latents", "--out", f"{root}/report.html"], standalone_mode=False)
    return seconds[0], (root / "report.html").stat().st_size / 1e6


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, nargs="*", default=[10_000, 100_000], help="multiples of 1,000")
    targets, results = Targets(), {}
    for size in parser.parse_args().episodes:
        with tempfile.TemporaryDirectory() as scratch:
            isolated(build, Path(scratch), size)
            results[size] = (*isolated(measure, Path(scratch), size), *isolated(measure_report, Path(scratch)))
    rows = ((f"{size:,}", *(f"{figure:,.1f}" for figure in figures)) for size, figures in results.items())
    print_table(("Episodes", "Seconds", "Processor seconds", "Peak MB", "Report: seconds", "Report: MB"), *rows)
    for size, (seconds, _, peak, _, page) in results.items():
        if 10 * size in results:
            targets.at_most(f"seconds: {10 * size:,} over {size:,}", results[10 * size][0] / seconds, 12)
        if size == 100_000:
            targets.at_most("seconds for 100,000", seconds, 600)
            targets.at_most("peak MB for 100,000", peak, 2000)
            targets.at_most("the report's MB for 100,000", page, 20)
    targets.finish()


if __name__ == "__main__":
    main()
