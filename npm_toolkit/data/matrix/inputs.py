"""Turn whatever matrix a caller has into checked `Rows`, and give results back in kind."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.matrix.dense_blocks import widen
from npm_toolkit.data.matrix.parts import DensePart, Part, SparsePart
from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.data.matrix.sparse_checks import check_sparse
from npm_toolkit.data.schema import TEXT_ADVICE, Schema
from npm_toolkit.runtime.devices import Device, batch_bytes, free_bytes, resolve_device
from npm_toolkit.runtime.executor import Executor, is_dask
from npm_toolkit.runtime.limits import check_side, require_host_memory
from npm_toolkit.runtime.randomness import gaussian

# Parts are large enough to outweigh adding up their results, and many enough to keep every thread busy.
_DENSE_PART_BYTES = 2**25
_SPARSE_PART_BYTES = 2**22
# The size of a block once its categories are 0/1 columns.
_EXPANDED_CELLS = 2**20
# Even an empty row or column of a sparse matrix has its offsets, its norm and its place in a few vectors.
_SPARSE_ROW_BYTES, _SPARSE_COLUMN_BYTES = 64, 192
_SYMMETRY_TOLERANCE = 1e-10


def as_rows(matrix: Any, device: Device = None, schema: Schema | None = None) -> Rows:
    """Check a matrix, in one pass, and return its rows."""
    rows = open_rows(matrix, device, schema)
    rows.survey()
    return rows


def open_rows(matrix: Any, device: Device = None, schema: Schema | None = None) -> Rows:
    """Return a matrix's rows without reading them. Their first pass checks the values.

    It may be NumPy, SciPy sparse, torch, a data frame, a memory map, a Dask array or frame, a pyarrow data
    set of Parquet files, or the path of a ``.npy`` file or of Parquet data. What lies on disk is streamed.
    """
    resolved, matrix, schema = resolve_device(device, matrix), open_path(matrix), schema or Schema()
    names = column_names(matrix)
    if names is None:
        matrix = _by_position(matrix, schema)
    elif schema.numeric is not None:
        schema.check(names)
    elif not isinstance(matrix, pd.DataFrame):
        schema = replace(schema, numeric=tuple(names))

    if is_dask(matrix):
        rows = (_dask_rows if names is None else _dask_frame_rows)(matrix, schema, resolved)
    elif hasattr(matrix, "get_fragments"):
        rows = _parquet_rows(matrix, schema, resolved)
    else:
        declared = isinstance(matrix, pd.DataFrame) and schema.numeric is not None
        matrix = as_matrix(schema.stored(matrix) if declared else matrix)
        rows = Rows(Executor(_parts(matrix, 0, resolved, schema.holes), resolved), *matrix.shape)
    if schema.levels:
        width = len(schema.encoded_names)
        rows = rows.mapped(schema.expanded, width).at_most(max(_EXPANDED_CELLS // width, 1))
    return replace(rows, holes=schema.holes)


def open_path(matrix: Any) -> Any:
    """Open the path of a ``.npy`` file or of Parquet data. Anything else is returned as it is."""
    if not isinstance(matrix, str | os.PathLike):
        return matrix
    path = Path(matrix)
    if path.suffix.lower() == ".npy":
        try:
            with np.errstate(over="ignore"):
                return np.lib.format.open_memmap(path, mode="r")
        except (ValueError, OverflowError, TypeError) as error:
            raise ValueError(f"{path} is damaged or is not an array of numbers ({error}).") from None
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        from npm_toolkit.data.matrix.parquet_files import open_parquet

        return open_parquet(path)
    raise ValueError(f"{path} is not a .npy file or Parquet data. Load it, and pass the matrix.")


def column_names(matrix: Any) -> list[Any] | None:
    """Return the columns of a frame or of Parquet data, less a saved index. Other matrices have none."""
    matrix = open_path(matrix)
    if hasattr(matrix, "get_fragments"):
        index = (matrix.schema.pandas_metadata or {}).get("index_columns", [])
        return [name for name in matrix.schema.names if name not in index]
    is_frame = isinstance(matrix, pd.DataFrame) or (is_dask(matrix) and hasattr(matrix, "columns"))
    return list(matrix.columns) if is_frame else None


def _by_position(matrix: Any, schema: Schema) -> Any:
    """Pick the schema's columns from a matrix without names, if it gives positions."""
    columns = schema.columns
    if not columns or not all(isinstance(column, Integral) for column in columns):
        if schema.levels:
            raise ValueError("The columns were declared by name, so pass a data frame or Parquet data.")
        return matrix
    if not is_dask(matrix):
        # NumPy would choose one type for a whole list, and so let one row change the text of others.
        mixed = schema.levels and not sparse.issparse(matrix)
        matrix = (
            np.asarray(matrix, None if hasattr(matrix, "dtype") else object) if mixed else as_matrix(matrix)
        )
    schema.check(range(matrix.shape[1]))
    if not schema.levels:
        return matrix if columns == [*range(matrix.shape[1])] else matrix[:, columns]
    if not isinstance(matrix, np.ndarray):
        raise ValueError("categories takes a data frame, Parquet data or a NumPy array.")
    return pd.DataFrame(matrix)


