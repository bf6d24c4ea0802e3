"""A run of rows in float64, dense or sparse, with the few products that a pass over data needs.

A block may share memory with the caller's input, so nothing that it returns is changed in place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.devices import add_at
from npm_toolkit.data.scaling import Columns, Scaling

# From values, their columns and their weights to a sum. It must be linear in the weights.
CellSum = Callable[[Tensor, Columns, Tensor], Tensor]

# While a sparse product's dense side is this small, SciPy is fast enough, and nothing need be compiled.
_CACHED_BYTES = 2**21
# The dense kernel beats BLAS on rows at least this long, times a matrix at most this wide.
_KERNEL_ROW_LENGTH = 512
_NARROW_COLUMNS = 32
# A block with fewer cells is not worth compiling the scaling for.
_KERNEL_CELLS = 200_000


@dataclass
class _OfPeople:
    """These `rows` of a matrix. `counts` has each one's person's number of rows, if people have several."""

    rows: slice
    counts: Tensor | None = field(default=None, kw_only=True)

    @property
    def norms(self) -> Tensor:
        raise NotImplementedError

    @property
    def row_counts(self) -> Tensor:
        return torch.ones_like(self.norms) if self.counts is None else self.counts


@dataclass
class DenseBlock(_OfPeople):
    """The matrix X of these `rows` of the whole. It is `stored` in float64, or in float32 for the kernel."""

    stored: Tensor
    known_norms: Tensor | None = None

    @property
    def norms(self) -> Tensor:
        """The length of each row."""
        if self.known_norms is None:
            self.known_norms = dense_norms(self.stored)
        return self.known_norms

    def dense(self) -> Tensor:
        """Return X."""
        return self.stored.double()

    def times(self, right: Tensor) -> Tensor:
        """Return X·right."""
        return self._product(right, transposed=False)

    def transposed_times(self, left: Tensor) -> Tensor:
        """Return Xᵀ·left."""
        return self._product(left, transposed=True)

    def gram(self, weights: Tensor) -> Tensor:
        """Return XᵀX after scaling each row by its weight."""
        if not self.stored.is_cpu:
            weighted = self.weighted(weights).stored
            return weighted.T @ weighted
        array = self.weighted(weights).dense().numpy()
        # NumPy computes one triangle only, which torch does not.
        return torch.from_numpy(array.T @ array)

    def column_squares(self, weights: Tensor) -> Tensor:
        """Return the diagonal of `gram`. Rows are scaled first: a weight's own square could underflow."""
        cells = self.weighted(weights).dense()
        if not cells.is_cpu:
            return cells.square().sum(dim=0)
        return torch.from_numpy(np.einsum("ij,ij->j", cells.numpy(), cells.numpy()))

    def cell_sum(self, function: CellSum, weights: Tensor) -> Tensor:
        """Return `function` of all cells, given a weight for each row."""
        return function(self.dense(), slice(None), weights[:, None])

    def weighted(self, weights: Tensor) -> "DenseBlock":
        """Return the block with each row scaled by its weight."""
        # Weights of 1 change no bit, and are the rule in a large table. A GPU would wait for the answer.
        if weights.is_cpu and (weights == 1).all():
            return self
        return DenseBlock(self.rows, self.dense() * weights[:, None])

    def scaled(self, scaling: Scaling) -> "DenseBlock":
        """Return the block with each cell mapped. That makes one copy, which stays in cache."""
        is_plain = scaling.log_shifts is None and scaling.missing is None
        if not (is_plain and self.stored.is_cpu and self.stored.numel() >= _KERNEL_CELLS):
            return DenseBlock(self.rows, scaling.filled(self.dense()))
        from npm_toolkit.data.matrix.kernels import scaled_cells

        return DenseBlock(self.rows, torch.from_numpy(scaled_cells(self.stored.numpy(), scaling.stacked)))

    def with_short_centre(self, limit: float) -> "DenseBlock":
        """Dense rows are centred cell by cell, so their norms are right to the last bits."""
        return self

    def _product(self, other: Tensor, transposed: bool) -> Tensor:
        if suits_kernel(self.stored) and other.shape[1] <= _NARROW_COLUMNS:
            from npm_toolkit.data.matrix.kernels import dense_product

            return torch.from_numpy(dense_product(self.stored.numpy(), other.numpy(), transposed))
        # With a narrow `other`, BLAS is up to twice as fast this way round.
        return (other.T @ (self.dense() if transposed else self.dense().T)).T


