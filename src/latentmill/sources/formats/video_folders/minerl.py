"""MineRL's conventions. They apply to its videos, and to folders of frames extracted from them."""

import re
from collections.abc import Mapping

from latentmill.sources.filetypes.arrays import Array


def steps(content: Mapping[str, Array]) -> int | None:
    """The number of steps S, or None if this is not MineRL. The episode is the last S + 1 frames of its video."""
    controls = [array for name, array in content.items() if re.match(r"(actions\.)?action\$", name)]
    rewards = [content[name] for name in ("reward", "rewards") if name in content]
    lengths = {array.shape[:1] for array in (*controls, *rewards)}
    return len(rewards[0]) if controls and rewards and len(lengths) == 1 else None


def renamed(content: Mapping[str, Array]) -> dict[str, Array]:
    """`action$camera` becomes `action.camera`."""
    return {re.sub(r"\.(action|observation)\$", ".", name).replace("$", "."): array for name, array in content.items()}


def modernised(content: Mapping[str, Array]) -> dict[str, Array]:
    """Older releases wrote `action_camera` in rendered.npz."""
    return {re.sub(r"^(action|observation)_", r"\1$", name): array for name, array in content.items()}
