"""Loading a model through transformers or diffusers, with an error for any missing or misshapen tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from latentmill.core.errors import JobError, describe, raise_if_machine_fault
from latentmill.encoders.encoder import Model
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.weights.files import Weights


def from_pretrained(kind: Any, wanted: Model, unused: tuple[str, ...], **options: Any) -> tuple[nn.Module, set[str]]:
    """Return the model and the names of its missing tensors. Each such name must contain one of `unused`."""
    weights = wanted.weights
    family = "diffusers" if kind.__module__.startswith("diffusers") else "transformers"
    if weights.path.name not in (expected := FAMILIES[family].files.tensors):
        raise JobError(f"{family} loads weights only by their usual file name. Rename {weights.path} to {expected[0]}.")
    with explained(weights):
        model, report = kind.from_pretrained(
            weights.path.parent,
            output_loading_info=True,
            local_files_only=True,
            use_safetensors=weights.path.suffix != ".bin",  # the file that the recipe hashed, and no other
            ignore_mismatched_sizes=True,  # so that we can name the tensor below
            **options,
        )
    missing = set(report["missing_keys"])
    misshapen = sorted(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    if needed := sorted(name for name in missing if not any(part in name for part in unused)):
        raise JobError(f"{weights.path} has no tensor `{needed[0]}`. Check the weights and their config.json.")
    if misshapen:
        raise JobError(
            f"{weights.path}: `{misshapen[0]}` has the wrong shape. Check the weights and their config.json."
        )
    return model.float(), missing


@contextmanager
def explained(weights: Weights) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        raise_if_machine_fault(error, f"Loading {weights.origin}")
        raise JobError(f"Cannot load {weights.origin}: {describe(error)}. Check the weights and encoder.") from error


@contextmanager
def quiet(logging: Any) -> Iterator[None]:
    """Silence a library's progress bars and its warnings about unused heads."""
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
