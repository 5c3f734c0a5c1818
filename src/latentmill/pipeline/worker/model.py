"""One dataset's encoder in a worker. It is loaded only when an episode needs it, and only once."""

import math
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, JobError, MachineError, MisfitError, ModelError
from latentmill.core.machine import spare_threads
from latentmill.core.messages import some
from latentmill.core.parts import Part, parts_of
from latentmill.core.report import WorkerReport
from latentmill.encoders.weights.files import Weights
from latentmill.pipeline.planning.jobs import find_weights, options_of, recipe_of
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.planning.watching import watch_of
from latentmill.pipeline.worker.chunks import Feed
from latentmill.pipeline.worker.clock import Clock
from latentmill.pipeline.worker.reader import Reader
from latentmill.transforms.framing import Framed

if TYPE_CHECKING:  # a run that only reuses latents imports no torch
    import torch

    from latentmill.encoders.runtime.runner import Runner


YUV_DEVICES = ("cuda",)  # a CPU gains nothing from converting colours in torch instead of FFmpeg
PROBE_EPISODES, PROBE_FRAMES = 8, 32
PROBE_SHARE, PROBE_REACH = 0.05, 1000  # it decodes at most this share of the job, and so far into an episode
MOST_FAILURES_FIRST = 16  # episodes that the model may fail on before it has succeeded on any


def dataset_of(key: str) -> str:
    """The dataset that the model with this key works for."""
    return key.partition("/")[0]


