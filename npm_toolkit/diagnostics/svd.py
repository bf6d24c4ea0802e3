"""How near a set of components comes to the exact SVD. These figures are not private."""

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh

from npm_toolkit.data.limits import GRAM_COLUMNS
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.linalg import subspaces
from npm_toolkit.types import Matrix


def captured_variance(X: Matrix, components: Matrix) -> float:
    """Return ‖X·componentsᵀ‖² over the most that as many orthonormal rows could capture.

    Parameters
    ----------
    X : matrix of shape (n, d)
        It is not centred.
    components : matrix of shape (k, d)
        Rows that span a subspace. They are orthonormalized first.

    Returns
    -------
    float
        From 0 to 1, which the exact SVD reaches.

    Examples
    --------
    >>> captured_variance([[2.0, 0.0], [0.0, 1.0]], [[0.0, 1.0]])
    0.25
    """
    rows = as_rows(X, "cpu")
    basis = _basis(components)
    if len(basis) != rows.n_columns:
        raise ValueError(f"The components have {len(basis)} columns, and X has {rows.n_columns}.")
    best = _top_eigenvalue_sum(rows, basis.shape[1])
    return float(rows.sum(lambda block: block.times(basis).square().sum())) / best if best else 1.0


def principal_angles(reference: Matrix, components: Matrix) -> subspaces.Angles:
    """Return the largest principal angle between two subspaces.

    Parameters
    ----------
    reference, components : matrix with d columns
        Rows that span each subspace.

    Returns
    -------
    Angles
        Its ``cos``, ``sin`` and ``tan``.
    """
    first = _basis(reference)
    second = _basis(components)
    if len(first) != len(second):
        raise ValueError(f"The two sets of rows have {len(first)} and {len(second)} columns.")
    return subspaces.principal_angles(first, second)


def coherence(components: Matrix) -> float:
    """Return how much a subspace leans on a single coordinate.

    Parameters
    ----------
    components : matrix of shape (k, d)
        Rows that span a subspace. They are orthonormalized first.

    Returns
    -------
    float
        d/k times the largest squared length of a coordinate axis projected onto it: from 1 to d/k.
    """
    return subspaces.coherence(_basis(components))


def _basis(components: Matrix) -> torch.Tensor:
    return subspaces.orthonormalize(as_rows(components, "cpu").stack(lambda block: block.dense()).T)


def _top_eigenvalue_sum(rows: Rows, k: int) -> float:
    d = rows.n_columns
    if d <= max(GRAM_COLUMNS, 2 * k):
        gram = rows.at_most(4 * d).sum(lambda block: block.transposed_times(block.dense()), min_rows=d)
        return float(torch.linalg.eigvalsh(gram)[-k:].sum())

    def multiply(vector: np.ndarray) -> np.ndarray:
        column = torch.tensor(vector).reshape(d, 1)
        return rows.sum(lambda block: block.transposed_times(block.times(column))).numpy()

    return float(
        eigsh(LinearOperator((d, d), multiply, dtype=np.float64), k, return_eigenvectors=False).sum()
    )
