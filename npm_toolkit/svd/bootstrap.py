"""How far released vectors can be trusted, by a parametric bootstrap.

A model is fitted to the released values, the mechanism is simulated on it, and the replicates are compared
with the model's own eigenvectors. This is post-processing, so its noise may come from a fixed seed.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.shrinkage import denoised_spectrum
from npm_toolkit.privacy.receipt import Noisy

_MOST_REPLICATES = 8
# A larger job varies less from run to run and costs more, so all replicates together get this many columns.
_TOTAL_COLUMNS = 600
# Likewise, those of an iteration get this many vectors.
_TOTAL_VECTORS = 100
# Directions past the found ones that a simulated iteration keeps. Weaker ones hardly matter.
_TAIL = 100
# A floor on relative eigenvalues, whose logarithms are fitted.
_LEAST_SIZE = 1e-6
# A random unit vector has d·Σv⁴ near 3, and shrinkage raises that a little. Far above, it is truly localized.
_LOCALIZED = 30
# Across a gap of this many standard deviations, two eigenvectors mix by about a thousandth.
_WIDE_GAP = 20.0


def bootstrap_covariance(
    released: Noisy, spectrum: Tensor, axes: Tensor, k: int, estimator: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Judge the k vectors that `estimator` finds in a released covariance.

    Parameters
    ----------
    released : Noisy
    spectrum : tensor of shape (d,)
        The eigenvalues of the release, largest first.
    axes : tensor of shape (d, d)
        The best guess at the true eigenvectors.
    k : int
    estimator : callable
        From a noisy matrix to its k vectors.

    Returns
    -------
    alignment : tensor of shape (k,)
    bias, errors : tensors of shape (k,)
        Of the Rayleigh quotients. The vectors are chosen for being large in the noise too, so the release
        overstates them.
    """
    scale = released.scale
    d = len(spectrum)
    values = denoised_spectrum(spectrum, scale / math.sqrt(2))
    # A vector that shrinkage localized on a few rows met little noise, so its Rayleigh quotient says more.
    found = axes[:, :k]
    spread = (_LOCALIZED / (d * found.pow(4).sum(dim=0))).clamp(max=1)
    gain = (1 - spread) * ((found * (released.value @ found)).sum(dim=0) - values[:k]).clamp(min=0)
    values[:k] += gain
    model = axes * values @ axes.T
    rng = np.random.default_rng(0)
    runs = []
    # Where every gap is far wider than the noise, all replicates come out alike.
    settled = (-values[: k + 1].diff() > _WIDE_GAP * scale).all()
    for _ in range(1 if settled else min(1 + _TOTAL_COLUMNS // d, _MOST_REPLICATES)):
        noise = gaussian(rng, (d, d), axes.device)
        noise = (noise + noise.T).mul_(scale / 2)
        vectors = estimator(model + noise)
        overlaps = (found.T @ vectors).square()
        along_each = ((basis * (noise @ basis)).sum(dim=0) for basis in (vectors, found))
        runs.append(torch.stack([overlaps.sum(dim=0), overlaps.diagonal(), *along_each]))
    alignment, own, excess, control = torch.stack(runs).mean(dim=0)
    # The noise along a true vector has mean 0, and serves as a control variate.
    bias = excess - own * control
    errors = scale * (1 + (1 - own**2).clamp(min=0) / len(runs)).sqrt()
    # The gain is a guess, so an interval of two standard errors takes back half of it.
    return alignment, bias, errors.hypot(gain / 4)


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
