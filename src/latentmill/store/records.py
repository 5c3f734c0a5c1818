"""The records of the stored format. Changing one changes what every released reader must understand."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from latentmill.core.alignment import Alignment, Follows
from latentmill.core.episode import Role
from latentmill.core.precision import Precision, PrecisionTrial
from latentmill.core.recipe import Recipe
from latentmill.core.report import Failure
from latentmill.core.statistics import Moments
from latentmill.core.text_recipe import TASK_EMBEDDING, TextRecipe

FORMAT = 1
# The features that this release knows, each with the test that a manifest uses it.
FEATURES: dict[str, Callable[["Manifest"], object]] = {
    "text": lambda manifest: manifest.text,
    "watched_files": lambda manifest: manifest.recipe.files,
    "lots": lambda manifest: manifest.lots,
    "parts": lambda manifest: manifest.recipe.parts or manifest.extra_texts,
    "text_options": lambda manifest: (
        manifest.text and ((text := manifest.text.recipe).keep_mask or text.lowercase or text.layer is not None)
    ),
}
TEXT_DTYPES = ("str", "bytes")
Method = Literal["values", "counts", "t-digest"]  # of finding quantiles


@dataclass(frozen=True, slots=True)
class Field:
    """What every episode's array of one name has in common."""

    role: Role
    dtype: str  # a NumPy name, or `str` or `bytes` for text
    shape: tuple[int, ...]  # of one row
    camera: str | None = None
    grid: tuple[int, int] | None = None  # height and width, where the first axis of a row is a flattened grid
    vocabulary: int | None = None  # for tokens
    made_by: str | None = None  # for an extra field, the hash of its settings

    @property
    def has_statistics(self) -> bool:
        if self.role == "column" and self.camera:  # from chosen frames, and too large to read at every publish
            return False
        return self.role != "steps" and self.dtype not in TEXT_DTYPES and 0 not in self.shape


@dataclass(frozen=True, slots=True)
class Slice:
    """One episode's rows of one field, inside a shard file."""

    field: Field
    file: str
    offset: int  # in bytes, from the start of the file
    size: int  # in bytes
    start: int  # along the first axis of the file's tensor
    rows: int
    first_row: int  # the source row that the first stored row is
    checksum: str
    follows: Follows | None  # of a column

    @property
    def place(self) -> str:
        return f"{self.file}:{self.offset}"


@dataclass(frozen=True, slots=True)
class EpisodeRecord:
    """A stored episode: a whole source episode, or one clip of it."""

    id: str
    episode: str  # the source episode's id
    first_frame: int
    length: int  # frames encoded
    time_stride: int
    content: str  # the hash of all that the encoder read of the source episode
    task: str | None
    split: str | None
    slices: dict[str, Slice]
    frozen: list[str]  # the cameras whose picture stands still, to the episode's end
    black: list[str]
    only_output: str | None  # the hash of the encoder's output, if it is the same at every step
    # A sentence for each camera, column or file of the source episode that is not stored.
    unread: list[str] = dataclasses.field(default_factory=list)
    first_step_frames: int = 1  # the frames in the first step. Later steps have `time_stride`
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)  # the source episode's, as JSON values
    frame_rate: float | None = None  # the source's frames in a second, if it has a clock
    channels: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by column, where the source names them

    @property
    def is_augmented(self) -> bool:
        return "~" in self.id.removeprefix(self.episode)

    def latents(self) -> Iterator[tuple[str, Slice]]:
        return ((name, piece) for name, piece in self.slices.items() if piece.field.role == "latent")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="null", ser_json_bytes="base64", val_json_bytes="base64")


class Statistics(Record):
    """Per channel. None stands where no finite value exists."""

    count: int
    nan: list[int]  # values that are NaN or infinite, and so left out
    mean: list[float | None]
    std: list[float | None]
    min: list[float | None]
    max: list[float | None]
    q01: list[float | None] | None = None
    q99: list[float | None] | None = None

    @classmethod
    def of(cls, moments: Moments, quantiles: np.ndarray | None = None) -> "Statistics":
        arrays = {"mean": moments.mean, "std": np.sqrt(moments.variance), "min": moments.min, "max": moments.max}
        if quantiles is not None:
            arrays["q01"], arrays["q99"] = quantiles
        lists = {name: np.where(moments.finite > 0, array, np.nan).tolist() for name, array in arrays.items()}
        return cls(count=moments.count, nan=(moments.count - moments.finite).astype(int).tolist(), **lists)

    def moments(self) -> Moments:
        mean, std, low, high = (np.array(part, np.float64) for part in (self.mean, self.std, self.min, self.max))
        finite = self.count - np.array(self.nan, np.float64)
        for array, neutral in ((mean, 0), (std, 0), (low, np.inf), (high, -np.inf)):
            array[finite == 0] = neutral
        return Moments(self.count, finite, mean, std**2, low, high)


class ColumnSummary(Record):
    """Some rows of a column, in a form that can be merged with others."""

    statistics: Statistics
    method: Method
    channels: list[bytes]  # what that method keeps of each


class SummaryBlock(Record):
    """The column summaries of some consecutive episode records."""

    records: int
    columns: dict[str, ColumnSummary]


class Summaries(Record):
    format: int = FORMAT
    blocks: list[SummaryBlock]


