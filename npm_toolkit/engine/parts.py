"""A stretch of a matrix where it is stored. One thread or one worker reads it, block by block."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.engine.blocks import Block, DenseBlock, SparseBlock, sparse_norms
from npm_toolkit.engine.devices import batch_bytes

# A float64 block of this size stays in cache between the two products of a pass.
_BLOCK_BYTES = 2**21
_PARQUET_BATCH_CELLS = 2**22
# Sums of squares of rows this long still fit a float64.
_LONGEST_ROW = 1e140


class Part(Protocol):
    def blocks(self, min_rows: int) -> Iterator[Block]:
        """Yield the blocks in order: at least one, which may be empty."""


@dataclass
class DensePart:
    array: np.ndarray | Tensor
    first_row: int
    device: torch.device

    def blocks(self, min_rows: int) -> Iterator[Block]:
        norms = self._norms
        for start, matrix in self._matrices(min_rows):
            stop = start + len(matrix)
            yield DenseBlock(slice(self.first_row + start, self.first_row + stop), norms[start:stop], matrix)

    @cached_property
    def _norms(self) -> Tensor:
        return _checked(torch.cat([matrix.norm(dim=1) for _, matrix in self._matrices(1)]), self.first_row)

    def _matrices(self, min_rows: int) -> Iterator[tuple[int, Tensor]]:
        n_rows, n_columns = self.array.shape
        height = max(batch_bytes(self.device, _BLOCK_BYTES) // (8 * n_columns), min_rows)
        for start in range(0, max(n_rows, 1), height):
            rows = self.array[start : start + height]
            if isinstance(rows, np.ndarray):
                rows = torch.from_numpy(np.array(rows, dtype=np.float64))
            yield start, rows.to(self.device, torch.float64)


@dataclass
class SparsePart:
    """The `rows` of a canonical CSR matrix, as one block."""

    matrix: sparse.csr_array
    rows: slice
    first_row: int
    device: torch.device

    def blocks(self, min_rows: int) -> Iterator[Block]:
        yield self._block() if self.device.type == "cpu" else self._resident_block

    def _block(self) -> SparseBlock:
        matrix = self._slice()
        return SparseBlock(slice(self.first_row, self.first_row + matrix.shape[0]), self._norms, matrix)

    @cached_property
    def _resident_block(self) -> SparseBlock:
        return self._block().made_resident()

    @cached_property
    def _norms(self) -> Tensor:
        return _checked(sparse_norms(self._slice(), self.device), self.first_row)

    def _slice(self) -> sparse.csr_array:
        offsets = self.matrix.indptr[self.rows.start : self.rows.stop + 1]
        cells = slice(offsets[0], offsets[-1])
        arrays = self.matrix.data[cells].astype(np.float64), self.matrix.indices[cells], offsets - offsets[0]
        return sparse.csr_array(arrays, shape=(len(offsets) - 1, self.matrix.shape[1]))


@dataclass
class ParquetPart:
    """One row group, read in batches on every pass."""

    fragment: Any
    columns: list[str]
    first_row: int
    device: torch.device

    def blocks(self, min_rows: int) -> Iterator[Block]:
        from pyarrow.dataset import ParquetFragmentScanOptions

        batches = self.fragment.to_batches(
            columns=self.columns,
            batch_size=max(_PARQUET_BATCH_CELLS // len(self.columns), 1),
            batch_readahead=0,
            use_threads=False,
            fragment_scan_options=ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True),
        )
        first_row = self.first_row
        for batch in batches:
            columns = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
            yield from DensePart(np.array(columns, dtype=np.float64).T, first_row, self.device).blocks(
                min_rows
            )
            first_row += batch.num_rows


def _checked(norms: Tensor, first_row: int) -> Tensor:
    bad = (~(norms <= _LONGEST_ROW)).nonzero()
    if len(bad):
        row = int(bad[0])
        found = "NaN" if norms[row].isnan() else f"infinity or a value beyond {_LONGEST_ROW:g}"
        raise ValueError(
            f"Row {first_row + row} of the matrix (counting from 0) contains {found}. Fix the row or drop it."
        )
    return norms
