"""What every SVD mechanism is asked for, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npm_toolkit.linalg.trace import Trace
from npm_toolkit.svd.public import Prior


@dataclass(frozen=True)
class Request:
    """The options of a decomposition, as `private_svd` describes them."""

    k: int
    refine: bool = True
    iterations: int | None = None
    progress: bool = False
    method: str = "auto"
    reference: Tensor | None = None
    public: Prior | None = None


@dataclass(frozen=True)
class Solution:
    """Singular vectors as columns, largest value first. `mostly_noise` marks the values under the floor."""

    right: Tensor
    values: Tensor
    value_noise: Tensor
    noise_floor: float
    mostly_noise: Tensor
    alignment: Tensor
    trace: Trace
    left: Tensor | None = None
    # The method that ran, where released values chose it.
    method: str | None = None


class Reliability(NamedTuple):
    noise_floor: float
    mostly_noise: Tensor
    alignment: Tensor


def reconcile(values: Tensor, floor: float, noisy: Tensor, alignment: Tensor, n_columns: int) -> Reliability:
    """Make the noise floor, the flags and the alignments of decreasing `values` agree.

    The floor moves as little as it must to lie above as many values as there are `noisy` vectors. A vector
    under it is mostly noise, with an alignment of at most a half, or that of a random direction.
    """
    k = len(values)
    n_clear = int((~noisy).sum())
    if n_clear:
        floor = min(floor, float(values[n_clear - 1]) or floor)
    if n_clear < k:
        floor = max(floor, float(values[n_clear]) * (1 + 1e-6))
    mostly_noise = values < floor
    chance = k / n_columns
    alignment = torch.where(mostly_noise, alignment.clamp(max=max(0.5, chance)), alignment)
    return Reliability(floor, mostly_noise, alignment.clamp(chance, 1))


def half_noise_size(size: Tensor, squared_cosine: Tensor) -> float:
    """Return the size at which a vector would be half noise, from one of this size and squared cosine."""
    return float(size * (1 / squared_cosine.clamp(0.5, 1) - 1).sqrt())
