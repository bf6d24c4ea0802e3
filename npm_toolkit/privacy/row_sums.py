"""The only ways in which a `Row` query adds up rows. Each is an exact sum of integers with a checked bound.

Most are Σ a·bᵀ, for a row's own integers a and a second integer vector b of that row. Each of a person's
t rows is checked against 1/t of the squared bounds, so together they add no more than a single row may.
In `histogram`, `circle` and `parabola`, each of a row's cells adds a vector of length at most its weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.limits import SHORTEST
from npm_toolkit.data.matrix.blocks import Block, DenseBlock, SparseBlock
from npm_toolkit.data.scaling import Columns, Scaling
from npm_toolkit.privacy import integers
from npm_toolkit.privacy.integers import EXACT_IN_FLOAT64, FINE_STEPS, TINY, Grid, Total, product, root

# The lengths, in steps, of a public operand's column and of a row's second vector b, keyed by
# `Grid.is_coarse`. The runs that are passed to `product` follow from these.
_OPERAND_STEPS = {True: 2**11, False: FINE_STEPS}
_SECOND_STEPS = {True: 2**9, False: 2**16}
# A sparse row's implicit centre is at most 2B long, so its stored cells are under 4B long.
_CENTRE_BOUNDS = 2
# So float64 adds the terms a·bᵀ of this many sparse rows exactly.
MOST_SPARSE_ROWS = EXACT_IN_FLOAT64 // (2 * _CENTRE_BOUNDS * FINE_STEPS * _SECOND_STEPS[False])
# The integers that stand for a person's weight of 1, and for a cell's point of length 1.
WEIGHT_STEPS = 2**24
POINT_STEPS = 2**16
MOST_CELL_ROWS = EXACT_IN_FLOAT64 // (WEIGHT_STEPS * POINT_STEPS)
# A missing cell's point in `circle`. It is near the mean point of well-scaled cells, so it biases little.
MISSING_POINT = 0.5


@dataclass(frozen=True)
class Operand:
    """A public matrix, rounded: each column of `integers` times its entry of `scales`."""

    integers: Tensor
    scales: Tensor

    @classmethod
    def of(cls, matrix: Tensor, grid: Grid, most_steps: float = np.inf) -> "Operand":
        steps = min(_OPERAND_STEPS[grid.is_coarse], most_steps)
        scales = integers.lengths(DenseBlock(slice(None), matrix.T), False).clamp(min=SHORTEST) / steps
        return cls((matrix / scales).round_().contiguous(), scales)


@dataclass(frozen=True)
class IntegerRows:
    """A block's rows x, clipped to the grid's bound and rounded. `lengths` are those before clipping.

    `row_counts` has each row's t, or a single 1 for all.
    """

    grid: Grid
    row_counts: Tensor
    lengths: Tensor

    @property
    def shrink(self) -> Tensor:
        """The factor that clipped each row, as a column."""
        return (self.lengths / self.lengths.new_full((), self.grid.bound)).clamp(min=1).reciprocal()[:, None]

    def times(self, operand: Operand) -> Tensor:
        """Return z = operandᵀx for each row."""
        return self.integer_times(operand.integers) * operand.scales * self.units[:, None]

    @property
    def units(self) -> Tensor:
        """The value of one integer step in each row: the grid's step × √t."""
        return root(self.row_counts) * self.grid.step

    def beside(self, values: Tensor, bound: float, steps: int = FINE_STEPS) -> "DenseRows":
        """Return a further vector for each row, clipped to `bound` and rounded."""
        block = DenseBlock(slice(None), values, counts=self.row_counts)
        grid = Grid(bound, steps, self.grid.compiled)
        return DenseRows(grid, self.row_counts, *integers.rounded(block, grid)[::-1])

    def products(self, values: Tensor, bound: float) -> Total:
        """Return Σ x wᵀ for w = v / max(‖v‖, `bound`), given v for each row."""
        steps = _SECOND_STEPS[self.grid.is_coarse]
        return self.transposed_times(self.beside(values, bound, steps).cells, self.grid.step / steps)

    def sums(self, parts: Tensor) -> Total:
        """Return Σ x vᵀ, given for each row a vector v with one entry from 0 to 1, and 0 in the others."""
        ones, unit = self._ones()
        return self.transposed_times((parts * ones).round_(), unit)

    def _ones(self) -> tuple[Tensor, float]:
        """Return the b that stands for 1 in each row, as a column, and the unit of a·b."""
        steps = _SECOND_STEPS[self.grid.is_coarse]
        return root(Grid(1.0, steps).limits(self.row_counts)).floor()[:, None], self.grid.step / steps

    def total(self, exact: Tensor, unit: float) -> Total:
        return Total(exact.long(), len(self.lengths), partial(torch.mul, other=unit))

    def integer_times(self, right: Tensor) -> Tensor:
        """Return the rows' integers times those of an operand, exactly, as float64."""
        raise NotImplementedError

    def transposed_times(self, second: Tensor, unit: float) -> Total:
        """Return Σ a·bᵀ, times `unit`."""
        raise NotImplementedError

    def gram(self) -> Total:
        """Return Σ xxᵀ."""
        raise NotImplementedError

    def column_squares(self) -> Total:
        """Return the diagonal of `gram`."""
        raise NotImplementedError


