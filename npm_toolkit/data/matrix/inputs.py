"""Turn whatever matrix a caller has into checked `Rows`, and give results back in kind."""

import os
import sys
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.matrix.blocks import widen
from npm_toolkit.data.matrix.parts import DensePart, Part, SparsePart
from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.runtime.devices import Device, batch_bytes, free_bytes, resolve_device
from npm_toolkit.runtime.executor import Executor, is_dask
from npm_toolkit.runtime.randomness import gaussian

# Parts are large enough to outweigh adding up their results, and many enough to keep every thread busy.
_DENSE_PART_BYTES = 2**25
_SPARSE_PART_BYTES = 2**22
_SYMMETRY_TOLERANCE = 1e-10


def as_rows(matrix: Any, device: Device = None) -> Rows:
    """Check a matrix, in one pass, and return its rows."""
    rows = open_rows(matrix, device)
    rows.survey()
    return rows


def open_rows(matrix: Any, device: Device = None) -> Rows:
    """Return a matrix's rows without reading them. Their first pass checks the values.

    It may be NumPy, SciPy sparse, torch, a data frame, a memory map, a Dask array, a pyarrow data set of
    Parquet files, or the path of a ``.npy`` file or of Parquet data. What lies on disk is streamed.
    """
    resolved = resolve_device(device, matrix)
    if isinstance(matrix, str | os.PathLike):
        matrix = _open(Path(matrix))
    if is_dask(matrix):
        return _dask_rows(matrix, resolved)
    if hasattr(matrix, "get_fragments"):
        return _parquet_rows(matrix, resolved)
    matrix = as_matrix(matrix)
    return Rows(Executor(_parts(matrix, 0, resolved), resolved), matrix.shape[0], matrix.shape[1])


def as_matrix(matrix: Any) -> np.ndarray | Tensor | sparse.csr_array:
    """Return a real two-dimensional array, tensor or canonical CSR matrix, copying only where needed."""
    if isinstance(matrix, Tensor):
        matrix = matrix.detach()
        _check_form(matrix.shape, "c" if matrix.is_complex() else "f")
        if matrix.layout == torch.strided:
            return matrix
        cells = matrix.cpu().double().to_sparse_coo().coalesce()
        matrix = sparse.coo_array((cells.values().numpy(), tuple(cells.indices().numpy())), shape=cells.shape)
    if sparse.issparse(matrix):
        _check_form(matrix.shape, matrix.dtype.kind)
        return _canonical(matrix)
    if np.ma.is_masked(matrix):
        raise ValueError("The matrix has masked cells. Fill them, or drop their rows.")
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(matrix, pandas.DataFrame):
        _check_columns(
            {name: pandas.api.types.is_numeric_dtype(kind) for name, kind in matrix.dtypes.items()}
        )
    array = np.asarray(matrix)
    if array.dtype == object:
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The matrix holds a cell that is missing or not a real number: {error}"
            ) from None
    _check_form(array.shape, array.dtype.kind)
    return array


def require_symmetric(rows: Rows, tolerance: float = _SYMMETRY_TOLERANCE) -> None:
    """Refuse a matrix whose products with random vectors, from the left and the right, disagree."""
    if rows.n_rows != rows.n_columns:
        raise ValueError(f"A symmetric matrix is square, and this one is {rows.n_rows} × {rows.n_columns}.")
    probe = gaussian(np.random.default_rng(0), (rows.n_columns, 2), rows.device)
    image = rows.times(probe)
    if (image - rows.transposed_times(probe)).norm() > tolerance * image.norm():
        raise ValueError("The matrix is not symmetric. If it should be, pass (A + A.T) / 2.")


def _check_form(shape: tuple[int, ...], kind: str) -> None:
    if kind not in "biuf":
        found = "complex values" if kind == "c" else "text or dates"
        raise ValueError(f"The matrix holds {found}. Pass real numbers.")
    if len(shape) != 2:
        raise ValueError(f"The matrix must have two dimensions, one row per point, not shape {tuple(shape)}.")
    if shape[1] == 0:
        raise ValueError("The matrix has no columns.")


