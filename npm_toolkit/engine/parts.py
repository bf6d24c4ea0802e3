"""A stretch of a matrix where it is stored. One thread or one worker reads it, block by block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.engine.blocks import Block, DenseBlock, SparseBlock, sparse_norms, suits_kernel, widen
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
    _norms: Tensor | None = None

    def blocks(self, min_rows: int) -> Iterator[Block]:
        if self._norms is None:
            norms = [widen(rows, self.device).norm(dim=1) for _, rows in self._runs(_BLOCK_BYTES, 1)]
            self._norms = _checked(torch.cat(norms), self.first_row)
        # The kernel makes no float64 copy, and is fast enough that Python's time per block would show.
        n_bytes = _BLOCK_BYTES * (4 if suits_kernel(self.array, self.device) else 1)
        for start, rows in self._runs(n_bytes, min_rows):
            stop = start + len(rows)
            yield DenseBlock(
                slice(self.first_row + start, self.first_row + stop), self._norms[start:stop], rows
            )

    def _runs(self, n_bytes: int, min_rows: int) -> list[tuple[int, np.ndarray | Tensor]]:
        n_rows, n_columns = self.array.shape
        height = max(batch_bytes(self.device, n_bytes) // (8 * n_columns), min_rows)
        return [(start, self.array[start : start + height]) for start in range(0, max(n_rows, 1), height)]


@dataclass
class SparsePart:
    """The `rows` of a canonical CSR matrix, as one block."""

    matrix: sparse.csr_array
    rows: slice
    first_row: int
    device: torch.device
    _norms: Tensor | None = None
    _resident: SparseBlock | None = None

    def blocks(self, min_rows: int) -> Iterator[Block]:
        yield self._resident or self._block()

    def _block(self) -> SparseBlock:
        matrix = self._slice()
        if self._norms is None:
            self._norms = _checked(sparse_norms(matrix, self.device), self.first_row)
        block = SparseBlock(slice(self.first_row, self.first_row + matrix.shape[0]), self._norms, matrix)
        if self.device.type != "cpu":
            block = self._resident = block.made_resident()
        return block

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
        import pyarrow as pa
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
            if not all(kind in (pa.float32(), pa.float64()) for kind in set(batch.schema.types)):
                batch = batch.cast(pa.schema((name, pa.float64()) for name in self.columns), safe=False)
            array = batch.to_tensor(null_to_nan=True).to_numpy()
            yield from DensePart(array, first_row, self.device).blocks(min_rows)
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
