"""A run imports a format's library only when a file needs it."""

import json
import subprocess
import sys

import pytest

from support.calls import job
from support.data import draw_many, write_folders, write_hdf5

SCRIPT = """
import json, sys
import latentmill
from support.processes import unsupervised
unsupervised().start()
for job in json.loads(sys.argv[1]):
    assert latentmill.run(job).datasets["set"].encoded == 2
    print(json.dumps(sorted({"av", "google_crc32c", "hdf5plugin", "numcodecs", "zarr"} & sys.modules.keys())))
"""


@pytest.mark.slow
def test_libraries_are_imported_when_a_file_needs_them(tmp_path):
    episodes = draw_many(5, 6)
    sources = [write_folders(tmp_path / "arrays", episodes)]
    sources += [write_hdf5(tmp_path / f"{name}.h5", episodes, name) for name in ("gzip", "blosc")]
    jobs = json.dumps([job(source, tmp_path / f"out_{source.stem}") for source in sources], default=str)
    output = subprocess.run([sys.executable, "-c", SCRIPT, jobs], stdout=subprocess.PIPE, text=True, check=True).stdout
    arrays, gzip, blosc = map(json.loads, output.splitlines()[-3:])
    assert arrays == gzip == []
    assert "hdf5plugin" in blosc
    assert not {"av", "zarr"} & set(blosc)
