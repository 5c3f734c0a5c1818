"""The `text` key of a dataset, and the recipe of its text embeddings, which is separate from that of its latents."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from latentmill.core.hashing import hash_json
from latentmill.core.specs import Section

TASK_EMBEDDING = "task_embedding"  # the name under which readers find an episode's embedding


def _check_template(template: str) -> str:
    if "{task}" not in template:
        raise ValueError("put {task} where the instruction goes, as in 'A robot arm: {task}'")
    return template


class TextSpec(Section):
    weights: str = Field(min_length=1)
    subfolder: str | None = None
    tokenizer: str | None = Field(default=None, min_length=1)  # a folder, a hub id, or a subfolder of `weights`
    max_length: int | None = Field(default=None, ge=2)
    template: Annotated[str, AfterValidator(_check_template)] = "{task}"
    lowercase: bool = False  # of the task, and not of the template
    clean: bool = False
    masked: bool = True
    keep_mask: bool = False  # without `masked`: store only the real tokens' rows, so that readers get the real mask
    output: Literal["tokens", "projected"] = "tokens"
    layer: int | None = None  # among transformers' `hidden_states`


class TextRecipe(BaseModel):
    """Settings that are None stay out of the hash. A new one must default to None, or every hash changes."""

    model_config = ConfigDict(frozen=True)

    revision: int = 1  # raised when we correct the text encoder
    weights: str  # SHA-256 of their content
    tokenizer: str  # likewise
    max_length: int
    template: str
    clean: bool
    masked: bool
    output: Literal["tokens", "projected"]
    dtype: Literal["float16", "float32"]
    keep_mask: Literal[True] | None = None
    layer: int | None = None
    lowercase: Literal[True] | None = None
    extra: str | None = None  # the name of an extra field, which its shard files bear

    @property
    def field(self) -> str:
        return self.extra or TASK_EMBEDDING

    @property
    def key(self) -> str:
        """Where it stands in a dataset of the job file."""
        return f"extra.{self.extra}" if self.extra else "text"

    @property
    def fewest_rows(self) -> int:
        return 1 if self.masked or self.keep_mask else self.most_rows

    @property
    def hash(self) -> str:
        return hash_json(self.model_dump(mode="json", exclude_none=True))

    @property
    def most_rows(self) -> int:
        return 1 if self.output == "projected" else self.max_length
