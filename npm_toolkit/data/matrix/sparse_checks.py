"""Check a sparse matrix's indices, which SciPy and torch follow out of bounds without looking."""

import copy
from typing import Any

import numpy as np
from scipy import sparse

from npm_toolkit.data.checks import is_tensor


def checked_sparse(matrix: Any) -> Any:
    """Return a two-dimensional SciPy matrix or sparse tensor as SciPy's, if its indices fit its shape."""
    try:
        if is_tensor(matrix):
            return _from_tensor(matrix.detach().cpu())
        _check(matrix)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"The sparse matrix is damaged ({error}). Build it again from its entries."
        ) from None
    return matrix


def _check(matrix: Any) -> None:
    if matrix.format == "coo":
        sparse.coo_array((matrix.data, matrix.coords), matrix.shape)  # Building one checks it.
    elif matrix.format == "dia":
        sparse.dia_array((matrix.data, matrix.offsets), matrix.shape)
    elif matrix.format == "lil":
        if list(map(len, matrix.rows)) != list(map(len, matrix.data)):
            raise ValueError("its indices and values differ in number")
        _check(matrix.tocsr())
    elif matrix.format != "dok":
        # SciPy skips its own checks if the last offset is not above 0, and changes what it checks.
        if np.any(matrix.indptr[:-1] > matrix.indptr[1:]):
            raise ValueError("its offsets do not rise")
        copy.copy(matrix).check_format()


def _from_tensor(tensor: Any) -> Any:
    if str(tensor.layout).endswith(("csc", "bsc")):
        return _from_tensor(tensor.t()).T
    values = tensor._values() if tensor.is_sparse else tensor.values()
    values = (values.cdouble() if values.is_complex() else values.double()).numpy(force=True)
    if tensor.is_sparse:
        return sparse.coo_array((values, tuple(tensor._indices().numpy())), tensor.shape)
    compressed = sparse.csr_array if values.ndim == 1 else sparse.bsr_array
    _check(matrix := compressed((values, tensor.col_indices(), tensor.crow_indices()), tensor.shape))
    return matrix
