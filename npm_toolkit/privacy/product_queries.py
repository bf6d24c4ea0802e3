"""Products of the matrix with a public multiplier Q, for `Entry` and `Spectral` neighbours.

Neighbours differ by a matrix E, so their products differ by EQ. Nothing is clipped or normalized.
"""

import math

import torch
from torch import Tensor

from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.privacy.sensitive import Sensitive
from npm_toolkit.privacy.units import Entry, Spectral


def product(unit: Entry | Spectral, rows: Rows, multiplier: Tensor) -> Sensitive:
    """AQ."""
    return Sensitive(rows.times(multiplier), *sensitivity(unit, multiplier, rows.n_rows))


def transposed_product(unit: Entry | Spectral, rows: Rows, multiplier: Tensor) -> Sensitive:
    """AᵀQ."""
    return Sensitive(rows.transposed_times(multiplier), *sensitivity(unit, multiplier, rows.n_columns))


def sensitivity(unit: Entry | Spectral, multiplier: Tensor, n_outputs: int) -> tuple[float, float]:
    """Return the L2 and L1 bounds on EQ, which has `n_outputs` rows."""
    if isinstance(unit, Spectral):
        # Column j of EQ has length at most Δ‖qⱼ‖, and so summed magnitude at most √n times that.
        lengths = multiplier.norm(dim=0)
        l2, l1 = lengths.norm(), math.sqrt(n_outputs) * lengths.sum()
    else:
        # Cell (i, j) moves row i of the product by Δ times row j of Q. Its mirror does the same for (j, i).
        moved = min(2 if unit.symmetric else 1, len(multiplier))
        l2 = multiplier.norm(dim=1).topk(moved).values.norm()
        l1 = multiplier.abs().sum(dim=1).topk(moved).values.sum()
    return unit.max_change * float(l2), unit.max_change * float(l1)


def two_sided_product(unit: Entry | Spectral, rows: Rows, left: Tensor, right: Tensor) -> Sensitive:
    """UᵀAV, a small matrix."""
    value = rows.sum(lambda block: left[block.rows].T @ block.times(right))
    if isinstance(unit, Spectral):
        l2 = float(torch.linalg.matrix_norm(left, 2) * right.norm())
        l1 = l2 * math.sqrt(value.numel())
    else:
        # Cell (i, j) moves it by Δ times the outer product of row i of U and row j of V.
        cells = 2 if unit.symmetric else 1
        l2, l1 = (cells * float(left.norm(p, dim=1).max() * right.norm(p, dim=1).max()) for p in (2, 1))
    return Sensitive(value, unit.max_change * l2, unit.max_change * l1)
