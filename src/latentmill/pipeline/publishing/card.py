"""A dataset's card: a README.md in the form that the Hugging Face Hub renders.

It is written to be made public. So it holds no path, no bucket's URI and none of the `options` of a user's model.
It holds no counts either, so that new episodes do not change it.
"""

import re
from typing import Any

import yaml

from latentmill.core.errors import Error
from latentmill.core.hashing import hash_bytes
from latentmill.core.messages import printable
from latentmill.core.recipe import Recipe
from latentmill.core.uris import is_hub_id
from latentmill.store.folder import CARD, Folder
from latentmill.store.records import Manifest

_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$]|^[-+=]")
_LICENSE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9.+-]*")
_PRIVATE = {"options", "code", "code_folder", "files", "files_hash"}
_TOO_DETAILED = {"revision", "correction", "scaling", "full_scaling", "model_input", "extra"}
_LOADING = """import latentmill

cache = latentmill.open("path/to/this/folder")
episode = cache[0]  # a dict of NumPy arrays
windows = latentmill.Windows(cache, length=1)  # a dataset for a DataLoader
"""


def write_card(folder: Folder, name: str, manifest: Manifest) -> list[str]:
    """Leaves alone a README that a person wrote or edited. Returns warnings: the version stands without its card."""
    card = _signed(card_of(name, manifest).encode())
    try:
        found = folder.read_card()
        if found is None or (found != card and _is_unedited(found)):
            folder.write_card(card, replaces=found is not None)
        elif found != card and (manifest.description or manifest.license):
            return [
                f"{folder.uri}/{CARD} is yours, so no card shows `description` and `license`. Delete it to get one."
            ]
    except Error as error:
        return [f"The dataset's card was not written. {error}"]
    return []


def card_of(name: str, manifest: Manifest) -> str:
    paragraphs = re.split(r"\n\s*\n", manifest.description or "")
    blocks = [
        f"---\n{_as_yaml(_metadata(name, manifest.license))}---",
        f"# {_text(name)}",
        *filter(None, map(_text, paragraphs)),
        "Latents of video episodes, encoded by latentmill.",
        *([f"Licence: {_text(manifest.license)}"] if manifest.license else []),
        "## Loading it",
        "Download the whole folder, and install latentmill.",
        _code("python", _LOADING),
        "## Fields",
        _field_table(manifest),
        "## Recipe",
        _code("yaml", _as_yaml(_recipe(manifest))),
    ]
    return "\n\n".join(blocks) + "\n\n"


def _metadata(name: str, license: str | None) -> dict[str, Any]:
    # The Hub's viewer would show the episode tables of all versions as if they were the data.
    metadata = {"pretty_name": name, "tags": ["latentmill", "robotics"], "viewer": False}
    if license is None:
        return metadata
    return metadata | {"license": license.lower() if _LICENSE_ID.fullmatch(license) else "other"}


def _field_table(manifest: Manifest) -> str:
    fields = manifest.fields | {name: text.field for name, text in manifest.texts.items()}
    rows = [("Field", "Type", "Shape of a row", "Grid"), ("---",) * 4]
    for name, field in fields.items():
        rows.append((_text(name), field.dtype, str(field.shape), " x ".join(map(str, field.grid or ()))))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _recipe(manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.recipe
    others = {
        f"extra.{name}": {"frames": list(own.frames)} | _model(own.recipe, own.weights, own.subfolder)
        for name, own in (recipe.extra or {}).items()
    }
    for text in manifest.texts.values():
        settings = text.recipe.model_dump(exclude_none=True, exclude={"revision", "extra", "tokenizer"})
        others[text.recipe.key] = settings | _weights(text.weights, text.subfolder, text.recipe.weights)
    timing = {"alignment": manifest.alignment.direction, "rows_per_frame": manifest.alignment.rows_per_frame}
    return _model(recipe, manifest.weights, manifest.subfolder) | timing | others | {"hash": recipe.hash}


def _model(recipe: Recipe, weights: str | None, subfolder: str | None) -> dict[str, Any]:
    settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude=_PRIVATE | _TOO_DETAILED)
    options = {key: value for key, value in recipe.options.items() if value is not None and key not in _PRIVATE}
    return {"encoder": recipe.encoder} | settings | options | _weights(weights, subfolder, recipe.weights)


def _weights(origin: str | None, subfolder: str | None, digest: str | None) -> dict[str, Any]:
    if origin is None:
        return {"weights": None}
    if not is_hub_id(origin):
        return {"weights": "not from the Hub", "weights_hash": digest}
    return {"weights": origin} | ({"subfolder": subfolder} if subfolder else {}) | {"weights_hash": digest}


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=2**31)


def _text(words: str) -> str:
    """One line of Markdown that shows these words as they are."""
    escaped = _MARKUP.sub(r"\\\g<0>", printable(" ".join(words.split())))
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", escaped)  # it would start a list


def _code(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}{fence}"


def _signed(card: bytes) -> bytes:
    """The checksum in its last line tells a later run whether anyone has edited it."""
    return card + b"<!-- latentmill updates this card until you edit it. %s -->\n" % hash_bytes(card).encode()


def _is_unedited(found: bytes) -> bool:
    return found == _signed(found.rpartition(b"<!--")[0])
