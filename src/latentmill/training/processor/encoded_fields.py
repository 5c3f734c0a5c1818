"""Run the batch steps of a field that comes from frames, on a live encoder's outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentmill.cache.used_models import OWN_MODEL
from latentmill.core.errors import JobError
from latentmill.core.messages import some, suggest
from latentmill.core.parts import Part, parts_of
from latentmill.training.processor.settings import Settings
from latentmill.training.steps.batch_steps import JoinCameras, ToFramework


class EncodedField:
    """As in `Windows`, a name such as `latents` stands for each camera's. With no name, the windows' main field."""

    def __init__(self, settings: Settings, name: str | None) -> None:
        outputs, recipe = settings.outputs, settings.model.recipe
        if not outputs:
            raise JobError("The windows had no latents. Add them to their `fields`, and save the processor again.")
        groups = {key: key.removesuffix(f".{settings.fields[key].camera}") for key in outputs}
        others = {part.field: part for part in parts_of(recipe) if part.field}
        if name is None:
            name = groups[min(outputs, key=lambda key: (groups[key] != "latents", outputs[key] in others))]
        self._keys = [key for key in outputs if name in (key, groups[key])]
        if not self._keys:
            raise JobError(f"The windows had no `{name}` from frames. {suggest(name, dict.fromkeys(groups.values()))}")
        self._settings = settings
        self.part = others.get(outputs[self._keys[0]], Part())
        self.model = str(self.part.field) if self.part.made_by else OWN_MODEL
        recipe = settings.model.of_extra(self.model).recipe if self.part.made_by else recipe
        self.cameras = recipe.named_cameras if recipe.tile else [str(settings.fields[key].camera) for key in self._keys]

    def frames_from(self, frames: Any) -> dict[str, Any]:
        """The frames of the cameras that it needs, each with an axis of time."""
        if not isinstance(frames, Mapping) and len(self.cameras) == 1:
            frames = {self.cameras[0]: frames}
        if not isinstance(frames, Mapping) or set(self.cameras) - frames.keys():
            raise JobError(f"Give the frames as a dict by camera, with {some(map(repr, self.cameras), 20)}.")
        return {
            name: frames[name][None] if getattr(frames[name], "ndim", 0) == 3 else frames[name] for name in self.cameras
        }

    def as_in_a_window(self, outputs: Mapping[tuple[str, str], np.ndarray]) -> Any:
        """One array or tensor, or a dict of them for cameras that are not joined."""
        settings, batch = self._settings, {}
        for key in self._keys:
            field = settings.fields[key]
            values = outputs[settings.outputs[key], str(field.camera)].astype(field.dtype)
            if values.shape[1:] != field.shape:
                raise JobError(
                    f"These frames give `{key}` rows of shape {values.shape[1:]}, and training had {field.shape}. "
                    "Give frames of the size that the dataset's source has."
                )
            batch[key] = values[-1:] if key in settings.goals else values[None]
        for step in settings.steps:
            if batch.keys() >= set(step.parts if isinstance(step, JoinCameras) else [step.field]):
                batch = step(batch)
        window = {key: values[0] for key, values in ToFramework(settings.framework)(batch).items()}
        return window if len(window) > 1 else window.popitem()[1]
