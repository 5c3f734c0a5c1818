"""The list of steps that a batch goes through."""

import json
from dataclasses import asdict, dataclass

import numpy as np
import pytest

from latentmill import Windows
from latentmill.training.steps import expansion
from support.calls import publish
from support.data import draw_many, write_folders


@dataclass(frozen=True)
class Negate:
    field: str

    def __call__(self, batch):
        return batch | {self.field: -batch[self.field]}


def test_a_new_step_is_one_class_and_one_row(tmp_path, out, monkeypatch):
    rows = list(expansion.BATCH_STEPS.items())
    rows.insert(list(expansion.BATCH_STEPS).index("clamp"), ("negate", lambda context: [Negate("actions")]))
    monkeypatch.setattr(expansion, "BATCH_STEPS", dict(rows))
    cache = publish(write_folders(tmp_path / "source", episodes := draw_many(6)), out)
    stats = {"actions": {"mean": [1, 2], "std": [2, 4]}}
    item = Windows(cache, 3, normalize=["actions"], stats=stats, pad_to={"actions": 3})[0]
    expected = -(episodes[0]["actions"][:3] - [1, 2]) / [2, 4]
    np.testing.assert_allclose(item["actions"], np.pad(expected, [(0, 0), (0, 1)]), atol=1e-6)


@pytest.mark.slow
def test_the_steps_come_in_the_manual_s_order_and_hold_only_plain_values(robots):
    columns = {"relative": {"actions": "pose"}, "normalize": ["actions"], "clamp": {"actions": 1}}
    latents = {"scale": True, "layout": "cthw", "join_cameras": "width"}
    windows = Windows(robots["plain"], 2, fields=["latents", "actions"], pad_to={"actions": 4}, **columns, **latents)
    assert " ".join(dict.fromkeys(type(step).__name__ for step in windows._steps)) == (
        "Relative ScaleLatents NormalizeField ClampField PadChannels GridLayout JoinCameras ToFramework"
    )
    saved = json.loads(json.dumps([asdict(step) for step in windows._steps], default=np.ndarray.tolist))
    assert saved[0] == {"field": "actions", "origin": "pose", "is_relative": [True, True], "turns": [0, 0]}
