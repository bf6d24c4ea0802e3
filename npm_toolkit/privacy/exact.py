"""Round value + scale·Z to a grid exactly as real arithmetic would. The argument is in docs/noise.md.

Z is a random sign times the magnitude M whose tail probability is a uniform U. Only the first bits of U are
drawn. Three ways to find M are tried in turn, until the rounding is certain: a table, the library's function,
and `invert`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from mpmath import MPContext
from scipy.special import ndtri

RandomBytes = Callable[[int], bytes]

# Assumed, and tested: `Law.magnitude` is off by at most this times 1 + its result, for u in [2⁻⁶⁴, 1].
LIBRARY_ERROR = 2.0**-47
# The first bits of U choose a piece of the table. With this many, it settles over 90 draws in 100.
_TABLE_BITS = 16
_PLACE_BITS = 64 - _TABLE_BITS

# The lock guards this context's precision, and mpmath's cache of constants, which is not thread-safe.
_CONTEXT = MPContext()
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Law:
    """The law of M = |Z|: `tail(mp, m)` is P(M > m) in mpmath, and `magnitude` is its inverse in float64.

    M must be convex in U, as it is when its density falls, and have |dM / d log U| ≤ 1.26. That slope is 1
    for Laplace noise, and for Gaussian noise it is Mills' ratio, at most √(π/2).
    """

    tail: Callable[[MPContext, Any], Any]
    magnitude: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each piece of U's range: the start and slope of a line, and how far M can be from that line.

        A convex function lies under its chord, by at most twice the gap at the middle. So the chord less that
        gap is within the gap of it. The first piece has no chord, since M is unbounded there.
        """
        knots = self.magnitude(np.linspace(0, 1, 2 * 2**_TABLE_BITS + 1).clip(2.0**-64))
        starts, middles, ends = knots[:-1:2], knots[1::2], knots[2::2]
        gaps = (starts + ends) / 2 - middles
        return starts - gaps, (ends - starts) / 2**_PLACE_BITS, np.r_[np.inf, gaps[1:]]

    def from_table(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return M for each word, and a bound on its error that has room for `_nearest`'s arithmetic."""
        pieces = (words >> _PLACE_BITS).view(np.int64)
        starts, magnitudes, errors = (column.take(pieces, mode="clip") for column in self._table)
        magnitudes *= (words & 2**_PLACE_BITS - 1).view(np.int64)
        magnitudes += starts
        # In units of LIBRARY_ERROR·(1 + M), with M < 12: 5 for the knots, and 1 each for the bits of U that
        # are not drawn and for the arithmetic.
        errors += 7 * 13 * LIBRARY_ERROR
        return magnitudes, errors

    def from_library(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return M and its error bound like `from_table`, more slowly but with far less error."""
        midpoints = (words | 1) * 2.0**-64
        magnitudes = self.magnitude(midpoints)
        # The library's error, as much again for the arithmetic, and the bits of U that are not drawn.
        return magnitudes, 2 * LIBRARY_ERROR * (1 + magnitudes) + 2.0**-63 / midpoints


LAWS = {
    "gaussian": Law(lambda mp, m: mp.erfc(m / mp.sqrt(2)), lambda u: -ndtri(u / 2)),
    "laplace": Law(lambda mp, m: mp.exp(-m), lambda u: -np.log(u)),
}


class Uniform:
    """A uniform real U in [prefix, prefix + 1) / 2^bits, whose later bits are drawn as they are needed."""

    def __init__(self, prefix: int, bits: int, random_bytes: RandomBytes) -> None:
        self._prefix = prefix
        self._bits = bits
        self._random_bytes = random_bytes

    def is_below(self, probability: Callable[[MPContext], Any]) -> bool:
        """Return whether U < probability(mp), whose error must be at most 2^(−mp.prec / 2)."""
        while True:
            with _LOCK:
                _CONTEXT.prec = 2 * self._bits
                threshold = int(_CONTEXT.ldexp(probability(_CONTEXT), self._bits))
            # In units of 2^−bits, the true probability is in [threshold − 1, threshold + 2).
            if abs(self._prefix - threshold) >= 2:
                return self._prefix < threshold
            self._prefix = self._prefix << 64 | int.from_bytes(self._random_bytes(8), "little")
            self._bits += 64


def invert(survival: Callable[[MPContext, int], Any], uniform: Uniform, guess: int) -> int:
    """Return the largest integer k with U < survival(mp, k), so that P(result ≥ k) = survival(k) exactly.

    `survival` falls from 1 to 0 as k rises. The guess affects only the time taken.
    """

    def reaches(k: int) -> bool:
        return uniform.is_below(lambda mp: survival(mp, k))

    low, high = guess, guess + 1
    while not reaches(low):
        low, high = low - 2 * (high - low), low
    while reaches(high):
        low, high = high, high + 2 * (high - low)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if reaches(middle) else (low, middle)
    return low


def add_rounded(
    values: np.ndarray, law: Law, scale: float, step: float, words: np.ndarray, more_bytes: RandomBytes
) -> np.ndarray:
    """Return the multiples of `step`, a power of two, that are nearest to `values` + scale·Z.

    Each value has a 64-bit word: its top 63 bits start U, and its last bit is the sign of Z.
    """
    if not max(values.max(), -values.min()) < step * 2.0**1023:
        raise ValueError(
            f"A value to release is not finite, or is over 10³⁰⁰ times its noise scale of {scale:.3g}. "
            "Rescale the data, or lower epsilon."
        )
    positions = values / step
    spread = scale / step
    wholes = np.rint(positions)
    positions -= wholes
    offsets, doubtful = _nearest(positions, spread, words, law.from_table)
    if len(doubtful):
        offsets[doubtful], left = _nearest(positions[doubtful], spread, words[doubtful], law.from_library)
        doubtful = doubtful[left]
    for i in doubtful:
        sign = 2 * (int(words[i]) & 1) - 1
        uniform = Uniform(int(words[i]) >> 1, 63, more_bytes)
        fraction = Fraction(values[i]) / Fraction(step) - int(wholes[i])
        survival = _rounded_survival(law, sign * fraction, Fraction(spread))
        offsets[i] = sign * invert(survival, uniform, guess=sign * int(offsets[i]))
    # The sum is rounded once, so it depends on the exact integer alone. Adding 0 turns −0 into 0: the sign
    # of a zero would reveal the value's.
    wholes += offsets
    wholes += 0.0
    wholes *= step
    return wholes


def _nearest(
    shifts: np.ndarray,
    spread: float,
    words: np.ndarray,
    estimate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray]:
    """Round shifts + spread·Z to integers. Also return the places that the error of M leaves in doubt."""
    positions, errors = estimate(words)
    positions *= -spread
    positions.view(np.uint64)[:] ^= words << 63  # Flips the sign where the last bit is set.
    positions += shifts
    offsets = np.rint(positions)
    positions -= offsets
    errors *= spread
    errors += np.abs(positions, out=positions)
    return offsets, (errors >= 0.5).nonzero()[0]


def _rounded_survival(law: Law, shift: Fraction, spread: Fraction) -> Callable[[MPContext, int], Any]:
    """Return the function k ↦ P(round(shift + spread·M) ≥ k)."""

    def survival(mp: MPContext, k: int) -> Any:
        least = max((k - Fraction(1, 2) - shift) / spread, Fraction(0))
        return law.tail(mp, mp.mpf(least.numerator) / least.denominator)

    return survival
