"""The one place that draws privacy noise."""

import math
import ssl
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import ndtri_exp
from torch import Tensor

from npm_toolkit.data.limits import CACHED_CELLS
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.privacy.bingham import sample_bingham
from npm_toolkit.privacy.exact import LAWS, RandomBytes, add_rounded

# A finer grid sends more draws to the slow path: this one sends one or two in a million.
_GRID_BITS = 24
# In the floating-point draws, a uniform below 2⁻⁸ is replaced by 2⁻⁸ times a fresh one, so the tails never
# run out of bits.
_REFINE_BITS = 8


def grid_step(scale: float) -> float:
    """Return the public power of two, far below `scale`, that a noisy value is rounded to."""
    step = math.ldexp(0.5, math.frexp(scale)[1] - _GRID_BITS)
    if not 0 < step < scale < math.inf:
        raise ValueError(f"A noise scale of {scale:.3g} is out of range. Rescale the data and its bounds.")
    return step


def flip_chance(scale: float) -> float:
    """Return the p at which a flipped bit has ε = 1 / `scale`."""
    return 1 / (1 + math.exp(1 / scale))


class Sampler:
    """A call's two sources of randomness: secret for noise, and `public` for starts and projections.

    Noise comes from the system's cryptographic generator or, in tests, from a seed. The audit passes a
    sampler of its own as the seed, so that run is never private.
    """

    def __init__(self, seed: Seed = None) -> None:
        self._bytes: RandomBytes = ssl.RAND_bytes
        self._more_bytes: RandomBytes = ssl.RAND_bytes
        if seed is not None:
            # Not the public stream of the same seed: a start must not be correlated with the noise.
            key = public_rng(seed).integers(2**63, size=4)
            self._bytes = np.random.default_rng([*key, 1]).bytes
            # Which draws need more bits depends on the values. A stream of their own keeps two runs aligned.
            self._more_bytes = np.random.default_rng([*key, 2]).bytes
        self.public = public_rng(seed)

    def add(self, value: Tensor, mechanism: str, scale: float, *, symmetric: bool = False) -> Tensor:
        """Return `value` plus "gaussian" or "laplace" noise of this scale, rounded to a public grid.

        The result has exactly the law of the real-number sum, rounded to a multiple of `grid_step(scale)`.
        With `symmetric`, it is then averaged with its transpose.
        """
        law = LAWS[mechanism]
        step = grid_step(scale)
        result = np.array(value.numpy(force=True), dtype=np.float64, order="C")
        flat = result.reshape(-1)
        for start in range(0, len(flat), CACHED_CELLS):
            chunk = flat[start : start + CACHED_CELLS]
            chunk[:] = add_rounded(chunk, law, float(scale), step, self._words(len(chunk)), self._more_bytes)
        noisy = torch.from_numpy(result).to(value.device)
        return (noisy + noisy.T).div_(2) if symmetric else noisy

    def add_to_counts(self, counts: Tensor, scale: float, keys: Sequence[str], max_keys: int) -> Tensor:
        """Add Gaussian noise to the count of each key. Neighbours have different keys, so these are named."""
        return self.add(counts, "gaussian", scale)

    def flip(self, ones: np.ndarray, length: int, scale: float) -> np.ndarray:
        """Randomized response on `length` bits. Take and return the sorted places of the ones.

        The gap before a flip is geometric: an exponential value, rounded down. `add_rounded` does that
        exactly, so the bits are exactly independent, and the time follows the number of flips.
        """
        spread = -1 / math.log1p(-flip_chance(scale))
        runs = [ones]
        place = -1
        while place < length:
            count = min(CACHED_CELLS, 8 + int((length - place) / spread))
            # The last bit of a word is the sign.
            gaps = add_rounded(
                np.full(count, -0.5), LAWS["laplace"], spread, 1.0, self._words(count) | 1, self._more_bytes
            )
            places = place + np.cumsum(gaps.astype(np.int64) + 1)
            runs.append(places[places < length])
            place = int(places[-1])
        both = np.concatenate(runs)
        del runs
        both.sort(kind="stable")  # It merges the two sorted runs.
        # A one that is flipped stands twice, and becomes a zero.
        differs = np.r_[True, both[1:] != both[:-1], True]
        return both[(differs[1:] & differs[:-1])[: len(both)]]

    def coins(self, count: int, chance: float) -> np.ndarray:
        """Toss `count` secret coins, each true with this chance, rounded up to a multiple of 2⁻¹⁶."""
        return np.frombuffer(self._bytes(2 * count), dtype="<u2") < 2**16 * chance

    def direction(self, score: Tensor, scale: float) -> Tensor:
        """Draw a unit vector u with density proportional to exp(uᵀ·score·u / scale).

        This sampler works in floating point. The rounding drops low bits, but does not make it exact.
        """
        vector = sample_bingham(score / scale, self.gaussian, self.laplace)
        step = grid_step(1 / len(vector))
        return (vector / step).round() * step

    def gaussian(self, count: int) -> np.ndarray:
        """Draw floating-point normals for `direction`. They are not safe to add to a value: use `add`."""
        return self._signed(count, lambda log_tail: ndtri_exp(log_tail - math.log(2)))

    def laplace(self, count: int) -> np.ndarray:
        """Draw floating-point Laplace values, likewise for `direction` alone."""
        return self._signed(count, lambda log_tail: log_tail)

    def _signed(self, count: int, invert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Draw magnitudes by inverting the log of their tail probability, and give each a random sign."""
        draws = np.empty(count)
        for start in range(0, count, CACHED_CELLS):
            words = self._words(min(CACHED_CELLS, count - start))
            signs = 1.0 - 2.0 * (words & 1)
            draws[start : start + CACHED_CELLS] = signs * invert(self._log_uniform(words))
        return draws

    def _log_uniform(self, words: np.ndarray) -> np.ndarray:
        """Return logs of uniform draws on (0, 1), made from the top 52 bits of each word."""
        logs = np.log(((words >> 12) + 0.5) * 2.0**-52)
        extreme = np.flatnonzero(words >> (64 - _REFINE_BITS) == 0)
        if len(extreme):
            logs[extreme] = self._log_uniform(self._words(len(extreme))) - _REFINE_BITS * math.log(2)
        return logs

    def _words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._bytes(8 * count), dtype="<u8")