class DatasetModel:
    def __init__(
        self,
        plan: Plan,
        name: str,
        device: Callable[[], "torch.device"],
        batch_size: int | None,
        extra: Part | None = None,
    ) -> None:
        """The model of an `extra` field gets a plan in which it is the dataset's model."""
        self.name, self.recipe, self.extra = name, plan.datasets[name].recipe, extra
        self.key = f"{name}/{extra.field}" if extra else name
        self.columns = options_of(plan.job.datasets[name]).columns  # that the encoder reads beside the frames
        self.clock, self.watch = Clock(), watch_of(plan, name)
        self.report: WorkerReport | None = None  # once it is calibrated
        self.causal: bool | None = None  # once a video model is probed
        self.input_record: dict[str, Any] | None = None  # once it is loaded
        self._plan, self._device, self._batch_size = plan, device, batch_size
        self._failures: int | None = 0  # None once it has succeeded
        self.extras = {
            part: DatasetModel(plan.for_extra(name, str(part.field)), name, device, batch_size, part)
            for part in parts_of(self.recipe)
            if part.made_by
        }
        for model in self.extras.values():
            model.clock = self.clock

    @property
    def makers(self) -> dict[Part, "DatasetModel"]:
        """The model that makes each part of a clip."""
        return {part: self.extras.get(part, self) for part in parts_of(self.recipe)}

    @contextmanager
    def own_reader(self, shared: Reader) -> Iterator[Reader]:
        """A reader whose samples follow this model's keys."""
        with closing(Reader(self._plan)) if self.extra else nullcontext(shared) as reader:
            yield reader

    @cached_property
    def weights(self) -> Weights | None:
        job = self._plan.job
        spec = job.datasets[self.name].model_copy(update={"weights": self._plan.datasets[self.name].weights})
        weights = find_weights(spec)
        if differences := recipe_of(spec, job, weights).differences(self.recipe):
            raise JobError(
                f"The weights or code of `{self.key}` on {socket.gethostname()} are not those that the run planned "
                f"with. They differ in: {some(differences)}. Give every machine the same files, and run again."
            )
        return weights

    @cached_property
    def runner(self) -> "Runner":
        from latentmill.encoders.encoder import Model
        from latentmill.encoders.runtime.runner import Runner

        job, clip = self._plan.job, self.recipe.clip
        encoder = self.watch.load(Model(self.recipe, self.weights, job.folder).load)
        self.input_record = encoder.input.as_record()
        batch_size = self._batch_size or getattr(job.datasets[self.name], "chunk_frames", None)
        sends_twice = clip or self.recipe.segments or self.recipe.augment or self.extra or len(self.makers) > 1
        is_only_reader = len(self._plan.datasets) == 1 and not sends_twice
        return Runner(encoder, self.recipe, self._device(), batch_size, may_overwrite=is_only_reader)

    @cached_property
    def feed(self) -> Feed:
        encoder, clip, preprocessing = self.runner.encoder, self.recipe.clip, self.runner.forward.preprocessing
        takes_yuv = self.runner.device.type in YUV_DEVICES
        if self.extra:  # it takes so few frames that the device resizes them. Tiling needs every chunk
            frames = None if self.recipe.tile else self.extra.frames
            return Feed(self.name, takes_yuv, None, 0, self.recipe.named_cameras, frames)
        # Each augmented view is cropped from the source's frame.
        resizes_early = not (takes_yuv or self.recipe.augment) and preprocessing.changes_size
        held_frames = (clip.frames if clip else encoder.chunk_frames or math.inf) if encoder.time_stride else 0
        return Feed(self.name, takes_yuv, preprocessing.for_decoders() if resizes_early else None, held_frames)

    @property
    def encodes_first_frame_alone(self) -> bool:
        """Whether a clip's first step is known to be what the model makes of its first frame alone."""
        encoder = self.runner.encoder
        # A user's model is causal only as far as a probe can tell.
        is_causal = bool(self.recipe.causal) and self.recipe.encoder != "python"
        return encoder.first_step_frames == 1 and (is_causal or not encoder.time_stride)

    def check_fit(self, reader: Reader) -> None:
        """Refuse a key that fits none of a few episodes from all over the source. Otherwise each fails alone."""
        dataset = self._plan.datasets[self.name]
        is_new = dataset.base_recipe != self.recipe.hash
        if not ((is_new and (self.extra or self.recipe.depends_on_source)) or dataset.new_extras):
            return
        misfits = []
        for ref in self._plan.sample(self.name):
            try:
                for frames, framing in reader.first_frames(ref, self.name):
                    if is_new:
                        self.runner.check_fit(frames, framing)
            except MisfitError as error:
                key = self.key.replace("/", ".extra.")
                misfits.append(f"`datasets.{key}` does not fit the source, as episode {ref.id} shows. {error}")
            except EpisodeError:
                continue  # the read stage will report it
            else:
                return
        if misfits:
            raise JobError(misfits[0])

    def prepare(self, reader: Reader, refs: Sequence[EpisodeRef]) -> None:
        """Load the model, and calibrate it on `refs`. If other episodes killed the process, these would be blamed."""
        with self.clock("loading"):
            from latentmill.encoders.runtime.calibration import calibrate
            from latentmill.encoders.runtime.devices import describe_device

            frames = self._plan.frames_to_read(self.name)
            may_compile = bool(getattr(options_of(self._plan.job.datasets[self.name]), "compile", False))
            trials = calibrate(self.runner, lambda: _probe(reader, self.name, refs, frames), frames, may_compile)
            self.causal = None if self.extra else self._probe_causality(reader, refs)
        self.report = WorkerReport(
            device=describe_device(self.runner.device), precision=self.runner.precision, trials=trials
        )

    def _probe_causality(self, reader: Reader, refs: Sequence[EpisodeRef]) -> bool | None:
        from latentmill.encoders.causality import measure_causal

        encoder = self.runner.encoder
        if not encoder.time_stride or encoder.chunk_frames:  # a model that streams never sees later frames
            return None
        for ref in refs[:PROBE_EPISODES]:
            with suppress(EpisodeError):  # the later stages will report it
                frames, framing = reader.sample(ref, self.name, 1, 1)
                encode = partial(self.runner.encode, columns={}, framing=framing)
                return measure_causal(encoder, encode, frames.shape[1:])
        return None

    def note_outcome(self, episode: str, error: EpisodeError | None) -> None:
        """Stop early if the model fails on everything."""
        if error is None:
            self._failures = None
        elif isinstance(error, ModelError) and self._failures is not None:
            self._failures += 1
            if self._failures == MOST_FAILURES_FIRST:
                raise MachineError(
                    f"The model failed on all of its first {self._failures} episodes. {episode}: {error}"
                )

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.close()


def _probe(reader: Reader, dataset: str, refs: Sequence[EpisodeRef], frames_to_come: int) -> list[Framed]:
    """Frames of one size from episodes far apart, and from all over each. On a fixed camera, neighbours hardly vary."""
    chosen = refs[:: max(1, len(refs) // PROBE_EPISODES)][:PROBE_EPISODES]
    reach = min(max(PROBE_FRAMES, int(frames_to_come * PROBE_SHARE / len(chosen))), PROBE_REACH)

    def sample(ref: EpisodeRef) -> list[Framed]:
        with suppress(EpisodeError), closing(reader.another()) as own:  # the read stage will report an error
            return [own.sample(ref, dataset, PROBE_FRAMES // len(chosen), reach)]
        return []

    with ThreadPoolExecutor(spare_threads()) as pool:
        samples = list(chain.from_iterable(pool.map(sample, chosen)))
    kinds = [(sample.frames.shape[1:], sample.framing) for sample in samples]
    return [sample for sample, kind in zip(samples, kinds, strict=True) if kind == kinds[0]]
