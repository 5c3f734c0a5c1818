"""Sources that come from elsewhere: a format from another package, and files on the Hugging Face Hub."""

import hashlib
import json
import re
import shutil
import threading
from urllib.parse import unquote

import huggingface_hub  # noqa: F401  (before HF_ENDPOINT is patched, which it reads once)
import numpy as np
import pytest
from PIL import Image
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

import latentmill
from latentmill.filesystems import hub as hub_storage
from latentmill.filesystems import open_file, pin, storage_of
from latentmill.pipeline.worker.worker import Worker
from latentmill.sources import registry
from support import formats
from support.calls import LENIENT, NUMBERS, counts, job, publish, run
from support.needs import ROOT, hub_model


def test_an_entry_point_adds_a_format(tmp_path, out, monkeypatch, request):
    (installed := tmp_path / "site/gifs-1.0.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: gifs\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[latentmill.sources]\ngif = gif_source:Gifs\n")
    for folder in (installed.parent, ROOT / "examples"):
        monkeypatch.syspath_prepend(folder)
    registry.formats.cache_clear()
    request.addfinalizer(registry.formats.cache_clear)
    first, *rest = map(Image.fromarray, formats.numbered([5, 6, 7], (16, 48)))
    (source := tmp_path / "source").mkdir()
    for name in "ab":
        first.save(source / f"{name}.gif", save_all=True, append_images=rest)
    (source / "a.txt").write_text("5\n6\n")
    cache = publish(source, out, NUMBERS, LENIENT)
    assert (cache["a"]["latents"].tolist(), cache["a"]["actions"].tolist()) == ([[5], [6], [7]], [[5], [6]])
    assert "b.gif has no .txt" in cache.failures[0]["reason"]
    assert len((ROOT / "examples/gif_source.py").read_text().splitlines()) < 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub that serves one folder as the dataset lab/arm. Asking for its commit makes one."""
    root, committing = tmp_path / "repository", threading.Lock()

    def commit():
        name = hashlib.sha1(
            b"".join(path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file())
        ).hexdigest()
        with committing:  # another request may be reading this commit's files, so they are written only once
            if not (tmp_path / name).exists():
                shutil.copytree(root, tmp_path / name)
        return name

    def entry(path, root):
        if path.is_dir():
            return {"type": "directory", "path": str(path.relative_to(root)), "oid": "0"}
        facts = {"size": path.stat().st_size, "oid": hashlib.sha1(path.read_bytes()).hexdigest()}
        return {"type": "file", "path": str(path.relative_to(root))} | facts

    @Request.application
    def serve(request):
        if not (
            match := re.fullmatch(
                r"(?:/api)?/datasets/lab/arm(?:/(tree|resolve|revision)/(\w+)/?(.*))?", unquote(request.path)
            )
        ):
            return Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        if match[1] not in ("tree", "resolve"):
            return Response(json.dumps({"id": "lab/arm", "sha": commit()}))
        files = root if match[2] == "main" else tmp_path / match[2]
        if match[1] == "resolve":
            return send_file(files / match[3], request.environ)
        pattern = "**/*" if request.args.get("recursive", "").lower() == "true" else "*"
        return Response(json.dumps([entry(path, files) for path in (files / match[3]).glob(pattern)]))

    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.port}")
    yield root
    server.shutdown()


def test_a_lerobot_set_is_read_from_the_hub_in_place(hub, out):
    formats.lerobot_v2(hub, formats.counting(4, 5))
    spec = job("hf://datasets/lab/arm", out, NUMBERS)
    assert counts(run(spec)) == (2, 0, 0, 0)
    assert not run(spec).published
    formats.lerobot_v2(hub, formats.counting(4, 5, 3))
    assert counts(report := run(spec)) == (1, 2, 0, 0)
    np.testing.assert_array_equal(latentmill.open(report.uri)[2]["latents.cam1"][:, 0], [1009, 1010, 1011])
    assert run(job("hf://datasets/lab/arm@main", out, NUMBERS)).encoded == 0
    with pytest.raises(latentmill.Error, match="does not exist"):
        run(job("hf://datasets/lab/other", out))
    with pytest.raises(latentmill.Error, match="URIs are read-only"):
        run(spec | {"store": "hf://datasets/lab/arm"})


def test_a_push_during_a_run_is_left_for_the_next_run(hub, out, monkeypatch):
    def start_after_a_push(worker, *arguments, start=Worker.__init__, **options):
        formats.lerobot_v2(hub, formats.counting(6, 7), "h264")
        hub_storage._commits.clear()  # a child is another process, and knows only the plan
        hub_storage._file_system.cache_clear()
        start(worker, *arguments, **options)

    formats.lerobot_v2(hub, formats.counting(4, 5), "h264")
    spec = job("hf://datasets/lab/arm", out, NUMBERS)
    monkeypatch.setattr(Worker, "__init__", start_after_a_push)
    for lengths in ([4, 5], [6, 7]):
        assert [len(episode["latents.cam0"]) for episode in latentmill.open(run(spec).uri)] == lengths


def test_the_real_hub_lists_and_serves_ranges():
    uri = f"hf://{hub_model('facebook/dinov2-small')}"
    assert re.fullmatch("[0-9a-f]{40}", pin(uri))
    [config] = [file for file in storage_of(uri).walk(uri) if file.uri == f"{uri}/config.json"]
    assert storage_of(uri).stat(config.uri) == config
    with open_file(config) as file:
        assert json.load(file)["hidden_size"] == 384
    assert storage_of(uri).read(config.uri, 5, 9) == storage_of(uri).read(config.uri)[5:14]
