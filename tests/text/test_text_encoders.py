"""Stored text embeddings equal transformers' own."""

import sys

import numpy as np
import pytest
import transformers

from latentmill.cache.task_embeddings import text_of
from latentmill.core.errors import JobError
from support.calls import SUMS, assert_close, job, publish, run
from support.data import draw_many
from support.needs import hub_model
from support.text import plain_embedding, save_text_model, write_tasks

TASKS = ["open the box", "shut the lid", "go", "open the box", None, "a task that is too long to be kept whole"]


@pytest.fixture
def source(tmp_path):
    return write_tasks(tmp_path / "source", draw_many(*[2] * len(TASKS)), TASKS)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("t5", {}),
        ("t5", {"masked": False}),
        ("umt5", {}),
        ("clip", {}),
        ("clip", {"masked": False}),
        ("clip", {"output": "projected"}),
    ],
)
def test_embeddings_equal_those_of_transformers(tmp_path, source, out, kind, keys):
    model, tokenizer = save_text_model(tmp_path / "text", kind)
    cache = publish(source, out, SUMS | {"text": {"weights": tmp_path / "text", "max_length": 20, **keys}})
    for episode, task in zip(cache, TASKS, strict=True):
        expected = plain_embedding(model, tokenizer, task or "", 20, "masked" not in keys, "output" in keys)
        assert_close(episode["task_embedding"], expected, atol=1e-5)
    assert not np.allclose(cache[0]["task_embedding"], cache[1]["task_embedding"], atol=1e-3)
    text = text_of(cache)
    assert (text.max_length, text.width, text.dtype) == (*((1, 6) if "output" in keys else (20, 8)), np.float32)


def test_a_pipeline_folder_with_a_template_and_cleaning(tmp_path, out):
    model, tokenizer = save_text_model(tmp_path / "wan/text_encoder", "umt5", tmp_path / "wan/tokenizer")
    source = write_tasks(tmp_path / "source", draw_many(2), [" \uff43up &amp;amp;\n {lid} "])
    keys = {"weights": tmp_path / "wan", "subfolder": "text_encoder", "template": "Arm {x}: {task}", "clean": True}
    cache = publish(source, out, SUMS | {"text": keys})
    expected = plain_embedding(model, tokenizer, "Arm {x}: cup & {lid}", 32)
    np.testing.assert_allclose(cache[0]["task_embedding"], expected, atol=1e-5)
    np.testing.assert_allclose(text_of(cache).embedding(None), plain_embedding(model, tokenizer, "", 32), atol=1e-5)
    for same in ("tokenizer", tmp_path / "wan/tokenizer"):
        assert not run(job(source, out, SUMS | {"text": keys | {"tokenizer": same}})).published


@pytest.mark.slow
def test_the_real_t5(source, out):
    name = hub_model("google-t5/t5-small")
    cache = publish(source, out, SUMS | {"text": {"weights": name}})
    model, tokenizer = (k.from_pretrained(name) for k in (transformers.T5EncoderModel, transformers.AutoTokenizer))
    for episode, task in zip(cache, TASKS, strict=True):
        expected = plain_embedding(model, tokenizer, task or "", 32)
        assert_close(episode["task_embedding"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("t5", {"output": "projected"}, "needs a CLIP or SigLIP model"),
        ("clip", {"max_length": 77}, "Give 24 or less"),
        ("t5", {"template": "A robot arm"}, "put {task} where"),
        ("t5", {"tokenizer": "absent"}, "has no tokenizer"),
        ("t5", {"max_lenght": 5}, "max_length"),
    ],
)
def test_a_key_that_does_not_fit_is_refused_before_any_encoding(tmp_path, source, out, kind, keys, message):
    save_text_model(tmp_path / "text", kind)
    with pytest.raises(JobError, match=message):
        run(job(source, out, SUMS | {"text": {"weights": tmp_path / "text", **keys}}))
    assert not out.exists()


def test_the_schema_refuses_an_embedding_that_overflows(tmp_path, source, out):
    model, _ = save_text_model(tmp_path / "text", "t5")
    model.encoder.final_layer_norm.weight.data *= 1e6
    model.save_pretrained(tmp_path / "text")
    with pytest.raises(JobError, match=r"infinity .*failed check: finite.*dtype: float32"):
        run(job(source, out, SUMS | {"dtype": "float16", "text": {"weights": tmp_path / "text"}}))


@pytest.mark.parametrize(("module", "package"), [("sentencepiece", "sentencepiece"), ("google.protobuf", "protobuf")])
def test_a_sentencepiece_tokenizer_names_the_package_that_it_lacks(tmp_path, source, out, monkeypatch, module, package):
    save_text_model(tmp_path / "text", "t5")
    (tmp_path / "text/tokenizer.json").rename(tmp_path / "text/spiece.model")
    monkeypatch.setitem(sys.modules, "sentencepiece", sys)  # so that the second case needs no install
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(JobError, match=f"pip install {package}"):
        run(job(source, out, SUMS | {"text": {"weights": tmp_path / "text"}}))
