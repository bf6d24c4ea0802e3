"""The compiled product of sparse rows with a large dense matrix. Importing this module compiles it."""

from itertools import product

import numpy as np
from numba import types
from numpy import ndarray
from scipy import sparse

from npm_toolkit.data.compiling import kernel

_BATCH = 256


def sparse_product(matrix: sparse.csr_array, dense: ndarray, transposed: bool) -> ndarray:
    """Return `matrix`, or its transpose, times a `dense` matrix that is too large for the cache.

    SciPy waits for each scattered row of it. Reading a batch of those rows first lets the waits overlap.
    """
    if len(dense) != matrix.shape[not transposed]:  # Compiled code checks no index.
        raise ValueError(
            f"Cannot multiply shapes {(matrix.T if transposed else matrix).shape} and {dense.shape}."
        )
    dense = np.ascontiguousarray(dense)
    result = np.zeros((matrix.shape[transposed], dense.shape[1]))
    by_row, by_column = (dense, result) if transposed else (result, dense)
    stored = map(np.ascontiguousarray, (matrix.indptr, matrix.indices, matrix.data))
    _accumulate(*stored, by_row, by_column, transposed)
    return result


@kernel("the sparse product")
def _accumulate(
    offsets: ndarray, columns: ndarray, values: ndarray, by_row: ndarray, by_column: ndarray, transposed: bool
) -> float:
    width = by_row.shape[1]
    read_ahead = 0.0  # It is returned only so that the compiler keeps the reads.
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            # Unsigned indices spare numba its check for negative ones.
            if entry % _BATCH == 0:
                for coming in columns[entry : entry + _BATCH]:
                    at = np.uint64(coming)
                    read_ahead += by_column[at, 0] + by_column[at, width // 2] + by_column[at, width - 1]
            column = np.uint64(columns[np.uint64(entry)])
            value = values[np.uint64(entry)]
            if transposed:
                for j in range(width):
                    by_column[column, j] += value * by_row[row, j]
            else:
                for j in range(width):
                    by_row[row, j] += value * by_column[column, j]
    return read_ahead


_MATRIX = types.float64[:, ::1]
for _index, _value in product([types.int32, types.int64], [types.float32, types.float64]):
    _stored = (types.Array(kind, 1, "C", readonly=True) for kind in (_index, _index, _value))
    _accumulate.compile((*_stored, _MATRIX, _MATRIX, types.boolean))
# A writable array then takes the same code.
_accumulate.disable_compile()
