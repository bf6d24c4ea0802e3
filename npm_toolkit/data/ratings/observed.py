"""The observed cells of a matrix, by row, on a device."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from npm_toolkit.data.devices import add_at
from npm_toolkit.data.ratings.triples import Ratings


@dataclass(frozen=True, eq=False)
class Observed:
    """Compressed sparse rows: row r holds the cells from ``offsets[r]`` to ``offsets[r + 1]``."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int

    @classmethod
    def by_user(cls, ratings: Ratings, values: np.ndarray, device: torch.device) -> Self:
        """Lay out `values`, one for each rating, with a row for each user."""
        starts = np.searchsorted(ratings.users, np.arange(len(ratings.user_ids) + 1, dtype=np.int32))
        arrays = starts.astype(np.int32), ratings.items, values
        offsets, columns, cells = (torch.tensor(array, device=device) for array in arrays)
        return cls(offsets, columns, cells, len(ratings.item_ids))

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
        return torch.repeat_interleave(self.counts, output_size=len(self.columns))

    @property
    def places(self) -> Tensor:
        """The place of each cell in its row, from 0."""
        return torch.arange(len(self.values), device=self.values.device) - self.of_rows(self.offsets)

    def of_rows(self, by_row: Tensor) -> Tensor:
        """Return for each cell the entry of `by_row` at its row."""
        return by_row.contiguous().index_select(0, self.rows)

    def of_columns(self, by_column: Tensor) -> Tensor:
        """Return for each cell the entry of `by_column` at its column."""
        return by_column.contiguous().index_select(0, self.columns)

    def totals(self, cells: Tensor) -> Tensor:
        """Add up one number for each cell, by row."""
        return add_at(cells.new_zeros(self.n_rows), self.rows, cells)

    def means(self, cells: Tensor) -> Tensor:
        """Return a column with the mean of each row's cells, or 0 if it has none."""
        return (self.totals(cells) / self.counts.clamp(min=1))[:, None]

    def norms(self, cells: Tensor) -> Tensor:
        return self.totals(cells.square()).sqrt()

    def unit_weights(self, column_weights: Tensor, times: Tensor | float = 1.0) -> Tensor:
        """Return each cell's column weight `times` a factor, scaled so that a row has length 1, or else 0."""
        cells = self.of_columns(column_weights).mul_(times)
        norms = self.norms(cells)
        return cells / self.of_rows(torch.where(norms > 0, norms, 1.0))

    def take(self, kept: Tensor) -> Self:
        """Return the cells that a mask keeps."""
        offsets = torch.nn.functional.pad(kept.cumsum(0, dtype=torch.int32), (1, 0))[self.offsets]
        return replace(self, offsets=offsets, columns=self.columns[kept], values=self.values[kept])

    def to_scipy(self) -> scipy.sparse.csr_array:
        arrays = tuple(tensor.cpu().numpy() for tensor in (self.values, self.columns, self.offsets))
        return scipy.sparse.csr_array(arrays, shape=(self.n_rows, self.n_columns))

    def of_some_rows(self, rows: Tensor) -> Self:
        """Return the rows with these rising numbers, and no others."""
        kept = self.take(self.of_rows(torch.zeros_like(self.counts).index_fill_(0, rows, 1) > 0))
        return replace(kept, offsets=torch.cat([kept.offsets[rows], kept.offsets[-1:]]))

    def transposed(self) -> Self:
        flipped = self.to_scipy().tocsc()
        offsets, columns, values = (
            torch.as_tensor(array, device=self.values.device)
            for array in (flipped.indptr, flipped.indices, flipped.data)
        )
        return replace(self, offsets=offsets, columns=columns, values=values, n_columns=self.n_rows)

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return, for each row, the weighted sum of `table`'s rows at that row's observed columns."""
        if table.shape[1] == 0 or len(self.columns) == 0:
            return table.new_zeros(self.n_rows, table.shape[1])
        cells = torch.ones_like(self.values) if weights is None else weights
        shape = self.n_rows, self.n_columns
        matrix = torch.sparse_csr_tensor(
            self.offsets, self.columns, cells, shape, device=cells.device, check_invariants=False
        )
        return matrix @ table.contiguous()

    def grams(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return, for each row, the weighted sum of ddᵀ over `table`'s rows d at its observed columns."""
        size = table.shape[1]
        grams = table.new_empty(self.n_rows, size, size)
        for row in range(size):
            sums = self.sum(table[:, : row + 1] * table[:, row, None], weights)
            grams[:, row, : row + 1] = grams[:, : row + 1, row] = sums
        return grams

    def products(self, row_factors: Tensor, column_factors: Tensor) -> Tensor:
        """Return ``row_factors @ column_factors.T`` at the observed cells."""
        products = torch.zeros_like(self.values)
        for by_row, by_column in zip(row_factors.T, column_factors.T, strict=True):
            products.addcmul_(self.of_rows(by_row), self.of_columns(by_column))
        return products


# Once in each process, torch warns that CSR tensors are in beta, and 2.11 that their invariants go unchecked.
# Trigger those warnings here, where they are ignored.
with warnings.catch_warnings(action="ignore"):
    torch.sparse_csr_tensor([0, 1], [0], [0.0], device="cpu", check_invariants=False)
