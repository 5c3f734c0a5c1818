"""What a `python` model really used is watched, and nothing else is."""

import importlib
import os
import shutil
import sys

import pytest

import latentmill
from latentmill.pipeline.planning import watching
from support.calls import files_below, job, joined, run, save_job
from support.data import draw, draw_many, write_folder, write_folders

FACTORY = """\
import importlib, importlib.util, pathlib, runpy, sys, torch
HERE = pathlib.Path(__file__).parent
{top}

class Model(torch.nn.Module):
    def forward(self, frames):
        {forward}
        return frames[:, 0, 0] * 0 + self.value

def plot():
    import seen_nowhere

def load(weights, **options):
    self = Model()
    {load}
    return self
"""
BY_PATH = "spec = importlib.util.spec_from_file_location('any', HERE / 'vendor/seen.py')"
BY_PATH += "; spec.loader.exec_module(own := importlib.util.module_from_spec(spec)); self.value = own.VALUE"
ON_PATH = "sys.path.append(str(HERE / 'vendor'))"
# Where the value lies, and the lines that get it.
IMPORTS = {
    "through sys.path": ("vendor/seen.py", {"top": f"{ON_PATH}; from seen import VALUE", "load": "self.value = VALUE"}),
    "indirectly": ("vendor/seen.py", {"load": f"{ON_PATH}; import seen_outer; self.value = seen_outer.VALUE"}),
    "by computed name": ("seen.py", {"load": "self.value = __import__('se' + 'en').VALUE"}),
    "while it runs": ("seen.py", {"forward": "self.value = importlib.import_module('se' + 'en').VALUE"}),
    "by path": ("vendor/seen.py", {"load": BY_PATH}),
    "as a script": ("vendor/seen.py", {"load": "self.value = runpy.run_path(str(HERE / 'vendor/seen.py'))['VALUE']"}),
}
READS_FOLDER = "self.value = 1 + len(list((HERE / options['parts'][0]).rglob('*.txt')))"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("seen")]:
        del sys.modules[name]