@dataclass
class SparseBlock(_OfPeople):
    """The same methods for X = `matrix` less a `centre`, which stays implicit so that the rows stay sparse.

    The matrix has no repeated coordinates. A GPU holds it and its transpose in `resident`.
    """

    matrix: sparse.csr_array
    device: torch.device
    centre: Tensor | None = None
    known_norms: Tensor | None = None
    resident: dict[bool, Tensor] = field(default_factory=dict)

    @property
    def norms(self) -> Tensor:
        if self.known_norms is None:
            with np.errstate(over="ignore"):
                squares = self._tensor(self._holding(self.matrix.data**2).sum(axis=1))
            if self.centre is not None:
                squares += self.centre @ self.centre - 2 * self._product(self.centre[:, None], False)[:, 0]
            self.known_norms = squares.clamp(min=0).sqrt()
        return self.known_norms

    def dense(self) -> Tensor:
        cells = self._tensor(self.matrix.toarray())
        return cells if self.centre is None else cells - self.centre

    def times(self, right: Tensor) -> Tensor:
        product = self._product(right, transposed=False)
        return product if self.centre is None else product - self.centre @ right

    def transposed_times(self, left: Tensor) -> Tensor:
        product = self._product(left, transposed=True)
        return product if self.centre is None else product - self.centre.outer(left.sum(dim=0))

    def gram(self, weights: Tensor) -> Tensor:
        weighted = self._weighted_matrix(weights)
        gram = self._tensor((weighted.T @ weighted).toarray())
        if self.centre is None:
            return gram
        squares = weights**2
        cross = self._product(squares[:, None], transposed=True) * self.centre
        return gram - cross - cross.T + squares.sum() * self.centre.outer(self.centre)

    def column_squares(self, weights: Tensor) -> Tensor:
        diagonal = self._tensor(self._weighted_matrix(weights).power(2).sum(axis=0))
        if self.centre is None:
            return diagonal
        squares = weights**2
        sums = self._product(squares[:, None], transposed=True)[:, 0]
        return diagonal + self.centre * (squares.sum() * self.centre - 2 * sums)

    def cell_sum(self, function: CellSum, weights: Tensor) -> Tensor:
        values, columns, absent = self._cells()
        of_stored = weights.repeat_interleave(self._tensor(np.diff(self.matrix.indptr)))
        # A column's absent cells count as one, with their summed weight.
        of_absent = weights.sum() - add_at(torch.zeros_like(absent), columns, of_stored)
        return function(values, columns, of_stored) + function(absent[None], slice(None), of_absent[None])

    def weighted(self, weights: Tensor) -> "SparseBlock":
        return SparseBlock(self.rows, self.with_short_centre(0)._weighted_matrix(weights), self.device)

    def scaled(self, scaling: Scaling) -> "SparseBlock":
        # What an absent cell becomes goes into the centre, so that it need not be stored.
        values, columns, absent = self._cells()
        centre = -scaling.filled(absent)
        matrix = self._holding((scaling.filled(values, columns) + centre[columns]).cpu().numpy())
        return SparseBlock(self.rows, matrix, self.device, centre if centre.any() else None)

    def with_short_centre(self, limit: float) -> "SparseBlock":
        """Return the same rows, with the centre's largest entries moved into the matrix until it is short.

        Sums over an implicit centre cancel, and lose digits as it grows beside the rows' distance from it.
        """
        if self.centre is None or self.centre.norm() <= limit:
            return self
        sizes, order = self.centre.abs().sort()
        near = self.centre.index_fill(0, order[sizes.square().cumsum(dim=0).sqrt() > limit], 0)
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
                    offsets, columns, values, size=csr.shape, check_invariants=False
                )
            return self.resident[transposed] @ dense
        if 8 * self.matrix.shape[1] * dense.shape[1] <= _CACHED_BYTES:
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

    def _weighted_matrix(self, weights: Tensor) -> sparse.csr_array:
        return self._holding(self.matrix.data * weights.cpu().numpy().repeat(np.diff(self.matrix.indptr)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return as_tensor(array, array.dtype).to(self.device)


Block = DenseBlock | SparseBlock


def dense_norms(cells: Tensor) -> Tensor:
    """Take the rows' lengths in one layout, so that their bits do not depend on the shape of the block."""
    if not suits_kernel(cells):
        return cells.contiguous().norm(dim=1)
    from npm_toolkit.data.matrix.kernels import row_lengths

    return torch.from_numpy(row_lengths(cells.contiguous().numpy()))


def suits_kernel(cells: Tensor) -> bool:
    """Say whether the kernels take these rows. Their number has no say, so one more changes no length."""
    return cells.is_cpu and cells.shape[1] >= _KERNEL_ROW_LENGTH


def as_tensor(array: np.ndarray, dtype: np.dtype | type) -> Tensor:
    """Convert an array, sharing its memory if torch can: that takes no read-only or reversed array."""
    shared = array.dtype == dtype and array.flags.carray and min(array.strides) >= 0
    return torch.from_numpy(array if shared else np.array(array, dtype))
