"""Build a dataset of many episodes in the real stored format, without encoding each episode.

A real run publishes the first source file. Each further file gets random frames and columns of its own, and a copy of
that run's shard files with its own values, checksums, episode records, stamps and column summaries. Only its `content`
hashes are stand-ins, and its receipts are links to the first one. A run must read neither.
"""

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import numpy as np
import pyarrow as pa

import latentmill
from benchmarks.common.measure import TRIVIAL
from latentmill.core.hashing import hash_bytes
from latentmill.core.statistics import Moments
from latentmill.fleet import sharding
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.planning.listing import Listing
from latentmill.pipeline.publishing.column_statistics import BLOCK_RECORDS, MOST_NEW_BLOCKS
from latentmill.pipeline.summaries import Summariser, method_for
from latentmill.store import log, receipts
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.records import Statistics, Summaries, SummaryBlock
from latentmill.store.table import STAMP_COLUMNS, slices_of, with_slices, write_parquet, write_stamps
from latentmill.store.version import Version

PER_FILE, FRAMES = 1000, 2
LATENTS, COLUMNS = "latents.pixels", {"actions": 2, "state": 3}


def job_in(root: Path) -> dict[str, Any]:
    return {"source": {"path": root / "source"}, "store": root, "datasets": {"latents": TRIVIAL}}


def write_source_file(root: Path, number: int, episodes: int = PER_FILE) -> dict[str, np.ndarray]:
    """Return its fields as the dataset stores them: [episodes, frames, channels]."""
    random, rows = np.random.default_rng(number), episodes * FRAMES
    pixels = random.integers(0, 256, (rows, 8, 8, 3), np.uint8)
    columns = {name: random.normal(size=(rows, width)).astype(np.float32) for name, width in COLUMNS.items()}
    (root / "source").mkdir(parents=True, exist_ok=True)
    with h5py.File(root / f"source/part_{number}.h5", "w") as file:
        file.update(pixels=pixels, ep_len=np.full(episodes, FRAMES), ep_offset=FRAMES * np.arange(episodes), **columns)
    fields = columns | {LATENTS: pixels[:, 0, 0].astype(np.float16)}
    return {name: values.reshape(episodes, FRAMES, -1) for name, values in fields.items()}


def build(root: Path, episodes: int) -> None:
    write_source_file(root, 0)
    with patch.object(sharding, "MOST_EPISODES", PER_FILE):  # one shard, whose files are then copied
        first = Version.named(latentmill.run(job_in(root), progress=False).datasets["latents"].uri)
    folder, (first_receipt,) = first.folder, first.manifest.receipts
    files = [write_source_file(root, number) for number in range(episodes // PER_FILE)]
    names = [receipts.new_name(unique_name(), 0, first.manifest.recipe.hash) for _ in files]
    table = pa.concat_tables(_copy(first, number, names[number], own) for number, own in enumerate(files))
    for name in names:
        os.link(folder.locate(first_receipt), folder.locate(receipts.receipt_path(name)))
    latents = Statistics.of(Moments.of(np.concatenate([own[LATENTS] for own in files])))
    statistics, summaries = _summarise(files)
    changes = {
        "version": 2,
        "episodes": episodes,
        "frames": episodes * FRAMES,
        "statistics": statistics | {LATENTS: latents},
        "summaries": folder.write(f"tables/{unique_name()}.summaries.json", encode_record(summaries)),
        "table": write_parquet(folder, "episodes", table),
        "stamps": write_stamps(folder, _stamps(Listing(load_job(job_in(root)).source))),
        "receipts": sorted([first_receipt, *map(receipts.receipt_path, names)]),
        "listing": Listing(load_job(job_in(root)).source).hash_as(first.manifest.source_format),
    }
    manifest = folder.write(f"versions/{unique_name()}.json", encode_record(first.manifest.model_copy(update=changes)))
    head = log.head(folder)
    log.append(folder, head, current=2, versions=head.versions | {2: manifest.path})


def _copy(first: Version, number: int, name: str, values: dict[str, np.ndarray]) -> pa.Table:
    """Write one source file's shard files, and return its episode records."""
    folder: Folder = first.folder
    contents: dict[str, np.ndarray] = {}
    slices = {}
    for field in first.manifest.fields:
        members = slices_of(first.table, field)
        path = receipts.shard_path(name, "latents" if field == LATENTS else "columns")
        data = contents.setdefault(path, np.frombuffer(folder.read(members["file"][0].as_py()), np.uint8).copy())
        members["file"] = [path] * PER_FILE
        if field in values:
            rows = values[field].reshape(PER_FILE, -1).view(np.uint8)
            data[members["offset"].to_numpy()[:, None] + np.arange(rows.shape[1])] = rows
            members["checksum"] = [hash_bytes(row.tobytes()) for row in rows]
        slices[field] = pa.table(members)
    for path, data in contents.items():
        Path(folder.locate(path)).write_bytes(data.tobytes())
    table, ids = with_slices(first.table, slices), pa.array(f"part_{number}/{n}" for n in range(PER_FILE))
    hashes = pa.array(hash_bytes(name.encode()) for name in ids.to_pylist())
    for column, array in (("id", ids), ("episode", ids), ("content", hashes)):
        table = table.set_column(table.column_names.index(column), column, array)
    return table


def _summarise(files: list[dict[str, np.ndarray]]) -> tuple[dict[str, Statistics], Summaries]:
    episodes = len(files) * PER_FILE
    size = max(BLOCK_RECORDS, episodes // MOST_NEW_BLOCKS)
    statistics, by_block = {}, {start: {} for start in range(0, episodes, size)}
    for name in COLUMNS:
        values = np.concatenate([own[name] for own in files])
        total = Summariser(method := method_for("float32", values.size), "float32")
        for start, columns in by_block.items():
            (block := Summariser(method, "float32")).add(values[start : start + size])
            columns[name] = block.summary()
            total.merge(columns[name])
        statistics[name] = total.statistics()
    blocks = [SummaryBlock(records=min(size, episodes - start), columns=own) for start, own in by_block.items()]
    return statistics, Summaries(blocks=blocks)


def _stamps(listing: Listing) -> pa.Table:
    stamps = listing.stamps
    files = {episode: file for file, episodes in listing.groups.items() for episode in episodes}
    return pa.table([list(stamps), list(stamps.values()), [files[name] for name in stamps]], schema=STAMP_COLUMNS)
