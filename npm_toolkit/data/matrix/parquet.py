"""Decode Parquet data a stretch of rows at a time, in memory that does not grow with the columns.

A reader of all columns at once holds a page and a dictionary for each, which for thousands of columns is
gigabytes. So a few whole columns of a row group are decoded at a time, into one column-major array.
Rows are copied out of it in row-major order, which the passes read fastest, and can be kept for later passes.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from npm_toolkit.data.executor import map_on_threads
from npm_toolkit.data.limits import SMALL_BYTES, host_memory
from npm_toolkit.data.matrix.parquet_files import files_of, read_file
from npm_toolkit.data.schema import Schema

# Arrow holds a few copies of what it decodes in one call.
_DECODED_CELLS = 2**23
# Rows are copied out in tiles that fit the cache, even if the columns lie a power of two apart.
_TILE_ROWS = 2048
_TILE_COLUMNS = 32


@dataclass
class Stretch:
    """Row groups that follow each other, each with its stored types and the row that it starts at.

    Together they take at most `SMALL_BYTES`. A single larger one is decoded into a temporary file.
    """

    schema: Schema
    dtype: np.dtype
    first_row: int
    groups: list[tuple[Any, pa.Schema, int]]
    n_rows: int = 0

    def decode(self, by_column: np.ndarray) -> None:
        names = self.schema.columns
        for group, stored, start in self.groups:
            width = max(_DECODED_CELLS // _height(group), 1)
            for first in range(0, len(names), width):
                columns = slice(first, first + width)
                _decode(group, stored, self.schema, names[columns], by_column[columns, start:])


class Decoder:
    """Reads the `pieces` of a data set: runs of rows that fit in memory, each within one stretch.

    It allocates its buffer once, so that no later pass can run out of memory or disk.
    """

    def __init__(self, data: Any, schema: Schema) -> None:
        found = stretches(data, schema)
        self.dtype = found[0].dtype
        self.shape = sum(stretch.n_rows for stretch in found), len(schema.columns)
        height = max(SMALL_BYTES // (self.shape[1] * self.dtype.itemsize), 1)
        self.pieces = {
            range(stretch.first_row, stretch.first_row + stretch.n_rows)[start : start + height]: stretch
            for stretch in found
            for start in range(0, max(stretch.n_rows, 1), height)
        }
        self._by_column = _allocate((self.shape[1], max(stretch.n_rows for stretch in found)), self.dtype)
        self._held: Stretch | None = None

    def read(self, piece: range) -> np.ndarray:
        """Return these rows in a new array."""
        stretch = self.pieces[piece]
        if stretch is not self._held:
            self._held = None  # Decoding may stop halfway.
            stretch.decode(self._by_column)
            self._held = stretch
        return _row_major(self._by_column.T[piece.start - stretch.first_row :][: len(piece)])


class KeptRows:
    """The first rows of a matrix, in a temporary file that has no name and ends with the process.

    It takes at most half of the free disk, and of the free memory, as a temporary folder may lie there.
    """

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self._mapped = np.empty((0, shape[1]), dtype)
        self._n_kept = 0
        self._least_memory = host_memory()[0] // 2
        with suppress(OSError):
            fitting = shutil.disk_usage(tempfile.gettempdir()).free // (2 * shape[1] * dtype.itemsize)
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            if height := min(shape[0], fitting):
                self._mapped = np.asarray(np.memmap(self._file, dtype, "w+", shape=(height, shape[1])))
                self._file.seek(0)

    def keep(self, rows: range, matrix: np.ndarray) -> np.ndarray | None:
        """Return the file's copy of these `rows`, if they come next and there is room."""
        if rows.start != self._n_kept or rows.stop > len(self._mapped):
            return None
        if host_memory()[0] < self._least_memory:
            return None
        written = 0
        with suppress(OSError):  # Unlike a write through the map, this one survives a full disk.
            written = self._file.write(matrix.data)
        if written != matrix.nbytes:
            self._mapped = self._mapped[: self._n_kept]
            return None
        self._n_kept = rows.stop
        return self._mapped[rows.start : rows.stop]


def stretches(data: Any, schema: Schema) -> list[Stretch]:
    """Divide the rows of a pyarrow data set, in order, into at least one stretch."""
    columns = schema.columns
    files = list(files_of(data, columns))
    single = all(kind == pa.float32() for _, stored in files for kind in stored.types)
    dtype = np.dtype(np.float32 if single else np.float64)
    most_rows = SMALL_BYTES // (len(columns) * dtype.itemsize)
    found = [last := Stretch(schema, dtype, 0, [])]
    groups = (
        (group, stored) for file, stored in files for group in file.split_by_row_group() if _height(group)
    )
    for group, stored in groups:
        if last.groups and last.n_rows + _height(group) > most_rows:
            found.append(last := Stretch(schema, dtype, last.first_row + last.n_rows, []))
        last.groups.append((group, stored, last.n_rows))
        last.n_rows += _height(group)
    return found


def _height(group: Any) -> int:
    return group.row_groups[0].num_rows


def _allocate(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    n_bytes = shape[0] * shape[1] * dtype.itemsize
    if n_bytes <= SMALL_BYTES:
        return np.empty(shape, dtype)
    folder = tempfile.gettempdir()
    # Writing to a mapped file on a full disk would kill the process.
    if n_bytes > shutil.disk_usage(folder).free:
        raise OSError(
            f"A Parquet row group of {n_bytes / 1e9:.1f} GB is decoded into {folder}, which lacks the room. "
            "Set TMPDIR to another folder, or write the data in smaller row groups."
        )
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # Or the rows that are kept could take this room first.
            os.posix_fallocate(file.fileno(), 0, n_bytes)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _decode(group: Any, stored: pa.Schema, schema: Schema, columns: list[Any], targets: np.ndarray) -> None:
    table = read_file(group, stored, columns)
    kind = pa.from_numpy_dtype(targets.dtype)
    for name, column, target in zip(columns, table.columns, targets, strict=True):
        ready = column.type == kind and name not in schema.levels
        target[: len(table)] = column.to_numpy() if ready else schema.converted(name, column)


def _row_major(source: np.ndarray) -> np.ndarray:
    matrix = np.empty(source.shape, source.dtype)

    def copy(top: int) -> None:
        for left in range(0, source.shape[1], _TILE_COLUMNS):
            tile = np.s_[top : top + _TILE_ROWS, left : left + _TILE_COLUMNS]
            matrix[tile] = source[tile]

    list(map_on_threads(copy, range(0, len(source), _TILE_ROWS), torch.device("cpu")))
    return matrix
