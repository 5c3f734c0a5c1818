"""Every family on a tiny checkpoint, against transformers, diffusers or a plain torch.nn network."""

from functools import partial

import numpy as np
import pytest

from support import checkpoints
from support.calls import publish
from support.data import write_folders

MAKERS = checkpoints.FAMILIES | {
    "vit cls": partial(checkpoints.vit, output="cls"),
    "vit mean": partial(checkpoints.vit, output="mean"),
    "transformers mean": partial(checkpoints.vit, encoder="transformers", output="mean"),
    "navdreams e2e": partial(checkpoints.navdreams, output="e2e"),
    "navdreams sequence": partial(checkpoints.navdreams, output="sequence"),
    "gaussian with its own clamp": partial(checkpoints.gaussian, clamp=(-1, 1)),
    "vq from neural-game-engine": partial(checkpoints.vq, form="engine"),
}


@pytest.mark.filterwarnings("ignore:The .* encoder ignores")
@pytest.mark.parametrize("family", MAKERS)
def test_stored_and_live_latents_match_the_oracle(tmp_path, out, family):
    tiny = MAKERS[family](tmp_path / "model")
    episodes = tiny.episodes(11, 1)
    cache = publish(write_folders(tmp_path / "source", episodes), out, tiny.dataset, columns=["robotstates"])
    for stored, episode in zip(cache, episodes, strict=True):
        for name, expected in tiny.expected(episode).items():
            assert stored[name].shape == expected.shape
            np.testing.assert_allclose(stored[name], expected, rtol=0, atol=1e-4)
    live = cache.encoder()(**episodes[0])
    for name, expected in tiny.expected(episodes[0]).items():
        assert expected.std(0).max() > 1e-3, "an output that ignores the frames would prove little"
        np.testing.assert_allclose(live[name], expected, rtol=0, atol=1e-4)
