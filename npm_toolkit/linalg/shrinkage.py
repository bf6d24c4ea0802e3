"""Take noise out of released vectors and eigenvalues. All of it is post-processing.

Rows are shrunk by empirical Bayes. Eigenvalues follow the spiked model, whose formulas hold for large sizes.

References
----------
Benaych-Georges and Nadakuditi, "The Eigenvalues and Eigenvectors of Finite, Low Rank Perturbations of Large
Random Matrices", Advances in Mathematics, 2011.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.linalg.subspaces import tall_product
from npm_toolkit.privacy.receipt import Noisy

# A row's signal variance, as a multiple of the average: from none up to a thousand times.
_ROW_SIZES = (0.0, *(4.0**power for power in range(-2, 6)))
_FITTING_STEPS = 30
# Rows enough to fit nine mixture weights.
_FITTING_ROWS = 8192
# A column that looks like pure noise keeps this much signal, so that it is not erased.
_LEAST_SIGNAL = 0.05


@dataclass(frozen=True)
class Estimate:
    """A denoised block.

    Attributes
    ----------
    block : tensor of shape (n, p)
    signal_norms, noise_norms : tensors of shape (p,)
        The lengths of each column's signal and noise, before shrinkage.
    noise_left : tensor of shape (p,)
        The part of the noise's variance that shrinkage leaves.
    row_sizes : tensor of shape (n,)
        The expected variance of each row's signal, as a multiple of the average.
    """

    block: Tensor
    signal_norms: Tensor
    noise_norms: Tensor
    noise_left: Tensor
    row_sizes: Tensor

    def squared_cosines(self, denoised: bool = True) -> Tensor:
        """Return each orthonormalized column's squared cosine with its signal, with or without shrinkage."""
        if not denoised:
            return 1 / (1 + (self.noise_norms / self.signal_norms) ** 2)
        # Only what a column adds to those before it counts, while its error stays whole.
        added = torch.linalg.qr(self.block, mode="r").R.diagonal()
        error = self.noise_left * (self.noise_norms / added) ** 2
        return (1 / (1 + error)).clamp(min=torch.finfo(added.dtype).eps)

    def chance_alignment(self, vectors: Tensor, k: int) -> Tensor:
        """Return how much of each vector would lie in the k leading directions if its signs were random.

        That is k / d for an even vector, and more for one that shrinkage has localized on the signal's rows.
        """
        return (k * self.row_sizes / self.row_sizes.sum()).clamp(max=1) @ vectors.square()


