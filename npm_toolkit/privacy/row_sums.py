"""The only ways in which a `Row` query adds up rows. Each bounds what it adds.

`Clipped` clips whole rows. In `histogram` and `circle`, each of d cells adds a vector of length at most 1.
A person with t rows gives each the weight 1/t in every sum. Their term is then an average of single rows'
terms, and no longer than the longest of those.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.data.devices import add_at
from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.scaling import Columns, Scaling
from npm_toolkit.privacy.clipping import clip_factors, clip_rows
from npm_toolkit.privacy.codes import Codes
from npm_toolkit.privacy.rounding import IMPLICIT_RADII

# About what a cell adds on average once the scaling is right, so that missing values mislead little.
MISSING_POINT = 0.5


@dataclass(frozen=True)
class Clipped:
    """A block's rows x, each shrunk to length `bound` at most. Without `weights`, each is a person."""

    block: Block
    bound: float
    weights: Tensor | None

    @classmethod
    def of(cls, block: Block, bound: float) -> "Clipped":
        weights = None if block.counts is None else 1 / block.counts
        # The bound on rounding needs the implicit centre of sparse rows to be short.
        return cls(block.with_short_centre(IMPLICIT_RADII * bound), bound, weights)

    @property
    def shrink(self) -> Tensor:
        """The factor that clips each row, as a column."""
        return clip_factors(self.block.norms, self.bound)[:, None]

    @property
    def clipped_lengths(self) -> Tensor:
        """‖x‖ for each row."""
        return self.block.norms.clamp(max=self.bound)

    def points(self) -> Tensor:
        """Return x for each row."""
        return self.block.dense() * self.shrink

    def times(self, right: Tensor) -> Tensor:
        """Return z = rightᵀx for each row."""
        return self.block.times(right) * self.shrink

    def coordinates(self, basis: Tensor) -> Tensor:
        """Return `times`, clipped again. That leaves an orthonormal basis alone, and bounds any other."""
        return clip_rows(self.times(basis), self.bound)

    def total(self, values: Tensor) -> Tensor:
        """Return Σ v, given v for each row."""
        return self._weighted(values).sum(dim=0)

    def sum(self) -> Tensor:
        """Return Σ x, as a column."""
        return self.block.transposed_times(self._weighted(self.shrink))

    def counted(self, bins: Tensor, n_bins: int) -> Tensor:
        """Return Σ 1 in each bin, given a bin for each row."""
        return self.binned(bins, n_bins, torch.ones_like(self.block.norms))

    def binned(self, bins: Tensor, n_bins: int, values: Tensor) -> Tensor:
        """Return Σ v in each bin, given a bin and a number or vector v for each row."""
        return add_at(values.new_zeros(n_bins, *values.shape[1:]), bins, self._weighted(values))

    def outer(self, values: Tensor) -> Tensor:
        """Return Σ vvᵀ."""
        return values.T @ self._weighted(values)

    def code_outer(self, codes: Codes, n_landmarks: int) -> Tensor:
        """Return Σ ccᵀ, where c is the row's code, clipped to length 1."""
        return Codes(self._weighted(clip_rows(codes.weights, 1.0), 0.5), codes.columns).gram(n_landmarks)

    def products(self, values: Tensor) -> Tensor:
        """Return Σ x wᵀ, where w is v clipped to length 1."""
        return self.block.transposed_times(clip_rows(values, 1.0) * self._weighted(self.shrink))

    def gram(self) -> Tensor:
        """Return Σ xxᵀ."""
        return self.block.gram(self._weighted(self.shrink[:, 0], 0.5))

    def column_squares(self) -> Tensor:
        """Return the diagonal of `gram`."""
        return self.block.column_squares(self._weighted(self.shrink[:, 0], 0.5))

    def _weighted(self, values: Tensor, power: float = 1.0) -> Tensor:
        """A factor that enters a term twice takes the root of the weight."""
        if self.weights is None:
            return values
        return values * (self.weights**power).view(-1, *[1] * (values.ndim - 1))


def histogram(
    scaling: Scaling, n_bins: int, step: float, values: Tensor, columns: Columns, weights: Tensor
) -> Tensor:
    """Count the scaled cells z by sign and magnitude. Each is in one bin, so the L1 sensitivity is d.

    A column's bins are: `n_bins` for z < 0, one for z near 0, `n_bins` for z > 0, and one for missing values.
    Their edges are |z| = 1, 2^−step, 2^−2·step, and so on, and the outermost take all that lies beyond.
    The scaling's factors must be random, so that no cell lies on an edge.
    """
    z = scaling(values, columns)
    levels = z.abs().log2_().div_(step).ceil_().add_(n_bins).clamp_(0, n_bins)
    bins = levels.copysign_(z).add_(n_bins).nan_to_num_(2 * n_bins + 1).long()
    d = len(scaling.centre)
    width = 2 * n_bins + 2
    places = bins.add_(width * torch.arange(d, device=z.device)[columns])
    return add_at(z.new_zeros(d * width), places.flatten(), weights.expand_as(z).flatten()).view(d, width)


def circle(scaling: Scaling, values: Tensor, columns: Columns, weights: Tensor) -> Tensor:
    """Add up (1 + iz)/(1 − iz) for the scaled cells z, as a real and an imaginary part.

    That is a point on the unit circle, so the L1 sensitivity is √2·d.
    """
    z = scaling(values, columns)
    twice_cosine_squared = z.square().add_(1).reciprocal_().mul_(2)
    imaginary = z.mul_(twice_cosine_squared).nan_to_num_(0.0)
    real = twice_cosine_squared.sub_(1).nan_to_num_(MISSING_POINT)
    if isinstance(columns, slice):
        return torch.stack([part.mul_(weights).sum(dim=0) for part in (real, imaginary)], dim=1)
    d = len(scaling.centre)
    return torch.stack([add_at(z.new_zeros(d), columns, part * weights) for part in (real, imaginary)], dim=1)
