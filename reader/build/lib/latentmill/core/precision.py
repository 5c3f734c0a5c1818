"""The arithmetic that a model computes in, and what `precision: auto` measures to choose it."""

from typing import Literal

from typing_extensions import TypedDict

Precision = Literal["float32", "tf32", "float16", "bfloat16"]

DEFAULT_TOLERANCE = 0.01
LEAST_SPEEDUP = 1.1  # a smaller gain may be noise in the timing, and is not worth an error


class PrecisionTrial(TypedDict):
    precision: Precision
    error: float  # as a share of the variation between frames
    speedup: float  # over float32
