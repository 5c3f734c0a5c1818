"""Running a model on ONNX Runtime, an optional extra whose matrix products are faster than PyTorch's on a CPU.

OpenVINO measured no faster, and `torch.compile` gained 2% on a CPU after a minute of compiling.
"""

import contextlib
import copy
import io
import logging
import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from latentmill.core import RELEASE
from latentmill.core.hashing import hash_json
from latentmill.core.machine import cache_folder
from latentmill.filesystems.disk import Disk

Forward = Callable[[Tensor], dict[str, Tensor]]

SECONDS_THAT_REPAY_AN_EXPORT = 45  # of work in PyTorch. The export takes 10 to 20, and is kept for later runs
TOLERANCE = 2e-3
_INPUT = "pixels"
_log = logging.getLogger(__name__)


def is_available() -> bool:
    """Before torch 2.9, `torch.onnx.export` is another exporter, which lacks operators that the models use."""
    return torch.__version__ >= "2.9" and all(map(find_spec, ("onnxruntime", "onnxscript")))


def exported(model: nn.Module, example: Tensor, name: str, threads: int, job_seconds: float) -> Forward | None:
    """The model for batches shaped like `example`. None if the export fails, or if the job is too short to repay it.

    `name` identifies the model in the disk cache, and `job_seconds` is how long PyTorch would take.
    """
    path = (
        cache_folder("onnx")
        / f"{hash_json([name, _INPUT, example.shape, str(example.dtype), RELEASE, torch.__version__])}.onnx"
    )
    try:
        if not path.exists():
            if job_seconds <= SECONDS_THAT_REPAY_AN_EXPORT:
                return None
            Disk().create(str(path), _export(model, example))
        return _load(path, threads)
    except Exception as error:  # PyTorch can do the same work
        _log.warning("ONNX Runtime is not used, since this failed: %.300s", error)
        with contextlib.suppress(OSError):
            path.unlink()
        return None


def agrees(outputs: dict[str, Tensor], exact: dict[str, np.ndarray]) -> bool:
    """Whether each latent is within a small share of the latents' deviation, and each token is the same."""
    allowed = {name: TOLERANCE * values.std() * (values.dtype.kind == "f") for name, values in exact.items()}
    return all((np.abs(outputs[name].numpy() - values) <= allowed[name]).all() for name, values in exact.items())


def _export(model: nn.Module, example: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        # A copy is traced, since a model may keep what it computes, and would then keep the tracer's stand-ins.
        program = torch.onnx.export(
            copy.deepcopy(model), (example,), input_names=[_INPUT], output_names=list(model(example))
        )
    return program.model_proto.SerializeToString()  # type: ignore[union-attr]


def _load(path: Path, threads: int) -> Forward:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def forward(pixels: Tensor) -> dict[str, Tensor]:
        return dict(zip(names, map(torch.from_numpy, session.run(names, {_INPUT: pixels.numpy()})), strict=True))

    return forward
