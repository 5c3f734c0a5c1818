"""One comparison of the alignment check, and the sentences that state its result."""

from dataclasses import dataclass, field

from latentmill.core.messages import count
from latentmill.core.specs import Direction

_NO_WINNER = "no shift clearly beats its neighbours. It takes more episodes, or more sudden moves"


@dataclass(frozen=True)
class ShiftEvidence:
    cause: str
    effect: str
    finding: str
    scores: dict[int, float] = field(default_factory=dict)  # for each shift
    best: int | None = None  # the shift that clearly wins, if any
    is_alarm: bool = False


@dataclass(frozen=True)
class SignalPair:
    cause: str
    effect: str
    direction: Direction

    def unknown(self, missing: str, scores: dict[int, float] | None = None) -> ShiftEvidence:
        return ShiftEvidence(self.cause, self.effect, f"Cannot tell: {missing}.", scores or {})

    def judged(self, scores: dict[int, float], best: int | None, usual: range) -> ShiftEvidence:
        """`usual` has the shifts that a robot's or a camera's own delay would explain."""
        if best is None:
            return self.unknown(_NO_WINNER, scores)
        if best not in usual:
            return ShiftEvidence(self.cause, self.effect, self._alarm(scores, best, usual), scores, best, is_alarm=True)
        finding = "They fit best as stored."
        if best:
            finding = f"They fit best at a shift of {best:+d}, which is within the usual delay of a robot or a camera."
        return ShiftEvidence(self.cause, self.effect, finding, scores, best)

    def _alarm(self, scores: dict[int, float], best: int, usual: range) -> str:
        subject = "The state looks" if self.cause == "state" else "The actions look"
        # A delay of the robot's own hides part of a late shift.
        amount = "at least " * (best > 0 > usual.start and self.cause == "actions") + count(abs(best), "row")
        if self.effect == "latents":
            figures = f"they explain {scores[best]:.0%} of the change in latents, and as stored {max(scores[0], 0):.0%}"
        else:
            figures = f"the correlation with the {self.effect} is {scores[best]:.2f}, and as stored {scores[0]:.2f}"
        timing = "late" if best > 0 else "early"
        return f"{subject} {amount} {timing}: at a shift of {best:+d} {figures}. {self._advice(best, usual)}."

    def _advice(self, best: int, usual: range) -> str:
        key = f"`source.shift_actions: {best}`"
        if self.cause == "state":
            lag = ", unless the camera lags that much" * (best < 0)
            return f"Export the table and the video again so that their rows match{lag}. {key} moves only the actions"
        if other := {("leaving", 1): "arriving", ("arriving", -1): "leaving"}.get((self.direction, best)):
            advice = f"Set `source.alignment: {other}`, or {key}"
        else:
            advice = f"Set {key}"
        if usual.start < 0:
            advice += f", or {best + 1} if the robot responds a row after its command"
        return advice + ". If the robot itself lags that much, leave them as they are" * (best < 0)
