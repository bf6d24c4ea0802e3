"""Clip or normalize a user's float64 vectors, so that rounding decides nobody's term.

A matrix product may round a row differently at another place in its block, so adding one person can change
the last bits of everybody's products. `unit_factors` keeps those bits from growing.
"""

import torch
from torch import Tensor

from npm_toolkit.data.limits import SHORTEST

# 2³¹ rounding errors of 2⁻⁵³, each magnified this much, still fit the margin of the noise.
_MOST_MAGNIFICATION = 2**10


def row_norms(matrix: Tensor) -> Tensor:
    """Return the length of each row. torch's own norm is slow on short rows."""
    return (matrix.square() @ matrix.new_ones(matrix.shape[-1], 1)).sqrt_().squeeze(-1)


def clip_factors(norms: Tensor, cap: float) -> Tensor:
    """Return the factors, at most 1, that bring vectors of these norms down to `cap`."""
    # `cap / norms` multiplies by a reciprocal, and might not give exactly 1 where the norm equals the cap.
    return torch.div(norms.new_full((), cap), norms.clamp(min=cap))


def clip_rows(matrix: Tensor, cap: float) -> Tensor:
    """Shrink each row that is longer than `cap` to that length."""
    return matrix * clip_factors(row_norms(matrix), cap)[:, None]


def unit_factors(lengths: Tensor, input_size: Tensor | float) -> Tensor:
    """Return the factors that scale vectors of these `lengths` to 1, or to less if they are tiny.

    A vector's rounding error is proportional to the `input_size` that it was computed from. The divisor is
    at least `input_size` / _MOST_MAGNIFICATION, since a tiny vector scaled to length 1 would be mostly error.
    """
    return 1 / lengths.clamp(min=input_size / _MOST_MAGNIFICATION).clamp(min=SHORTEST)


def normalized(matrix: Tensor, input_size: Tensor | float) -> Tensor:
    """Scale each row by its `unit_factors`."""
    return matrix * unit_factors(row_norms(matrix), input_size)[:, None]
