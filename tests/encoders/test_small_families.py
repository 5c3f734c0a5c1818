"""`navdreams`, `gaussian` and `vq` against their reference outputs, and their exports."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch

import latentmill
from latentmill.sources.formats.navdreams import NavDreams
from support.calls import LENIENT, command, job, joined, publish, run

NAVDREAMS = {"e2e": ("e2e", "E2E"), "vae": ("vae", "N3D"), "sequence": ("sequence_sliding", "sequenceN3D")}


def writable_copy(folder, target):
    target.mkdir()
    for file in folder.iterdir():
        shutil.copyfile(file, target / file.name)
    return target


def navdreams(reference, output):
    weights = reference / "navdreams" / ("e2e.zip" if output == "e2e" else "transformer")
    return {"encoder": "navdreams", "weights": weights, "output": output, "precision": "float32"}


def test_navdreams_gives_three_encodings_from_one_pass_and_exports_them(reference, tmp_path, out, monkeypatch):
    source = writable_copy(reference / "navdreams/episodes", tmp_path / "my_images_folder")
    reads, read = [], NavDreams.read
    monkeypatch.setattr(NavDreams, "read", lambda self, ref: reads.append(ref.id) or read(self, ref))
    described = job(source, out) | {"datasets": {output: navdreams(reference, output) for output in NAVDREAMS}}
    report = latentmill.run(described)
    assert reads == [f"000_images_labels/{index}" for index in range(3)]

    expected, inputs = np.load(reference / "navdreams/expected.npz"), np.load(source / "000_images_labels.npz")
    for output, (key, name) in NAVDREAMS.items():
        cache = latentmill.open(report.datasets[output].uri)
        assert cache.episodes["length"].tolist() == [45, 1, 14]
        np.testing.assert_allclose(joined(cache, "latents"), expected[key], rtol=0, atol=1e-4, strict=True)
        assert command("export", cache.uri, source, "--layout", "navdreams").exit_code == 0
        exported = np.load(source / f"000_{name}encodings_labels.npz")
        assert exported.keys() == inputs.keys() - {"images"} | {"encodings", "modelpath"}
        assert (exported["encodings"].dtype, exported["modelpath"].shape) == (np.float64, ())
        np.testing.assert_allclose(exported["encodings"], expected[key], rtol=0, atol=1e-4)
        for column in inputs.keys() - {"images"}:
            np.testing.assert_array_equal(exported[column], inputs[column], strict=True)
    assert not any(dataset.published for dataset in latentmill.run(described).datasets.values())


@pytest.mark.parametrize("batch_size", [1, 7, 31, 33, 100])
def test_the_sequence_does_not_depend_on_the_batch(reference, out, batch_size):
    uri = run(job(reference / "navdreams/episodes", out, navdreams(reference, "sequence")), batch_size=batch_size).uri
    expected = np.load(reference / "navdreams/expected.npz")["sequence_sliding"]
    np.testing.assert_allclose(joined(latentmill.open(uri), "latents"), expected, rtol=0, atol=1e-4)


def test_a_relabelled_action_is_encoded_again_only_where_the_encoder_reads_it(reference, tmp_path, out):
    source = writable_copy(reference / "navdreams/episodes", tmp_path / "source")
    described = job(source, out) | {
        "datasets": {output: navdreams(reference, output) for output in ("vae", "sequence")}
    }
    latentmill.run(described)
    arrays = dict(np.load(path := source / "000_images_labels.npz"))
    arrays["actions"][50] += 1
    np.savez_compressed(path, **arrays)
    reports = latentmill.run(described).datasets.values()
    assert [(report.published, report.encoded) for report in reports] == [(True, 0), (True, 1)]


def test_navdreams_tells_its_checkpoints_apart(reference, tmp_path, out):
    source, policy = reference / "navdreams/episodes", navdreams(reference, "e2e")
    assert publish(source, out, policy | {"output": None}).recipe["options"]["output"] == "e2e"
    with pytest.raises(latentmill.Error, match="`output: vae` needs a world model"):
        run(job(source, out, policy | {"output": "vae"}))
    with zipfile.ZipFile(old := tmp_path / "old.zip", "w") as archive:
        archive.writestr("parameters", b"")
    with pytest.raises(latentmill.Error, match="TensorFlow"):
        run(job(source, out, policy | {"weights": old}))
    with pytest.raises(latentmill.Error, match="needs `robotstates`"):
        run(job(source, out, navdreams(reference, "sequence"), columns=[]))


def test_gaussian_matches_the_reference_and_exports_beside_its_input(reference, tmp_path, out):
    root = writable_copy(reference / "vae/train", tmp_path / "train")
    described = job(root, out, {"encoder": "gaussian", "weights": reference / "vae/vae.pt", "precision": "float32"})
    uri = run(described).uri
    for column in ("actions", "events", "states"):
        stacked = np.stack([episode[column] for episode in latentmill.open(uri)])
        np.testing.assert_array_equal(stacked, np.load(root / f"{column}.npy"), strict=True)
    assert command("export", uri, root, "--layout", "gaussian", "--suffix", " _v2").exit_code == 0
    for name, expected in np.load(reference / "vae/expected.npz").items():
        np.testing.assert_allclose(np.load(root / f"{name}_v2.npy"), expected, rtol=0, atol=1e-4, strict=True)
    meta = json.loads((root / "latent_meta_v2.json").read_text())
    assert meta | {"note": ""} == {"ckpt": str(reference / "vae/vae.pt"), "z_dim": 16, "shape": [4, 13, 16], "note": ""}
    assert not run(described).published


def test_gaussian_takes_the_clamp_from_the_checkpoint(reference, tmp_path, out):
    torch.save(torch.load(reference / "vae/vae.pt") | {"cfg": {"logvar_clamp": (-1, 1)}}, weights := tmp_path / "a.pt")
    cache = publish(reference / "vae/train", out, {"encoder": "gaussian", "weights": weights, "precision": "float32"})
    expected = np.load(reference / "vae/expected.npz")["logvar"].clip(-1, 1).reshape(-1, 16)
    np.testing.assert_allclose(joined(cache, "logvar"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "weights", "side", "near_ties"), [("train64", "iris_last.pt", 4, 0), ("train256", "checkpoint.pt", 16, 4)]
)
def test_vq_matches_the_reference_and_exports_one_stream(reference, tmp_path, out, name, weights, side, near_ties):
    source = reference / "vq" / name
    cache = publish(source, out, {"encoder": "vq", "weights": reference / "vq" / weights, "precision": "float16"})
    field = cache.fields["tokens"]
    assert (field.dtype, field.grid, field.vocabulary) == ("int16", (side, side), 512)
    assert command("export", cache.uri, folder := tmp_path / "export", "--layout", "tokens").exit_code == 0
    tokens, expected = np.load(folder / "tokens.npy"), np.load(reference / "vq/expected.npz")[name]
    assert (tokens.shape, tokens.dtype) == (expected.shape, np.int64)
    assert (tokens != expected).sum() <= near_ties
    actions = np.concatenate([np.load(source / f"actions_{index}.npy") for index in range(len(cache))])
    np.testing.assert_array_equal(np.load(folder / "actions.npy"), actions, strict=True)


def vq_job(reference, tmp_path, change):
    tensors = torch.load(reference / "vq/iris_last.pt")
    change(tensors)
    torch.save(tensors, tmp_path / "last.pt")
    dataset = {"encoder": "vq", "weights": tmp_path / "last.pt"}
    return job(reference / "vq/train64", tmp_path / "out", dataset, LENIENT, include="frames_0")


def test_a_small_vocabulary_is_stored_in_bytes(reference, tmp_path):
    def shrink(tensors):
        tensors["tokenizer.embedding.weight"] = tensors["tokenizer.embedding.weight"][:256]

    tokens = latentmill.open(run(vq_job(reference, tmp_path, shrink)).uri)[0]["tokens"]
    expected = np.load(reference / "vq/expected.npz")["train64"][:5]
    assert tokens.dtype == np.uint8
    np.testing.assert_array_equal(tokens[expected < 256], expected[expected < 256])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda t: t["tokenizer.pre_quant_conv.bias"].fill_(torch.nan), "outside the vocabulary of 512"),
        (
            lambda t: t.pop("tokenizer.encoder.down.2.attn.1.k.bias"),
            "no tensor `tokenizer.encoder.down.2.attn.1.k.bias`",
        ),
        (
            lambda t: t.update({"tokenizer.encoder.extra.weight": torch.ones(1)}),
            "no place for: tokenizer.encoder.extra",
        ),
    ],
)
def test_vq_publishes_no_meaningless_tokens(reference, tmp_path, out, change, complaint):
    with pytest.raises(latentmill.Error, match=complaint):
        run(vq_job(reference, tmp_path, change))
    with pytest.raises(FileNotFoundError):
        latentmill.open(out / "set")