class Outcome(Record):
    """What a worker made of one source episode: its episode records (`rows`), or a failure."""

    episode: str
    stamp: str | None  # None if it changed while it was read: its latents can then only be found by their content
    encoded_frames: int = 0  # 0 where the latents were reused
    rows: list[EpisodeRecord] = []
    failure: Failure | None = None
    model_failed: bool = False  # whether the failure is an error that the model raised
    left_out: bool = False  # by `source.where`. It then has neither rows nor a failure
    missing_keys: list[str] = []  # the keys of `source.where` that its metadata lacks


class Receipt(Record):
    """Written after its shard files. A shard file without a receipt is never used."""

    format: int = FORMAT
    run: str
    release: str
    recipe: str
    device: str | None = None  # None where no model ran
    precision: Precision | None = None
    outcomes: list[Outcome]
    statistics: dict[str, Statistics] = {}  # of the latents that were written for this receipt
    summaries: dict[str, ColumnSummary] = {}  # of its large column slices
    seconds: dict[str, float] = {}  # where the worker's time went since its last receipt
    worker: str | None = None  # its name and host
    trials: list[PrecisionTrial] = []
    causal: bool | None = None  # what the probe of a video model found
    model_input: dict[str, Any] | None = None  # as in the recipe
    files: dict[str, str] = {}  # what a `python` model was seen to depend on, as in the recipe
    extra_files: dict[str, dict[str, str]] = {}  # the same for the model of each extra field, by its `made_by`
    parts: dict[str, Any] = {}  # the recipe's
    embeddings: dict[str, Slice] = {}  # by task. Such a receipt has the text recipe's hash, and no outcomes
    cut_tasks: dict[str, int] = {}  # those of them that are longer than `max_length`, and their tokens


Embeddings = dict[tuple[str, str], Slice]  # by field and task


class FileRef(Record):
    path: str
    checksum: str


class StoredText(Record):
    """A version's text embeddings."""

    recipe: TextRecipe
    weights: str
    field: Field
    table: FileRef
    subfolder: str | None = None  # of the weights
    tokenizer: str | None = None  # as in the job


class Manifest(Record):
    """A version. A later manifest of the same version differs only in the keys from `stamps` on, and in the
    parts of `recipe` that are not hashed, and in where a text encoder's files are.
    """

    format: int = FORMAT
    version: int
    commit: str
    created: datetime
    release: str
    recipe: Recipe
    alignment: Alignment
    selection: dict[str, Any]  # the job's `source.cameras` and `source.actions`
    fields: dict[str, Field]
    episodes: int
    frames: int
    statistics: dict[str, Statistics]
    estimated_quantiles: list[str] = []  # the columns that are too large for exact ones
    summaries: FileRef | None = None  # of the columns. Without them, the next publish reads the columns again
    lots: FileRef | None = None  # the ledger of every episode that the dataset has had. Readers need none
    precisions: list[Precision]  # the arithmetic that workers chose under this recipe
    table: FileRef
    text: StoredText | None = None
    extra_texts: dict[str, StoredText] = {}  # the extra fields that are computed from the task
    stamps: FileRef
    failures: list[Failure]
    receipts: list[str]  # those that a publish has used up
    listing: str | None  # the hash of the source's listing, if this version leaves nothing of it to do
    source: str
    source_format: str
    source_settings: dict[str, Any]  # the job's other `source` keys
    weights: str | None
    subfolder: str | None  # of the weights
    job_folder: str  # where a `python` factory was looked for
    source_warnings: list[str] = []  # what the listing found and did not read
    lab_schema: str | None = None  # a hash of the `checks.schema` that every episode has passed
    description: str | None = None
    license: str | None = None

    @property
    def features(self) -> set[str]:
        return {name for name, is_used in FEATURES.items() if is_used(self)}

    @property
    def texts(self) -> dict[str, StoredText]:
        """All fields that are computed from the task, by name."""
        return ({TASK_EMBEDDING: self.text} if self.text else {}) | self.extra_texts

    @staticmethod
    def text_keys(texts: dict[str, StoredText]) -> dict[str, Any]:
        """The keys in which a manifest holds these `texts`."""
        extras = {name: text for name, text in texts.items() if name != TASK_EMBEDDING}
        return {"text": texts.get(TASK_EMBEDDING), "extra_texts": extras}

    def stored_name(self, name: str) -> str:
        """With one camera, readers know `latents.<camera>` as `latents`."""
        cameras = (field.camera for field in self.fields.values() if field.role == "latent")
        return name if name in self.fields else f"{name}.{next(cameras)}"


class Entry(Record):
    """One entry of the log, with the whole state after it."""

    format: int = FORMAT
    number: int = 0
    kind: Literal["publish", "refresh", "tag", "gc", "verify", "announce"] = "publish"
    commit: str = ""
    time: datetime | None = None
    note: str = ""
    current: int | None = None
    versions: dict[int, str] = {}  # the manifest of each version that can be opened
    tags: dict[str, int] = {}
    collections: list[int] = []  # the numbers of the gc entries whose files may still exist
    condemned: list[str] = []  # in a gc entry: the files that it deletes
    damaged: list[str] = []  # every slice (by its place) and manifest that was ever found damaged
    needs_healing: bool = False  # whether the current version uses one of them
    announced: int = 0  # the newest version that training was told of
    features: list[str] = []  # what a writer must know, or it would lose or delete a part of the dataset


class PastEntry(Record):
    """A log entry without the state after it."""

    number: int
    kind: str
    commit: str
    time: datetime | None
    note: str
    current: int | None

    @classmethod
    def of(cls, entry: Entry) -> "PastEntry":
        return cls(**{key: getattr(entry, key) for key in cls.model_fields})


class HistorySegment(Record):
    format: int = FORMAT
    entries: list[PastEntry]
