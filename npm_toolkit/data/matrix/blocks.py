"""A run of rows, dense or sparse, with the float64 products that a pass over data needs.

A block may share memory with the caller's input, so nothing that it returns is changed in place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.devices import add_at, batch_bytes
from npm_toolkit.data.scaling import Columns, Scaling

# function(values, columns, weights) returns a sum over cells, which must be linear in the weights.
CellSum = Callable[[Tensor, Columns, Tensor], Tensor]

# While a sparse product's dense side is this small, SciPy is fast enough, and nothing need be compiled.
CACHED_BYTES = 2**22


@dataclass
class DenseBlock:
    """The matrix X of these `rows` of the whole: `stored` rows times their `weights`, through a `scaling`.

    The weights and the scaling are applied lazily. `counts[i]` is the number of rows of row i's person.
    """

    rows: slice
    stored: Tensor
    weights: Tensor | None = None
    scaling: Scaling | None = None
    counts: Tensor | None = None

    @property
    def height(self) -> int:
        return len(self.stored)

    @property
    def width(self) -> int:
        return self.stored.shape[1]

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def row_counts(self) -> Tensor:
        return _ones(self) if self.counts is None else self.counts

    @property
    def norms(self) -> Tensor:
        """The length of each row."""
        return self.dense().norm(dim=1)

    def dense(self) -> Tensor:
        """Return X."""
        cells = self.stored.double() if self.weights is None else self.stored * self.weights[:, None]
        return cells if self.scaling is None else self.scaling.filled(cells)

    def run(self, rows: slice) -> "DenseBlock":
        """Return the cells of some of the rows."""
        weights = None if self.weights is None else self.weights[rows]
        return DenseBlock(rows, self.stored[rows], weights, self.scaling)

    def times(self, right: Tensor) -> Tensor:
        """Return X·right. With a narrow `right`, BLAS is up to twice as fast this way round."""
        # Widening a whole block would take fresh memory each time, as the results are kept in between.
        height = max(batch_bytes(self.device, CACHED_BYTES // 2) // (8 * self.width), right.shape[1])
        runs = (self.run(slice(start, start + height)) for start in range(0, max(self.height, 1), height))
        return torch.cat([right.T @ run.dense().T for run in runs], dim=1).T

    def transposed_times(self, left: Tensor) -> Tensor:
        """Return Xᵀ·left."""
        return (left.T @ self.dense()).T

    def cell_sum(self, function: CellSum, weights: Tensor) -> Tensor:
        """Return `function` of all cells, given a weight for each row."""
        return function(self.dense(), slice(None), weights[:, None])

    def weighted(self, weights: Tensor) -> "DenseBlock":
        """Return the block with each row scaled by its weight."""
        is_plain = self.weights is None and self.scaling is None
        return DenseBlock(self.rows, self.stored if is_plain else self.dense(), weights)

    def scaled(self, scaling: Scaling) -> "DenseBlock":
        """Return the block with each cell mapped."""
        if self.scaling is None and scaling.log_shifts is None and scaling.missing is None:
            return replace(self, scaling=scaling)
        return DenseBlock(self.rows, scaling.filled(self.dense()))

    def taken(self, kept: Tensor) -> "DenseBlock":
        """Return the rows that a mask keeps."""
        weights, counts = (None if each is None else each[kept] for each in (self.weights, self.counts))
        return DenseBlock(self.rows, self.stored[kept], weights, self.scaling, counts)

    def complete(self) -> "DenseBlock":
        """Return the rows in which no cell is missing."""
        return self.taken(~self.dense().isnan().any(dim=1))

    def marked(self, columns: Tensor) -> "DenseBlock":
        """Return the block with one more column for each of these, which is 1 where that cell is missing."""
        cells = self.dense()
        return DenseBlock(self.rows, torch.cat([cells, cells[:, columns].isnan()], dim=1))

    def with_short_centre(self, limit: float) -> "DenseBlock":
        """Dense rows are centred cell by cell."""
        return self


@dataclass
class SparseBlock:
    """The same methods for X = `matrix` less a `centre`, which stays implicit so that the rows stay sparse.

    The matrix has no repeated coordinates. A GPU holds it and its transpose in `resident`.
    """

    rows: slice
    matrix: sparse.csr_array
    device: torch.device
    centre: Tensor | None = None
    counts: Tensor | None = None
    resident: dict[bool, Tensor] = field(default_factory=dict)

    @property
    def height(self) -> int:
        return self.matrix.shape[0]

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @property
    def row_counts(self) -> Tensor:
        return _ones(self) if self.counts is None else self.counts

    @property
    def norms(self) -> Tensor:
        squares = self._tensor(self._holding(self.matrix.data**2).sum(axis=1))
        if self.centre is not None:
            squares += self.centre @ self.centre - 2 * self._product(self.centre[:, None], False)[:, 0]
        return squares.clamp(min=0).sqrt()

    def dense(self) -> Tensor:
        cells = self._tensor(self.matrix.toarray())
        return cells if self.centre is None else cells - self.centre

    def times(self, right: Tensor) -> Tensor:
        product = self._product(right, transposed=False)
        return product if self.centre is None else product - self.centre @ right

    def transposed_times(self, left: Tensor) -> Tensor:
        product = self._product(left, transposed=True)
        return product if self.centre is None else product - self.centre.outer(left.sum(dim=0))

    def cell_sum(self, function: CellSum, weights: Tensor) -> Tensor:
        values, columns, absent = self._cells()
        of_stored = weights.repeat_interleave(self._tensor(np.diff(self.matrix.indptr)))
        # A column's unstored cells all have one value, so treat them as one cell with their summed weight.
        of_absent = weights.sum() - add_at(torch.zeros_like(absent), columns, of_stored)
        return function(values, columns, of_stored) + function(absent[None], slice(None), of_absent[None])

    def weighted(self, weights: Tensor) -> "SparseBlock":
        whole = self.with_short_centre(0)
        values = whole.matrix.data * weights.cpu().numpy().repeat(np.diff(whole.matrix.indptr))
        return SparseBlock(self.rows, whole._holding(values), self.device)

    def scaled(self, scaling: Scaling) -> "SparseBlock":
        # The scaled value of an unstored cell goes into the centre, so that the matrix stays sparse.
        values, columns, absent = self._cells()
        centre = -scaling.filled(absent)
        matrix = self._holding((scaling.filled(values, columns) + centre[columns]).cpu().numpy())
        return SparseBlock(self.rows, matrix, self.device, centre if centre.any() else None)

    def taken(self, kept: Tensor) -> "SparseBlock":
        counts = None if self.counts is None else self.counts[kept]
        return SparseBlock(self.rows, self.matrix[kept.cpu().numpy()], self.device, self.centre, counts)

    def complete(self) -> "SparseBlock":
        return self.taken(self._tensor(self._holding(np.isnan(self.matrix.data)).sum(axis=1) == 0))

    def marked(self, columns: Tensor) -> "SparseBlock":
        whole = self.with_short_centre(0)
        marks = whole._holding(np.isnan(whole.matrix.data).astype(np.float64))[:, columns.cpu().numpy()]
        return SparseBlock(
            self.rows, sparse.hstack([whole.matrix, marks.sorted_indices()], format="csr"), self.device
        )

    def with_short_centre(self, limit: float) -> "SparseBlock":
        """Return the same rows, with the centre's largest entries moved into the matrix until it is short.

        Subtracting a long centre from the totals would lose digits by cancellation.
        """
        if self.centre is None:
            return self
        # On the CPU and in one order, so that every block makes the same choice.
        sizes, order = self.centre.cpu().abs().sort(stable=True)
        large = order[(sizes * sizes).cumsum(dim=0) > limit**2]
        if not len(large):
            return self
        near = self.centre.index_fill(0, large.to(self.device), 0)
        # Rows near the centre fill those columns anyway, so subtracting there adds few entries.
        shift = sparse.csr_array((self.centre - near).cpu().numpy()[None])
        matrix = self.matrix - sparse.csr_array(np.ones((self.matrix.shape[0], 1))) @ shift
        matrix.sort_indices()
        return SparseBlock(self.rows, matrix, self.device, near)

    def _product(self, dense: Tensor, transposed: bool) -> Tensor:
        matrix = self.matrix.T if transposed else self.matrix
        if self.device.type != "cpu":
            if transposed not in self.resident:
                csr = matrix.tocsr()
                offsets, columns, values = map(self._tensor, (csr.indptr, csr.indices, csr.data))
                self.resident[transposed] = torch.sparse_csr_tensor(
                    offsets, columns, values.double(), size=csr.shape, check_invariants=False
                )
            return self.resident[transposed] @ dense
        if 8 * self.matrix.shape[1] * dense.shape[1] <= CACHED_BYTES:
            return torch.from_numpy(matrix @ dense.numpy())
        from npm_toolkit.data.matrix.kernels import sparse_product

        return torch.from_numpy(sparse_product(self.matrix, dense.numpy(), transposed))

    def _cells(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return X's stored values, their columns, and each column's value where nothing is stored."""
        values = self._tensor(self.matrix.data)
        columns = self._tensor(self.matrix.indices).long()
        if self.centre is None:
            return values, columns, values.new_zeros(self.matrix.shape[1])
        return values - self.centre[columns], columns, -self.centre

    def _holding(self, values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, self.matrix.indices, self.matrix.indptr), shape=self.matrix.shape)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return as_tensor(array, array.dtype).to(self.device)


Block = DenseBlock | SparseBlock


def _ones(block: Block) -> Tensor:
    return torch.ones(block.height, dtype=torch.float64, device=block.device)


def as_tensor(array: np.ndarray, dtype: np.dtype | type) -> Tensor:
    """Convert an array, sharing its memory if torch can: that takes no read-only or reversed array."""
    shared = array.dtype == dtype and array.flags.carray and min(array.strides) >= 0
    return torch.from_numpy(array if shared else np.array(array, dtype))
