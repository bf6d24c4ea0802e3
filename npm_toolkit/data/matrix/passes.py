"""Every pass over a matrix: a stored part yields blocks, row maps change them, and the results are summed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.devices import batch_bytes, free_bytes, may_stay
from npm_toolkit.data.executor import Executor, add_up
from npm_toolkit.data.matrix.blocks import (
    Block,
    CellSum,
    DenseBlock,
    SparseBlock,
    as_tensor,
    suits_kernel,
)
from npm_toolkit.data.scaling import Scaling

Result = TypeVar("Result")
Stored: TypeAlias = np.ndarray | Tensor | sparse.csr_array
# From a block to another with the same rows, each of which depends on its own row alone.
RowMap = Callable[[Block], Block]

# A dense block of this size stays in cache until its last product, and is worth Python's time for a block.
_BLOCK_BYTES = 2**23
# Sums of squares of rows this long still fit a float64.
_LONGEST_ROW = 1e140


@dataclass
class Part:
    """These `rows` of a `matrix` as it is stored, for one thread or worker. Its first pass checks the values.

    Row 0 of `matrix` is `first_row` of the whole. A sparse matrix is in canonical form.
    `counts` has, for each row of `matrix`, the number of rows of its person. Without it, each is a person.
    """

    matrix: Stored
    rows: range
    first_row: int
    device: torch.device
    allows_missing: bool = False
    counts: np.ndarray | None = None
    _norms: Tensor | None = None
    _on_gpu: dict[range, SparseBlock] = field(default_factory=dict)

    def blocks(self, min_rows: int, max_rows: int) -> Iterator[Block]:
        """Yield the blocks in order: at least one, which may be empty."""
        height = max_rows
        if not sparse.issparse(self.matrix):
            fitting = math.ceil(batch_bytes(self.device, _BLOCK_BYTES) / (8 * self.matrix.shape[1]))
            height = min(max(fitting, min_rows), max_rows)
        norms = []
        for start in range(0, max(len(self.rows), 1), height):
            rows = self.rows[start : start + height]
            block = self._block(rows)
            if self.counts is not None:
                block.counts = as_tensor(self.counts[rows.start : rows.stop], np.float64).to(self.device)
            if self._norms is None:
                norms.append(self._checked_norms(block))
            else:
                block.known_norms = self._norms[start : start + height]
            yield block
            del block  # The next block then reuses its memory, which is still in cache.
        if norms:
            self._norms = torch.cat(norms)

    def taken(self, places: np.ndarray) -> "Part":
        """Copy the rows that lie here, of those at these sorted places in the whole."""
        start, stop = places.searchsorted(np.add(self.first_row, [self.rows.start, self.rows.stop]))
        own = places[start:stop] - self.first_row
        counts = None if self.counts is None else self.counts[own]
        return Part(self.matrix[own], range(len(own)), int(start), self.device, self.allows_missing, counts)

    def _block(self, rows: range) -> Block:
        place = slice(self.first_row + rows.start, self.first_row + rows.stop)
        if not isinstance(self.matrix, sparse.csr_array):
            cells = self.matrix[rows.start : rows.stop]
            if isinstance(cells, np.ndarray):
                cells = as_tensor(cells, np.float32 if cells.dtype == np.float32 else np.float64)
            cells = cells.to(self.device)
            as_stored = cells.dtype == torch.float32 and suits_kernel(cells)
            return DenseBlock(place, cells.resolve_neg() if as_stored else cells.double())
        if rows in self._on_gpu:
            return self._on_gpu[rows]
        # SciPy's own slice would test every column index.
        offsets = self.matrix.indptr[rows.start : rows.stop + 1]
        entries = slice(offsets[0], offsets[-1])
        values = self.matrix.data[entries].astype(np.float64, copy=False)
        arrays = values, self.matrix.indices[entries], offsets - offsets[0]
        block = SparseBlock(place, sparse.csr_array(arrays, (len(rows), self.matrix.shape[1])), self.device)
        # Once half of the GPU is taken, further blocks cross again on every pass.
        if may_stay(2 * values.nbytes, self.device):
            self._on_gpu[rows] = block
        return block

    def _checked_norms(self, block: Block) -> Tensor:
        if self.allows_missing:
            block = block.scaled(_filling(self.matrix.shape[1], self.device))
        bad = (~(block.norms <= _LONGEST_ROW)).nonzero()
        if not len(bad):
            return block.norms
        row = int(bad[0])
        where = f"Row {block.rows.start + row} of the matrix (counting from 0)"
        if block.norms[row].isnan():
            raise ValueError(
                f'{where} contains NaN. Fix the row or drop it, or pass missing="mean" to PrivatePCA.'
            )
        raise ValueError(f"{where} contains infinity or a value beyond {_LONGEST_ROW:g}. Fix it or drop it.")


@dataclass(frozen=True)
class Extent:
    """How much a matrix stores: its tallest block, its longest row, its cells, their squares, its people."""

    tallest: int
    longest: int
    cells: int
    squares: Tensor
    sparse: bool
    people: Tensor | float = 0.0

    @classmethod
    def of(cls, block: Block) -> "Extent":
        height = len(block.norms)
        squares = block.norms @ block.norms
        people = block.row_counts.reciprocal().sum()
        if isinstance(block, DenseBlock):
            return cls(height, block.stored.shape[1], block.stored.numel(), squares, False, people)
        longest = int(np.diff(block.matrix.indptr).max(initial=0))
        return cls(height, longest, int(block.matrix.nnz), squares, True, people)

    def __add__(self, other: "Extent") -> "Extent":
        tallest = max(self.tallest, other.tallest)
        longest = max(self.longest, other.longest)
        is_sparse = self.sparse or other.sparse
        squares = self.squares + other.squares
        return Extent(
            tallest, longest, self.cells + other.cells, squares, is_sparse, self.people + other.people
        )


@dataclass(frozen=True)
class Rows:
    """A matrix in memory, on disk or on a Dask cluster, seen through `maps`, in blocks of `max_height`.

    While it `allows_missing`, a `Scaling` or a cell sum sees a missing value as NaN, and all else sees 0.
    With `places`, only those of the executor's rows are read.
    """

    executor: Executor
    n_rows: int
    n_columns: int
    maps: tuple[RowMap, ...] = ()
    max_height: int = 2**62
    allows_missing: bool = False
    places: np.ndarray | None = None

    @property
    def device(self) -> torch.device:
        return self.executor.device

    def sum(self, function: Callable[[Block], Result], *, min_rows: int = 1) -> Result:
        """Add up `function` of every block. Raise `min_rows` when each result is large."""
        blocks = self._reader(min_rows)
        return self.executor.sum(lambda part: add_up(map(function, blocks(part))))

    def collect(self, function: Callable[[Block], Result]) -> list[Result]:
        """List `function` of every block, in the order of the rows."""
        blocks = self._reader()
        by_part = self.executor.collect(lambda part: list(map(function, blocks(part))))
        return [result for results in by_part for result in results]

    def stack(self, function: Callable[[Block], Tensor]) -> Tensor:
        """Join `function` of every block, in the order of the rows."""
        return torch.cat(self.collect(function))

    def survey(self) -> Extent:
        """Measure what is stored. As a first pass, this also refuses NaN and infinity."""
        return self.sum(Extent.of)

    def times(self, right: Tensor) -> Tensor:
        """Return X·right."""
        right = right.contiguous()
        return self.stack(lambda block: block.times(right))

    def transposed_times(self, left: Tensor) -> Tensor:
        """Return Xᵀ·left."""
        return self.sum(lambda block: block.transposed_times(left[block.rows]))

    def cell_sum(self, function: CellSum) -> Tensor:
        """Add up `function` of all cells. Each of a person's t rows has the weight 1/t."""
        unfilled = replace(self, allows_missing=False)
        return unfilled.sum(lambda block: block.cell_sum(function, 1 / block.row_counts))

    def mapped(self, row_map: RowMap, n_columns: int | None = None) -> "Rows":
        """Return these rows as `row_map` changes them on every pass. Nothing is stored."""
        rows = self.filled()
        return replace(rows, maps=(*rows.maps, row_map), n_columns=n_columns or self.n_columns)

    def scaled(self, scaling: Scaling) -> "Rows":
        """Return the rows with each cell mapped."""
        return replace(self, allows_missing=False).mapped(lambda block: block.scaled(scaling))

    def filled(self, values: Tensor | None = None) -> "Rows":
        """Return the rows with each missing value set to its column's entry of `values`, or to 0."""
        return self.scaled(_filling(self.n_columns, self.device, values)) if self.allows_missing else self

    def at_most(self, height: int) -> "Rows":
        """Return the rows in blocks no taller than `height`."""
        return replace(self, max_height=min(self.max_height, height))

    def taken(self, places: np.ndarray) -> "Rows":
        """Return the rows at these sorted places. They are read once and kept here, if there is room."""
        if self.executor.distributed:
            raise RuntimeError("Dask's rows have no fixed places.")
        rows = replace(self, n_rows=len(places), places=places)
        if 32 * len(places) * self.n_columns > free_bytes(self.device):
            return rows
        parts = self.executor.collect(lambda part: part.taken(places))
        return replace(rows, executor=Executor(parts, self.device), places=None)

    def compressed(self, function: Callable[[Block], Tensor], n_columns: int) -> "Rows":
        """Return `function` of the rows as a dense matrix. It is computed once and kept, if there is room."""
        if not self.executor.distributed and 32 * self.n_rows * n_columns > free_bytes(self.device):
            return self.mapped(lambda block: DenseBlock(block.rows, function(block)), n_columns)
        blocks = self._reader()

        def compress(part: Part) -> Part:
            images, counts = zip(*((function(each), each.row_counts) for each in blocks(part)), strict=True)
            matrix = torch.cat(images)
            kept = None if part.counts is None else torch.cat(counts).cpu().numpy()
            return Part(
                matrix, range(len(matrix)), part.first_row + part.rows.start, part.device, counts=kept
            )

        return Rows(self.executor.map(compress), self.n_rows, n_columns, max_height=self.max_height)

    def _reader(self, min_rows: int = 1) -> Callable[[Part], Iterator[Block]]:
        """Return the function from a part to its mapped blocks. It goes to workers, so it holds no part."""
        maps = self.filled().maps
        max_rows = self.max_height
        places = self.places

        def mapped(block: Block) -> Block:
            counts = block.counts
            for row_map in maps:
                block = row_map(block)
            block.counts = counts
            return block

        def blocks(part: Part) -> Iterator[Block]:
            return map(mapped, (part if places is None else part.taken(places)).blocks(min_rows, max_rows))

        return blocks


def _filling(n_columns: int, device: torch.device, values: Tensor | None = None) -> Scaling:
    return Scaling.about(torch.zeros(n_columns, dtype=torch.float64, device=device), missing=values)
