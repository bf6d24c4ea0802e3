"""How far released vectors can be trusted, by a parametric bootstrap.

A model is fitted to the released values, the mechanism is simulated on it, and the replicates are compared
with the model's own eigenvectors. The simulation is post-processing, so its noise may have a fixed seed.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.shrinkage import Estimate
from npm_toolkit.linalg.trace import Trace
from npm_toolkit.svd.solution import Solution, half_noise_size, reconcile

# Replicates = 1 + _TOTAL_VECTORS // width, since a wider iteration varies less and costs more.
_TOTAL_VECTORS = 64
# The simulation includes this many directions beyond the found ones. Weaker ones hardly matter.
_TAIL = 100
# An iteration may miss a direction of up to _HIDDEN × the singular value at which a vector is half noise.
_HIDDEN = 4.0
# How far column j has converged, from 0 to 1: (cos²ⱼ / mean cos² of the earlier columns) ** _SETTLING.
_SETTLING = 8


@dataclass(frozen=True)
class Iterated:
    """The vectors v of a noisy iteration, spare ones included, with estimates of each ‖Av‖ and its error."""

    right: Tensor
    left: Tensor
    values: Tensor
    errors: Tensor
    squared_cosines: Tensor
    estimate: Estimate
    trace: Trace

    def judged(self, k: int, steps: int, *, solved: bool = False, most: Tensor | None = None) -> Solution:
        """Sort the first k vectors, and estimate each one's alignment, up to its entry of `most`.

        Vectors are `solved` if an eigensolver found them in one release, and so missed none above its noise.
        """
        order = self.values[:k].argsort(descending=True)
        right = self.right[:, order]
        values = self.values[order]
        errors = self.errors[order]
        squared_cosines = torch.cat([self.squared_cosines[order], self.squared_cosines[k:]])
        floor = half_noise_size(values[-1], squared_cosines[k - 1])
        hidden = floor if solved else _HIDDEN * floor
        sizes = _eigenvalues(torch.cat([values, self.values[k:]]), squared_cosines, hidden)
        # The noisier the vectors, the less their order says of the eigenvalues' order.
        noisiness = 1 - float(squared_cosines[:k].mean())
        distortion = noisiness / 2 if solved else noisiness + float((errors / (values + errors)).mean())
        # The first two noisy steps only leave the random start and settle the flattening.
        steps = steps if solved else max(steps - 2, 1)
        chance = self.estimate.chance_alignment(right, k)
        alignment = bootstrap_iteration(sizes, squared_cosines, chance, len(right), steps, distortion)
        if most is not None:
            alignment = alignment.minimum(most[order])
        # A vector is mostly noise if its noise fraction exceeds ½, or exceeds both ¼ and its alignment.
        noise = 1 - squared_cosines[:k]
        noisy = (noise > 1 / 2) | (noise > alignment.clamp(min=1 / 4))
        reliability = reconcile(values, max(floor, float(errors[-1])), noisy, alignment, len(right))
        return Solution(right, values, errors, *reliability, self.trace, self.left[:, order])


def _eigenvalues(values: Tensor, squared_cosines: Tensor, hidden: float) -> Tensor:
    """Estimate the eigenvalues as ‖Av‖ / cosine, and close the gaps that noise may have opened.

    A column j that is noisier than the earlier ones may not have converged. Its eigenvalue is then moved
    toward λⱼ₋₁ × (1 − 1/(j + 1)²), but not raised past `hidden`, the largest that could go unnoticed.
    """
    sizes = values / squared_cosines.sqrt().clamp(min=0.5)
    for j in range(1, len(sizes)):
        settled = (squared_cosines[j] / squared_cosines[:j].mean()).nan_to_num(1).clamp(max=1) ** _SETTLING
        unseen = (sizes[j - 1] * (1 - 1 / (j + 1) ** 2)).minimum(sizes[j].clamp(min=hidden))
        sizes[j] = torch.lerp(unseen, sizes[j], settled).maximum(values[j])
    return sizes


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
        The vector's eigenvalue, and its squared cosine with its noise-free part. That part can still mix
        with the next directions, which were not observed, so the sizes are extrapolated as a power law.
    chance : tensor of shape (k,)
        The fraction of each vector's noise that falls in the leading k directions by chance.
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
    # The effective dimension of the noise, which is smaller if the noise is concentrated on a few rows.
    dimension = max(k / max(float(chance.mean()), k / n_columns), width)
    spectrum = _continued(sizes, min(round(dimension), width + _TAIL))[:, None]
    rng = np.random.default_rng(0)
    runs = 1 + _TOTAL_VECTORS // width

    def draw() -> Tensor:
        return gaussian(rng, (runs * len(spectrum), width), sizes.device).unflatten(0, (runs, -1))

    seen = spectrum * (distortion * draw()[..., :1]).exp()
    noise = ((1 - squared_cosines).clamp(min=0) / dimension).sqrt()
    basis = draw()
    for _ in range(steps):
        signal = torch.linalg.svd(seen * basis, full_matrices=False).U
        basis = signal * squared_cosines.sqrt() + draw() * noise
    return torch.lerp(chance, signal[:, :k, :k].square().sum(dim=1).mean(dim=0), squared_cosines[:k])


def _continued(sizes: Tensor, length: int) -> Tensor:
    """Return `length` decreasing sizes, the largest 1: the given ones, then the power law that fits them."""
    limits = torch.finfo(sizes.dtype)
    sizes = sizes.clamp(min=limits.tiny).sort(descending=True).values
    sizes = (sizes / sizes[0]).clamp(min=limits.eps)
    ranks = torch.arange(1, length + 1, dtype=sizes.dtype, device=sizes.device)
    # The first few often stand apart, and say little about the tail.
    fitted = slice(len(sizes) // 3, len(sizes))
    x = ranks[fitted].log() - ranks[fitted].log().mean()
    # A single size gives no slope, so assume Zipf's law.
    slope = float(x @ sizes[fitted].log() / (x @ x)) if len(x) > 1 else -1.0
    return torch.cat([sizes, sizes[-1] * (ranks[len(sizes) :] / len(sizes)) ** slope])