def write(path, text):
    """An edit may keep the size and the modification time, which hides it from Python's bytecode cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1e9, 1e9))
    importlib.invalidate_caches()


def lab_job(folder, top="", load="", forward="", **keys):
    write(folder / "seen_model.py", FACTORY.format(top=top, load=load, forward=forward))
    write(folder / "vendor/seen_outer.py", "from seen import VALUE")
    write_folders(folder / "source", draw_many(1, 1))
    dataset = {"encoder": "python", "factory": "seen_model:load", **keys}
    return save_job(folder / "job.yaml", job("source", "out", dataset))


def outcome(path, **flags):
    """How many episodes a run encodes, and the values that the version then holds."""
    report = run(path, **flags)
    return report.encoded, set(joined(latentmill.open(report.uri), "latents").ravel().tolist())


def install(site, name, version, text=""):
    for old in site.glob(f"{name}*"):
        shutil.rmtree(old)
    write(site / name / "__init__.py", text)
    write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    write(site / f"{name}-{version}.dist-info/top_level.txt", name)
    forget_modules()


@pytest.fixture
def site(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    return site


@pytest.mark.parametrize("is_preloaded", [False, True])
@pytest.mark.parametrize("way", IMPORTS)
def test_an_edit_to_an_imported_module_encodes_again(tmp_path, way, is_preloaded):
    name, lines = IMPORTS[way]
    path = lab_job(tmp_path, **lines)
    write(tmp_path / name, "VALUE = 1")
    write(tmp_path / "seen_unrelated.py", "")
    if is_preloaded:  # as in a notebook
        sys.path += [str(tmp_path), str(tmp_path / "vendor")]
        for module in ("seen_model", "seen_outer", "seen_unrelated"):
            importlib.import_module(module)
        sys.path.remove(str(tmp_path / "vendor"))
    assert outcome(path) == (2, {1})
    write(tmp_path / "seen_unrelated.py", "EDITED = True")
    before = files_below(tmp_path / "out")
    assert (outcome(path), files_below(tmp_path / "out")) == ((0, {1}), before)
    write(tmp_path / name, "VALUE = 2")
    assert "seen.py" in run(path, dry_run=True).planned["ep_0"]
    assert [outcome(path), outcome(path)] == [(2, {2}), (0, {2})]


@pytest.mark.parametrize("way", ["through sys.path", "by computed name"])
def test_a_package_that_becomes_a_module_encodes_again_and_a_move_does_not(tmp_path, way):
    (name, lines), folder = IMPORTS[way], tmp_path / "a"
    write(package := folder / name.replace(".py", "/__init__.py"), "VALUE = 1")
    assert outcome(lab_job(folder, **lines)) == (2, {1})
    shutil.rmtree(package.parent)
    write(folder / name, "VALUE = 2")
    forget_modules()
    assert outcome(folder / "job.yaml") == (2, {2})
    write_folder((folder := folder.rename(tmp_path / "b")) / "source/ep_2", draw(1, 2))
    forget_modules()
    assert outcome(folder / "job.yaml") == (1, {2})


def test_only_the_libraries_that_the_model_uses_count(tmp_path, site):
    layer = "import torch\nclass Layer(torch.nn.Module):\n    value = {}"
    install(site, "seen_layers", "1.0", layer.format(1))
    install(site, "seen_zoo", "1.0", "from seen_layers import Layer")
    install(site, "seen_nowhere", "1.0")
    importlib.import_module("seen_nowhere")
    path = lab_job(tmp_path, "import seen_zoo", "self.layer = seen_zoo.Layer(); self.value = self.layer.value")
    assert outcome(path) == (2, {1})
    install(site, "seen_nowhere", "2.0")
    assert outcome(path) == (0, {1})
    install(site, "seen_layers", "2.0", layer.format(2))
    assert outcome(path) == (2, {2})
    install(site, "seen_zoo", "2.0", "from seen_layers import Layer")
    assert run(path, dry_run=True).planned["ep_0"] == "other library seen_zoo"
    write_folder(tmp_path / "source/ep_2", draw(1, 2))
    assert outcome(path, overrides={"datasets.set.unwatched": ["seen_zoo"]}) == (1, {2})


def test_a_library_that_the_model_no_longer_uses_is_forgotten(tmp_path, site):
    install(site, "seen_zoo", "1.0")
    assert outcome(path := lab_job(tmp_path, "import seen_zoo", "self.value = 1")) == (2, {1})
    write(tmp_path / "seen_model.py", FACTORY.format(top="", load="self.value = 2", forward=""))
    assert outcome(path) == (2, {2})
    install(site, "seen_zoo", "2.0")
    assert outcome(path) == (0, {2})


def test_a_worker_with_another_library_than_the_coordinator_s_is_refused(tmp_path, site):
    install(site, "seen_zoo", "1.0")
    install(tmp_path / "worker/site-packages", "seen_zoo", "0.9")
    run(path := lab_job(tmp_path, load="import seen_zoo; self.value = 1"))
    load = "sys.path.insert(0, str(HERE / 'worker/site-packages')); import seen_zoo; self.value = 1"
    write(tmp_path / "seen_model.py", FACTORY.format(top="", load=load, forward=""))
    with pytest.raises(latentmill.Error, match="than the run planned with: library seen_zoo"):
        run(path)


def test_a_module_that_is_gone_mixes_no_latents(tmp_path):
    write(tmp_path / "seen.py", "VALUE = 1")
    load = "self.value = __import__('se' + 'en').VALUE if (HERE / 'seen.py').exists() else 2"
    run(path := lab_job(tmp_path, load=load))
    (tmp_path / "seen.py").unlink()
    forget_modules()
    write_folder(tmp_path / "source/ep_2", draw(1, 2))
    with pytest.raises(latentmill.Error, match=r"were made with seen\.py.*--force"):
        run(path)
    assert outcome(path, force=True) == (3, {2})
    write_folder(tmp_path / "source/ep_3", draw(1, 3))
    assert outcome(path) == (1, {2})


def test_unpublished_latents_are_adopted_only_while_the_model_is_the_same(tmp_path):
    write(tmp_path / "seen.py", "VALUE = 1")
    path = lab_job(tmp_path, **IMPORTS["by computed name"][1])
    write(tmp_path / "source/ep_2/frames.npy", "damaged")
    for value in (1, 2):
        write(tmp_path / "seen.py", f"VALUE = {value}")
        with pytest.raises(latentmill.Error, match="max_failed"):
            run(path, overrides={"checks.max_failed": 0})
    assert outcome(path) == (0, {2})
    write(tmp_path / "seen.py", "VALUE = 3")
    assert outcome(path) == (2, {3})


def test_a_folder_in_options_may_appear_grow_and_vanish(tmp_path):
    path = lab_job(tmp_path, load=READS_FOLDER, options={"parts": ["adapter"], "root": ".", "logs": "out"})
    assert outcome(path) == (2, {1})
    for value in (2, 3):
        write(tmp_path / f"adapter/inner/{value}.txt", "")
        assert [outcome(path), outcome(path)] == [(2, {value}), (0, {value})]
    shutil.rmtree(tmp_path / "adapter")
    assert outcome(path) == (2, {1})


def test_a_uri_in_options_is_watched(tmp_path, moto, monkeypatch):
    write(file := tmp_path / "adapter/a.txt", "1")
    prefix = moto.upload(file.parent, moto.new_prefix(monkeypatch))
    for uri in (prefix, f"{prefix}/a.txt"):
        path = lab_job(tmp_path / uri[-1], load="self.value = 1", options={"adapter": uri})
        assert [run(path).encoded, run(path).encoded] == [2, 0]
        write(file, uri)
        moto.upload(file.parent, prefix)
        assert run(path).encoded == 2


def test_a_folder_that_the_model_writes_to_is_named_and_not_watched(tmp_path):
    write(tmp_path / "logs/first.txt", "")
    forward = "import uuid; (HERE / 'logs' / uuid.uuid4().hex).touch()"
    report = run(path := lab_job(tmp_path, load="self.value = 1", forward=forward, options={"log": "logs"}))
    assert any("writes to the path logs" in warning for warning in report.warnings)
    write_folder(tmp_path / "source/ep_2", draw(1, 2))
    assert [run(path).encoded, run(path).encoded] == [1, 0]


def test_a_dataset_from_before_the_record_keeps_its_hash_and_gains_the_record(tmp_path, monkeypatch):
    write(tmp_path / "seen.py", "VALUE = 1")
    path = lab_job(tmp_path, options={"adapter": "vendor"}, **IMPORTS["by computed name"][1])
    with monkeypatch.context() as patch:
        patch.setattr(watching, "options_of", lambda spec: latentmill.encoders.options.Options())
        old = latentmill.open(run(path).uri).recipe
    write_folder(tmp_path / "source/ep_2", draw(1, 2))
    report = run(path)
    assert (old["files"], report.encoded, latentmill.open(report.uri).recipe["hash"]) == (None, 1, old["hash"])
    write(tmp_path / "seen.py", "VALUE = 2")
    assert outcome(path) == (3, {2})


def test_the_live_encoder_warns_of_another_library_and_refuses_other_code(tmp_path, site):
    install(site, "seen_zoo", "1.0")
    write(tmp_path / "seen.py", "VALUE = 1")
    cache = latentmill.open(run(lab_job(tmp_path, "import seen_zoo", **IMPORTS["by computed name"][1])).uri)
    install(site, "seen_zoo", "2.0")
    write(tmp_path / "seen.py", "VALUE = 2")
    with pytest.warns(match="seen_zoo 1.0, not 2.0"), pytest.raises(latentmill.Error, match=r"seen\.py has changed"):
        cache.encoder(trust=True)
