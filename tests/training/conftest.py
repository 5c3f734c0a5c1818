import numpy as np
import pytest

from support.calls import publish
from support.data import draw_many
from support.text import save_text_model, write_tasks
from support.vaes import save_vae

TASKS = ["pick up the cup", "open", "open", "put the cup down", "close"]


@pytest.fixture(scope="session")
def robots(tmp_path_factory):
    """Two cameras through a tiny Flux VAE, with text: every frame, every second one, and two of every five."""
    folder, episodes = tmp_path_factory.mktemp("robots"), draw_many(15, 11, 18, 3, 13, size=(8, 12))
    for episode in episodes:
        episode["wrist"], episode["pose"] = 254 - episode["frames"], episode["state"][:, :2].astype(np.float32)
    source = write_tasks(folder / "source", episodes, TASKS)
    save_text_model(folder / "text", "t5")
    dataset = save_vae(folder / "vae", "flux")[0].dataset | {"text": {"weights": folder / "text", "max_length": 8}}
    clocks = {
        "plain": {},
        "strided": {"frame_stride": 2, "alignment": "arriving"},
        "uneven": {"fps": 12, "recorded_fps": 30},
    }
    return {
        name: publish(source, folder / name, dataset, cameras=["frames", "wrist"], **own)
        for name, own in clocks.items()
    }
