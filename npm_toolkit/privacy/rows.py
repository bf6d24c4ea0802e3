"""The handle for `Row`: sums over rows, for neighbours that differ by one row.

Each row is clipped to length B = `max_norm` and adds a term that depends on that row and on public values
alone. So a query's sensitivity is the largest norm that one term can have. A term runs on any worker, so it
refers to public values only, and not to the handle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.matrix.inputs import open_rows
from npm_toolkit.engine.loop import Noisy
from npm_toolkit.engine.subspaces import clip_factors, clip_rows, unit_rows
from npm_toolkit.privacy import rounding
from npm_toolkit.privacy.handle import Grant, Handle
from npm_toolkit.privacy.sensitive import Score, Sensitive
from npm_toolkit.privacy.units import Row
from npm_toolkit.runtime.checks import check_positive
from npm_toolkit.runtime.devices import Device
from npm_toolkit.runtime.types import Matrix


@dataclass(frozen=True)
class Clipped:
    """A block's rows x, each shrunk to length `bound` at most. Every method but `times` sums over them."""

    block: Block
    lengths: Tensor
    shrink: Tensor
    bound: float

    @classmethod
    def of(cls, block: Block, bound: float) -> "Clipped":
        lengths = block.norms
        return cls(block, lengths, clip_factors(lengths, bound)[:, None], bound)

    def times(self, right: Tensor) -> Tensor:
        """Return z = rightᵀx for each row."""
        return self.block.times(right) * self.shrink

    def coordinates(self, basis: Tensor) -> Tensor:
        """Return `times`, clipped again. That leaves an orthonormal basis alone, and bounds any other."""
        return clip_rows(self.times(basis), self.bound)

    def total(self, values: Tensor) -> Tensor:
        """Return Σ v, given v for each row."""
        return values.sum(dim=0)

    def outer(self, values: Tensor) -> Tensor:
        """Return Σ vvᵀ."""
        return values.T @ values

    def pull(self, values: Tensor) -> Tensor:
        """Return Σ x wᵀ, where w is v clipped to length 1."""
        return self.block.transposed_times(clip_rows(values, 1.0) * self.shrink)

    def gram(self) -> Tensor:
        """Return Σ xxᵀ."""
        return self.block.gram(self.shrink[:, 0])


