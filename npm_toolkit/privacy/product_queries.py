"""Products of the matrix with a public multiplier Q, for `Entry` and `Spectral` neighbours.

Neighbours differ by a matrix E, so their products differ by EQ. Nothing is clipped or normalized.
"""

import math

from torch import Tensor

from npm_toolkit.engine.rows import Rows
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
