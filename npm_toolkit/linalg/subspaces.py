"""Geometry of subspaces, each given by the columns of a matrix."""

import math

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from npm_toolkit.data.limits import FLOAT32_ERROR
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.trace import Angles
from npm_toolkit.privacy.clipping import row_norms

# Cholesky QR pays from this many rows for each column.
_TALL = 64
# Up to this condition number of the Gram matrix, its Q is orthonormal to working precision.
_WELL_CONDITIONED = 200.0
# From this squared sine up, the cosines have digits enough to give it.
_WIDE_ANGLE = 1e-3
# Varimax stops after this many steps, or once no entry moves by more than FLOAT32_ERROR.
_VARIMAX_STEPS = 200


def orthonormalize(block: Tensor) -> Tensor:
    """Return the Q of a QR decomposition. It has full width even where `block` has lower rank."""
    if _is_tall(block) and (triangle := by_cholesky(block, _WELL_CONDITIONED)) is not None:
        return tall_product(block, inverse_of(triangle))
    basis, triangle = torch.linalg.qr(block)
    # QR passes NaN on in silence, and any NaN or infinity in the block reaches the triangle.
    if not triangle.isfinite().all():
        raise ValueError("An iterate holds NaN or infinity. Check the input, and rescale it if it is huge.")
    # A positive diagonal keeps each column pointing the way it did in the block.
    return basis.mul_(torch.where(triangle.diagonal() < 0, -1, 1))


def triangle_of(block: Tensor) -> Tensor:
    """Return the R of a QR decomposition, with no negative entry on its diagonal."""
    if _is_tall(block) and (triangle := by_cholesky(block, _WELL_CONDITIONED**3)) is not None:
        return triangle
    triangle = torch.linalg.qr(block, mode="r").R
    return triangle * torch.where(triangle.diagonal() < 0, -1, 1)[:, None]


def tall_product(block: Tensor, small: Tensor) -> Tensor:
    """Return block·small, stored by columns. BLAS is nearly twice as fast that way if they are few."""
    return (small.T @ block.T).T


def torch_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply arrays on torch's threads. NumPy's would spin on afterwards, and halve the speed of torch."""
    return (torch.tensor(left, device="cpu") @ torch.tensor(right, device="cpu")).numpy()


def inverse_of(triangle: Tensor) -> Tensor:
    """Return the inverse of an upper triangle."""
    identity = torch.eye(len(triangle), dtype=triangle.dtype, device=triangle.device)
    return torch.linalg.solve_triangular(triangle, identity, upper=True)


def _is_tall(block: Tensor) -> bool:
    return 0 < _TALL * block.shape[1] <= len(block)


def by_cholesky(block: Tensor, condition: float) -> Tensor | None:
    """Take R from the small Gram matrix, which is several times as fast. None if that would lose digits."""
    gram = block.T @ block
    lengths = gram.diagonal().sqrt()
    cosines = gram / lengths.outer(lengths)
    if not (cosines.isfinite().all() and lengths.min() > torch.finfo(block.dtype).tiny ** 0.25):
        return None
    values = torch.linalg.eigvalsh(cosines)
    if values[-1] >= condition * values[0]:
        return None
    return torch.linalg.cholesky(cosines, upper=True) * lengths


def coherence(basis: Tensor) -> float:
    """Return (n/k)·maxᵢ‖row i‖² for an orthonormal n × k basis."""
    n, k = basis.shape
    return n / k * float(row_norms(basis).max()) ** 2 if k else 1.0


def distance(reference: Tensor, basis: Tensor) -> float:
    """Return the sine of the largest principal angle between two orthonormal bases."""
    if reference.shape[1] > basis.shape[1]:
        reference, basis = basis, reference
    if reference.shape[1] == 0:
        return 0.0
    overlap = basis.T @ reference
    if (square := 1 - float(torch.linalg.eigvalsh(overlap.T @ overlap).min())) > _WIDE_ANGLE:
        return math.sqrt(min(square, 1))
    # The residual keeps small angles, which √(1 − cos²) would round to zero.
    residual = (basis @ overlap).sub_(reference)
    return math.sqrt(float(torch.linalg.eigvalsh(residual.T @ residual).max().clamp(0, 1)))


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
    below a random basis's coherence is not met.

    References
    ----------
    Hardt, "Understanding Alternating Minimization for Matrix Completion", FOCS 2014.
    """
    basis = orthonormalize(block)
    size = float(block.norm()) / math.sqrt(block.numel())
    for exponent in range(-30, 7):
        if coherence(basis) <= max_coherence:
            break
        noise = gaussian(rng, block.shape, block.device).to(block.dtype)
        basis = orthonormalize(block + 2.0**exponent * size * noise)
    return basis


def unit_rows(matrix: Tensor) -> Tensor:
    """Scale each row to length 1. A zero row stays zero."""
    norms = row_norms(matrix)[:, None]
    return matrix / torch.where(norms > 0, norms, 1.0)


def fix_signs(basis: Tensor) -> Tensor:
    """Return the signs that make each column's largest entry positive."""
    return basis.gather(0, basis.abs().argmax(dim=0, keepdim=True))[0].sign()


def root_mean_square(values: np.ndarray) -> float:
    # BLAS scales as it goes, so that the squares of huge or tiny values neither overflow nor vanish.
    return float(scipy.linalg.norm(values) / len(values) ** 0.5)


def varimax(bases: np.ndarray) -> np.ndarray:
    """Rotate each orthonormal basis within its span so that its squared entries vary most (Kaiser, 1958)."""
    # Each rotation applies to the start, so that rounding errors do not add up.
    start = bases
    tiny = float(np.finfo(bases.dtype).eps) / bases.shape[-2] ** 2
    for _ in range(_VARIMAX_STEPS):
        # The gradient of the sum of fourth powers. NumPy multiplies far faster than it takes a power.
        step = torch.from_numpy(start.mT @ (bases * bases * bases))
        # The nearest rotation is S(SᵀS)^−½, which takes half the time of an SVD.
        values, axes = torch.linalg.eigh(step.mT @ step)
        before = bases
        bases = start @ (step @ (axes * values.clamp(min=tiny).rsqrt()[..., None, :]) @ axes.mT).numpy()
        if abs(bases - before).max() < FLOAT32_ERROR:
            break
    return bases
