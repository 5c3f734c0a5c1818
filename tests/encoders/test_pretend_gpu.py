"""Runs the CUDA path on a pretend device, in a process of its own."""

import subprocess
import sys

import pytest
import torch

from support.needs import ROOT

FILES = ["on_pretend_cuda.py", "test_runner.py", "test_failures.py", "test_precision.py", "test_clip_batches.py"]


@pytest.mark.slow
@pytest.mark.skipif(
    bool(torch.version.cuda) or torch.__version__ < "2.13" or sys.platform != "linux",
    reason="the pretend device needs a CPU build of torch 2.13 on Linux",
)
def test_the_gpu_s_tests_pass_on_a_pretend_device():
    plugins = ["-p", "support.pretend_cuda", "-p", "no:cacheprovider"]
    line = [sys.executable, "-m", "pytest", "-q", *plugins, "-k", "cuda", *(f"tests/encoders/{name}" for name in FILES)]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
