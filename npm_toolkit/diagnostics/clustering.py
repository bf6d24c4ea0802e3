"""How good a clustering, a set of codes or a projection is. Nothing here is private."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from npm_toolkit.cluster.points import as_points, to_dense, unit_points
from npm_toolkit.cluster.projections import RandomProjection, Subspace, project
from npm_toolkit.data.limits import GRAM_COLUMNS
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.types import Matrix


def accuracy(true_labels: ArrayLike, labels: ArrayLike) -> float:
    """Return the fraction of points labelled right under the best one-to-one matching of clusters.

    Parameters
    ----------
    true_labels, labels : array of shape (N,)
        Labels of any kind. The two need not use the same ones.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> accuracy(["a", "a", "b", "b"], [1, 1, 1, 0])
    0.75
    """
    truth = numbered_labels("true_labels", true_labels)
    found = numbered_labels("labels", labels, len(truth))
    counts = sp.coo_array((np.ones(len(truth)), (truth, found))).toarray()
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(truth))


def relative_violation(codes: Matrix, true_labels: ArrayLike) -> float:
    """Return Σ|C| across clusters over Σ|C| within them.

    Parameters
    ----------
    codes : matrix of shape (N, N)
        Sparse codes or affinities, with a row for each point.
    true_labels : array of shape (N,)
        Each point's true cluster.

    Returns
    -------
    float
        0 if no code leaves its cluster, and infinity if none has weight within it.

    References
    ----------
    Y.-X. Wang and H. Xu, "Noisy sparse subspace clustering", Journal of Machine Learning Research, 2016.

    Examples
    --------
    >>> relative_violation([[0, 1, 0], [-1, 0, 0], [0, 0.5, 0]], [0, 0, 1])
    0.25
    """
    cells, within = _cells(codes, true_labels)
    inside = cells.data[within].sum()
    return float(cells.data[~within].sum() / inside) if inside else np.inf


def detects_subspaces(codes: Matrix, true_labels: ArrayLike) -> bool:
    """Check the subspace detection property: every point has a code, and it uses only its own cluster.

    Parameters
    ----------
    codes : matrix of shape (N, N)
        Sparse codes or affinities, with a row for each point.
    true_labels : array of shape (N,)
        Each point's true cluster.

    Returns
    -------
    bool

    References
    ----------
    Y.-X. Wang and H. Xu, "Noisy sparse subspace clustering", Journal of Machine Learning Research, 2016.

    Examples
    --------
    >>> detects_subspaces([[0, 1], [1, 0]], [0, 0]), detects_subspaces([[0, 1], [0, 0]], [0, 0])
    (True, False)
    """
    cells, within = _cells(codes, true_labels)
    return bool(within.all()) and len(np.unique(cells.row)) == cells.shape[0]


def spikiness(X: Matrix) -> float:
    """Return the largest d·‖x‖∞²/‖x‖₂² of a point: 1 if all are flat, d if one lies on an axis.

    Parameters
    ----------
    X : matrix of shape (N, d)
        One point per row. Zero rows are left out.

    Returns
    -------
    float

    References
    ----------
    Y. Wang, Y.-X. Wang and A. Singh, "A deterministic analysis of noisy sparse subspace clustering for
    dimensionality-reduced data", ICML 2015. It keeps points in columns, and calls this the column
    spikiness μ₀.

    Examples
    --------
    >>> spikiness([[1, -1, 1, 1], [0, 3, 0, 0]])
    4.0
    """
    points = unit_points(as_points(X))
    return max(1.0, points.shape[1] * float(abs(points).max()) ** 2) if points.shape[0] else 1.0


def distortion(
    X: Matrix, projection: RandomProjection | Subspace, n_components: int | None = None, *, seed: Seed = None
) -> float:
    """Return the largest change that a projection makes to an inner product of unit points.

    Parameters
    ----------
    X : matrix of shape (N, d)
        One point per row.
    projection, n_components
        As for `SubspaceClustering`.
    seed : int or generator, optional
        Draws the projection that the same `random_state` draws there.

    Returns
    -------
    float
        Above 2,048 points a sample is measured, which gives a lower bound.

    Examples
    --------
    >>> distortion([[1, 0], [0, 1]], [[1, 0]])
    1.0
    """
    points = unit_points(as_points(X))
    rng = public_rng(seed)
    compressed = project(points, projection, n_components, rng)
    chosen = rng.permutation(len(compressed))[:GRAM_COLUMNS]
    points = points[chosen]
    compressed = compressed[chosen]
    return float(abs(to_dense(points @ points.T) - compressed @ compressed.T).max(initial=0))


def numbered_labels(name: str, labels: ArrayLike, n_points: int | None = None) -> np.ndarray:
    """Check one label per point, of any kind, and number the clusters from 0."""
    array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} must hold one label per point, and it has shape {array.shape}.")
    if n_points is not None and len(array) != n_points:
        raise ValueError(f"{name} has {len(array)} labels for {n_points} points. Pass one per point.")
    if (array != array).any():
        raise ValueError(f"{name} holds NaN. Drop the points that have no label.")
    return np.unique(array, return_inverse=True)[1]


def _cells(codes: Matrix, true_labels: ArrayLike) -> tuple[sp.coo_array, np.ndarray]:
    """Return the non-zero |codes|, and which of them stay within a cluster."""
    cells = sp.coo_array(abs(as_points(codes)))
    if cells.shape[0] != cells.shape[1]:
        raise ValueError(f"codes must have a row and a column for each point, not shape {cells.shape}.")
    labels = numbered_labels("true_labels", true_labels, cells.shape[0])
    cells.eliminate_zeros()
    return cells, labels[cells.row] == labels[cells.col]
