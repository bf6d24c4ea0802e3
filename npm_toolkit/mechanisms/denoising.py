"""Get more from what is already released. Nothing here sees raw data, so all of it is free."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.engine.loop import Noisy

# A row's signal variance, as a multiple of the average: from none up to a thousand times.
_ROW_SIZES = (0.0, *(4.0**power for power in range(-2, 6)))
_FITTING_STEPS = 30
# Rows enough to fit nine mixture weights.
_FITTING_ROWS = 8192
# A column that looks like pure noise keeps this much signal, so that it is not erased.
_LEAST_SIGNAL = 0.05
# Both are divided by.
_LEAST_COSINE, _LEAST_PURITY = 1e-3, 1e-6


@dataclass(frozen=True)
class Estimate:
    """A denoised block. For each column: the lengths of its signal and noise, and the part of the noise left.

    For each row: the expected size of its signal, as a multiple of the average.
    """

    block: Tensor
    strengths: Tensor
    noise_left: Tensor
    noise: Tensor
    row_sizes: Tensor

    @property
    def mostly_noise(self) -> Tensor:
        return self.noise_left.sqrt() * self.noise > self.block.norm(dim=0)

    def purity(self, denoised: bool = True) -> Tensor:
        """Return the share of signal in each orthonormalized column, after shrinkage or without it."""
        if not denoised:
            return 1 / (1 + (self.noise / self.strengths) ** 2)
        # Only what a column adds to those before it counts, while its error stays whole.
        added = torch.linalg.qr(self.block, mode="r").R.diagonal()
        return (1 / (1 + self.noise_left * (self.noise / added) ** 2)).clamp(min=_LEAST_PURITY)

    def chance(self, vectors: Tensor, k: int) -> Tensor:
        """Return how much of each vector would lie in the k leading directions if its signs were random.

        That is k / d for an even vector, and more for one that shrinkage has gathered on the signal's rows.
        """
        return (k * self.row_sizes / self.row_sizes.sum()).clamp(max=1) @ vectors.square()


def shrink_rows(block: Tensor, variances: Tensor) -> Estimate:
    """Return the posterior mean of a block whose columns carry noise of these variances.

    Singular vectors of real data are coherent: a few rows hold most of the signal, while the noise is
    spread evenly. So rows are modelled as Gaussians of several sizes, in proportions fitted by EM, and
    each is shrunk by what its own size suggests. Rows of one size all shrink alike, which changes nothing.
    """
    squares = block.square().div_(variances)
    signal = (squares.mean(dim=0) - 1).clamp(min=_LEAST_SIGNAL)
    spreads = 1 + block.new_tensor(_ROW_SIZES)[:, None] * signal
    likelihood = torch.addmm(spreads.log().sum(dim=1), squares, 1 / spreads.T).mul_(-0.5).softmax(dim=1)
    del squares

    sample = likelihood[:: 1 + len(block) // _FITTING_ROWS].contiguous()
    weights = block.new_ones(len(_ROW_SIZES))
    for _ in range(_FITTING_STEPS):
        # One imagined row of each size keeps every weight above zero.
        weights = 1 + weights * (sample.T @ (1 / (sample @ weights)))
    posterior = likelihood.mul_(weights).div_(likelihood.sum(dim=1, keepdim=True))

    kept = posterior @ (1 - 1 / spreads)
    noise_left = kept.mean(dim=0)
    mean = kept.mul_(block)
    noise = (variances * len(block)).sqrt()
    return Estimate(mean, signal.sqrt() * noise, noise_left, noise, posterior @ block.new_tensor(_ROW_SIZES))


class Pool:
    """Every released product Yₛ = A·Qₛ + noise, kept so that later estimates average the noise away."""

    # A product with less than this part of the weight it started with no longer matters.
    _FORGOTTEN = 0.01

    def __init__(self) -> None:
        self._entries: list[tuple[Tensor, Noisy, float]] = []

    def add(self, multiplier: Tensor, product: Noisy, memory: float = 1.0) -> None:
        """Add a product, and scale the weight of earlier ones by `memory`."""
        faded = [(q, y, weight * memory) for q, y, weight in self._entries]
        self._entries = [entry for entry in faded if entry[2] > self._FORGOTTEN]
        # The pool is most of a run's memory. A multiplier is public and of size 1, so float32 will do.
        self._entries.append((multiplier.float(), product, 1.0))

    def cosines(self, basis: Tensor) -> Tensor:
        """Return the cosine of each column of `basis` with the W for which `image` estimates A·W."""
        probe, latest = torch.zeros_like(basis), self._entries[-1][1]
        for stored, (_, scale), weight in self._entries:
            multiplier = stored.double()
            probe.addmm_(multiplier, multiplier.T @ basis, alpha=weight * (latest.scale / scale) ** 2)
        return (torch.linalg.qr(probe).Q * basis).sum(dim=0).abs().clamp(_LEAST_COSINE, 1)

    def image(self, basis: Tensor, *, rotate: bool = True) -> tuple[Tensor, Tensor]:
        """Estimate A·W, and each column's noise variance, for an orthonormal W near `basis`.

        With W = ΣQₛQₛᵀX, the sum ΣYₛQₛᵀX is A·W plus averaged noise. `rotate` turns the columns to the
        singular vectors of the estimate, largest first; otherwise they follow those of `basis`.
        """
        latest = self._entries[-1][1]
        width = basis.shape[1]
        probe = torch.zeros_like(basis)
        image = basis.new_zeros(len(latest.value), width)
        covariance = basis.new_zeros(width, width)
        multiplier = torch.empty_like(basis)
        for stored, (product, scale), weight in self._entries:
            multiplier.copy_(stored)
            overlap = multiplier.T @ basis * (weight * (latest.scale / scale) ** 2)
            probe.addmm_(multiplier, overlap)
            image.addmm_(product, overlap)
            covariance.addmm_(overlap.T, overlap, alpha=(scale / latest.scale) ** 2)
        triangle = torch.linalg.qr(probe, mode="r").R
        del probe, multiplier
        transform = torch.linalg.pinv(triangle * torch.where(triangle.diagonal() < 0, -1, 1)[:, None])
        if rotate:
            turn = torch.linalg.svd(torch.linalg.qr(image, mode="r").R @ transform).Vh
            transform = transform @ turn.T
        variances = (transform * (covariance @ transform)).sum(dim=0).clamp(min=1e-12) * latest.scale**2
        return image @ transform, variances


def blend_with_diagonal(core: Noisy, shape: Tensor, n_noisy: float) -> Tensor:
    """Shrink a small released matrix toward a diagonal of the `shape` that the iteration expects.

    Rotating by a matrix that is mostly noise would undo the order that the iteration found. This is the
    James-Stein estimate, for noise with the energy of `n_noisy` entries.
    """
    direction = shape / shape.norm()
    expected = torch.diag(direction * (direction @ core.value.diagonal()).abs())
    surprise = (core.value - expected) / core.scale
    trust = (1 - n_noisy / surprise.square().sum()).clamp(min=0)
    return expected + trust * core.scale * surprise
