"""The geometry that decides whether Lasso-SSC succeeds. Nothing here is private."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from npm_toolkit.cluster.lasso import Penalty, code_points
from npm_toolkit.cluster.points import as_points, principal_axes, to_dense, unit_points
from npm_toolkit.data.checks import check_count, check_positive
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.diagnostics.clustering import numbered_labels
from npm_toolkit.types import Matrix

# A hull's facets grow exponentially with its dimension, so larger subspaces are searched instead.
_MAX_EXACT_DIMENSION = 6
# That search runs from this many random directions, for this many steps.
_SEARCH_STARTS = 256
_SEARCH_STEPS = 300


@dataclass(frozen=True)
class Margin:
    """The margin of inradius over subspace incoherence. Arrays follow the sorted labels.

    Attributes
    ----------
    margin : float
        The least of ``inradius − incoherence`` over the clusters.
    inradius : array
        ρ: the radius of the largest ball in the hull of a cluster's ±points, with its worst point left out.
    incoherence : array
        μ: the largest inner product of a cluster's dual directions with another cluster's point.
    exact : bool
        False if an inradius was found by search. It is then an upper bound, and so is the margin.
    """

    margin: float
    inradius: np.ndarray
    incoherence: np.ndarray
    exact: bool


def subspace_margin(
    X: Matrix, true_labels: ArrayLike, penalty: float, *, subspace_dim: int | None = None, seed: Seed = None
) -> Margin:
    """Measure the margin under which Lasso-SSC provably detects the subspaces of noiseless unit points.

    A positive margin and a `penalty` below every inradius suffice; they are far from necessary.

    Parameters
    ----------
    X : matrix of shape (N, d)
        One point per row.
    true_labels : array of shape (N,)
        Each point's true cluster.
    penalty : float
        The Lasso's weight of ‖c‖₁.
    subspace_dim : int, optional
        For noisy points: project each cluster onto its best subspace of this dimension, an estimate too.
    seed : int or generator, optional
        Fixes the search for the inradius of a subspace of more than 6 dimensions.

    Returns
    -------
    Margin

    References
    ----------
    Y.-X. Wang and H. Xu, "Noisy sparse subspace clustering", Journal of Machine Learning Research, 2016.

    Examples
    --------
    >>> square = [[1, 0], [0, 1], [1, 1], [1, -1]]
    >>> found = subspace_margin(np.kron(np.eye(2), square), [0, 0, 0, 0, 1, 1, 1, 1], penalty=0.1)
    >>> round(found.margin, 3), found.exact
    (0.707, True)
    """
    points = to_dense(unit_points(as_points(X)))
    rng = public_rng(seed)
    labels = numbered_labels("true_labels", true_labels, len(points))
    lasso = Penalty(fixed=check_positive("penalty", penalty))
    if subspace_dim is not None:
        check_count("subspace_dim", subspace_dim, high=points.shape[1], limit="the number of columns")
    inradius = np.zeros(labels.max() + 1)
    incoherence = np.zeros(labels.max() + 1)
    exact = True
    for label in range(len(inradius)):
        members = points[(labels == label) & points.any(axis=1)]
        if not len(members):
            continue
        axes = principal_axes(torch.from_numpy(members), subspace_dim)[1].numpy()
        inside = unit_points(members @ axes)
        # The dual solution of a Lasso is its residual over the penalty.
        duals = unit_points(inside - code_points(inside, lasso, torch.device("cpu")) @ inside)
        others = points[labels != label] @ axes
        incoherence[label] = max(abs(others @ dual).max(initial=0) for dual in duals)
        if axes.shape[1] <= _MAX_EXACT_DIMENSION:
            inradius[label] = _exact_inradius(inside)
        else:
            inradius[label] = _searched_inradius(inside, rng)
            exact = False
    return Margin(float((inradius - incoherence).min()), inradius, incoherence, exact)


def _exact_inradius(points: np.ndarray) -> float:
    """Leaving a point out changes only the facets among its neighbours, so only their hull is built again."""
    n_points, dimension = points.shape
    if dimension == 1:
        return float(n_points > 1)
    both = np.vstack([points, -points])
    hull = ConvexHull(both, qhull_options="QJ")
    radius = -hull.equations[:, -1].max()
    for vertex in np.unique(hull.vertices % n_points):
        rest = np.delete(points, vertex, axis=0)
        if np.linalg.matrix_rank(rest) < dimension:
            return 0.0
        touching = hull.simplices[(hull.simplices % n_points == vertex).any(axis=1)]
        around = points[np.setdiff1d(touching % n_points, vertex)]
        if np.linalg.matrix_rank(around) < dimension:
            around = rest
        planes = ConvexHull(np.vstack([around, -around]), qhull_options="QJ").equations
        # Each normal's support over all remaining points bounds the radius, and a new facet attains it.
        radius = min(radius, abs(planes[:, :-1] @ rest.T).max(axis=1).min())
    return float(radius)


def _searched_inradius(points: np.ndarray, rng: np.random.Generator) -> float:
    """Minimize, over unit directions, the second largest |inner product| with a point."""
    directions = unit_points(rng.standard_normal((_SEARCH_STARTS, points.shape[1])))
    starts = np.arange(_SEARCH_STARTS)
    radius = 1.0
    for step in np.geomspace(0.5, 1e-3, _SEARCH_STEPS):
        products = directions @ points.T
        products[starts, abs(products).argmax(axis=1)] = 0
        second = abs(products).argmax(axis=1)
        values = products[starts, second]
        radius = min(radius, abs(values).min())
        directions = unit_points(directions - step * np.sign(values)[:, None] * points[second])
    return float(radius)
