"""`pip install ./reader`: its dependencies are few, and enough to train from a bucket."""

import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import latentmill
from latentmill.filesystems import storage_of
from support.needs import ROOT

READER = tomllib.loads((ROOT / "reader/pyproject.toml").read_text())
SAMPLE = ROOT / "tests/data/format_1"
PROGRAM = """
import sys
class NotInstalled:
    def find_spec(name, *_):
        if name in sys.argv[2:]:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
sys.meta_path.insert(0, NotInstalled)
import latentmill
windows = latentmill.Windows(latentmill.open(sys.argv[1]), 1, fields=["latents", "actions"], framework="numpy")
import tempfile
with tempfile.TemporaryDirectory() as folder:
    scaled = latentmill.Windows(latentmill.open(sys.argv[1]), 1, normalize=["actions"], framework="numpy")
    scaled.processor().save(folder)
    processor, actions = latentmill.Processor.load(folder), windows[0]["actions"]
    assert (processor.normalize("actions", actions) == scaled[0]["actions"]).all()
    assert abs(processor.denormalize("actions", scaled[0]["actions"]) - actions).max() < 1e-5
[batch] = latentmill.Mixture([windows]).batches(100)
print(type(batch["latents"]).__name__, sorted(batch["latents"][:, 0].tolist()))
"""


def with_dependencies(requirements):
    needed = [own for own in map(Requirement, requirements) if not own.marker or own.marker.evaluate({"extra": ""})]
    return set().union(*({canonicalize_name(own.name)} | with_dependencies(requires(own.name) or []) for own in needed))


def test_it_has_at_most_25_packages():
    assert len(with_dependencies(READER["project"]["dependencies"]) | {"latentmill"}) <= 25


@pytest.mark.slow
@pytest.mark.parametrize("server", ["moto", "gcs", "azure"])
def test_it_gives_numpy_batches_from_a_dataset_of_the_first_release_in_a_bucket(server, request, monkeypatch):
    uri = request.getfixturevalue(server).new_prefix(monkeypatch)
    extra = READER["project"]["optional-dependencies"].get(server, [])
    for path in filter(lambda path: path.is_file(), SAMPLE.rglob("*")):
        storage_of(uri).create(f"{uri}/{path.relative_to(SAMPLE)}", path.read_bytes())
    allowed = with_dependencies(READER["project"]["dependencies"] + extra) - {"pandas"} | {"latentmill"}
    installed = packages_distributions().items()
    absent = {module for module, owners in installed if allowed.isdisjoint(map(canonicalize_name, owners))}
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())
    absent |= {*full["tool"]["setuptools"]["packages"]} - {*READER["tool"]["setuptools"]["packages"]}
    assert {"torch", "prefect", "pandas", "latentmill.config"} <= absent
    command = [sys.executable, "-c", PROGRAM, uri, *sorted(absent - sys.stdlib_module_names)]
    found = subprocess.run(command, capture_output=True, text=True)
    expected = sorted(row for episode in latentmill.open(SAMPLE) for row in episode["latents"][:-1].tolist())
    assert found.stdout == f"ndarray {expected}\n", found.stderr
