"""Checking a published version against every checksum and schema, and logging what the next run must heal."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import safetensors.numpy

from latentmill.core.errors import BlockedError, DamageError, EpisodeError, JobError, MachineError
from latentmill.core.hashing import hash_bytes
from latentmill.core.text import count, natural_key
from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import TEXT_DTYPES, Entry, EpisodeRecord, Slice
from latentmill.store.shards import decode
from latentmill.store.version import Version, select, split_uri
from latentmill.validation.schemas import check_stored, check_table


@dataclass
class Verdict:
    uri: str
    episodes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)  # episodes, each with its first problem
    problem: str | None = None  # with the version's own files, which leaves its episodes unchecked
    logged: bool = False


def verify(uri: str) -> Verdict:
    folder, selector = split_uri(uri)
    head = log.head(folder)
    number = select(folder, head, selector)
    verdict, places = Verdict(f"{folder.uri}@v{number}"), set()
    try:
        version = Version.at(folder, head, number)
        check_table(version.rows, version.manifest.fields)
        if unstamped := {row.episode for row in version.rows} - version.stamps.keys():
            raise folder.damage(version.manifest.stamps.path, f"lacks {count(len(unstamped), 'episode')}")
    except (DamageError, BlockedError) as error:
        verdict.problem, places = str(error), {head.versions[number]}
    else:
        verdict.episodes = len(version.rows)
        for row, stored, problem in sorted(_faults(version), key=lambda fault: natural_key(fault[0].id)):
            verdict.damaged.setdefault(row.id, problem)
            places.add(stored.place)
    if places:
        select(folder, log.head(folder), f"v{number}")  # files that gc took meanwhile are no damage
        with suppress(MachineError, JobError):  # a reader may have no right to write
            log.at_head(folder, lambda head: _log_damage(folder, head, places))
            verdict.logged = True
    return verdict


def _faults(version: Version) -> Iterator[tuple[EpisodeRecord, Slice, str]]:
    folder = version.folder
    files: dict[str, list[tuple[EpisodeRecord, str, Slice]]] = defaultdict(list)
    for row in version.rows:
        for name, stored in row.slices.items():
            files[stored.file].append((row, name, stored))
    for file, slices in files.items():
        try:
            data = folder.read(file)
            tensors = safetensors.numpy.load(data)  # other readers go by the header, so it has to be whole too
        except (DamageError, safetensors.SafetensorError, KeyError) as error:
            problem = "is missing" if isinstance(error, DamageError) else "is truncated, or its header is damaged"
            yield from ((row, stored, f"{file} {problem}") for row, _, stored in slices)
            continue
        for row, name, stored in slices:
            is_text = stored.field.dtype in TEXT_DTYPES
            try:
                values = decode(folder, stored, data[stored.offset : stored.offset + stored.size])
                listed = tensors[name][stored.start : stored.start + (stored.size if is_text else stored.rows)]
                if hash_bytes(listed) != stored.checksum or not (is_text or listed.dtype == values.dtype):
                    raise KeyError(name)
                check_stored(name, values, stored, row)
            except DamageError:
                yield row, stored, f"{name} does not match its checksum in {file}"
            except KeyError:
                yield row, stored, f"the header of {file} is wrong about {name}"
            except EpisodeError as error:
                yield row, stored, f"{error}, in {file}"


def _log_damage(folder: Folder, head: Entry, places: set[str]) -> None:
    needs_healing = head.needs_healing
    with suppress(DamageError):
        if current := Version.current(folder, head):
            needs_healing |= any(stored.place in places for row in current.rows for stored in row.slices.values())
    if not places <= set(head.damaged):
        note, damaged = f"found {count(len(places), 'damaged part')}", sorted({*head.damaged, *places})
        log.append(folder, head, kind="verify", note=note, damaged=damaged, needs_healing=needs_healing)
