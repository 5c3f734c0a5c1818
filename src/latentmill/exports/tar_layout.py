"""The `webdataset` layout: tar files with one sample for each episode, and one .npy member for each field."""

import io
import json
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from latentmill.cache.task_embeddings import texts_of
from latentmill.exports.exporting import ExportedVersion, Target

TAR_BYTES = 2**30


def write(dataset: ExportedVersion, target: Target) -> None:
    cache, texts = dataset.cache, texts_of(dataset.cache)
    # WebDataset reads member names in lower case, and a slash in one would start another sample.
    members = {name: f"{quote(name, safe='')}.npy".lower() for name in [*cache.fields, *texts]}
    if len(set(members.values())) < len(members):
        raise dataset.refusal("cannot tell apart fields whose names differ only in case. Set `source.columns`")
    shards = []
    for number, positions in enumerate(_split_into_tars(dataset)):
        name = f"shard-{number:06d}.tar"
        with target.open(name) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for position in positions:
                _add(tar, f"{position:08d}.json", json.dumps(_description(dataset, position)).encode())
                for field, values in cache[position].items():
                    _add(tar, f"{position:08d}.{members[field]}", _as_npy(values))
        shards.append({"url": target.path(name).name, "nsamples": len(positions)})
    for name, text in texts.items():
        with target.open(f"empty_{name}.npy") as file:
            np.save(file, text.embedding(None))
    manifest = json.loads(dataset.manifest.model_dump_json(include={"alignment", "fields", "statistics"}))
    index = {"uri": cache.uri, "shardlist": shards, "members": members, "recipe": cache.recipe}
    for key in ("fields", "statistics"):  # by the names that the samples use
        stored = {name: dataset.manifest.stored_name(name) for name in cache.fields}
        manifest[key] = {name: manifest[key][own] for name, own in stored.items() if own in manifest[key]}
    target.write_text("dataset.json", json.dumps(index | manifest))


def _split_into_tars(dataset: ExportedVersion) -> Iterator[range]:
    start = size = 0
    for position, record in enumerate(dataset.records, 1):
        size += sum(stored.size for stored in record.slices.values())
        if size >= TAR_BYTES or position == len(dataset.records):
            yield range(start, position)
            start, size = position, 0


def _description(dataset: ExportedVersion, position: int) -> Mapping[str, Any]:
    record = dataset.records[position]
    keys = ("id", "episode", "first_frame", "length", "task", "split", "metadata")
    first_rows = {name: stored.first_row for name, stored in record.slices.items() if stored.first_row}
    return {key: getattr(record, key) for key in keys} | {"first_rows": first_rows}


def _as_npy(values: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), values, allow_pickle=False)
    return buffer.getvalue()


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))