@dataclass(frozen=True)
class DenseRows(IntegerRows):
    """Dense rows on a fine grid, whose integers are stored as float64."""

    cells: Tensor

    def weighted(self) -> tuple[Tensor, float]:
        """Return each row's term in Σ x, as integers, and their unit."""
        ones, unit = self._ones()
        return self.cells * ones, unit

    def integer_times(self, right: Tensor) -> Tensor:
        # By Cauchy and Schwarz, all the terms together are at most the product of the two lengths.
        return product(self.cells.T, right, len(right)).double()

    def transposed_times(self, second: Tensor, unit: float) -> Total:
        return self.total(product(self.cells, second, integers.MOST_ROWS), unit)

    def gram(self) -> Total:
        return self.total(
            product(self.cells, self.cells, EXACT_IN_FLOAT64 // FINE_STEPS**2), self.grid.step**2
        )

    def column_squares(self) -> Total:
        return self.total(self.cells.long().square_().sum(dim=0), self.grid.step**2)


@dataclass(frozen=True)
class ByteRows(IntegerRows):
    """The integers of a coarse grid, as `split_bytes` gives them. A byte is at most 2⁷, and b at most 2⁹."""

    cells: Tensor
    columns: Tensor

    def integer_times(self, right: Tensor) -> Tensor:
        # An integer's two bytes stand for at most three times its size, so a row's terms add up to under 2²⁴.
        right = torch.cat([right, 256 * right[self.columns]])
        return product(self.cells.T, right, len(right)).double()

    def transposed_times(self, second: Tensor, unit: float) -> Total:
        return self.total(self._joined(product(self.cells, second, 2**8)), unit)

    def gram(self) -> Total:
        return self.total(
            self._joined(self._joined(product(self.cells, self.cells, 2**10)).T).T, self.grid.step**2
        )

    def column_squares(self) -> Total:
        low, high = self.cells.tensor_split([self.cells.shape[1] - len(self.columns)], dim=1)
        exact = torch.stack([run.float().square_().sum(dim=0).long() for run in low.split(2**8)]).sum(dim=0)
        exact[self.columns] = (low[:, self.columns] + 256 * high.long()).square().sum(dim=0)
        return self.total(exact, self.grid.step**2)

    def _joined(self, sums: Tensor) -> Tensor:
        """Add the last rows of `sums`, which come from high bytes, to those of their columns."""
        low, high = sums.tensor_split([len(sums) - len(self.columns)])
        low[self.columns] += 256 * high
        return low


@dataclass(frozen=True)
class SparseRows(IntegerRows):
    """A row is m − k·`centre`, where the block stores the integers m, and the integer k as a last column.

    The rows thus stay sparse. Sums of (m, k) are exact, and the public centre is subtracted from the totals.
    """

    block: SparseBlock
    centre: Tensor | None

    def integer_times(self, right: Tensor) -> Tensor:
        if self.centre is not None:
            right = torch.cat([right, -(self.centre @ right).round()[None]])
        return self.block.times(right)

    def transposed_times(self, second: Tensor, unit: float) -> Total:
        return self._total(self.block.transposed_times(second.double()), _less_centre, unit)

    def gram(self) -> Total:
        matrix = self.block.matrix.astype(np.int64)
        return self._total(
            torch.from_numpy((matrix.T @ matrix).toarray()), _gram_less_centre, self.grid.step**2
        )

    def column_squares(self) -> Total:
        matrix = self.block.matrix.astype(np.int64)
        exact = matrix.power(2).sum(axis=0)
        if self.centre is not None:
            exact = np.stack([exact, matrix.T @ matrix[:, [-1]].toarray()[:, 0]])
        return self._total(torch.from_numpy(exact), _squares_less_centre, self.grid.step**2)

    def _total(self, exact: Tensor, centred: Callable[[Tensor, Tensor], Tensor], unit: float) -> Total:
        total = self.total(exact.to(self.block.device), unit)
        centre = self.centre
        return total if centre is None else replace(total, finish=lambda sums: unit * centred(centre, sums))


def _less_centre(centre: Tensor, sums: Tensor) -> Tensor:
    return sums[:-1] - centre.outer(sums[-1])


def _gram_less_centre(centre: Tensor, sums: Tensor) -> Tensor:
    return _less_centre(centre, _less_centre(centre, sums).T)


def _squares_less_centre(centre: Tensor, sums: Tensor) -> Tensor:
    squares, with_last = sums
    return squares[:-1] - 2 * centre * with_last[:-1] + centre**2 * squares[-1]


def integer_rows(block: Block, grid: Grid) -> IntegerRows:
    """Clip and round a block's rows."""
    if isinstance(block, SparseBlock):
        return _sparse_rows(block, grid)
    cells, lengths = integers.rounded(block, grid)
    counts = integers.counts_of(block)
    if grid.is_coarse:
        return ByteRows(grid, counts, lengths, *integers.split_bytes(cells))
    return DenseRows(grid, counts, lengths, cells)


def row_lengths(block: Block, grid: Grid) -> Tensor:
    """Return each row's length. A sparse row's centre is rounded to the grid."""
    if isinstance(block, DenseBlock):
        return integers.lengths(block, grid.compiled)
    return _SparseDigits(block, grid).lengths.to(block.device) * grid.step


def directions(block: Block, compiled: bool = False) -> Block:
    """Scale each row to length 1."""
    block = block.with_short_centre(0)
    lengths = row_lengths(block, Grid(FINE_STEPS, compiled=compiled))
    return block.weighted(lengths.clamp(min=SHORTEST).reciprocal())


class _SparseDigits:
    """Each sparse row in steps, as `units` × integer `digits` less an integer `centre`. It is on the CPU."""

    def __init__(self, block: SparseBlock, grid: Grid) -> None:
        block = block.with_short_centre(_CENTRE_BOUNDS * grid.bound)
        self.matrix = block.matrix
        self.sizes = torch.from_numpy(np.diff(self.matrix.indptr))
        self.centre = None if block.centre is None else (block.centre.cpu() / grid.step).round()
        values = torch.from_numpy(self.matrix.data).nan_to_num()
        peaks = torch.segment_reduce(values.abs(), "max", lengths=self.sizes, initial=TINY, unsafe=True)
        units = peaks / integers.digit_range(block.width)
        self.digits = self.spread(units.reciprocal()).mul_(values).round_()
        self.units = (units / grid.step).clamp(max=1 / SHORTEST)
        self.lengths = root(self.squares(self.digits, self.units, 1.0).nan_to_num().clamp(min=0))

    def spread(self, by_row: Tensor) -> Tensor:
        return torch.from_numpy(by_row.numpy().repeat(self.sizes.numpy()))

    def squares(self, cells: Tensor, gains: Tensor | float, parts: Tensor | float) -> Tensor:
        """Return ‖gain·m − part·centre‖² for each row's integers m, from three exact sums."""
        by_row = partial(torch.segment_reduce, reduce="sum", lengths=self.sizes, unsafe=True)
        squares = by_row(cells * cells) * gains * gains
        if self.centre is None:
            return squares
        along = by_row(cells * torch.from_numpy(self.centre.numpy()[self.matrix.indices]))
        return squares - 2 * along * gains * parts + (self.centre @ self.centre) * parts * parts


def _sparse_rows(block: SparseBlock, grid: Grid) -> SparseRows:
    found = _SparseDigits(block, grid)
    counts = block.row_counts.cpu()
    limits = grid.limits(counts)
    # Rounding moves a row by at most half a step in each stored cell, and by a step through its centre.
    aims = (root(limits) - root(found.sizes.double()) / 2 - _CENTRE_BOUNDS).clamp(min=0)
    factors = root(counts).reciprocal().minimum(aims / found.lengths.clamp(min=SHORTEST))
    cells = found.spread(factors * found.units).mul_(found.digits).round_()
    last = (factors * FINE_STEPS).round()
    if (over := ~(found.squares(cells, 1.0, last / FINE_STEPS) <= limits)).any():
        cells[found.spread(over)] = 0
        last[over] = 0
    matrix = sparse.csr_array(
        (cells.float().numpy(), found.matrix.indices, found.matrix.indptr), found.matrix.shape
    )
    centre = found.centre
    if centre is not None:
        matrix = sparse.hstack([matrix, sparse.csr_array(last.float().numpy()[:, None])], format="csr")
        centre = centre.to(block.device) / FINE_STEPS
    lengths = found.lengths.to(block.device) * grid.step
    return SparseRows(grid, block.row_counts, lengths, SparseBlock(block.rows, matrix, block.device), centre)


def weights(row_counts: Tensor) -> Tensor:
    """Return each row's integer weight. Those of one person add up to at most `WEIGHT_STEPS`."""
    return torch.div(row_counts.new_full((), WEIGHT_STEPS), row_counts).floor_()


def binned(bins: Tensor, n_bins: int, values: Tensor, unit: float) -> Total:
    """Return the sum in each bin, times `unit`, given a bin and one or more integers for each row."""
    exact = values.new_zeros(n_bins, *values.shape[1:], dtype=torch.long).index_add_(
        0, bins, values.long().expand(len(bins), *values.shape[1:])
    )
    return Total(exact, len(bins), partial(torch.mul, other=unit))


def histogram(
    scaling: Scaling, n_bins: int, per_octave: int, values: Tensor, columns: Columns, weights: Tensor
) -> Tensor:
    """Count the scaled cells z by sign and magnitude. Each is in one bin, so the L1 sensitivity is d.

    A column's bins are: `n_bins` for z < 0, one for z near 0, `n_bins` for z > 0, and one for missing values.
    An octave has one or two bins, down from |z| = 1, and the outermost take all that lies beyond.
    """
    z = scaling(values, columns)
    # The exponent is read from the bits, as a library's logarithm could round a cell either way.
    exponents = ((z * z if per_octave == 2 else z.abs()).view(torch.long) >> 52) - 1022
    levels = exponents.add_(n_bins).clamp_(0, n_bins)
    bins = torch.where(z < 0, -levels, levels).add_(n_bins).masked_fill_(z.isnan(), 2 * n_bins + 1)
    d = len(scaling.centre)
    width = 2 * n_bins + 2
    places = bins.add_(width * torch.arange(d, device=z.device)[columns])
    return (
        z.new_zeros(d * width).index_add_(0, places.flatten(), weights.expand_as(z).flatten()).view(d, width)
    )


def circle(scaling: Scaling, values: Tensor, columns: Columns, weights: Tensor) -> Tensor:
    """Add up (1 + iz)/(1 − iz) for the scaled cells z, as a real and an imaginary part, in `POINT_STEPS`.

    That is a point on the unit circle, rounded toward 0, so the L1 sensitivity is √2·d.
    """
    z = scaling(values, columns)
    twice_cosine_squared = (z * z).add_(1).reciprocal_().mul_(2)
    imaginary = z.mul_(twice_cosine_squared).nan_to_num_(0.0)
    real = twice_cosine_squared.sub_(1).nan_to_num_(MISSING_POINT)
    return _added_points([real, imaginary], len(scaling.centre), columns, weights)


def parabola(scaling: Scaling, values: Tensor, columns: Columns, weights: Tensor) -> Tensor:
    """Add up (u, 1 − u², 0) for the scaled cells u, clamped to ±1, and (0, 0, 1) for a missing value.

    Its squared length is 1 − u² + u⁴ ≤ 1, and its summed magnitude at most 1.25.
    """
    u = scaling(values, columns).clamp_(-1, 1)
    parts = [u.nan_to_num(0.0), (1 - u * u).nan_to_num_(0.0), u.isnan().double()]
    return _added_points(parts, len(scaling.centre), columns, weights)


def _added_points(coordinates: list[Tensor], n_columns: int, columns: Columns, weights: Tensor) -> Tensor:
    """Round each cell's point toward 0, in `POINT_STEPS`, and add up each column's."""
    parts = (part.mul_(POINT_STEPS).trunc_().mul_(weights) for part in coordinates)
    if isinstance(columns, slice):
        return torch.stack([part.sum(dim=0) for part in parts], dim=1)
    return torch.stack([part.new_zeros(n_columns).index_add_(0, columns, part) for part in parts], dim=1)
