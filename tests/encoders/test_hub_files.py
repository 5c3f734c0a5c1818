"""Weights from a stand-in for the Hugging Face Hub that cannot list them or is away, and from a partial cache."""

import hashlib
import json
import re
import threading

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_api, hf_hub_download
from safetensors.torch import load_file
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import latentmill
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.weights.files import locate
from support.calls import SUMS, job, publish, run
from support.checkpoints import SMALL
from support.data import draw_many, write_folders
from support.text import plain_embedding, save_text_model, write_tasks

MODEL, FILES = "lab/model", FAMILIES["transformers"].files


class StandIn:
    """Serves a folder as lab/model. With `is_mirror`, it lists nothing, and a 404 says no more than that."""

    def __init__(self, root):
        self.root, self.cache = root / "repository", root / "cache"
        self.commit, self.is_mirror, self.is_away, self.broken = "a" * 40, True, False, None

    def serve(self, request):
        files = {str(path.relative_to(self.root)): path for path in self.root.rglob("*") if path.is_file()}
        if self.is_away or (self.broken and request.path.endswith(self.broken)):
            return Response(status=501)
        if match := re.fullmatch(f"/{MODEL}/resolve/(?:main|{self.commit})/(.+)", request.path):
            headers = {"X-Repo-Commit": self.commit}
            if match[1] not in files:
                return Response(
                    status=404, headers={} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
                )
            data = files[match[1]].read_bytes()
            return Response(data, headers=headers | {"ETag": hashlib.sha1(data).hexdigest()})
        if self.is_mirror or not request.path.startswith(f"/api/models/{MODEL}"):
            return Response(status=404)
        if "/tree/" in request.path:
            return Response(json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]))
        return Response(json.dumps({"id": MODEL, "sha": self.commit, "siblings": [{"rfilename": n} for n in files]}))

    def forget(self, pattern):
        [path, *_] = sorted(self.cache.glob(f"*/snapshots/*/{pattern}"))
        path.resolve().unlink()
        path.unlink()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = StandIn(tmp_path)
    server = make_server("127.0.0.1", 0, Request.application(hub.serve), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    yield hub
    server.shutdown()


def save_vit(folder, **options):
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, **SMALL)
    transformers.ViTModel(config).save_pretrained(folder, **options)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return locate(str(folder), FILES).sha256


@pytest.mark.parametrize("is_mirror", [True, False])
@pytest.mark.parametrize(("subfolder", "shard_size"), [("", "1GB"), ("a/b", "30KB")])
def test_the_hash_is_that_of_the_folder_whatever_the_cache_has(hub, is_mirror, subfolder, shard_size):
    expected, hub.is_mirror = save_vit(hub.root / subfolder, max_shard_size=shard_size), is_mirror
    for lost in (None, "preprocessor_config.json", "*.safetensors"):
        if lost:
            hub.forget(f"**/{lost}")
        for hub.is_away in (False, True):
            found = locate(MODEL, FILES, subfolder)
            assert (found.origin, found.sha256) == (f"{MODEL}@{hub.commit}", expected)
            assert locate(found.origin, FILES, subfolder).sha256 == expected


@pytest.mark.parametrize("is_mirror", [True, False])
@pytest.mark.parametrize("lost", ["preprocessor_config.json", "model-00001-*"])
def test_a_file_that_cannot_be_had_is_named(hub, is_mirror, lost):
    save_vit(hub.root, max_shard_size="30KB")
    hub.is_mirror = is_mirror
    locate(MODEL, FILES)
    hub.forget(lost)
    hub.is_away = True
    with pytest.raises(latentmill.Error, match=f"The cache lacks {lost}"):
        locate(MODEL, FILES)


def test_a_failed_download_is_not_taken_for_an_absent_file(hub):
    save_vit(hub.root)
    hub.broken = "/processor_config.json"
    with pytest.raises(latentmill.Error, match=r"processor_config\.json of lab/model failed"):
        locate(MODEL, FILES)
    with pytest.raises(latentmill.Error, match="did not provide") as refusal:
        locate("lab/other", FILES)
    assert refusal.value.exit_status == 2


def test_a_push_is_seen_though_the_listing_is_gone(hub):
    hub.is_mirror, first = False, save_vit(hub.root)
    pinned = locate(MODEL, FILES).origin
    hub.is_mirror, hub.commit, second = True, "b" * 40, save_vit(hub.root)
    assert [locate(name, FILES).sha256 for name in (MODEL, pinned)] == [second, first]


def test_a_cache_that_has_only_another_form_of_the_tensors_encodes_nothing_again(hub, tmp_path, out):
    save_vit(hub.root)
    torch.save(load_file(hub.root / "model.safetensors"), hub.root / "pytorch_model.bin")
    spec = job(write_folders(tmp_path / "source", draw_many(2)), out, {"encoder": "vit", "weights": MODEL})
    assert run(spec).encoded == 1
    hf_hub_download(MODEL, "pytorch_model.bin")
    hub.is_away = True
    assert run(spec).encoded == 0
    next(hub.cache.glob("*/snapshots/*/model.safetensors")).unlink()
    with pytest.raises(latentmill.Error, match="has other files of lab/model@a"):
        run(spec)


def test_a_pipeline_s_text_encoder_and_tokenizer_need_no_listing(hub, tmp_path, out):
    model, tokenizer = save_text_model(hub.root / "text_encoder", "t5", hub.root / "tokenizer")
    source = write_tasks(tmp_path / "source", draw_many(2), ["push"])
    cache = publish(source, out, SUMS | {"text": {"weights": MODEL, "subfolder": "text_encoder"}})
    np.testing.assert_allclose(cache[0]["task_embedding"], plain_embedding(model, tokenizer, "push", 32), atol=1e-5)
    assert not run(job(source, out, SUMS | {"text": {"weights": hub.root, "subfolder": "text_encoder"}})).published
