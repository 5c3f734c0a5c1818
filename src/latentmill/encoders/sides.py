"""The frame sizes that a model takes."""

from dataclasses import dataclass

from latentmill.core.errors import EpisodeError


@dataclass(frozen=True)
class Sides:
    multiple: int = 1  # the model fails unless height and width are multiples of this
    stride: int = 1  # pixels for each latent position, where that is more. Suggested sizes are multiples of it

    def problem(self, height: int, width: int) -> str | None:
        """Why the model cannot take frames of this size, with the nearest size that it can."""
        if not (height % self.multiple or width % self.multiple):
            return None
        step = max(self.multiple, self.stride)
        nearest = [max(1, round(side / step)) * step for side in (height, width)]
        return (
            f"The model takes sides that are multiples of {self.multiple}, and the frames are {height} x {width}. "
            f"Set `resize: {nearest}`."
        )

    def check(self, height: int, width: int) -> None:
        if problem := self.problem(height, width):
            raise EpisodeError(problem, "encode")
