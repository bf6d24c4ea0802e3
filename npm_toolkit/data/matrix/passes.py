"""Every pass over a matrix: a stored part yields blocks, row maps change them, and the results are summed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.devices import GPU_PIECES, free_bytes, may_stay
from npm_toolkit.data.executor import Executor, add_up
from npm_toolkit.data.limits import BLOCK_BYTES, LARGEST_CELL, SMALL_BYTES
from npm_toolkit.data.matrix.blocks import Block, DenseBlock, SparseBlock, as_tensor
from npm_toolkit.data.scaling import Scaling

Result = TypeVar("Result")
Stored: TypeAlias = np.ndarray | Tensor | sparse.csr_array
# Maps a block to a block. Each output row must depend only on its own input row.
RowMap = Callable[[Block], Block]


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
    _is_checked: bool = False
    _on_gpu: dict[range, SparseBlock] = field(default_factory=dict)

    def blocks(self, min_rows: int, max_rows: int) -> Iterator[Block]:
        """Yield the blocks in order: at least one, which may be empty."""
        height = max_rows
        if not sparse.issparse(self.matrix):
            fitting = math.ceil(BLOCK_BYTES / (8 * self.matrix.shape[1]))
            if self.device.type == "cuda":
                fitting = max(fitting, len(self.rows) // GPU_PIECES)
            height = min(max(fitting, min_rows), max_rows)
        for start in range(0, max(len(self.rows), 1), height):
            rows = self.rows[start : start + height]
            block = self._block(rows)
            if self.counts is not None:
                block.counts = as_tensor(self.counts[rows.start : rows.stop], np.float64).to(self.device)
            if not self._is_checked:
                self._check(block)
            yield block
            del block  # The next block then reuses its memory, which is still in cache.
        self._is_checked = True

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
            return DenseBlock(
                place, cells.resolve_neg() if cells.dtype == torch.float32 else cells.double().resolve_neg()
            )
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

    def _check(self, block: Block) -> None:
        values = block.stored if isinstance(block, DenseBlock) else as_tensor(block.matrix.data, np.float64)
        if not values.numel() or torch.stack(values.aminmax()).double().abs().max() <= LARGEST_CELL:
            return
        bad = values.double().abs() > LARGEST_CELL
        if not self.allows_missing:
            bad |= values.isnan()
        if not bad.any():
            return
        first = tuple(bad.nonzero()[0].tolist())
        row = (
            first[0]
            if isinstance(block, DenseBlock)
            else block.matrix.indptr.searchsorted(first[0], "right") - 1
        )
        where = f"Row {block.rows.start + row} of the matrix (counting from 0)"
        if values[first].isnan():
            raise ValueError(
                f'{where} contains NaN. Fix the row or drop it, or pass missing="pairwise" to PrivatePCA.'
            )
        raise ValueError(f"{where} contains infinity or a value beyond {LARGEST_CELL:g}. Fix it or drop it.")


@dataclass(frozen=True)
class Extent:
    """How much a matrix stores: its tallest block, its longest row, its cells and its people."""

    tallest: int
    longest: int
    cells: int
    people: float
    sparse: bool

    @classmethod
    def of(cls, block: Block) -> "Extent":
        people = block.height if block.counts is None else float(block.counts.reciprocal().sum())
        if isinstance(block, DenseBlock):
            return cls(block.height, block.width, block.stored.numel(), people, sparse=False)
        longest = int(np.diff(block.matrix.indptr).max(initial=0))
        return cls(block.height, longest, int(block.matrix.nnz), people, sparse=True)

    def __add__(self, other: "Extent") -> "Extent":
        if self.sparse != other.sparse:
            raise ValueError("Some chunks of the matrix are sparse, and others dense. Store all in one way.")
        tallest = max(self.tallest, other.tallest)
        longest = max(self.longest, other.longest)
        return Extent(tallest, longest, self.cells + other.cells, self.people + other.people, self.sparse)


@dataclass(frozen=True)
class Rows:
    """A matrix in memory, on disk or on a Dask cluster, seen through `maps`, in blocks of `max_height`.

    While it `allows_missing`, a `Scaling` sees a missing value as NaN, and all else sees 0.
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

    def unfilled(self) -> "Rows":
        """Return the rows with NaN for a missing value."""
        return replace(self, allows_missing=False)

    def kept(self, function: Callable[[Block], Any], *, min_rows: int = 1) -> Executor:
        """Compute `function` of every block once. Each part of the result is a list of those."""
        blocks = self._reader(min_rows)
        return self.executor.map(lambda part: list(map(function, blocks(part))))

    def mapped(self, row_map: RowMap, n_columns: int | None = None) -> "Rows":
        """Return these rows as `row_map` changes them on every pass. Nothing is stored."""
        rows = self.filled()
        return replace(rows, maps=(*rows.maps, row_map), n_columns=n_columns or self.n_columns)

    def scaled(self, scaling: Scaling) -> "Rows":
        """Return the rows with each cell mapped."""
        return self.unfilled().mapped(lambda block: block.scaled(scaling))

    def filled(self, values: Tensor | None = None) -> "Rows":
        """Return the rows with each missing value set to its column's entry of `values`, or to 0."""
        zeros = torch.zeros(self.n_columns, dtype=torch.float64, device=self.device)
        return self.scaled(Scaling.about(zeros, missing=values)) if self.allows_missing else self

    def at_most(self, height: int) -> "Rows":
        """Return the rows in blocks no taller than `height`."""
        return replace(self, max_height=min(self.max_height, height))

    def taken(self, places: np.ndarray) -> "Rows":
        """Return the rows at these sorted places. They are read once and kept here, if they are few."""
        if self.executor.distributed:
            raise RuntimeError("Dask's rows have no fixed places.")
        rows = replace(self, n_rows=len(places), places=places)
        if 32 * len(places) * self.n_columns > min(SMALL_BYTES, free_bytes(self.device)):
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
            start = part.first_row + part.rows.start
            # Skip the check of values: it could stop the run after the charge, because of one row.
            return Part(matrix, range(len(matrix)), start, part.device, counts=kept, _is_checked=True)

        return Rows(self.executor.map(compress), self.n_rows, n_columns, max_height=self.max_height)

    def _reader(self, min_rows: int = 1) -> Callable[[Part], Iterator[Block]]:
        """Return the function from a part to its mapped blocks. It goes to workers, so it holds no part."""
        maps = self.filled().maps
        max_rows = self.max_height
        places = self.places

        def mapped(block: Block) -> Block:
            for row_map in maps:
                image = row_map(block)
                # Only a map that drops rows sets their counts itself.
                block = replace(image, counts=block.counts) if image.counts is None else image
            return block

        def blocks(part: Part) -> Iterator[Block]:
            return map(mapped, (part if places is None else part.taken(places)).blocks(min_rows, max_rows))

        return blocks
