"""Extra fields that are computed from the task, and text models other than T5 and CLIP."""

import numpy as np
import pytest
import torch
import transformers

import latentmill
from latentmill.core.errors import JobError
from support.calls import SUMS, command, job, publish, run
from support.checkpoints import seeded
from support.data import draw_many, flip_bit
from support.text import plain_embedding, save_text_model, write_tasks

TASKS = ["open the box", "go", "open the box"]
_SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {"num_key_value_heads": 1, "head_dim": 4}


@pytest.fixture
def source(tmp_path):
    return write_tasks(tmp_path / "source", draw_many(3, 3, 3), TASKS)


@pytest.mark.parametrize(
    ("config", "kind", "keys"),
    [
        ("Bert", "BertForMaskedLM", {}),
        ("Siglip", "SiglipModel", {"masked": False}),
        ("Qwen2", "Qwen2ForCausalLM", {"layer": -2}),
        ("Gemma2", "Gemma2ForCausalLM", {}),
    ],
)
def test_other_text_models_equal_those_of_transformers(tmp_path, source, out, config, kind, keys):
    _, tokenizer = save_text_model(tmp_path / "t5", "t5")
    sizes = _SIZES | {"vocab_size": len(tokenizer)} | (_DECODER if "Causal" in kind else {})
    if config == "Siglip":
        sizes = {"text_config": sizes, "vision_config": _SIZES | {"image_size": 8, "patch_size": 4}}
    model = seeded(getattr(transformers, kind), config=getattr(transformers, f"{config}Config")(**sizes)).eval()
    model.save_pretrained(tmp_path / "model")
    text = {"weights": tmp_path / "model", "tokenizer": tmp_path / "t5", "max_length": 20, **keys}
    cache = publish(source, out, SUMS | {"extra": {"words": text | {"input": "task"}}})
    for episode, task in zip(cache, TASKS, strict=True):
        inputs = tokenizer([task], padding="max_length", max_length=20, return_tensors="pt")
        mask = None if "masked" in keys else inputs.attention_mask
        with torch.no_grad():
            network = getattr(model, "text_model", model.base_model)
            output = network(input_ids=inputs.input_ids, attention_mask=mask, output_hidden_states=True)
        expected = (output.hidden_states[-2] if "layer" in keys else output.last_hidden_state)[0]
        np.testing.assert_allclose(episode["words"], expected[: None if mask is None else mask.sum()], atol=1e-5)


@pytest.mark.slow
def test_text_fields_are_added_kept_and_healed_one_by_one(tmp_path, source, out):
    model, tokenizer = save_text_model(tmp_path / "t5", "t5")
    text = {"weights": tmp_path / "t5", "max_length": 20}
    assert run(job(source, out, SUMS | {"text": text})).texts == 3
    before = set(out.glob("set/shards/*.text.*"))
    unmasked = text | {"input": "task", "masked": False, "keep_mask": True}
    settings = job(source, out, SUMS | {"text": text, "extra": {"ltx": unmasked}})
    report = run(settings)
    assert (report.encoded, report.texts) == (0, 3)
    flip_bit(*set(out.glob("set/shards/*.text.*")) - before, -1)
    assert "ltx does not match" in command("verify", out / "set").output
    assert run(settings).texts == 1
    for arguments in (["compact"], ["gc", "--keep", 1], ["verify"]):
        assert command(arguments[0], out / "set", *arguments[1:]).exit_code == 0
    window, tokens = latentmill.Windows(latentmill.open(out / "set"), length=2)[1], len(tokenizer("go").input_ids)
    assert window["ltx_mask"].tolist() == window["task_mask"].tolist() == [True] * tokens + [False] * (20 - tokens)
    for name, masked in (("ltx", False), ("task_embedding", True)):
        expected = plain_embedding(model, tokenizer, "go", 20, masked)[:tokens]
        np.testing.assert_allclose(window[name][:tokens], expected, atol=1e-5)
    report = run(job(source, out, SUMS | {"text": text}))
    assert (report.texts, "ltx" in latentmill.open(report.uri)[0]) == (0, False)
    with pytest.raises(JobError, match=r"`extra\.ltx\.layer` cannot be 3"):
        run(job(source, out, SUMS | {"extra": {"ltx": unmasked | {"layer": 3}}}))
