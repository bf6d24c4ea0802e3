"""The observed cells of a matrix, by row, on a device."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from npm_toolkit.data.ratings.triples import Ratings

# A band's part of a table fits a cache, and its rows must be long enough to repay a pass of their own.
BAND_COLUMNS, BAND_CELLS_PER_ROW = 8192, 64


@dataclass(frozen=True, eq=False)
class Observed:
    """Compressed sparse rows: row r holds the cells from ``offsets[r]`` to ``offsets[r + 1]``."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int
    is_band: bool = False

    @classmethod
    def by_user(cls, ratings: Ratings, values: np.ndarray, device: torch.device) -> "Observed":
        """Lay out `values`, one for each rating, with a row for each user."""
        offsets = np.searchsorted(ratings.users, np.arange(len(ratings.user_ids) + 1, dtype=np.int32))
        arrays = offsets.astype(np.int32), ratings.items, values
        offsets_, columns, values_ = (torch.tensor(array, device=device) for array in arrays)
        return cls(offsets_, columns, values_, len(ratings.item_ids))

    @property
    def n_rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def counts(self) -> Tensor:
        """The number of cells in each row."""
        return self.offsets.diff()

    @cached_property
    def rows(self) -> Tensor:
        """The row of each cell."""
        return torch.repeat_interleave(self.counts)

    def of_rows(self, by_row: Tensor) -> Tensor:
        """Return for each cell the entry of `by_row` at its row."""
        return by_row.contiguous().index_select(0, self.rows)

    def of_columns(self, by_column: Tensor) -> Tensor:
        """Return for each cell the entry of `by_column` at its column."""
        return by_column.contiguous().index_select(0, self.columns)

    def totals(self, cells: Tensor) -> Tensor:
        """Add up one number for each cell, by row."""
        return cells.new_zeros(self.n_rows).index_add_(0, self.rows, cells)

    def take(self, kept: Tensor) -> "Observed":
        """Return the cells that a mask keeps."""
        offsets = torch.nn.functional.pad(kept.cumsum(0, dtype=torch.int32), (1, 0))[self.offsets]
        return Observed(offsets, self.columns[kept], self.values[kept], self.n_columns)

    def to_scipy(self) -> scipy.sparse.csr_array:
        arrays = tuple(tensor.cpu().numpy() for tensor in (self.values, self.columns, self.offsets))
        return scipy.sparse.csr_array(arrays, shape=(self.n_rows, self.n_columns))

    def of_some_rows(self, rows: Tensor) -> "Observed":
        """Return the rows with these rising numbers, and no others."""
        kept = self.take(self.of_rows(torch.zeros_like(self.counts).index_fill_(0, rows, 1) > 0))
        return replace(kept, offsets=torch.cat([kept.offsets[rows], kept.offsets[-1:]]))

    def transposed(self) -> "Observed":
        flipped = self.to_scipy().tocsc()
        offsets, columns, values = (
            torch.as_tensor(array, device=self.values.device)
            for array in (flipped.indptr, flipped.indices, flipped.data)
        )
        return Observed(offsets, columns, values, self.n_rows)

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return, for each row, the weighted sum of `table`'s rows at that row's observed columns."""
        if table.shape[1] == 0 or len(self.columns) == 0:
            return table.new_zeros(self.n_rows, table.shape[1])
        if table.dtype == torch.float64:
            # embedding_bag is three times as fast as a CSR product in float32, and far slower in float64.
            return self._matrix(self._ones if weights is None else weights) @ table.contiguous()
        if weights is None and self._bands:
            return reduce(Tensor.add_, (band.sum(table) for band in self._bands))
        return torch.nn.functional.embedding_bag(
            self.columns,
            table.contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )

    def products(self, row_factors: Tensor, column_factors: Tensor) -> Tensor:
        """Return ``row_factors @ column_factors.T`` at the observed cells."""
        products = torch.zeros_like(self.values)
        for by_row, by_column in zip(row_factors.T, column_factors.T, strict=True):
            products.addcmul_(self.of_rows(by_row), self.of_columns(by_column))
        return products

    @cached_property
    def _bands(self) -> "list[Observed]":
        """The cells split by ranges of columns, so that each reads a part of a table that stays in cache."""
        count = min(self.n_columns // BAND_COLUMNS, len(self.columns) // (BAND_CELLS_PER_ROW * self.n_rows))
        if count < 2 or self.values.device.type != "cpu" or self.is_band:
            return []
        bands = self.columns // (self.n_columns // count + 1)
        return [replace(self.take(bands == band), is_band=True) for band in range(count)]

    @cached_property
    def _ones(self) -> Tensor:
        return torch.ones_like(self.values)

    def _matrix(self, values: Tensor) -> Tensor:
        arrays, shape = (self.offsets, self.columns, values), (self.n_rows, self.n_columns)
        return torch.sparse_csr_tensor(*arrays, shape, device=values.device, check_invariants=False)


# torch says once in each process that CSR tensors are in beta. Let it do so here, unheard.
with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1, device="cpu").to_sparse_csr()
