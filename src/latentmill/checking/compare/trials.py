"""Encode source frames again, in float32, with other transforms or keys than the dataset's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from latentmill.cache.live import checked_weights
from latentmill.cache.pixel_lists import model_input_of
from latentmill.checking.compare.candidates import Candidate
from latentmill.checking.compare.matching import Match, OurRows, best_match, their_steps
from latentmill.checking.compare.ours import Case, Ours, count_clips
from latentmill.checking.origin import NAME, check_recipe
from latentmill.core.episode import FrameChunk
from latentmill.core.recipe import Recipe
from latentmill.core.specs import CameraSpec
from latentmill.encoders.encoder import Model, running_own_code
from latentmill.encoders.runtime.devices import choose_device
from latentmill.encoders.runtime.runner import Runner
from latentmill.transforms.framing import Framed, framed
from latentmill.transforms.listed import write_steps
from latentmill.transforms.pixel_steps import Call, ImportedCall, PixelSteps
from latentmill.transforms.preprocessing import Preprocessing
from latentmill.transforms.short_keys import calls_in

_FRAMES_AT_ONCE = 16  # a resize makes floats of the source's size


@dataclass(frozen=True)
class TrialFrames:
    """Some of a case, to run a candidate on."""

    case: Case
    clips: Sequence[Sequence[int]]  # the source frames to encode
    picks: Sequence[int] | None = None  # the frames or steps of the case that come of them. None for all


class Trials:
    def __init__(self, ours: Ours) -> None:
        self.ours, self._spec = ours, ours.job.datasets[NAME]
        self._runners: dict[tuple[tuple[str, Any], ...], Runner] = {}

    @cached_property
    def own_lists(self) -> dict[str, PixelSteps]:
        """The transforms that the dataset used, by source camera."""
        steps, ours = self._preprocessing.steps, self.ours
        cameras = (name for camera in ours.cache.cameras for name in ours.source_cameras(camera))
        return {name: steps.get(name, steps[None]) for name in cameras}

    @property
    def replaces_processor(self) -> bool:
        """Whether the model has an image processor of its own, which any list of `transforms` turns off."""
        return self._preprocessing.gives_bytes and self.ours.recipe.encoder != "python"

    @property
    def takes_bytes(self) -> bool:
        """Under a list of `transforms`. The job refuses `normalize` for such a model."""
        return self._preprocessing.gives_bytes and not self.replaces_processor

    def own(self, camera: str) -> Candidate:
        return Candidate(tuple(self.own_lists[name] for name in self.ours.source_cameras(camera)))

    def whole(self, case: Case) -> TrialFrames:
        return TrialFrames(case, [self.ours.frame_numbers(record) for record in case.records])

    def pixels(self, candidate: Candidate, excerpt: TrialFrames, as_bytes: bool = False) -> np.ndarray:
        """The model's input, as float32 [T, H, W, 3]. With `as_bytes`, the picture before it is normalised."""
        preprocessing = self._with_lists(candidate, excerpt.case, self.takes_bytes)
        preprocessing = preprocessing.for_viewing() if as_bytes else preprocessing
        frames, framing = self._framed(candidate, excerpt.case, np.concatenate(excerpt.clips))
        parts = [preprocessing(part, framing) for part in torch.from_numpy(frames).split(_FRAMES_AT_ONCE)]
        return torch.cat(parts).permute(0, 2, 3, 1).float().numpy()

    def match_pixels(self, pixels: np.ndarray, excerpt: TrialFrames) -> Match | None:
        lengths, (height, width) = [record.length for record in excerpt.case.records], pixels.shape[1:3]
        rows = OurRows(pixels.reshape(len(pixels), -1, 3), (height, width), count_clips(lengths))
        return best_match(rows, excerpt.case.given["pixels"], sum(lengths), excerpt.picks)

    def match_latents(self, candidate: Candidate, excerpt: TrialFrames, key: str) -> Match | None:
        case, runner = excerpt.case, self.runner(candidate)
        record, encoder, given = case.records[0], runner.encoder, case.given[key]
        name = str(self.ours.stored_name(case, key)).removesuffix(f".{case.camera}")
        runner.forward.preprocessing = self._with_lists(candidate, case, encoder.input.takes_bytes)
        columns = self.ours.episode(record).columns if encoder.context else {}
        parts = []
        for numbers in excerpt.clips:
            frames, framing = self._framed(candidate, case, numbers)
            own = {
                column: columns[column][list(numbers)] for column in (encoder.context.widths if encoder.context else ())
            }
            parts.append(runner.encode(frames, own, framing)[name])
        grid = parts[0].shape[1:3] if encoder.grids else None
        lengths = [encoder.steps_of(record.length) for record in case.records]
        rows = self.ours.as_rows([encoder.as_stored(part) for part in parts], grid, name)
        rows, steps, picks = replace(rows, clips=count_clips(lengths)), sum(lengths), excerpt.picks
        if candidate.change.shift and rows.clips == 1:  # a shifted script may lose a step at either end
            steps = their_steps(rows, given)
            if picks is None:
                picks = range(1, min(steps, len(rows.values)) - 1)
                rows = replace(rows, values=rows.values[picks.start : picks.stop])
            if not picks or max(picks) >= steps:
                return None
        return best_match(rows, given, steps, picks)

    def runner(self, candidate: Candidate) -> Runner:
        if candidate.options not in self._runners:
            self.ours.check_may_run(with_model=True)
            check_recipe(self.ours.version, self.ours.job)
            weights = checked_weights(self.ours.version.manifest, self._spec.weights, self._spec.trust_pickle)
            recipe = self._listed_recipe(dict(candidate.options))
            encoder = Model(recipe, weights, self.ours.job.folder).load()
            self._runners[candidate.options] = Runner(encoder, recipe, choose_device(None), in_parallel=False)
        return self._runners[candidate.options]

    def close(self) -> None:
        for runner in reversed(self._runners.values()):
            runner.close()

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        self.ours.check_may_run(with_model=False)
        own = model_input_of(self.ours.version.manifest, self._spec.weights, self._spec.trust_pickle)
        return Preprocessing.of(self.ours.recipe, own)

    def _listed_recipe(self, options: Mapping[str, Any]) -> Recipe:
        """With `transforms`, as a suggestion has them. A model may then leave out a processor of its own."""
        recipe = self.ours.recipe
        listed = {"transforms": write_steps(next(iter(self.own_lists.values())))}
        exact = {"dtype": "float32", "precision": "float32", "options": recipe.options | dict(options)}
        cameras = {"cameras": {name: CameraSpec() for name in self.own_lists}}
        return recipe.model_copy(update=dict.fromkeys(CameraSpec.model_fields) | listed | exact | cameras)

    def _with_lists(self, candidate: Candidate, case: Case, gives_bytes: bool) -> Preprocessing:
        lists = dict(zip(self.ours.source_cameras(case.camera), map(self._imported, candidate.lists), strict=True))
        is_own = candidate.lists == self.own(case.camera).lists
        others = self._preprocessing.steps[None] if is_own and self.ours.recipe.tile else candidate.lists[0]
        steps = dict([(None, self._imported(others)), *lists.items()])
        return replace(self._preprocessing, steps=steps, gives_bytes=gives_bytes)

    def _imported(self, steps: PixelSteps) -> PixelSteps:
        return tuple(self._calls[step.function] if isinstance(step, Call) else step for step in steps)

    @cached_property
    def _calls(self) -> dict[str, ImportedCall]:
        self.ours.check_may_run(with_model=False)
        model, calls = Model(self.ours.recipe, None, self.ours.job.folder), {}
        for name in calls_in(self.ours.recipe):
            with running_own_code(f"Importing {name}", "Mend it"):
                calls[name] = ImportedCall(name, model.import_own(name))
        return calls

    def _framed(self, candidate: Candidate, case: Case, numbers: Sequence[int] | np.ndarray) -> Framed:
        cameras = self.ours.source_cameras(case.camera)
        chunks = {name: candidate.change.take(self.ours.frames(case.records[0], name), numbers) for name in cameras}
        return framed(self.ours.recipe, {name: FrameChunk(frames) for name, frames in chunks.items()})
