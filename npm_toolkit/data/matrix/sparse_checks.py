"""Check a sparse matrix's indices, which SciPy and torch follow out of bounds without looking."""

from typing import Any

import numpy as np


def check_sparse(matrix: Any) -> None:
    """Refuse a two-dimensional SciPy matrix or torch tensor whose indices do not fit its shape."""
    if hasattr(matrix, "layout"):
        _check_tensor(matrix)
    elif matrix.format == "coo":
        _check_coordinates(matrix.coords, len(matrix.data), matrix.shape)
    elif matrix.format in ("csr", "csc", "bsr"):
        shape = matrix.shape[::-1] if matrix.format == "csc" else matrix.shape
        _check_compressed(matrix.indptr, matrix.indices, matrix.data.shape, shape)
    elif matrix.format == "lil":
        _require(list(map(len, matrix.rows)) == list(map(len, matrix.data)), "indices and values differ")
        _check_range(np.array([column for row in matrix.rows for column in row], int), matrix.shape[1])
    elif matrix.format == "dia":
        _require(len(matrix.offsets) == len(matrix.data), "offsets and diagonals differ in number")


def _check_tensor(tensor: Any) -> None:
    if tensor.is_sparse:
        _check_coordinates(tensor._indices().cpu().numpy(), len(tensor._values()), tensor.shape)
        return
    by_row = str(tensor.layout).endswith("r")
    offsets = tensor.crow_indices() if by_row else tensor.ccol_indices()
    indices = tensor.col_indices() if by_row else tensor.row_indices()
    (n_values, *block), step = tensor.values().shape, 1 if by_row else -1
    stored = (n_values, *block[::step])
    _check_compressed(offsets.cpu().numpy(), indices.cpu().numpy(), stored, tuple(tensor.shape)[::step])


def _check_coordinates(coordinates: Any, n_values: int, shape: tuple[int, ...]) -> None:
    for indices, length in zip(coordinates, shape, strict=False):
        _require(indices.shape == (n_values,), "indices and values differ in number")
        _check_range(indices, length)


def _check_compressed(
    offsets: np.ndarray, indices: np.ndarray, stored: tuple[int, ...], shape: tuple[int, ...]
) -> None:
    height, width = stored[1:] or (1, 1)
    _require(offsets.shape == (shape[0] // height + 1,), "offsets do not match its shape")
    _require(indices.shape == stored[:1], "indices and values differ in number")
    in_order = offsets[0] == 0 and offsets[-1] <= len(indices) and (offsets[:-1] <= offsets[1:]).all()
    _require(in_order, "offsets do not rise from 0 to the number of entries")
    _check_range(indices[: offsets[-1]], shape[1] // width)


def _check_range(indices: np.ndarray, length: int) -> None:
    fits = not len(indices) or (indices.min() >= 0 and indices.max() < length)
    _require(fits, f"indices are not all from 0 to {length - 1:,}")


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(f"The sparse matrix is damaged: its {fault}. Build it again from its entries.")