def _check_columns(is_number: dict[Any, bool]) -> None:
    if others := [name for name, numeric in is_number.items() if not numeric]:
        raise ValueError(f"Column {others[0]!r} does not hold numbers. Drop it or encode it.")


def _canonical(matrix: Any) -> sparse.csr_array:
    """Sum repeated coordinates, without which a row's norm would be understated."""
    # A new wrapper, so that no stale flag on the caller's matrix is trusted. Small integers would overflow.
    csr = sparse.csr_array(matrix if matrix.format == "csr" else matrix.astype(np.float64))
    if not csr.has_canonical_format:
        csr = csr.astype(np.float64, copy=True)
        csr.sum_duplicates()
    return csr


def _parts(
    matrix: np.ndarray | Tensor | sparse.csr_array, first_row: int, device: torch.device
) -> list[Part]:
    n_rows, n_columns = matrix.shape
    if isinstance(matrix, sparse.csr_array):
        # A row counts as a few cells, for its line in a product.
        size = np.cumsum(np.diff(matrix.indptr) + 4) * 12 // batch_bytes(device, _SPARSE_PART_BYTES)
        edges = [0, *(np.flatnonzero(np.diff(size)) + 1).tolist(), n_rows]
        return [SparsePart(matrix, slice(a, b), first_row + a, device) for a, b in pairwise(edges)]
    if isinstance(matrix, Tensor) and matrix.is_cpu and matrix.dtype == torch.float32:
        matrix = matrix.resolve_neg().numpy()  # The dense kernel reads NumPy.
    height = max(batch_bytes(device, _DENSE_PART_BYTES) // (8 * n_columns), 1)
    # A matrix that fits is moved to the GPU once; a larger one crosses block by block on every pass.
    resident = device.type == "cuda" and 8 * n_rows * n_columns < free_bytes(device) // 2
    parts: list[Part] = []
    for start in range(0, max(n_rows, 1), height):
        array = matrix[start : start + height]
        parts.append(DensePart(widen(array, device) if resident else array, first_row + start, device))
    return parts


def _open(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    if path.is_dir() or path.suffix.lower() == ".parquet":
        from pyarrow import dataset

        return dataset.dataset(path, format="parquet")
    raise ValueError(f"{path} is not a .npy file or Parquet data. Load it, and pass the matrix.")


def _parquet_rows(data: Any, device: torch.device) -> Rows:
    from pyarrow import types

    from npm_toolkit.data.matrix import parquet

    index = (data.schema.pandas_metadata or {}).get("index_columns", [])
    kinds = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal
    columns = {f.name: any(kind(f.type) for kind in kinds) for f in data.schema if f.name not in index}
    _check_columns(columns)
    _check_form((0, len(columns)), "f")

    def load(stretch: parquet.Stretch) -> list[Part]:
        return _parts(stretch.decode(), stretch.first_row, device)

    stretches = parquet.stretches(data, list(columns))
    shape = sum(stretch.n_rows for stretch in stretches), len(columns)
    if len(stretches) == 1:
        return Rows(Executor(load(stretches[0]), device), *shape)
    loaders = [partial(load, stretch) for stretch in stretches]
    return Rows(Executor(loaders, device, loaded_in_turn=True), *shape)


def _dask_rows(data: Any, device: torch.device) -> Rows:
    import dask

    if hasattr(data, "to_dask_array"):
        data = data.to_dask_array(lengths=True)
    _check_form(data.shape, data.dtype.kind)
    if np.isnan(data.shape).any():
        data = data.copy().compute_chunk_sizes()
    data = data.rechunk({1: -1})
    first_rows = accumulate(data.chunks[0], initial=0)
    chunks = data.to_delayed().ravel()
    parts = [
        dask.delayed(_chunk_part)(chunk, first, device)
        for chunk, first in zip(chunks, first_rows, strict=False)
    ]
    return Rows(Executor(parts, device, distributed=True), int(data.shape[0]), int(data.shape[1]))


def _chunk_part(chunk: Any, first_row: int, device: torch.device) -> Part:
    matrix = as_matrix(chunk)
    if isinstance(matrix, sparse.csr_array):
        return SparsePart(matrix, slice(0, matrix.shape[0]), first_row, device)
    return DensePart(matrix, first_row, device)
