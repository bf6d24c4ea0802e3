"""Sums over rows, for neighbours that differ by one row.

Each row is clipped to length B = `max_norm` and adds a term that depends on that row and on public values
alone. So a query's sensitivity is the largest norm that one term can have.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.engine.subspaces import clip_factors, clip_rows
from npm_toolkit.privacy.sensitive import Score, Sensitive
from npm_toolkit.privacy.units import Row


def count(rows: Rows) -> Sensitive:
    """The number of rows."""
    return Sensitive(torch.tensor(rows.n_rows, dtype=torch.float64, device=rows.device), l2=1, l1=1)


def norm_histogram(rows: Rows, edges: Tensor) -> Sensitive:
    """How many rows have a length up to each edge and above the one before; the last bin takes the rest."""

    def histogram(block: Block) -> Tensor:
        return torch.bucketize(block.norms, edges[:-1]).bincount(minlength=len(edges)).double()

    return Sensitive(rows.sum(histogram), l2=1, l1=1)


def total(unit: Row, rows: Rows) -> Sensitive:
    """Σ x. A term has length at most B, and so summed magnitude at most B√d."""
    value = rows.sum(lambda block: block.transposed_times(_shrink(unit, block))[:, 0])
    return Sensitive(value, l2=unit.max_norm, l1=unit.max_norm * math.sqrt(rows.n_columns))


def energy(unit: Row, rows: Rows) -> Sensitive:
    """Σ ‖x‖². A term is from 0 to B²."""
    value = rows.sum(lambda block: block.norms.clamp(max=unit.max_norm).square().sum())
    return Sensitive(value, l2=unit.max_norm**2, l1=unit.max_norm**2)


def gram(unit: Row, rows: Rows) -> Sensitive:
    """Σ xxᵀ. A term has Frobenius norm ‖x‖² ≤ B², and summed magnitude ‖x‖₁² ≤ B²d."""
    value = rows.sum(lambda block: block.gram(_shrink(unit, block)[:, 0]), min_rows=rows.n_columns)
    return Sensitive(value, l2=unit.max_norm**2, l1=unit.max_norm**2 * rows.n_columns, symmetric=True)


def variance_score(unit: Row, rows: Rows) -> Callable[[Tensor], Score]:
    """Return the map from a public orthonormal basis W to the score WᵀXᵀXW, after one pass over the data.

    A row raises the score of a unit vector u by (xᵀWu)², which is from 0 to B².
    """
    matrix = gram(unit, rows).value
    return lambda basis: Score(basis.T @ matrix @ basis, unit.max_norm**2)


def projected_gram(unit: Row, rows: Rows, basis: Tensor) -> Sensitive:
    """Σ zzᵀ for z = Qᵀx and a public orthonormal Q, so that ‖z‖ ≤ B."""
    basis = rows.operand(basis)

    def term(block: Block) -> Tensor:
        coordinates = _coordinates(unit, block, basis)
        return coordinates.T @ coordinates

    return Sensitive(
        rows.sum(term), l2=unit.max_norm**2, l1=unit.max_norm**2 * basis.shape[1], symmetric=True
    )


def projected_energy(unit: Row, rows: Rows, basis: Tensor) -> Sensitive:
    """The diagonal of `projected_gram`. A term's entries are positive and add up to ‖z‖² ≤ B²."""
    value = rows.sum(lambda block: _coordinates(unit, block, basis).square().sum(dim=0))
    return Sensitive(value, l2=unit.max_norm**2, l1=unit.max_norm**2)


def weighted_product(unit: Row, rows: Rows, basis: Tensor, weigh: Callable[[Tensor], Tensor]) -> Sensitive:
    """Σ x wᵀ, where w is `weigh` of the row's coordinates z = Qᵀx, clipped to length 1.

    `weigh` must treat each row by itself and keep the width. A term has Frobenius norm ‖x‖‖w‖ ≤ B, and
    summed magnitude ‖x‖₁‖w‖₁ ≤ B√(dp). With w = z/τ this is the power step XᵀXQ, each row's pull capped.
    """
    basis = rows.operand(basis)

    def term(block: Block) -> Tensor:
        shrink = _shrink(unit, block)
        return block.transposed_times(clip_rows(weigh(block.times(basis) * shrink), 1.0) * shrink)

    return Sensitive(rows.sum(term), l2=unit.max_norm, l1=unit.max_norm * math.sqrt(basis.numel()))


def _shrink(unit: Row, block: Block) -> Tensor:
    return clip_factors(block.norms, unit.max_norm)[:, None]


def _coordinates(unit: Row, block: Block, basis: Tensor) -> Tensor:
    # The second clip changes nothing for an orthonormal basis, and enforces the bound for any other.
    return clip_rows(block.times(basis) * _shrink(unit, block), unit.max_norm)
