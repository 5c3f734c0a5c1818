import io

import h5py
import numpy as np
import pytest

from latentmill.cli.drawing import draw_episodes


@pytest.fixture
def discs():
    with h5py.File(io.BytesIO(draw_episodes([30] * 20, side=48))) as file:
        frames, actions = (np.split(np.nan_to_num(file[key]), 20) for key in ("pixels", "action"))
    return [{"frames": own, "actions": moves} for own, moves in zip(frames, actions, strict=True)]
