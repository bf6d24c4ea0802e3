"""Geometry of subspaces, each given by the columns of a matrix.

`orthonormalize`, `coherence` and `distance` also take a stack of matrices, and report the worst of them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.runtime.randomness import gaussian


class Angles(NamedTuple):
    """The largest principal angle between two subspaces."""

    cos: float
    sin: float
    tan: float


def orthonormalize(block: Tensor) -> Tensor:
    """Return the Q of a QR decomposition. It has full width even where `block` has lower rank."""
    basis, triangle = torch.linalg.qr(block)
    # QR passes NaN on in silence, and any NaN or infinity in the block reaches the triangle.
    if not triangle.isfinite().all():
        raise ValueError("An iterate holds NaN or infinity. Check the input, and rescale it if it is huge.")
    # A positive diagonal keeps each column pointing the way it did in the block.
    return basis.mul_(torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1, 1).unsqueeze(-2))


def coherence(basis: Tensor) -> float:
    """Return (n/k)·maxᵢ‖row i‖² for an orthonormal n × k basis."""
    n, k = basis.shape[-2:]
    return n / k * float(basis.norm(dim=-1).max()) ** 2 if k else 1.0


def distance(reference: Tensor, basis: Tensor) -> float:
    """Return the sine of the largest principal angle between two orthonormal bases."""
    if reference.shape[-1] > basis.shape[-1]:
        reference, basis = basis, reference
    if reference.shape[-1] == 0:
        return 0.0
    # The residual keeps small angles, which √(1 − cos²) would round to zero.
    residual = (basis @ (basis.mT @ reference)).sub_(reference)
    return math.sqrt(float(torch.linalg.eigvalsh(residual.mT @ residual).max().clamp(0, 1)))


def principal_angles(reference: Tensor, basis: Tensor) -> Angles:
    """Return the largest principal angle between two orthonormal bases."""
    cos = min(float(torch.linalg.svdvals(reference.T @ basis)[-1]), 1.0)
    sin = distance(reference, basis)
    return Angles(cos, sin, sin / cos if cos else math.inf)


def rayleigh_ritz(basis: Tensor, image: Tensor, *, by_magnitude: bool = False) -> tuple[Tensor, Tensor]:
    """Return Ritz values, largest first, and the rotation that turns `basis` into their vectors.

    `image` is the symmetric matrix times `basis`.
    """
    projected = basis.T @ image
    values, rotation = torch.linalg.eigh((projected + projected.T) / 2)
    order = (values.abs() if by_magnitude else values).argsort(descending=True)
    return values[order], rotation[:, order]


def smooth_orthonormalize(block: Tensor, max_coherence: float, rng: np.random.Generator) -> Tensor:
    """Orthonormalize, adding Gaussian noise of doubling size until the coherence is under the cap.

    The noise stops growing once it swamps the block, where the basis is as good as random, so a cap
    below a random basis's coherence is not met (Hardt, arXiv:1312.0925).
    """
    basis = orthonormalize(block)
    size = float(block.norm()) / math.sqrt(block.numel())
    for exponent in range(-30, 7):
        if coherence(basis) <= max_coherence:
            break
        noise = gaussian(rng, block.shape, block.device).to(block.dtype)
        basis = orthonormalize(block + 2.0**exponent * size * noise)
    return basis


def clip_factors(norms: Tensor, cap: float) -> Tensor:
    """Return the factors, at most 1, that bring vectors of these norms down to `cap`."""
    # A number over a tensor would multiply by the reciprocal, which is not exactly 1 at the cap.
    return torch.where(norms > cap, cap / norms, 1.0)


def clip_rows(matrix: Tensor, cap: float) -> Tensor:
    """Shrink each row that is longer than `cap` to that length."""
    return matrix * clip_factors(matrix.norm(dim=1, keepdim=True), cap)


def unit_factors(norms: Tensor) -> Tensor:
    """Return the factors that bring vectors of these norms to length 1, and 0 for a zero vector."""
    return torch.where(norms > 0, 1 / norms, 0.0)


def unit_rows(matrix: Tensor) -> Tensor:
    """Scale each row to length 1. A zero row stays zero."""
    norms = matrix.norm(dim=1, keepdim=True)
    return matrix / torch.where(norms > 0, norms, 1.0)


def fix_signs(basis: Tensor) -> Tensor:
    """Return the signs that make each column's largest entry positive."""
    return basis.gather(0, basis.abs().argmax(dim=0, keepdim=True))[0].sign()
