"""Loading a model through transformers or diffusers, as strictly as our own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from latentmill.core.errors import JobError, describe, raise_if_machine_fault
from latentmill.encoders.encoder import Model
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.weights.files import Weights


def from_pretrained(kind: Any, wanted: Model, unused: tuple[str, ...], **options: Any) -> tuple[nn.Module, set[str]]:
    """Return the model and the tensors that it lacks. Only those whose names hold one of `unused` may be lacking."""
    weights = wanted.weights
    if weights.path.name not in (expected := FAMILIES[wanted.recipe.encoder].files.tensors):
        raise JobError(f"{weights.path} would not be the file that is loaded. Name it {expected[0]}.")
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
    """Both libraries warn of unused heads and draw progress bars. We report what matters ourselves."""
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
