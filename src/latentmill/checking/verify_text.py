"""Check a version's text embeddings against their checksums and their schema."""

from collections import defaultdict

import safetensors.numpy

from latentmill.core.errors import DamageError
from latentmill.core.hashing import hash_bytes
from latentmill.core.text_recipe import TASK_EMBEDDING
from latentmill.store.records import Slice
from latentmill.store.shards import decode
from latentmill.store.version import Version
from latentmill.validation.checks import check_embeddings
from latentmill.validation.facts import EmbeddingFacts


def text_faults(version: Version) -> dict[str, str]:
    """The problem of each task whose embedding is damaged."""
    if (text := version.manifest.text) is None:
        return {}
    files: dict[str, dict[str, Slice]] = defaultdict(dict)
    for task, stored in version.embeddings.items():
        files[stored.file][task] = stored
    problems: dict[str, str] = {}
    facts = []
    for file, embeddings in files.items():
        try:
            data = version.folder.read(file)
            tensor = safetensors.numpy.load(data)[TASK_EMBEDDING]
        except (DamageError, safetensors.SafetensorError, KeyError):
            problems |= dict.fromkeys(embeddings, f"is in {file}, which is missing, truncated or has a damaged header")
            continue
        for task, stored in embeddings.items():
            own = data[stored.offset : stored.offset + stored.size]
            if hash_bytes(own) == hash_bytes(tensor[stored.start : stored.start + stored.rows]) == stored.checksum:
                facts.append(EmbeddingFacts.of(task, decode(version.folder, stored, own), text.recipe))
            else:
                problems[task] = f"does not match its checksum in {file}"
    return {task: f"{TASK_EMBEDDING} {problem}" for task, problem in (problems | check_embeddings(facts)).items()}
