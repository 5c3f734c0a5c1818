"""What is particular to `navdreams` and `vq`."""

import zipfile

import numpy as np
import pytest
import torch

import latentmill
from support import checkpoints
from support.calls import LENIENT, job, publish, run
from support.data import write_folders


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    return checkpoints.navdreams(tmp_path_factory.mktemp("navdreams"), "sequence")


@pytest.mark.parametrize("batch_size", [1, 5, 7])
def test_the_sequence_does_not_depend_on_the_batch(sequence, tmp_path, out, batch_size):
    checkpoints.write_navdreams(tmp_path / "source", episodes := sequence.episodes(16, 1, 6))
    uri = run(job(tmp_path / "source", out, sequence.dataset), batch_size=batch_size).uri
    for stored, episode in zip(latentmill.open(uri), episodes, strict=True):
        np.testing.assert_allclose(stored["latents"], sequence.expected(episode)["latents"], rtol=0, atol=1e-4)


def test_a_relabelled_action_is_encoded_again_only_where_the_encoder_reads_it(sequence, tmp_path, out):
    checkpoints.write_navdreams(tmp_path / "source", episodes := sequence.episodes(3, 4))
    datasets = {output: sequence.dataset | {"output": output} for output in ("vae", "sequence")}
    latentmill.run(described := job(tmp_path / "source", out) | {"datasets": datasets})
    episodes[1]["actions"][2] += 1
    checkpoints.write_navdreams(tmp_path / "source", episodes)
    reports = latentmill.run(described).datasets.values()
    assert [(report.published, report.encoded) for report in reports] == [(True, 0), (True, 1)]


def test_navdreams_tells_its_checkpoints_apart(sequence, tmp_path, out):
    checkpoints.write_navdreams(source := tmp_path / "source", sequence.episodes(3))
    policy = checkpoints.navdreams(tmp_path / "policy", "e2e").dataset
    assert publish(source, out, policy | {"output": None}).recipe["options"]["output"] == "e2e"
    with pytest.raises(latentmill.Error, match="`output: vae` needs a world model"):
        run(job(source, out, policy | {"output": "vae"}))
    with zipfile.ZipFile(old := tmp_path / "old.zip", "w") as archive:
        archive.writestr("parameters", b"")
    with pytest.raises(latentmill.Error, match="TensorFlow"):
        run(job(source, out, policy | {"weights": old}))
    with pytest.raises(latentmill.Error, match="needs `robotstates`"):
        run(job(source, out, sequence.dataset, columns=[]))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(256, "uint8"), (257, "int16")])
def test_tokens_are_computed_in_float32_and_stored_in_the_smallest_type(tmp_path, out, vocabulary, dtype):
    tiny = checkpoints.vq(tmp_path / "model", vocabulary)
    [episode] = tiny.episodes(3)
    cache = publish(write_folders(tmp_path / "source", [episode]), out, tiny.dataset | {"precision": "float16"})
    field = cache.fields["tokens"]
    assert (field.dtype, field.grid, field.vocabulary) == (dtype, (4, 4), vocabulary)
    np.testing.assert_array_equal(cache[0]["tokens"], tiny.expected(episode)["tokens"])


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        ("pre_quant_conv.bias", torch.full([4], torch.nan), "vocabulary"),
        ("encoder.down.2.attn.0.k.bias", None, "no tensor `tokenizer.encoder.down.2.attn.0.k.bias`"),
        ("encoder.extra.weight", torch.ones(1), "does not use: tokenizer.encoder.extra"),
    ],
)
def test_vq_publishes_no_meaningless_tokens(tmp_path, out, name, tensor, complaint):
    tiny = checkpoints.vq(tmp_path / "model")
    tensors = torch.load(path := tiny.dataset["weights"]) | {f"tokenizer.{name}": tensor}
    torch.save({key: value for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(latentmill.Error, match=complaint):
        run(job(write_folders(tmp_path / "source", tiny.episodes(2)), out, tiny.dataset, LENIENT))
    with pytest.raises(FileNotFoundError):
        latentmill.open(out / "set")