def shrink_rows(block: Tensor, variances: Tensor, signal: Tensor | None = None) -> Estimate:
    """Return the posterior mean of a block whose columns carry noise of these variances.

    Singular vectors of real data are coherent: a few rows hold most of the signal, while the noise is
    spread evenly. So rows are modelled as Gaussians of several sizes, in proportions fitted by EM, and
    each is shrunk by what its own size suggests. Rows of one size all shrink alike, which changes nothing.
    `signal` is each column's variance over that of its noise, if that is known better than the column says.
    """
    squares = block.square().div_(variances)
    sizes = block.new_tensor(_ROW_SIZES)[:, None]
    # A given signal may be too faint to fit the sizes. Their weights then start with a mean size near 1.
    first_weights = torch.ones_like(sizes) if signal is None else 1 / sizes.clamp(min=1)
    if signal is None:
        signal = (squares.mean(dim=0) - 1).clamp(min=_LEAST_SIGNAL)
    spreads = 1 + sizes * signal
    # The rows run along the last dimension here, where torch is fast.
    likelihood = torch.addmm(
        spreads.log().sum(dim=1, keepdim=True), 1 / spreads, squares.T, beta=-0.5, alpha=-0.5
    )
    likelihood = likelihood.sub_(likelihood.amax(dim=0)).clamp_(min=-80).float().exp_()
    del squares

    sample = likelihood[:, :: 1 + len(block) // _FITTING_ROWS].double().contiguous()
    weights = first_weights
    for _ in range(_FITTING_STEPS):
        # A pseudo-count keeps every weight above zero.
        weights = first_weights + weights * (sample @ (weights.T @ sample).reciprocal_().T)
    posterior = likelihood * weights
    posterior = posterior.div_(posterior.sum(dim=0)).T

    kept = tall_product(posterior, 1 - 1 / spreads)
    noise_left = kept.mean(dim=0)
    mean = kept.mul_(block)
    noise = (variances * len(block)).sqrt()
    return Estimate(mean, signal.sqrt() * noise, noise, noise_left, posterior @ sizes[:, 0])


def signal_lengths(block: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate the length of each column without its noise of these variances, and its standard error."""
    noise = variances * len(block)
    squares = (block.square().sum(dim=0) - noise).clamp(min=0)
    spread = (2 * variances * (2 * squares + noise)).sqrt()
    return squares.sqrt(), (squares + spread).sqrt() - squares.sqrt()


def blend_with_diagonal(core: Noisy, shape: Tensor, n_noisy: float) -> Tensor:
    """Shrink a small released matrix toward a diagonal of the `shape` that the iteration expects.

    Rotating by a matrix that is mostly noise would undo the order that the iteration found. This is the
    James-Stein estimate, for noise with the squared norm of `n_noisy` entries.
    """
    direction = shape / shape.norm()
    expected = torch.diag(direction * (direction @ core.value.diagonal()).abs())
    residual = (core.value - expected) / core.scale
    kept = (1 - n_noisy / residual.square().sum()).clamp(min=0)
    return expected + kept * core.scale * residual


def noise_edge(deviation: float, size: int) -> float:
    """Return the largest eigenvalue of symmetric noise whose entries have this standard deviation."""
    return 2 * deviation * math.sqrt(size)


def repulsion(released: Tensor, deviation: float, n_bulk: int = 0, edge: float = 0.0) -> Tensor:
    """Return how far noise pushed each released eigenvalue μᵢ, which is s²·Σ 1 / (μᵢ − μⱼ).

    Less twice the push, μᵢ is the true matrix's Rayleigh quotient at the eigenvector. Eigenvalues closer than
    the noise can tell apart count for less, which keeps the sum steady. Of a large matrix, only those beyond
    ±`edge` need be given: the `n_bulk` others are taken to fill a semicircle.
    """
    gaps = (released[:, None] - released[released.abs() >= edge]) / deviation
    push = deviation * torch.sum(gaps / (gaps**2 + 1), dim=1)
    if n_bulk:
        push += n_bulk * deviation**2 / _spikes(released, edge) * released / released.abs().clamp(min=edge)
    return push


def _spikes(released: Tensor, edge: float) -> Tensor:
    """Invert |μ| = λ + edge² / 4λ. Up to the edge the answer is edge / 2, the most that a bulk can hide."""
    size = released.abs().clamp(min=edge)
    return (size + (size**2 - edge**2).clamp(min=0).sqrt()) / 2


def denoised_squares(released: Tensor, deviation: float, size: int, total: float) -> tuple[Tensor, Tensor]:
    """Estimate ‖Au‖² for each leading eigenvector u of A plus noise. Also return each one's `repulsion`.

    `released` holds their eigenvalues, largest magnitude first, and `total` sums the squares of all `size`.
    The bulk is wider than the noise alone, as A has a bulk too, so its edge comes from the squares that the
    outliers leave.
    """
    noise = size * deviation**2
    counts = torch.arange(len(released) + 1, device=released.device)
    left = total - torch.cat([released.new_zeros(1), released.square().cumsum(dim=0)])
    edges = 2 * (left / (size - counts).clamp(min=1)).clamp(min=noise).sqrt()
    n_outliers = int((released.abs() > edges[1:]).cumprod(dim=0).sum())
    edge = float(edges[n_outliers])
    push = repulsion(released, deviation, size - n_outliers, edge)
    # Au has a part along u, and a part across u that cancels the noise's product there.
    return (released - 2 * push) ** 2 + noise - (noise / _spikes(released, edge)) ** 2, push


def denoised_spectrum(released: Tensor, deviation: float) -> Tensor:
    """Estimate the eigenvalues of a positive semidefinite matrix from those of its release, largest first."""
    push = repulsion(released, deviation)
    # An outlier is off by one push. In the bulk, only the true Rayleigh quotient, two pushes off, is known.
    outlier = (released - push).clamp(min=torch.finfo(torch.float64).tiny)
    along = (released - 2 * push).clamp(min=0)
    return (along + (along / outlier).clamp(max=1) * (outlier - along)).sort(descending=True).values
