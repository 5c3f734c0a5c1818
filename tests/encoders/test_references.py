"""The families against the outputs of the projects that they come from. These tests need ../shared."""

import numpy as np
import pytest

import latentmill
from support.calls import assert_close, job, joined, publish, run
from support.checkpoints import EXACT

pytestmark = pytest.mark.slow


def test_lewm(reference, out):
    dataset = {"encoder": "lewm", "weights": reference / "lewm/model"}
    # The first five episodes hold every row that has a reference latent.
    latents = joined(
        latentmill.open(run(job(reference / "lewm/pusht.h5", out, dataset), limit_episodes=5).uri), "latents"
    )
    expected = np.load(reference / "lewm/expected.npz")
    assert (latents.shape, latents.dtype) == ((463, 192), np.float16)
    np.testing.assert_allclose(latents[expected["rows"]], expected["latents"], rtol=0, atol=2e-3)


def test_cosmos(reference, out):
    dataset = EXACT | {"encoder": "cosmos", "weights": reference / "cosmos/encoder_state.pt"}
    cache = publish(reference / "cosmos/episodes", out, dataset)
    assert cache.episode_ids == ["ep_2", "ep_9", "ep_20", "ep_65", "ep_131"]
    for name, expected in np.load(reference / "cosmos/expected.npz").items():
        assert_close(cache[name]["latents"], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("output", "weights", "key"),
    [("e2e", "e2e.zip", "e2e"), ("vae", "transformer", "vae"), ("sequence", "transformer", "sequence_sliding")],
)
def test_navdreams(reference, out, output, weights, key):
    dataset = EXACT | {"encoder": "navdreams", "weights": reference / "navdreams" / weights, "output": output}
    cache = publish(reference / "navdreams/episodes", out, dataset)
    assert cache.episodes["length"].tolist() == [45, 1, 14]
    expected = np.load(reference / "navdreams/expected.npz")[key]
    assert_close(joined(cache, "latents"), expected, rtol=0, atol=1e-4)


def test_gaussian_and_the_figures_of_its_reader(reference, out):
    cache = publish(reference / "vae/train", out, EXACT | {"encoder": "gaussian", "weights": reference / "vae/vae.pt"})
    for name, expected in np.load(reference / "vae/expected.npz").items():
        stacked = np.stack([episode[name] for episode in cache])
        assert_close(stacked, expected, rtol=0, atol=1e-4)
    dataset = latentmill.LatentSequenceDataset(cache.uri, 4, seed=0)
    assert (len(dataset), dataset.n_transitions(), dataset.hit_rate(), dataset.z_dim) == (36, 48, 23 / 48, 16)
    assert dataset.pos_weight() == pytest.approx(1.086957)
    first = dataset[0]
    assert first["a_idx"].tolist() == [0, 2, 0, 2]
    np.testing.assert_allclose(first["reward"], [0.880129, 0.840184, 0.408631, 0.638710], atol=1e-6)
    np.testing.assert_allclose(first["z"][0, :3], [1.182698, 6.249930, 3.308369], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "weights", "side", "near_ties"), [("train64", "iris_last.pt", 4, 0), ("train256", "checkpoint.pt", 16, 4)]
)
def test_vq(reference, out, name, weights, side, near_ties):
    cache = publish(reference / "vq" / name, out, {"encoder": "vq", "weights": reference / "vq" / weights})
    field = cache.fields["tokens"]
    assert (field.dtype, field.grid, field.vocabulary) == ("int16", (side, side), 512)
    tokens, expected = joined(cache, "tokens"), np.load(reference / "vq/expected.npz")[name]
    assert tokens.shape == expected.shape
    assert (tokens != expected).sum() <= near_ties
