"""What the name of a source's split says about its episodes."""

import re
from enum import IntEnum

VALIDATION_NAMES = ("val", "valid", "validation")
_TEST_NAMES = ("test", "testing", "eval", "evaluation", "heldout", "holdout")


class HeldOut(IntEnum):
    NO = 0
    VALIDATION = 1
    TEST = 2

    @classmethod
    def of(cls, split: str | None) -> "HeldOut":
        """By the words in the name, such as `valid_seen`."""
        words = set(re.findall("[a-z]+", (split or "").lower()))
        return cls.TEST if words & {*_TEST_NAMES} else cls.VALIDATION if words & {*VALIDATION_NAMES} else cls.NO