class ProtectedRows(Handle[Row]):
    """A matrix whose columns are public, and whose rows, their number included, are not."""

    def __init__(self, X: Matrix, unit: Row, grant: Grant, device: Device = None) -> None:
        super().__init__(unit, grant)
        rows = open_rows(X, device)
        self._rows = replace(rows, max_height=rounding.block_height(rows.n_rows, "rows"))
        self._extent = self._rows.survey()
        rounding.check_cells(self._extent)
        self.device = rows.device

    @property
    def n_columns(self) -> int:
        return self._rows.n_columns

    def centred(self, centre: Tensor, radius: float) -> Self:
        """Return a view of the rows less a public `centre`, which are clipped to `radius`."""
        rows = self._rows.centred_on(self._public(centre, self.n_columns), rounding.IMPLICIT_RADII * radius)
        if self._extent.sparse:
            height = rounding.block_height(rows.n_rows, "sparse rows to centre", rounding.IMPLICIT_GROWTH)
            rows = replace(rows, max_height=height)
        return self._view(_rows=rows, _unit=Row(radius))

    def count(self, share: float) -> Noisy:
        """The number of rows."""
        count = torch.tensor(self._rows.n_rows, dtype=torch.float64, device=self.device)
        return self._budget.release(Sensitive(count, l2=1, l1=1), share, "row count")

    def length_histogram(self, edges: Tensor, share: float) -> Noisy:
        """How many rows have a length up to each edge and above the one before; the last takes the rest."""

        self._public(edges, None)

        def term(rows: Clipped) -> Tensor:
            return torch.bucketize(rows.lengths, edges[:-1]).bincount(minlength=len(edges)).double()

        return self._budget.release(Sensitive(self._sum(term), l2=1, l1=1), share, "radius")

    def total(self, share: float) -> Noisy:
        """Σ x. A term has length at most B, and so summed magnitude at most B√d."""
        value, bound = self._sum(lambda rows: rows.pull(torch.ones_like(rows.shrink))), self.unit.max_norm
        query = Sensitive(value[:, 0], l2=bound, l1=bound * math.sqrt(self.n_columns))
        return self._budget.release(query, share, "mean")

    def energy(self, share: float) -> Noisy:
        """Σ ‖x‖². A term is from 0 to B²."""
        value = self._sum(lambda rows: rows.total(rows.lengths.clamp(max=rows.bound).square()))
        return self._budget.release(
            Sensitive(value, l2=self._square, l1=self._square), share, "total variance"
        )

    def gram(self, share: float) -> Noisy:
        """Σ xxᵀ. A term has Frobenius norm ‖x‖² ≤ B², and summed magnitude ‖x‖₁² ≤ B²d."""
        query = Sensitive(self._gram(), l2=self._square, l1=self._square * self.n_columns, symmetric=True)
        return self._budget.release(query, share, "covariance")

    def direction_sampler(self) -> Callable[[Tensor, float], Tensor]:
        """Return a function from a public orthonormal basis W and a share to a unit vector u, for Wu.

        It is the exponential mechanism, after one pass. A row raises the score by (xᵀWu)², from 0 to B².
        """
        gram = self._gram()

        def draw(basis: Tensor, share: float) -> Tensor:
            self._public(basis, len(gram), None)
            stretch = max(float(torch.linalg.eigvalsh(basis.T @ basis)[-1]), 1)
            return self._budget.direction(
                Score(basis.T @ gram @ basis / stretch, self._square), share, "direction"
            )

        return draw

    def projected_gram(self, basis: Tensor, share: float) -> Noisy:
        """Σ zzᵀ for z = Qᵀx and a public orthonormal Q, so that ‖z‖ ≤ B."""
        basis = self._operand(basis)
        value = self._sum(lambda rows: rows.outer(rows.coordinates(basis)))
        query = Sensitive(value, l2=self._square, l1=self._square * basis.shape[1], symmetric=True)
        return self._budget.release(query, share, "singular values")

    def projected_energy(self, basis: Tensor, share: float) -> Noisy:
        """The diagonal of `projected_gram`. A term's entries are positive and add up to ‖z‖² ≤ B²."""
        basis = self._operand(basis)
        value = self._sum(lambda rows: rows.total(rows.coordinates(basis).square()))
        return self._budget.release(
            Sensitive(value, l2=self._square, l1=self._square), share, "singular values"
        )

    def power_step(self, multiplier: Tensor, threshold: float, share: float) -> Noisy:
        """Σ x zᵀ / max(‖z‖, τ) for z = Qᵀx: the power step XᵀXQ / τ, with each row's pull capped."""
        check_positive("threshold", threshold)
        return self._pull(multiplier, lambda z: z / threshold, share, "power step")

    def subspace_step(self, bases: Tensor, share: float) -> Noisy:
        """A power step for each of a stack of subspaces, side by side. A row pulls on its nearest only."""
        dimension = bases.shape[2]

        def in_nearest(coordinates: Tensor) -> Tensor:
            grouped = coordinates.unflatten(1, (-1, dimension))
            nearest = grouped.norm(dim=2).argmax(dim=1, keepdim=True)
            kept = torch.arange(grouped.shape[1], device=grouped.device) == nearest
            return unit_rows((grouped * kept[:, :, None]).flatten(1))

        return self._pull(bases.transpose(0, 1).flatten(1), in_nearest, share, "subspace step")

    def _pull(self, multiplier: Tensor, weigh: Callable[[Tensor], Tensor], share: float, name: str) -> Noisy:
        """Σ x wᵀ, where w is `weigh` of the row's own z = Qᵀx, clipped to length 1.

        A term has Frobenius norm ‖x‖‖w‖ ≤ B, and summed magnitude ‖x‖₁‖w‖₁ ≤ B√(dp).
        """
        multiplier, bound = self._operand(multiplier), self.unit.max_norm
        value = self._sum(lambda rows: rows.pull(weigh(rows.times(multiplier))))
        return self._budget.release(Sensitive(value, bound, bound * math.sqrt(value.numel())), share, name)

    def _operand(self, multiplier: Tensor) -> Tensor:
        return self._rows.operand(self._public(multiplier, self.n_columns, None))

    def _gram(self) -> Tensor:
        return self._sum(Clipped.gram, min_rows=self.n_columns)

    def _sum(self, term: Callable[[Clipped], Tensor], min_rows: int = 1) -> Tensor:
        bound = self.unit.max_norm
        return self._rows.sum(lambda block: term(Clipped.of(block, bound)), min_rows=min_rows)

    @property
    def _square(self) -> float:
        return self.unit.max_norm**2
