"""`latentmill.Processor` and its streams."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentmill.cache.used_models import OWN_MODEL, MovedWeights, Place, moved_weights
from latentmill.core.errors import JobError
from latentmill.core.messages import printable, suggest
from latentmill.core.parts import Part
from latentmill.core.text_recipe import TASK_EMBEDDING
from latentmill.core.uris import resolve
from latentmill.store.records import Field
from latentmill.training.arguments import check_flags, framework_named
from latentmill.training.processor.column_steps import ColumnSteps
from latentmill.training.processor.encoded_fields import EncodedField
from latentmill.training.processor.settings import Settings, read_settings, write_settings
from latentmill.training.steps.batch_steps import denormalize
from latentmill.training.windows.fields import TEXT_KEYS

if TYPE_CHECKING:
    from latentmill.cache.live_stream import LiveStream
    from latentmill.training.processor.models import Models


class Processor:
    """Turns frames, an instruction and a state into what a model saw in training, and its actions into the robot's.

    Get one from `windows.processor()` or `Processor.load`. See `docs/robot.md`.
    """

    def __init__(
        self, settings: Settings, weights: MovedWeights = None, device: str | None = None, trust: bool = False
    ) -> None:
        check_flags(trust=trust)
        tokenizers = (f"{name}.tokenizer" for name in settings.texts)
        self._moved = moved_weights(
            weights, [OWN_MODEL, *(settings.model.recipe.extra or ()), *settings.texts, *tokenizers]
        )
        self._settings, self._device, self._trust = settings, device and str(device), trust
        if settings.transform:
            _warn_of_code(f"`transform`, `{settings.transform}`", "Apply it to the processor's results yourself.")
        for name, function in settings.functions.items():
            _warn_of_code(f"`derive` of `{name}`, `{function}`", "`normalize` and `denormalize` deal in its results.")
        if self._moved:
            self._models  # noqa: B018  (it checks those weights)

    @classmethod
    def load(
        cls, folder: Place, weights: MovedWeights = None, device: str | None = None, trust: bool = False
    ) -> "Processor":
        """Pass `weights` if they have moved: a path, or `{field: path}`. Weights with another hash are refused.

        `trust` allows a `python` encoder or a `call` to be imported, and pickled weights to load.
        """
        return cls(read_settings(resolve(folder)), weights, device, trust)

    def save(self, folder: Place) -> None:
        """Write `processor.json` into the folder, and leave its other files alone."""
        write_settings(self._settings, resolve(folder))

    @property
    def frame_stride(self) -> int | None:
        """Give every n-th frame of a camera that runs as the source's did. None if the dataset goes by `fps`."""
        return self._settings.frame_stride

    @property
    def fps(self) -> float | None:
        """The frames to give in a second. None if the source has no clock."""
        return self._settings.fps

    @property
    def frameskip(self) -> int:
        """The windows took every n-th latent step. `encode` and `stream` return all steps."""
        return self._settings.frameskip

    @property
    def fields(self) -> dict[str, Field]:
        """Each field's `dtype`, `camera` and the `shape` of one row, before it is normalised, padded or laid out."""
        return dict(self._settings.fields)

    @property
    def channels(self) -> dict[str, list[str]]:
        """The names of each column's channels in the order of training, where the source names them."""
        return {name: list(own) for name, own in self._settings.channels.items()}

    def encode(self, frames: Any, field: str | None = None, **columns: Any) -> Any:
        """What a window's `latents`, or another `field`, would be for these frames. A posterior gives its mean.

        `frames` are uint8 (T, H, W, 3) or (H, W, 3) as the source stores them, or `{camera: frames}`. `columns` are any
        that the encoder reads. Cameras that the windows did not join give a dict.
        """
        encoded = EncodedField(self._settings, field)
        live = self._models.of_frames(encoded.model)
        chunks, model = live.chunks(encoded.frames_from(frames)), live.encoder
        first, stride = model.first_step_frames, model.time_stride or 1
        if not encoded.part.frames and any((len(own.frames) - first) % stride for own in chunks.values()):
            message = f"The model takes {first} + {stride}k frames. The last one is repeated to fill the last step"
            warnings.warn(f"{message}, which no window has.", stacklevel=2)
        arrays = live.columns(_by_stored_name(self._settings, columns), chunks)
        return encoded.as_in_a_window(live.encode(chunks, arrays, encoded.part))

    def stream(self, field: str | None = None) -> "Stream":
        """Start an episode whose frames are encoded as they arrive. Streams share the model and nothing else."""
        encoded = EncodedField(self._settings, field)
        if encoded.part != Part():
            raise JobError(f"`{encoded.part.field}` is made once for each episode or clip. Get it from `encode`.")
        return Stream(self._settings, encoded, self._models.stream())

    def text(self, instruction: str) -> dict[str, Any]:
        """`task_embedding` and `task_mask`, and each extra field of the task with its mask."""
        if not self._settings.texts:
            raise JobError("The windows had no text embeddings. Add `text` to the job, and save the processor again.")
        if not isinstance(instruction, str):
            raise JobError(f"The instruction cannot be {instruction!r:.80}. Give one string.")
        window: dict[str, np.ndarray] = {}
        for name, used in self._settings.texts.items():
            tokens, rows = self._models.of_text(name)(instruction), used.recipe.most_rows
            window[name] = np.pad(tokens.astype(np.float32), [(0, rows - len(tokens)), (0, 0)])
            window[TEXT_KEYS[1] if name == TASK_EMBEDDING else f"{name}_mask"] = np.arange(rows) < len(tokens)
        convert = framework_named(self._settings.framework).convert
        return {key: convert(values) for key, values in window.items()}

    def normalize(self, name: str, values: Any, state: Any = None) -> Any:
        """What a window would hold for these rows of a column. An array gives an array, and a tensor a tensor.

        A `relative` field needs `state`, the present row of its origin. With it, a `PoseDelta` takes the later poses.
        """
        return _like(values, self._column(name).forwards(_as_array(values), _as_state(state)))

    def denormalize(self, name: str, values: Any, state: Any = None) -> Any:
        """A model's values of a column in the robot's units, or its latents without their scaling.

        A `relative` field needs `state`, the present row of its origin. With it, a `PoseDelta` gives poses, not moves.
        """
        if state is None and any(name in (key, key.partition(".")[0]) for key in self._settings.outputs):
            return denormalize(self._settings.steps, name, values)
        return _like(values, self._column(name).backwards(_as_array(values), _as_state(state)))

    def __repr__(self) -> str:
        rate = [f"{self.fps:g} frames a second"] if self.fps else []
        share = "all" if self.frame_stride == 1 else f"1 in {self.frame_stride}"
        stride = [f"{share} of the source's frames"] if self.frame_stride else []
        return f"<Processor of {printable(self._settings.dataset)}: give it {', which is '.join(stride + rate)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its loaded models."""
        return Processor, (self._settings, self._moved, self._device, self._trust)

    def _column(self, name: str) -> ColumnSteps:
        names = [key for key in self._settings.fields if key not in self._settings.outputs]
        if name not in names:
            raise JobError(f"The windows had no column `{name}`. {suggest(str(name), names)}")
        return ColumnSteps(self._settings, name)

    @cached_property
    def _models(self) -> "Models":
        try:
            from latentmill.training.processor.models import Models
        except ModuleNotFoundError as error:
            raise JobError(f"{error}. The light install runs no encoder. Install the whole of latentmill.") from None
        return Models(self._settings, self._moved, self._device, self._trust)