def as_matrix(matrix: Any) -> np.ndarray | Tensor | sparse.csr_array:
    """Return a real two-dimensional array, tensor or canonical CSR matrix, copying only where needed."""
    if isinstance(matrix, Tensor):
        matrix = matrix.detach()
        _check_form(matrix.shape, "c" if matrix.is_complex() else "f")
        if matrix.layout == torch.strided:
            return matrix
        _check_sparse_size(*matrix.shape)
        check_sparse(matrix)
        cells = matrix.cpu().double().to_sparse_coo().coalesce()
        matrix = sparse.coo_array((cells.values().numpy(), tuple(cells.indices().numpy())), shape=cells.shape)
    if sparse.issparse(matrix):
        _check_form(matrix.shape, matrix.dtype.kind)
        _check_sparse_size(*matrix.shape)
        check_sparse(matrix)
        return _canonical(matrix)
    if np.ma.is_masked(matrix):
        raise ValueError("The matrix has masked cells. Fill them, or drop their rows.")
    if isinstance(matrix, pd.DataFrame):
        _check_columns({name: pd.api.types.is_numeric_dtype(kind) for name, kind in matrix.dtypes.items()})
        if not all(isinstance(kind, np.dtype) for kind in matrix.dtypes):
            matrix = matrix.to_numpy(dtype=np.float64, na_value=np.nan)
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
    check_side(shape[1], "columns")


def _check_sparse_size(n_rows: int, n_columns: int) -> None:
    check_side(n_rows, "rows")
    need = n_rows * _SPARSE_ROW_BYTES + n_columns * _SPARSE_COLUMN_BYTES
    what = f"A sparse matrix of {n_rows:,} × {n_columns:,}"
    require_host_memory(need, what, "Drop the rows and columns that are not in use.")


def _check_columns(is_number: dict[Any, bool]) -> None:
    if others := [name for name, numeric in is_number.items() if not numeric]:
        raise ValueError(f"Column {others[0]!r} does not hold numbers. {TEXT_ADVICE}")


def _canonical(matrix: Any) -> sparse.csr_array:
    """Sum repeated coordinates, without which a row's norm would be understated."""
    # A new wrapper, so that no stale flag on the caller's matrix is trusted. Small integers would overflow.
    csr = sparse.csr_array(matrix if matrix.format == "csr" else matrix.astype(np.float64))
    if not csr.has_canonical_format:
        csr = csr.astype(np.float64, copy=True)
        csr.sum_duplicates()
    return csr


