"""Round vectors to integers of bounded length, and multiply and add those exactly. See docs/noise.md.

Once a row's cells are scaled, its only floating-point operations are IEEE 754's basic ones, cell by cell, and
sums of integers that fit their type. So its integers, and every total, have the same bits in any block, order
or partition.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.devices import batch_bytes
from npm_toolkit.data.limits import LARGEST_CELL
from npm_toolkit.data.matrix.blocks import DenseBlock

# The number of grid steps in a vector of the largest allowed length. On a coarse grid most cells fit a byte.
FINE_STEPS = 2**20
MOST_COARSE_STEPS = 2**11
# Float64 holds every integer up to this one.
EXACT_IN_FLOAT64 = 2**sys.float_info.mant_dig
# This many terms a·b ≤ 2³⁶ add exactly in float64. Any term is at most 2⁴⁴, so twice as many fit an int64.
MOST_ROWS = 2**17
# Smaller cells count as 0, so that the reciprocal of a row's largest cell is finite.
TINY = LARGEST_CELL**-2
# The number of different dithers, a prime. A row takes number (Σⱼ j × digitⱼ) mod DITHERS.
DITHERS = 4093
_CARRY_BITS = 32
# This many products of two bytes add up to at most 2³⁰.
_INT32_RUN = 2**16
# This many rows of bytes stay in cache while they are widened and multiplied.
_CACHED_ROWS = 256


@dataclass(frozen=True)
class Grid:
    """Vectors of length up to `bound` become integer vectors of length up to `steps`.

    `compiled` chooses the faster of two routes on the CPU, which give the same bits.
    """

    bound: float
    steps: int = FINE_STEPS
    compiled: bool = False

    @property
    def step(self) -> float:
        return self.bound / self.steps

    @property
    def is_coarse(self) -> bool:
        return self.steps <= MOST_COARSE_STEPS

    def limits(self, row_counts: Tensor) -> Tensor:
        """Return the most that each row's squared length may be. A person's t rows share steps² evenly."""
        return torch.div(row_counts.new_full((), self.steps**2), row_counts).floor_()


def root(values: Tensor) -> Tensor:
    """Return correctly rounded square roots, which torch does not promise on the CPU."""
    return torch.from_numpy(np.sqrt(values.numpy())) if values.is_cpu else values.sqrt()


def aim(limits: Tensor, width: int) -> Tensor:
    """Return the length to shrink to, so that rounding rarely takes a squared length past its limit.

    Rounding adds at most width/4 to the squared length on average, with a deviation of at most the length.
    """
    return root((limits - width / 4 - 3 * root(limits)).maximum(limits / 4))


def digit_range(width: int) -> float:
    """Return a power of two r, about the largest with width × r² < 2⁵³."""
    return 2.0 ** ((53 - width.bit_length()) // 2)


@lru_cache(maxsize=8)
def dithers(width: int) -> np.ndarray:
    """Return fixed, evenly spread offsets from 0 to 1. Each run of `width` of them is one dither."""
    count = DITHERS + width
    # NumPy keeps this generator's stream in every version, so all workers agree.
    return (np.random.RandomState(0).permutation(count) + 0.5) / count


def counts_of(block: DenseBlock) -> Tensor:
    """Return each row's t. Where each row is a person, a single 1 serves them all."""
    return block.stored.new_ones(1, dtype=torch.float64) if block.counts is None else block.counts


def lengths(block: DenseBlock, compiled: bool) -> Tensor:
    """Return each row's length, to about six digits, from an exact sum."""
    if compiled and block.stored.is_cpu:
        from npm_toolkit.privacy import kernels

        return kernels.rounded(block, digit_range(block.width), TINY)
    _, units, squares = _digits(block.dense())
    return units * root(squares)


