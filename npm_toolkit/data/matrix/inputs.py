"""Turn whatever matrix a caller has into checked `Rows`."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.devices import GPU_PIECES, Device, batch_bytes, may_stay, resolve_device, total_bytes
from npm_toolkit.data.executor import Executor, is_dask
from npm_toolkit.data.frames import as_frame, column_names, opened, without_ids
from npm_toolkit.data.groups import Groups, row_counts, shuffled_by_person
from npm_toolkit.data.limits import (
    BLOCK_BYTES,
    BLOCK_CELLS,
    CHUNK,
    ITERATE_BYTES,
    LEAST_USABLE,
    check_side,
    require_host_memory,
)
from npm_toolkit.data.matrix import parquet
from npm_toolkit.data.matrix.blocks import as_tensor
from npm_toolkit.data.matrix.passes import Part, Rows, Stored
from npm_toolkit.data.matrix.sparse_checks import checked_sparse
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.notices import UnmatchedLevelWarning

# The memory that even an empty row takes, for its offsets, its norm and a few vectors.
_SPARSE_ROW_BYTES = 64
_SPEND_ANYWAY = "To spend the budget all the same, pass allow_unusable=True (--allow-unusable)."


def as_rows(matrix: Any, device: Device = None) -> Rows:
    """Check a matrix, in one pass, and return its rows."""
    rows = open_rows(matrix, device)
    rows.survey()
    return rows


def open_rows(
    matrix: Any,
    device: Device = None,
    schema: Schema | None = None,
    once: bool = False,
    groups: Groups | None = None,
) -> Rows:
    """Return a matrix's rows without reading them. Their first pass checks the values.

    It may be NumPy, SciPy sparse, torch, a data frame, a memory map, a Dask array or frame, a pyarrow data
    set of Parquet files, or the path of a ``.npy`` file or of Parquet data. What lies on disk is streamed.
    Decoded Parquet is kept for later passes, unless the rows will be read just `once`.
    With `groups`, each block knows how many rows each of its rows' people have.
    """
    if isinstance(matrix, Rows):
        return matrix
    resolved = resolve_device(device, matrix)
    matrix = opened(matrix)
    schema = schema or Schema()
    names = column_names(matrix)
    if names is not None:
        schema = _data_columns(names, schema)
    elif schema.allows_missing and isinstance(matrix, np.ma.MaskedArray):
        matrix = _by_position(np.where(np.ma.getmaskarray(matrix), np.nan, matrix.data), schema)
    else:
        matrix = _by_position(matrix, schema)

    counts = None if groups is None or groups.people is None else row_counts(groups.people)
    parts_of = partial(_parts, device=resolved, allows_missing=schema.allows_missing, counts=counts)
    if is_dask(matrix):
        rows = _dask_rows(matrix, schema, resolved, groups.column if groups else None)
    elif hasattr(matrix, "get_fragments"):
        rows = _parquet_rows(matrix, schema, resolved, once, parts_of)
    else:
        matrix = as_matrix(schema.stored(matrix) if isinstance(matrix, pd.DataFrame) else matrix)
        rows = Rows(Executor(parts_of(matrix, 0), resolved), *matrix.shape)
    if counts is not None and len(counts) != rows.n_rows:
        raise ValueError(
            f"groups has {len(counts):,} ids for {rows.n_rows:,} rows. Pass one id for each row."
        )
    if schema.levels:
        width = len(schema.encoded_names)
        rows = rows.mapped(schema.expanded, width).at_most(max(BLOCK_CELLS // width, 1))
    return replace(rows, allows_missing=schema.may_be_missing)


def _data_columns(names: list[Any], schema: Schema) -> Schema:
    """Check the declared columns against a table's. If none are declared, take all but the ids."""
    if schema.numeric is None:
        numeric = without_ids(names)
        if numeric == tuple(names) and len(set(names)) < len(names):
            return schema  # Repeated names can be taken together, though not one by one.
        schema = replace(schema, numeric=numeric)
    schema.check(names)
    return schema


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


def as_matrix(matrix: Any) -> Stored:
    """Return a real two-dimensional array, tensor or canonical CSR matrix, copying only where needed."""
    if isinstance(matrix, Tensor):
        matrix = matrix.detach()
        _check_form(matrix.shape, "c" if matrix.is_complex() else "f")
        if matrix.layout == torch.strided:
            return matrix
        return _canonical(matrix)
    if sparse.issparse(matrix):
        _check_form(matrix.shape, matrix.dtype.kind)
        return _canonical(matrix)
    if np.ma.is_masked(matrix):
        raise ValueError('The matrix has masked cells. Fill them, or pass missing="pairwise" to PrivatePCA.')
    if isinstance(matrix := as_frame(matrix), pd.DataFrame):
        return as_matrix(_data_columns(list(matrix.columns), Schema()).stored(matrix))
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