def _parts(
    matrix: np.ndarray | Tensor | sparse.csr_array, first_row: int, device: torch.device, holes: bool
) -> list[Part]:
    n_rows, n_columns = matrix.shape
    if isinstance(matrix, sparse.csr_array):
        # A row counts as a few cells, for its line in a product.
        size = np.cumsum(np.diff(matrix.indptr) + 4) * 12 // batch_bytes(device, _SPARSE_PART_BYTES)
        edges = [0, *(np.flatnonzero(np.diff(size)) + 1).tolist(), n_rows]
        return [SparsePart(matrix, slice(a, b), first_row + a, device, holes) for a, b in pairwise(edges)]
    if isinstance(matrix, Tensor) and matrix.is_cpu and matrix.dtype == torch.float32:
        matrix = matrix.resolve_neg().numpy()  # The dense kernel reads NumPy.
    height = max(batch_bytes(device, _DENSE_PART_BYTES) // (8 * n_columns), 1)
    # A matrix that fits is moved to the GPU once; a larger one crosses block by block on every pass.
    resident = device.type == "cuda" and 8 * n_rows * n_columns < free_bytes(device) // 2
    parts: list[Part] = []
    for start in range(0, max(n_rows, 1), height):
        array = matrix[start : start + height]
        parts.append(DensePart(widen(array, device) if resident else array, first_row + start, device, holes))
    return parts


def _parquet_rows(data: Any, schema: Schema, device: torch.device) -> Rows:
    from npm_toolkit.data.matrix import parquet
    from npm_toolkit.data.matrix.parquet_files import holds_numbers

    fields = map(data.schema.field, schema.numeric or ())
    _check_columns({field.name: holds_numbers(field.type) for field in fields})
    _check_form((0, len(schema.columns)), "f")

    def load(stretch: parquet.Stretch) -> list[Part]:
        return _parts(stretch.decode(), stretch.first_row, device, schema.holes)

    stretches = parquet.stretches(data, schema)
    shape = sum(stretch.n_rows for stretch in stretches), len(schema.columns)
    if len(stretches) == 1:
        return Rows(Executor(load(stretches[0]), device), *shape)
    loaders = [partial(load, stretch) for stretch in stretches]
    return Rows(Executor(loaders, device, loaded_in_turn=True), *shape)


def _dask_rows(data: Any, schema: Schema, device: torch.device) -> Rows:
    _check_form(data.shape, data.dtype.kind if data.ndim > 1 else "f")
    if np.isnan(data.shape).any():
        data = data.copy().compute_chunk_sizes()
    data = data.rechunk({1: -1})
    return _distributed(data.to_delayed().ravel(), data.chunks[0], int(data.shape[1]), schema, device)


def _dask_frame_rows(frame: Any, schema: Schema, device: torch.device) -> Rows:
    import dask

    _check_form((0, len(schema.columns)), "f")
    pieces = frame[schema.columns].to_delayed()
    heights = dask.compute(*map(dask.delayed(len), pieces))
    return _distributed(pieces, heights, len(schema.columns), schema, device)


def _distributed(
    pieces: Any, heights: Sequence[int], width: int, schema: Schema, device: torch.device
) -> Rows:
    import dask

    part_of = dask.delayed(partial(_chunk_part, schema, device), pure=False)
    parts = [
        part_of(piece, first) for piece, first in zip(pieces, accumulate(heights, initial=0), strict=False)
    ]
    return Rows(Executor(parts, device, distributed=True), int(sum(heights)), width)


def _chunk_part(schema: Schema, device: torch.device, chunk: Any, first_row: int) -> Part:
    matrix = as_matrix(schema.stored(chunk) if isinstance(chunk, pd.DataFrame) else chunk)
    if isinstance(matrix, sparse.csr_array):
        return SparsePart(matrix, slice(0, matrix.shape[0]), first_row, device, schema.holes)
    return DensePart(matrix, first_row, device, schema.holes)
