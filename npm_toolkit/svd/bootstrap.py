"""How far released vectors can be trusted, by a parametric bootstrap.

A model is fitted to the released values, the mechanism is simulated on it, and the replicates are compared
with the model's own eigenvectors. This is post-processing, so its noise may come from a fixed seed.
"""

import math

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.randomness import gaussian

_MOST_REPLICATES = 8
# A larger job varies less from run to run and costs more, so all replicates together get this many vectors.
_TOTAL_VECTORS = 100
# Directions past the found ones that a simulated iteration keeps. Weaker ones hardly matter.
_TAIL = 100
# A floor on relative eigenvalues, whose logarithms are fitted.
_LEAST_SIZE = 1e-6


def bootstrap_iteration(
    sizes: Tensor,
    squared_cosines: Tensor,
    chance: Tensor,
    n_columns: int,
    steps: int,
    distortion: float = 0.0,
) -> Tensor:
    """Judge the first k vectors of a noisy subspace iteration.

    Parameters
    ----------
    sizes, squared_cosines : tensors with an entry for each vector of the iteration
        Its eigenvalue, and its squared cosine with its signal. The signal can still miss, by mixing with
        the directions next in size. Those are unseen, so the sizes are continued as a power law.
    chance : tensor of shape (k,)
        The part of each vector's noise that lies in the leading k directions anyway.
    n_columns, steps : int
    distortion : float
        The relative error of the sizes as the iteration saw them.

    Returns
    -------
    alignment : tensor of shape (k,)
        Each vector's squared cosine with the span of the leading k directions.
    """
    width = len(sizes)
    k = len(chance)
    # Noise that is localized on a few rows acts as if there were only those.
    dimension = max(k / max(float(chance.mean()), k / n_columns), width)
    spectrum = _continued(sizes, min(round(dimension), width + _TAIL))[:, None]
    rng = np.random.default_rng(0)
    runs = min(1 + _TOTAL_VECTORS // width, _MOST_REPLICATES)

    def draw() -> Tensor:
        return gaussian(rng, (runs * len(spectrum), width), sizes.device).unflatten(0, (runs, -1))

    seen = spectrum * (distortion * draw()[..., :1]).exp()
    noise = ((1 - squared_cosines).clamp(min=0) / dimension).sqrt()
    basis = draw()
    for _ in range(steps):
        signal = torch.linalg.svd(seen * basis, full_matrices=False).U
        basis = signal * squared_cosines.sqrt() + draw() * noise
    return torch.lerp(chance, signal[:, :k, :k].square().sum(dim=1).mean(dim=0), squared_cosines[:k])


def chance_above(values: Tensor, low: float, high: float) -> Tensor:
    """Return the chance that each value is above an unseen one, which is log-uniform from `low` to `high`."""
    if not 0 < low < high:
        return torch.ones_like(values)
    return ((values / low).log() / math.log(high / low)).clamp(0, 1)


def _continued(sizes: Tensor, length: int) -> Tensor:
    """Return `length` decreasing sizes, the largest 1: the given ones, then the power law that fits them."""
    sizes = sizes.clamp(min=torch.finfo(torch.float64).tiny).sort(descending=True).values
    sizes = (sizes / sizes[0]).clamp(min=_LEAST_SIZE)
    ranks = torch.arange(1, length + 1, dtype=sizes.dtype, device=sizes.device)
    # The first few often stand apart, and say little about the tail.
    fitted = slice(len(sizes) // 3, len(sizes))
    x = ranks[fitted].log() - ranks[fitted].log().mean()
    # One size shows no slope, and gets Zipf's.
    slope = float(x @ sizes[fitted].log() / (x @ x)) if len(x) > 1 else -1.0
    return torch.cat([sizes, sizes[-1] * (ranks[len(sizes) :] / len(sizes)) ** slope])
