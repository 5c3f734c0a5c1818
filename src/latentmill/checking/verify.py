"""Check a published version against every checksum and schema, and log what the next run must heal."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from latentmill.core.alignment import Column
from latentmill.core.errors import BlockedError, DamageError, EpisodeError, JobError, MachineError
from latentmill.core.hashing import hash_bytes
from latentmill.core.messages import count, natural_key
from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import TEXT_DTYPES, Entry, EpisodeRecord, Slice
from latentmill.store.shards import decode
from latentmill.store.version import Version, select, split_uri
from latentmill.validation.checks import check_embeddings, check_latents, check_stored_column, check_table
from latentmill.validation.facts import EmbeddingFacts, LatentFacts
from latentmill.validation.measuring import MeasuredArray, latent_facts


@dataclass
class Verdict:
    uri: str
    episodes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)  # episodes, each with its first problem
    problem: str | None = None  # with the version's own files. Its episodes are then not checked
    logged: bool = False


def verify(uri: str) -> Verdict:
    folder, selector = split_uri(uri)
    head = log.head(folder)
    number = select(folder, head, selector)
    verdict, places = Verdict(f"{folder.uri}@v{number}"), set()
    try:
        version = Version.at(folder, head, number)
        check_table(version.records, version.manifest.fields)
        if unstamped := {record.episode for record in version.records} - version.stamps.keys():
            raise folder.damage(version.manifest.stamps.path, f"lacks {count(len(unstamped), 'episode')}")
        embeddings = version.embeddings
        tasks = {"", *(record.task or "" for record in version.records)}
        for name, text in version.manifest.texts.items():
            if any((name, task) not in embeddings for task in tasks):
                raise folder.damage(text.table.path, "lacks a task")
    except (DamageError, BlockedError) as error:
        verdict.problem, places = str(error), {head.versions[number]}
    else:
        verdict.episodes = len(version.records)
        for record, stored, problem in sorted(_faults(version), key=lambda fault: natural_key(fault[0].id)):
            verdict.damaged.setdefault(record.id, problem)
            places.add(stored.place)
        faults = {name: _text_faults(version, name) for name in version.manifest.texts}
        places |= {embeddings[name, task].place for name, own in faults.items() for task in own}
        problems = {task: problem for own in faults.values() for task, problem in own.items()}
        for name, task in [*((record.id, record.task or "") for record in version.records), ("(empty text)", "")]:
            if task in problems:
                verdict.damaged.setdefault(name, problems[task])
    if places:
        select(folder, log.head(folder), f"v{number}")  # files that gc took meanwhile are no damage
        with suppress(MachineError, JobError):  # a reader may have no right to write
            log.at_head(folder, lambda head: _log_damage(folder, head, places))
            verdict.logged = True
    return verdict


def _faults(version: Version) -> Iterator[tuple[EpisodeRecord, Slice, str]]:
    folder = version.folder
    files: dict[str, list[tuple[EpisodeRecord, str, Slice]]] = defaultdict(list)
    for record in version.records:
        for name, stored in record.slices.items():
            files[stored.file].append((record, name, stored))
    for file, slices in files.items():
        try:
            data = folder.read(file)
            tensors = safetensors.numpy.load(data)  # other readers go by the header, so it has to be whole too
        except (DamageError, safetensors.SafetensorError, KeyError) as error:
            problem = "is missing" if isinstance(error, DamageError) else "is truncated, or its header is damaged"
            yield from ((record, stored, f"{file} {problem}") for record, _, stored in slices)
            continue
        facts: list[LatentFacts] = []
        for index, (record, name, stored) in enumerate(slices):
            is_text = stored.field.dtype in TEXT_DTYPES
            try:
                values = decode(folder, stored, data[stored.offset : stored.offset + stored.size])
                listed = tensors[name][stored.start : stored.start + (stored.size if is_text else stored.rows)]
                if hash_bytes(listed) != stored.checksum or not (is_text or listed.dtype == values.dtype):
                    raise KeyError(name)
                if stored.field.role == "latent":
                    facts += _latent_facts(str(index), name, values, stored, record)
                elif stored.field.role in ("actions", "rewards"):
                    check_stored_column(name, Column(values, stored.first_row))
            except DamageError:
                yield record, stored, f"{name} does not match its checksum in {file}"
            except KeyError:
                yield record, stored, f"the header of {file} is wrong about {name}"
            except EpisodeError as error:
                yield record, stored, f"{file}: {error}"
        for position, failure in check_latents(facts).items():
            record, _, stored = slices[int(position)]
            yield record, stored, f"{file}: {failure}"


def _latent_facts(key: str, name: str, values: np.ndarray, stored: Slice, record: EpisodeRecord) -> list[LatentFacts]:
    measured = MeasuredArray(
        record.length, record.time_stride, values.dtype, values.shape[1:], record.first_step_frames
    )
    wide = values.astype(np.float32)  # NumPy compares float16 slowly
    measured.add(values, wide.min(initial=np.inf), wide.max(initial=-np.inf))
    return list(latent_facts(key, {name: measured}, stored.field.dtype, stored.field.vocabulary))


def _log_damage(folder: Folder, head: Entry, places: set[str]) -> None:
    needs_healing = head.needs_healing
    with suppress(DamageError):
        if current := Version.current(folder, head):
            needs_healing |= any(
                stored.place in places for record in current.records for stored in record.slices.values()
            )
            needs_healing |= any(stored.place in places for stored in current.embeddings.values())
    if not places <= set(head.damaged):
        note, damaged = f"found {count(len(places), 'damaged part')}", sorted({*head.damaged, *places})
        log.append(folder, head, kind="verify", note=note, damaged=damaged, needs_healing=needs_healing)


def _text_faults(version: Version, name: str) -> dict[str, str]:
    """The problem of each task whose embedding is damaged."""
    text = version.manifest.texts[name]
    files: dict[str, dict[str, Slice]] = defaultdict(dict)
    for (field_name, task), stored in version.embeddings.items():
        if field_name == name:
            files[stored.file][task] = stored
    problems: dict[str, str] = {}
    facts = []
    for file, embeddings in files.items():
        try:
            data = version.folder.read(file)
            tensor = safetensors.numpy.load(data)[name]
        except (DamageError, safetensors.SafetensorError, KeyError):
            problems |= dict.fromkeys(embeddings, f"is in {file}, which is missing, truncated or has a damaged header")
            continue
        for task, stored in embeddings.items():
            own = data[stored.offset : stored.offset + stored.size]
            if hash_bytes(own) == hash_bytes(tensor[stored.start : stored.start + stored.rows]) == stored.checksum:
                facts.append(EmbeddingFacts.of(task, decode(version.folder, stored, own), text.recipe))
            else:
                problems[task] = f"does not match its checksum in {file}"
    return {task: f"{name} {problem}" for task, problem in (problems | check_embeddings(facts)).items()}