def require_symmetric(rows: Rows, tolerance: float = 1e-10) -> None:
    """Refuse a matrix whose products with random vectors, from the left and the right, disagree."""
    if rows.n_rows != rows.n_columns:
        raise ValueError(f"A symmetric matrix is square, and this one is {rows.n_rows} × {rows.n_columns}.")
    probe = gaussian(np.random.default_rng(0), (rows.n_columns, 2), rows.device)
    image = rows.times(probe)
    if (image - rows.transposed_times(probe)).norm() > tolerance * image.norm():
        raise ValueError("The matrix is not symmetric. If it should be, pass (A + A.T) / 2.")


def refuse_unusable(rows: Rows, schema: Schema, n_people: int) -> None:
    """Stop before the charge if nearly everybody's value in a column is missing, or is none of its levels."""
    if not (schema.allows_missing or schema.levels):
        return
    least = _least_usable(n_people)
    n_numeric = rows.n_columns - sum(map(len, schema.levels.values()))
    is_level = (torch.arange(rows.n_columns, device=rows.device) >= n_numeric).double()
    zeros = torch.zeros_like(is_level)
    # A numeric cell becomes 1 if it is missing and 0 if not, and a level's 0 or 1 stays.
    marks = rows.scaled(Scaling(zeros, is_level, zeros, zeros + 1, missing=1 - is_level))
    counts = marks.sum(lambda block: block.transposed_times(1 / block.row_counts[:, None]))[:, 0]
    nearly_all = f"Over {1 - LEAST_USABLE:.0%} of column"
    for name, missing in zip(schema.numeric or range(n_numeric), counts[:n_numeric].tolist(), strict=False):
        if n_people - missing < least:
            raise ValueError(f"{nearly_all} {name!r} is missing. Leave the column out. {_SPEND_ANYWAY}")
    by_category = counts[n_numeric:].split([*map(len, schema.levels.values())]) if schema.levels else ()
    for (name, levels), matches in zip(schema.levels.items(), by_category, strict=True):
        # A single level is a flag, which may well be rare.
        if len(levels) > 1 and matches.sum() < least:
            shown = ", ".join(map(repr, levels[:6]))
            raise ValueError(f"{nearly_all} {name!r} is none of its levels ({shown}). {_SPEND_ANYWAY}")
        unheld = [level for level, count in zip(levels, matches.tolist(), strict=True) if not count]
        if unheld and not math.isclose(matches.sum(), n_people):
            message = (
                f"No cell of column {name!r} matches {', '.join(map(repr, unheld[:6]))}, and some match no "
                "level. Check the spelling and the rounding. This is read from raw data: do not publish it."
            )
            warnings.warn(message, UnmatchedLevelWarning, stacklevel=2)


def refuse_few_complete(complete: Rows, n_people: int) -> None:
    """Stop before the charge if nearly nobody is left in the `complete` rows."""
    if complete.sum(lambda block: block.row_counts.reciprocal().sum()) < _least_usable(n_people):
        raise ValueError(
            f'Over {1 - LEAST_USABLE:.0%} of the rows lack a value or a listed level, so missing="drop" '
            f'leaves almost none. Pass missing="pairwise" (--missing pairwise). {_SPEND_ANYWAY}'
        )


def _least_usable(n_people: int) -> float:
    """Return the fewest usable people. Among few there is no minimum, or one person would decide a stop."""
    return LEAST_USABLE * n_people if LEAST_USABLE * n_people > 1 else -math.inf


def _check_form(shape: tuple[int, ...], kind: str) -> None:
    if kind not in "biuf":
        found = "complex values" if kind == "c" else "text or dates"
        raise ValueError(f"The matrix holds {found}. Pass real numbers.")
    if len(shape) != 2:
        raise ValueError(f"The matrix must have two dimensions, one row per point, not shape {tuple(shape)}.")
    if shape[1] == 0:
        raise ValueError("The matrix has no columns.")
    check_side(shape[1], "columns")


def _canonical(matrix: Any) -> sparse.csr_array:
    """Sum repeated coordinates, without which a row's norm would be understated."""
    n_rows, n_columns = matrix.shape
    check_side(n_rows, "rows")
    need = n_rows * _SPARSE_ROW_BYTES + n_columns * ITERATE_BYTES
    what = f"A sparse matrix of {n_rows:,} × {n_columns:,}"
    require_host_memory(need, what, "Drop the rows and columns that are not in use.")
    matrix = checked_sparse(matrix)
    # A new wrapper, so that no stale flag on the caller's matrix is trusted.
    csr = sparse.csr_array(matrix)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    if csr.nnz == matrix.nnz:
        return csr
    # Small integers would overflow. Only this format's sort is stable: in the others, one unsorted row
    # changes the order in which every row's repeats are added.
    found = matrix.tocoo()
    cells = sparse.coo_array((found.data.astype(np.float64), found.coords), found.shape)
    cells.sum_duplicates()
    return cells.tocsr()


