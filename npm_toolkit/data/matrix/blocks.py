"""A run of rows in float64, dense or sparse, with the few products that a pass over data needs.

A block may share memory with the caller's input, so nothing that it returns is changed in place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

# While a sparse product's dense side is this small, SciPy is fast enough, and nothing need be compiled.
_CACHED_BYTES = 2**21
# The dense kernel beats BLAS on rows at least this long, times a matrix at most this wide.
_LONG_ROWS, _NARROW_COLUMNS = 512, 32
# A block with fewer cells is not worth compiling a kernel for.
_KERNEL_CELLS = 100_000
# A Gram matrix is summed over about this many cells at a time, which stay in cache.
_GRAM_CELLS = 2**17
# Long rows go this many at a time, which repays adding up a large result.
_GRAM_HEIGHT = 2**13

# From stored values, and their columns' entries of a vector, to new values. It must take 0 to 0.
CellMap = Callable[[Tensor, Tensor], Tensor]


class Block(Protocol):
    @property
    def rows(self) -> slice:
        """Where these rows lie in the whole matrix."""

    @property
    def norms(self) -> Tensor:
        """The length of each row."""

    def times(self, right: Tensor) -> Tensor:
        """Return X·right."""

    def transposed_times(self, left: Tensor) -> Tensor:
        """Return Xᵀ·left."""

    def gram(self, weights: Tensor) -> Tensor:
        """Return XᵀX after scaling each row by its weight."""

    def dense(self) -> Tensor:
        """Return X itself."""

    def minus(self, centre: Tensor, implicit: float = math.inf) -> "Block":
        """Return the block with `centre` taken from every row.

        Sparse rows stay sparse by keeping a part of the centre, up to `implicit` in length, out of the cells.
        Sums over that part cancel, and lose digits as it grows beside the rows' distance from the centre.
        """

    def scaled(self, factors: Tensor) -> "Block":
        """Return the block times `factors`: one for each row, as a column, or one for each column."""

    def cellwise(self, function: CellMap, by_column: Tensor) -> "Block":
        """Return the block with `function` of each cell."""

    def squared(self, implicit: float) -> "Block":
        """Return the block with each cell squared. `implicit` is as in `minus`."""


@dataclass(frozen=True)
class DenseBlock:
    rows: slice
    norms: Tensor
    stored: np.ndarray | Tensor
    _widened: list[Tensor] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, rows: slice, matrix: Tensor) -> "DenseBlock":
        return cls(rows, matrix.norm(dim=1), matrix)

    def times(self, right: Tensor) -> Tensor:
        return self._product(right, transposed=False)

    def transposed_times(self, left: Tensor) -> Tensor:
        return self._product(left, transposed=True)

    def _product(self, other: Tensor, transposed: bool) -> Tensor:
        if other.shape[1] <= _NARROW_COLUMNS and suits_kernel(self.stored, other.device):
            from npm_toolkit.data.matrix.dense_kernel import multiply

            return torch.from_numpy(multiply(np.asarray(self.stored), other.numpy(), transposed))
        return (other.T @ self.dense()).T if transposed else self.dense() @ other

    def gram(self, weights: Tensor) -> Tensor:
        if _is_large(self.stored, weights.device):
            return ShiftedBlock.of(self.rows, self.stored, self.norms.new_zeros(self.stored.shape[1])).gram(
                weights
            )
        scaled = self.dense() * weights[:, None]
        return scaled.T @ scaled

    def dense(self) -> Tensor:
        # Widened at most once. functools.cached_property would hold one lock for every thread's blocks.
        if not self._widened:
            self._widened.append(widen(self.stored, self.norms.device))
        return self._widened[0]

    def minus(self, centre: Tensor, implicit: float = math.inf) -> Block:
        if _is_large(self.stored, centre.device):
            return ShiftedBlock.of(self.rows, self.stored, centre)
        return DenseBlock.of(self.rows, self._copy().sub_(centre))

    def scaled(self, factors: Tensor) -> Block:
        return DenseBlock.of(self.rows, self._copy().mul_(factors))

    def cellwise(self, function: CellMap, by_column: Tensor) -> Block:
        return DenseBlock.of(self.rows, function(self._copy(), by_column))

    def squared(self, implicit: float) -> Block:
        return DenseBlock.of(self.rows, self._copy().square_())

    def _copy(self) -> Tensor:
        # In row-major float64 a row's norm is rounded the same way wherever and however the row is stored.
        # With an implicit centre it would not be, and adding one row could move the norms of others.
        if isinstance(self.stored, np.ndarray) and self.norms.is_cpu:
            return torch.from_numpy(np.array(self.stored, np.float64, order="C"))
        return self.dense().clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class ShiftedBlock:
    """Dense rows less a centre. Kernels subtract it from each cell as they go, so no copy is made.

    `lengths` has the rows' lengths where they are known, and 0 until then.
    """

    rows: slice
    cells: np.ndarray
    centre: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: slice, stored: Any, centre: Tensor) -> "ShiftedBlock":
        return cls(rows, _kernels().in_rows(stored), centre.contiguous().numpy(), np.zeros(len(stored)))

    @property
    def norms(self) -> Tensor:
        if not self.lengths.all():
            self.lengths[:] = _kernels().lengths(self.cells, self.centre)
        return torch.from_numpy(self.lengths)

    def times(self, right: Tensor) -> Tensor:
        return self._product(right, transposed=False)

    def transposed_times(self, left: Tensor) -> Tensor:
        if left.shape[1] > 1:
            return self._product(left, transposed=True)
        return torch.from_numpy(
            _kernels().weighted_sum(self.cells, self.centre, left[:, 0].contiguous().numpy())
        )[:, None]

    def _product(self, other: Tensor, transposed: bool) -> Tensor:
        if other.shape[1] <= _NARROW_COLUMNS and suits_kernel(self.cells, other.device):
            from npm_toolkit.data.matrix.dense_kernel import multiply

            return torch.from_numpy(multiply(self.cells, other.numpy(), transposed, self.centre))
        return (other.T @ self.dense()).T if transposed else self.dense() @ other

    def gram(self, weights: Tensor) -> Tensor:
        d, factors = len(self.centre), weights.contiguous().numpy()
        height = max(_GRAM_CELLS // d, min(_GRAM_HEIGHT, 8 * d))
        total, room = np.zeros((d, d)), np.empty((min(height, len(factors)), d))
        for start in range(0, len(factors), height):
            cells, scaled = self.cells[start : start + height], room[: len(factors) - start]
            _kernels().weighted_rows(cells, self.centre, factors[start : start + height], scaled)
            total += scaled.T @ scaled  # NumPy computes one triangle only, which torch does not.
        return torch.from_numpy(total)

    def dense(self) -> Tensor:
        result = np.empty(self.cells.shape)
        _kernels().weighted_rows(self.cells, self.centre, np.ones(len(result)), result)
        return torch.from_numpy(result)

    def minus(self, centre: Tensor, implicit: float = math.inf) -> Block:
        return DenseBlock.of(self.rows, self.dense().sub_(centre))

    def scaled(self, factors: Tensor) -> Block:
        return DenseBlock.of(self.rows, self.dense().mul_(factors))

    def cellwise(self, function: CellMap, by_column: Tensor) -> Block:
        return DenseBlock.of(self.rows, function(self.dense(), by_column))

    def squared(self, implicit: float) -> Block:
        return DenseBlock.of(self.rows, self.dense().square_())


@dataclass(frozen=True)
class SparseBlock:
    """The CPU needs no stored transpose. A GPU keeps X and Xᵀ in `resident`."""

    rows: slice
    norms: Tensor
    matrix: sparse.csr_array
    resident: tuple[Tensor, Tensor] | None = None

    def times(self, right: Tensor) -> Tensor:
        return self._product(right, transposed=False)

    def transposed_times(self, left: Tensor) -> Tensor:
        return self._product(left, transposed=True)

    def _product(self, dense: Tensor, transposed: bool) -> Tensor:
        if self.resident:
            return self.resident[transposed] @ dense
        if 8 * self.matrix.shape[1] * dense.shape[1] <= _CACHED_BYTES:
            return torch.from_numpy((self.matrix.T if transposed else self.matrix) @ dense.numpy())
        from npm_toolkit.data.matrix.sparse_kernel import multiply

        return torch.from_numpy(multiply(self.matrix, dense.numpy(), transposed))

    def gram(self, weights: Tensor) -> Tensor:
        scaled = sparse.diags_array(weights.cpu().numpy()) @ self.matrix
        return torch.from_numpy((scaled.T @ scaled).toarray()).to(weights.device)

    def dense(self) -> Tensor:
        return torch.from_numpy(self.matrix.toarray()).to(self.norms.device)

    def minus(self, centre: Tensor, implicit: float = math.inf) -> Block:
        sizes, order = centre.abs().sort()
        far = order[sizes.square().cumsum(dim=0).sqrt() > implicit]
        if not len(far):
            return CentredBlock(self, centre)
        # Rows near the centre fill those columns anyway, so subtracting there adds few entries.
        near = centre.index_fill(0, far, 0)
        shift = sparse.csr_array((centre - near).cpu().numpy()[None])
        matrix = self.matrix - sparse.csr_array(np.ones((self.matrix.shape[0], 1))) @ shift
        return CentredBlock(self.holding(matrix), near)

    def scaled(self, factors: Tensor) -> Block:
        return self.holding(sparse.csr_array(self.matrix.multiply(factors.cpu().numpy())))

    def cellwise(self, function: CellMap, by_column: Tensor) -> Block:
        old = self.matrix
        values = function(
            torch.tensor(old.data, device="cpu"), torch.from_numpy(by_column.cpu().numpy()[old.indices])
        )
        return self.holding(sparse.csr_array((values.numpy(), old.indices, old.indptr), shape=old.shape))

    def squared(self, implicit: float) -> Block:
        return self.holding(self.matrix.power(2))

    def holding(self, matrix: sparse.csr_array) -> "SparseBlock":
        """Return a block in the same place with other cells."""
        block = SparseBlock(self.rows, sparse_norms(matrix, self.norms.device), matrix)
        return block.made_resident() if self.resident else block

    def take(self, start: int, stop: int) -> "SparseBlock":
        norms, first = self.norms[start:stop], self.rows.start + start
        block = SparseBlock(slice(first, first + len(norms)), norms, self.matrix[start:stop])
        return block.made_resident() if self.resident else block

    def made_resident(self) -> "SparseBlock":
        device = self.norms.device
        return replace(
            self, resident=(_to_torch(self.matrix, device), _to_torch(self.matrix.T.tocsr(), device))
        )


@dataclass(frozen=True)
class CentredBlock:
    """A sparse block less a centre, which stays implicit so that the block stays sparse."""

    block: SparseBlock
    centre: Tensor

    @property
    def rows(self) -> slice:
        return self.block.rows

    @property
    def norms(self) -> Tensor:
        squares = self.block.norms**2 + self.centre @ self.centre
        return (squares - 2 * self.block.times(self.centre[:, None])[:, 0]).clamp(min=0).sqrt()

    def times(self, right: Tensor) -> Tensor:
        return self.block.times(right) - self.centre @ right

    def transposed_times(self, left: Tensor) -> Tensor:
        return self.block.transposed_times(left) - self.centre.outer(left.sum(dim=0))

    def gram(self, weights: Tensor) -> Tensor:
        squares = weights**2
        cross = self.block.transposed_times(squares[:, None])[:, 0].outer(self.centre)
        return self.block.gram(weights) - cross - cross.T + squares.sum() * self.centre.outer(self.centre)

    def dense(self) -> Tensor:
        return self.block.dense() - self.centre

    def minus(self, centre: Tensor, implicit: float = math.inf) -> Block:
        return self.block.minus(self.centre + centre, implicit)

    def scaled(self, factors: Tensor) -> Block:
        raise NotImplementedError("Sparse rows are scaled first, and centred afterwards.")

    def cellwise(self, function: CellMap, by_column: Tensor) -> Block:
        raise NotImplementedError("Sparse rows are mapped first, and centred afterwards.")

    def squared(self, implicit: float) -> Block:
        # (x − c)² is x(x − 2c), which is sparse, plus c².
        return self.block.cellwise(lambda x, c: x * (x - 2 * c), self.centre).minus(
            -(self.centre**2), implicit
        )


def with_short_centre(block: Block, implicit: float) -> Block:
    """Return the same rows, with at most `implicit` of a centre kept out of the cells."""
    return block.block.minus(block.centre, implicit) if isinstance(block, CentredBlock) else block


def _is_large(stored: np.ndarray | Tensor, device: torch.device) -> bool:
    return isinstance(stored, np.ndarray) and device.type == "cpu" and stored.size >= _KERNEL_CELLS


def _kernels() -> Any:
    """Import numba only when it is needed, as that takes a while."""
    return import_module("npm_toolkit.data.matrix.row_kernel")


def suits_kernel(stored: np.ndarray | Tensor, device: torch.device) -> bool:
    """Say whether these are long float32 rows in the CPU's memory, stored by row or by column."""
    if not isinstance(stored, np.ndarray) or device.type != "cpu":
        return False
    in_runs = min(stored.strides) == stored.itemsize and stored.flags.aligned
    return stored.dtype == np.float32 and stored.shape[1] >= _LONG_ROWS and in_runs