def rounded(block: DenseBlock, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the integers q of each row x, and its length. q is about x / (step·√t), shrunk to its limit.

    Cells are rounded with a dither (Gray and Stockham 1993), so that their errors average out over the rows.
    """
    counts = counts_of(block)
    limits = grid.limits(counts)
    plan = torch.stack([(root(counts) * grid.step).reciprocal_(), aim(limits, block.width), limits], dim=1)
    integers = torch.empty_like(
        block.stored,
        dtype=torch.int16 if grid.is_coarse else torch.float64,
        memory_format=torch.contiguous_format,
    )
    if grid.compiled and block.stored.is_cpu:
        from npm_toolkit.privacy import kernels

        return integers, kernels.rounded(
            block, digit_range(block.width), TINY, plan, integers, dithers(block.width)
        )
    gains, aims, limits = plan.expand(block.height, 3).T
    offsets = torch.from_numpy(dithers(block.width)).to(block.device).unfold(0, block.width, 1)
    columns = torch.arange(1, block.width + 1, dtype=torch.float64, device=block.device)[:, None] % DITHERS
    found = torch.empty_like(limits)
    height = max(batch_bytes(block.device, MOST_ROWS * 8) // (16 * block.width), 1)
    for start in range(0, block.height, height):
        run = slice(start, start + height)
        digits, units, squares = _digits(block.run(run).dense())
        found[run] = units * root(squares)
        factors = (units * gains[run]).minimum(aims[run] / root(squares))
        own = product(digits.T, columns, block.width)[:, 0] % DITHERS
        exact = digits.mul_(torch.where(squares > 0, factors, 0)[:, None])
        cells = offsets[own].add_(exact).floor_()
        # Rounding toward 0 cannot lengthen a row. The last check makes the bound hold without that argument.
        (over,) = (_squares(cells) > limits[run]).nonzero(as_tuple=True)
        shorter = exact[over].trunc_()
        cells[over] = shorter * (_squares(shorter) <= limits[run][over])[:, None]
        integers[run] = cells
    return integers, found


def _digits(cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Write each row as unit × digits, for integer digits. Return the digits, the units and Σ digits²."""
    cells = cells.nan_to_num(0.0)
    units = torch.linalg.vector_norm(cells, math.inf, dim=1).clamp_(min=TINY) / digit_range(cells.shape[1])
    digits = cells.mul_(units.reciprocal()[:, None]).round_()
    return digits, units, _squares(digits)


def _squares(integers: Tensor) -> Tensor:
    return torch.linalg.vecdot(integers, integers)


def split_bytes(integers: Tensor) -> tuple[Tensor, Tensor]:
    """Return every column's low bytes, then the high bytes of the `columns` that need one, and `columns`.

    Setting the few wide columns apart follows Dettmers et al., "LLM.int8()", NeurIPS 2022.
    """
    height, width = integers.shape
    some = integers if height else integers.new_zeros(1, width)
    peaks = some.amax(dim=0).maximum(~some.amin(dim=0))
    count = int((peaks > 127).sum())
    # CUDA is fast on a column-major matrix with a multiple of 8 columns.
    columns = peaks.topk(min(count if integers.is_cpu else count + -(width + count) % 8, width)).indices
    shape = height, width + len(columns)
    both = integers.new_empty(shape if integers.is_cpu else shape[::-1], dtype=torch.int8)
    both = both if integers.is_cpu else both.T
    both[:, :width] = integers
    both[:, width:] = (integers[:, columns] + 128) >> 8
    return both, columns


def product(left: Tensor, right: Tensor, run: int) -> Tensor:
    """Return leftᵀ·right exactly, as int64.

    In any entry, `run` consecutive terms must add up in magnitude to at most 2²⁴ if `left` is int8, and to at
    most 2⁵³ if not. Every partial sum then fits a float32, or a float64, in whatever order it is taken.
    """
    multiply = _float64_product
    if left.dtype == torch.int8 and multiplies_int8(left.device):
        multiply = _int8_product
        run = _INT32_RUN
    elif left.dtype == torch.int8 and left.is_cpu:
        multiply = _float32_product
    total = None
    for one, other in zip(left.split(run), right.split(run), strict=True):
        term = multiply(one, one if right is left else other).long()
        total = term if total is None else total.add_(term)
    assert total is not None
    return total


def _float64_product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu:
        return _blas_product(left, right, torch.float64)
    return left.double().T @ right.double()


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    if right is left or left.is_contiguous():
        return _blas_product(left, right, torch.float32)
    right = right.float()
    return torch.cat([_blas_product(rows, right, torch.float32) for rows in left.split(_CACHED_ROWS, dim=1)])


def _blas_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """NumPy computes one triangle of a Gram matrix, and has no setting that lowers float32's precision."""
    one = left.to(dtype).numpy()
    if right is left:
        return torch.from_numpy(one.T @ one)
    return torch.from_numpy(right.to(dtype).numpy().T @ one).T


def _int8_product(left: Tensor, right: Tensor) -> Tensor:
    """A `right` that is not int8 has its bytes multiplied side by side: two of an int16, or else three."""
    if right.dtype == torch.int8:
        return torch._int_mm(_padded(left).T, _padded(right))[: left.shape[1], : right.shape[1]]
    rests = [right.T.int()]
    for _ in range(1 if right.dtype == torch.int16 else 2):
        rests.append((rests[-1] + 128) >> 8)
    parts = _int8_product(left, torch.cat(rests).to(torch.int8).T).long().chunk(len(rests), dim=1)
    return sum((part << 8 * place for place, part in enumerate(parts[1:], 1)), parts[0])


def _padded(matrix: Tensor) -> Tensor:
    """`_int_mm` wants sides over 16, and on CUDA multiples of 8. There a run's stride must be one too."""
    rows, columns = (max(24 - side, 0 if matrix.is_cpu else -side % 8) for side in matrix.shape)
    fits = not (rows or columns) and (matrix.is_cpu or max(matrix.stride()) % 8 == 0)
    return matrix if fits else torch.nn.functional.pad(matrix.T, (0, rows, 0, columns)).T


@cache
def multiplies_int8(device: torch.device) -> bool:
    """Say whether int8 products are fast and exact here. Without VNNI, a CPU's are slow or saturate."""
    if device.type == "cpu" and not torch.cpu._is_vnni_supported():
        return False
    # Extreme bytes detect saturation. Long sums of odd bytes detect accumulation in float32.
    extremes = np.array([-128, 127, 125, 127], np.int8).reshape(2, 2)
    square, tall = (
        torch.from_numpy(np.random.default_rng(0).choice(values, shape)).to(device)
        for values, shape in zip(extremes, [(256, 256), (_INT32_RUN, 24)], strict=True)
    )
    pairs = (square, square), (square.T, square), (square.T, square.T), (square, square[:8].T), (tall, tall)
    try:
        return all(torch.equal(_int8_product(*pair).double(), _float64_product(*pair)) for pair in pairs)
    except RuntimeError:
        return False


@dataclass(frozen=True)
class Total:
    """An exact sum over rows, `high`·2³² + `low`. `finish` is a public linear map, applied to the whole sum.

    `n_rows` counts the rows added to `low` since the last carry into `high`.
    """

    low: Tensor
    n_rows: int
    finish: Callable[[Tensor], Tensor]
    high: Tensor | None = None

    def __add__(self, other: "Total") -> "Total":
        highs = [each.high for each in (self, other) if each.high is not None]
        high = sum(highs[1:], highs[0]) if highs else None
        total = Total(self.low + other.low, self.n_rows + other.n_rows, self.finish, high)
        return total if total.n_rows <= MOST_ROWS else total._carried()

    def value(self) -> Tensor:
        """Return the sum, rounded once to float64 and then finished."""
        if self.high is None:
            return self.finish(self.low.double())
        total = self._carried()
        assert total.high is not None
        return self.finish(total.high.double().mul_(2.0**_CARRY_BITS).add_(total.low.double()))

    def _carried(self) -> "Total":
        carry = self.low >> _CARRY_BITS
        high = carry if self.high is None else carry.add_(self.high)
        return replace(self, low=self.low & (2**_CARRY_BITS - 1), n_rows=1, high=high)


class Totals(tuple[Total, ...]):
    """Several sums from one pass."""

    def __add__(self, other: "Totals") -> "Totals":  # type: ignore[override]
        return Totals(map(Total.__add__, self, other))