def _parts(
    matrix: Stored, first_row: int, device: torch.device, allows_missing: bool, counts: np.ndarray | None
) -> list[Part]:
    n_rows, n_columns = matrix.shape
    if isinstance(matrix, sparse.csr_array):
        # An entry takes 12 bytes. A row counts as four more, for its line in a product.
        size = np.cumsum(np.diff(matrix.indptr) + 4) * 12 // batch_bytes(device, BLOCK_BYTES)
        starts = [0, *(np.flatnonzero(np.diff(size)) + 1).tolist()]
    else:
        height = max(CHUNK // n_columns, 1)
        if device.type == "cuda":
            most = total_bytes(device) // (8 * GPU_PIECES**2 * n_columns)
            # Products of bytes want each block's height to be a multiple of 8.
            height = 64 * (max(height, min(n_rows // GPU_PIECES, most)) // 64 + 1)
        starts = list(range(0, max(n_rows, 1), height))
        # A matrix that fits is moved to the GPU once, in its own type. A larger one crosses on every pass.
        if matrix.itemsize <= 8 and may_stay(matrix.nbytes, device):
            if isinstance(matrix, np.ndarray):
                matrix = as_tensor(matrix, matrix.dtype.newbyteorder("="))
            matrix = matrix.to(device)
    stretches = pairwise([*starts, n_rows])
    own = None if counts is None else counts[first_row:]
    return [Part(matrix, range(*ends), first_row, device, allows_missing, own) for ends in stretches]


def _parquet_rows(
    data: Any, schema: Schema, device: torch.device, once: bool, parts_of: Callable[[Stored, int], list[Part]]
) -> Rows:
    _check_form((0, len(schema.columns)), "f")
    decoder = parquet.Decoder(data, schema)
    if len(decoder.pieces) == 1:
        return Rows(Executor(parts_of(decoder.read(*decoder.pieces), 0), device), *decoder.shape)
    file = None if once else parquet.KeptRows(decoder.shape, decoder.dtype)
    kept: dict[range, list[Part]] = {}

    def load(piece: range) -> list[Part]:
        if piece not in kept:
            matrix = decoder.read(piece)
            if file is None or (copy := file.keep(piece, matrix)) is None:
                return parts_of(matrix, piece.start)
            kept[piece] = parts_of(copy, piece.start)
        return kept[piece]

    loaders = [partial(load, piece) for piece in decoder.pieces]
    return Rows(Executor(loaders, device, loaded_in_turn=True), *decoder.shape)


def _dask_rows(data: Any, schema: Schema, device: torch.device, person: str | None) -> Rows:
    import dask

    if hasattr(data, "columns"):
        width = len(schema.columns)
        _check_form((0, width), "f")
        if person is None:
            pieces = data[schema.columns].to_delayed()
        else:
            pieces = dask.persist(*shuffled_by_person(data, person, schema).to_delayed())
        heights = dask.compute(*map(dask.delayed(len), pieces))
    else:
        _check_form(data.shape, data.dtype.kind if data.ndim > 1 else "f")
        if np.isnan(data.shape).any():
            data = data.copy().compute_chunk_sizes()
        data = data.rechunk({1: -1})  # A row must be whole before it is clipped.
        width = int(data.shape[1])
        pieces = data.to_delayed().ravel()
        heights = data.chunks[0]
    part_of = dask.delayed(partial(_chunk_part, schema, device, person is not None), pure=False)
    parts = list(map(part_of, pieces, accumulate(heights, initial=0)))
    return Rows(Executor(parts, device, distributed=True), int(sum(heights)), width)


def _chunk_part(schema: Schema, device: torch.device, has_ids: bool, chunk: Any, first_row: int) -> Part:
    counts = None
    if has_ids:
        # Each person's rows are counted in the very partition that is summed, however often it is computed.
        counts = row_counts(chunk.iloc[:, -1].factorize()[0])
        chunk = chunk.iloc[:, :-1].to_numpy()
    matrix = as_matrix(schema.stored(chunk) if isinstance(chunk, pd.DataFrame) else chunk)
    return Part(matrix, range(matrix.shape[0]), first_row, device, schema.allows_missing, counts)
