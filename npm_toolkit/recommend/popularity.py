"""Tell the items that have users from those whose released count is noise. This is post-processing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from npm_toolkit.conventions import SIGNIFICANCE


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """Each item's released count, and the standard deviation of its noise."""

    values: np.ndarray
    noise: np.ndarray

    @cached_property
    def shrunk(self) -> np.ndarray:
        """The counts, with 0 for each that does not stand above its noise, and those near it made smaller.

        The threshold is that of Benjamini and Hochberg (1995), and the shrinkage is the non-negative garrote.
        """
        scores = self.values.astype(np.float64) / self.noise
        falling = np.sort(scores)[::-1]
        # On average, at most this fraction of the items that are listed has no user.
        levels = SIGNIFICANCE * np.arange(1, len(scores) + 1) / len(scores)
        passing = np.flatnonzero(ndtr(-falling) <= levels)
        shrunk = np.zeros(len(scores))
        if len(passing):
            threshold = -ndtri(levels[passing[-1]])
            clear = scores > threshold
            shrunk[clear] = self.values[clear] * (1 - (threshold / scores[clear]) ** 2)
        return shrunk
