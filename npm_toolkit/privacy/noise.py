"""The one place that draws privacy noise."""

import math
import ssl
from collections.abc import Callable

import numpy as np
import torch
from scipy.special import ndtri_exp
from torch import Tensor

from npm_toolkit.privacy.bingham import sample_bingham
from npm_toolkit.runtime.randomness import Seed, public_rng

_CHUNK = 2**16
# A uniform draw below 2⁻⁸ is replaced by 2⁻⁸ times a fresh one, so the tails never run out of bits.
_REFINE_BITS = 8
_GRID_BITS = 24


def grid_step(scale: float) -> float:
    """Return the public power of two, far below `scale`, that a noisy value is rounded to."""
    return 2.0 ** (math.floor(math.log2(scale)) - _GRID_BITS)


class Noise:
    """Noise from the system's cryptographic generator or, in tests, from a seed."""

    def __init__(self, seed: Seed = None) -> None:
        self._bytes: Callable[[int], bytes] = ssl.RAND_bytes
        if seed is not None:
            # Not the public stream of the same seed: a start must not be correlated with the noise.
            self._bytes = np.random.default_rng([*public_rng(seed).integers(2**63, size=4), 1]).bytes

    def add(self, value: Tensor, mechanism: str, scale: float, *, symmetric: bool = False) -> Tensor:
        """Return `value` plus "gaussian" or "laplace" noise of this scale, rounded to a public grid.

        The rounding drops the low bits in which a floating-point sum would betray `value`.
        """
        draws = self.gaussian(value.numel()) if mechanism == "gaussian" else self.laplace(value.numel())
        noisy = torch.from_numpy(draws).reshape(value.shape).to(value.device).mul_(scale).add_(value)
        step = grid_step(scale)
        noisy.div_(step).round_().mul_(step)
        return (noisy + noisy.T).div_(2) if symmetric else noisy

    def direction(self, score: Tensor, scale: float) -> Tensor:
        """Draw a unit vector u with density proportional to exp(uᵀ·score·u / scale)."""
        vector = sample_bingham(score / scale, self.gaussian, self.laplace)
        step = grid_step(1 / len(vector))
        return (vector / step).round() * step

    def gaussian(self, count: int) -> np.ndarray:
        return self._signed(count, lambda log_tail: ndtri_exp(log_tail - math.log(2)))

    def laplace(self, count: int) -> np.ndarray:
        return self._signed(count, lambda log_tail: log_tail)

    def _signed(self, count: int, invert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Draw magnitudes by inverting the log of their tail probability, and give each a random sign."""
        draws = np.empty(count)
        for start in range(0, count, _CHUNK):
            words = self._words(min(_CHUNK, count - start))
            signs = 1.0 - 2.0 * (words & 1)
            draws[start : start + _CHUNK] = signs * invert(self._log_uniform(words))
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
