"""Forking from a program that has threads of its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, av, numpy as np
from latentmill.core.subprocesses import Subprocess

gc.freeze()
av.VideoFrame.from_ndarray(np.zeros((480, 640, 3), np.uint8)).reformat(format="yuv420p", threads=2)
child = Subprocess(lambda connection: connection.send("started"))
print(child.connection.poll(20) and child.receive())
"""


@pytest.mark.slow
def test_a_fork_starts_though_the_caller_has_converted_a_frame_and_frozen_its_objects():
    assert subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stdout == "started\n"
