"""Each kind of release by itself, through a real budget, so often that missing noise must show.

A sampler returns independent values of a statistic that is higher when the neighbour is `present`. Where it
can, it makes one release of many copies of a value: each copy gets the noise that it would get alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.conventions import USUAL_DELTA as DELTA
from npm_toolkit.privacy.budget import Budget, Score, Sensitive

# The exponential mechanism draws one direction at a time, so its number of copies is divided by this.
_COPIES_PER_DIRECTION = 100
# A selection's keys are Python strings, which are slow. With still fewer, a low threshold could pass.
_COPIES_PER_KEY = 2


@dataclass(frozen=True)
class SingleRelease:
    name: str
    sample: Callable[[Callable[[], Budget], bool, int], Tensor]
    delta: float
    selection_delta: float = 0.0


def _filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64, device="cpu")


def _number(budget: Callable[[], Budget], present: bool, copies: int) -> Tensor:
    return budget().release(Sensitive(_filled(float(present), copies), l2=1, l1=1), 1, "number").value


def _mirrored_pair(budget: Callable[[], Budget], present: bool, copies: int) -> Tensor:
    """Two mirrored entries each move by 1, and the release averages their noise."""
    size = math.isqrt(2 * copies)
    query = Sensitive(_filled(float(present), size, size), l2=math.sqrt(2), l1=2, symmetric=True)
    noisy = budget().release(query, 1, "matrix").value
    return noisy[torch.ones_like(noisy, dtype=torch.bool).triu(1)]


def _direction(budget: Callable[[], Budget], present: bool, copies: int) -> Tensor:
    """One row along the first of two axes, which no other row favours."""
    score = Score(_filled(0, 2, 2), sensitivity=1)
    score.value[0, 0] = float(present)
    draws = range(copies // _COPIES_PER_DIRECTION)
    return torch.stack([budget().direction(score, 1, "direction")[0] ** 2 for _ in draws])


def _response(budget: Callable[[], Budget], present: bool, copies: int) -> Tensor:
    released = _filled(0, copies)
    released[torch.from_numpy(budget().respond(np.arange(copies * present), copies, "pairs"))] = 1
    return released


def _selection(popular: bool, budget: Callable[[], Budget], present: bool, copies: int) -> Tensor:
    """An item that `copies` other users have, or none. The statistic is its released count, or else 0."""
    keys = [str(key) for key in range(copies // _COPIES_PER_KEY)]
    counts = Sensitive(_filled((copies if popular else 0) + present, len(keys)), l2=1)
    kept, noisy = budget().select(counts, keys, 1, 1, "selection")
    released = _filled(0, len(keys))
    released[[int(key) for key in kept]] = noisy.value
    return released


SINGLE_RELEASES = (
    SingleRelease("one release, Gaussian", _number, DELTA),
    SingleRelease("one release, symmetric Gaussian", _mirrored_pair, DELTA),
    SingleRelease("one release, Laplace", _number, 0.0),
    SingleRelease("one release, symmetric Laplace", _mirrored_pair, 0.0),
    SingleRelease("one release, exponential", _direction, 0.0),
    SingleRelease("one release, randomized response", _response, 0.0),
    SingleRelease("one selection, a popular item", partial(_selection, True), DELTA, DELTA / 2),
    SingleRelease("one selection, one user's item", partial(_selection, False), DELTA, DELTA / 2),
)