class Stream:
    """One episode, or one clip if a video model's dataset has clips."""

    def __init__(self, settings: Settings, encoded: EncodedField, live: "LiveStream") -> None:
        self._settings, self._encoded, self._live = settings, encoded, live

    def push(self, frames: Any, **columns: Any) -> Any:
        """Take the next frames, as `encode` does. Return the latent steps that are now complete, or None."""
        outputs = self._live.push(self._encoded.frames_from(frames), _by_stored_name(self._settings, columns))
        return self._encoded.as_in_a_window(outputs) if outputs else None


def _warn_of_code(what: str, consequence: str) -> None:
    warnings.warn(printable(f"A processor holds no code, so it lacks your {what}. {consequence}"), stacklevel=4)


def _by_stored_name(settings: Settings, columns: Mapping[str, Any]) -> dict[str, Any]:
    return {settings.renamed.get(name, name): values for name, values in columns.items()}


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # NumPy has no bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    if (array := np.asarray(values)).dtype.kind not in "biuf":
        raise JobError(f"The values are {values!r:.80}. Give numbers, as an array, a tensor or a list.")
    return array


def _as_state(state: Any) -> np.ndarray | None:
    return None if state is None else _as_array(state)


def _like(given: Any, result: np.ndarray) -> Any:
    return framework_named("torch").convert(np.asarray(result)).to(given.device) if hasattr(given, "detach") else result
