"""The warnings that the library gives, and its symbols in a form that a terminal can show."""

import sys

_SPELLED = str.maketrans(
    {"ε": "epsilon", "δ": "delta", "μ": "mu", "ρ": "rho", "×": "x", "≤": "<=", "≥": ">=", "−": "-"}
)


def printable(text: str) -> str:
    """Spell out our symbols where the encoding of standard output lacks them, as Windows' pipes do."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if encoding.lower().startswith("utf"):
        return text
    return text.translate(_SPELLED).encode(encoding, "backslashreplace").decode(encoding)


class SeededRunWarning(UserWarning):
    """A private call was given a seed, so its noise can be reproduced and its result is not private."""


class MostlyNoiseWarning(UserWarning):
    """The released values show that a private result holds more noise than signal."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it reached its tolerance, or reached only a trivial solution."""


class GuessedColumnWarning(UserWarning):
    """A column was left out of the data because it is named as an id."""


class UnlikeUnitsWarning(UserWarning):
    """The columns' spreads differ so much that the largest unit decides the result."""


class UnmeasuredColumnWarning(MostlyNoiseWarning):
    """The released values show that the scale of some columns was not found."""


class UnknownIdsWarning(UserWarning):
    """The model knows none of the users, or none of the items, that a call names."""


class NotRatingsWarning(UserWarning):
    """The values look like clicks or counts. This is read from raw data, so it is for the curator only."""


class UnmatchedLevelWarning(UserWarning):
    """A declared level matches no cell. This is read from raw data, so it is for the curator only."""


class ClippingWarning(UserWarning):
    """The released values show that clipping removed a large share of the variance."""