def widen(stored: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return stored rows as a float64 tensor on `device`."""
    if isinstance(stored, np.ndarray):
        stored = torch.from_numpy(np.array(stored, dtype=np.float64))
    return stored.to(device, torch.float64)


def dense_norms(stored: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return the length of each row."""
    if isinstance(stored, np.ndarray) and _is_large(stored, device) and stored.flags.c_contiguous:
        return torch.from_numpy(_kernels().lengths(_kernels().in_rows(stored), np.zeros(stored.shape[1])))
    if isinstance(stored, Tensor) or stored.flags.c_contiguous or device.type != "cpu":
        return widen(stored, device).norm(dim=1)
    # torch's norm is slow on column-major rows, which data frames and Parquet give.
    return torch.from_numpy(np.einsum("ij,ij->i", stored, stored, dtype=np.float64, casting="unsafe")).sqrt()


def sparse_norms(matrix: sparse.csr_array, device: torch.device) -> Tensor:
    """Return the length of each row of a matrix with no repeated coordinates."""
    with np.errstate(over="ignore"):
        squares = sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), shape=matrix.shape)
    return torch.from_numpy(squares.sum(axis=1)).sqrt().to(device)


def _to_torch(matrix: sparse.csr_array, device: torch.device) -> Tensor:
    offsets, columns, values = (
        torch.tensor(array, device=device) for array in (matrix.indptr, matrix.indices, matrix.data)
    )
    return torch.sparse_csr_tensor(offsets, columns, values, size=matrix.shape, check_invariants=False)
