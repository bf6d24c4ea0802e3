"""Subspace clustering as a scikit-learn estimator."""

from typing import Any, ClassVar, Self, overload

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor

from npm_toolkit.cluster.lasso import checked_penalty
from npm_toolkit.cluster.points import Points, as_points, dense_rows, leading_axes, lifted, unit_points
from npm_toolkit.cluster.projections import RandomProjection, Subspace, components_of, project
from npm_toolkit.cluster.ssc import DICTIONARY_SIZE, cluster_points
from npm_toolkit.cluster.subspace_fits import fit_basis, held_out_fit, nearest_subspace
from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device, resolve_device
from npm_toolkit.data.limits import GRAM_COLUMNS
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.storage.archive import SavedEstimator
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Array, Matrix, Table


class SubspaceClustering(ClusterMixin, SavedEstimator, BaseEstimator):
    """Group points by the subspace that each lies near. This is not private.

    Each point is written as a sparse combination of the others, and the graph of those codes is cut.
    Thousands of points that lie near no flat subspaces are written in terms of local means instead.

    Parameters
    ----------
    n_clusters : int or None
        The number of subspaces. None estimates it from the graph, and warns if no count is clear.
    projection : str or matrix, optional
        Compress the points first: "gaussian", "sign", "sample", "fjlt" or "sketch". Or a subspace to
        project onto: a p × d matrix, a result of `private_svd`, or a fitted PCA.
    n_components : int, optional
        The number of columns after compression. Alone, it asks for a Gaussian projection.
    affine : bool
        The subspaces need not pass through the origin.
    penalty : float, optional
        Run plain Lasso-SSC at this penalty, between 0 and 1, in place of the default method.
    max_nonzeros : int, optional
        Run plain Lasso-SSC with this cap on each point's coefficients.
    subspace_dim : int, optional
        The dimension of `bases_`, which is estimated by default. It does not affect `labels_`.
    n_landmarks : int
        With more points than this, each is coded on a random sample of this size.
    random_state : int or generator, optional
    device : str or torch.device, optional
    progress : bool
        Show a progress bar.

    Attributes
    ----------
    labels_ : array of shape (N,)
    n_clusters_ : int
        The number of clusters found: fewer than asked for if there are too few distinct points.
    bases_ : list of arrays of shape (r, d)
        Orthonormal rows that span each cluster's subspace, in the columns of the input.
    offsets_ : array of shape (n_clusters_, d)
        A point of each subspace: the cluster's mean if `affine`, or else zero.
    affinity_matrix_ : scipy.sparse.csr_array of shape (N, N)
    trace_ : tuple
        One record for each iteration of the spectral step.

    References
    ----------
    E. Elhamifar and R. Vidal, "Sparse subspace clustering: algorithm, theory, and applications", IEEE
    Transactions on Pattern Analysis and Machine Intelligence, 2013.

    The default method's elastic net: C. You, C.-G. Li, D. Robinson and R. Vidal, "Oracle based active set
    algorithm for scalable elastic net subspace clustering", CVPR 2016.

    Projections: Y. Wang, Y.-X. Wang and A. Singh, "A deterministic analysis of noisy sparse subspace
    clustering for dimensionality-reduced data", ICML 2015.

    Examples
    --------
    >>> from npm_toolkit.datasets import union_of_subspaces
    >>> X, _ = union_of_subspaces(200, 30, 4, 3, seed=0)
    >>> model = SubspaceClustering(None, random_state=0).fit(X)
    >>> model.n_clusters_, model.bases_[0].shape
    (4, (3, 30))
    """

    _KIND = "clustering"
    _SHAPES: ClassVar[dict[str, str]] = {"labels_": "n", "offsets_": "kd", "affinity_matrix_": "nn"}

    def __init__(
        self,
        n_clusters: int | None = None,
        projection: RandomProjection | Subspace | None = None,
        n_components: int | None = None,
        affine: bool = False,
        *,
        penalty: float | None = None,
        max_nonzeros: int | None = None,
        subspace_dim: int | None = None,
        n_landmarks: int = DICTIONARY_SIZE,
        random_state: Seed = None,
        device: Device = None,
        progress: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.projection = projection
        self.n_components = n_components
        self.affine = affine
        self.penalty = penalty
        self.max_nonzeros = max_nonzeros
        self.subspace_dim = subspace_dim
        self.n_landmarks = n_landmarks
        self.random_state = random_state
        self.device = device
        self.progress = progress

    def fit(self, X: Matrix, y: object = None) -> Self:
        """Cluster the rows of `X`.

        Parameters
        ----------
        X : matrix of shape (N, d)
            One point per row.
        y : ignored

        Returns
        -------
        SubspaceClustering
            This estimator, fitted.
        """
        device = resolve_device(self.device, X)
        rng = public_rng(self.random_state)
        lasso = checked_penalty(self.penalty, self.max_nonzeros)
        n_landmarks = check_count("n_landmarks", self.n_landmarks, low=2)
        points = self._checked(X, reset=True)
        n_rows, n_columns = points.shape
        if not n_rows:
            raise ValueError("X has no rows, so there is nothing to cluster.")
        if self.n_clusters is not None:
            check_count("n_clusters", self.n_clusters, high=n_rows, limit=f"n_samples={n_rows}")
        if self.subspace_dim is not None:
            check_count("subspace_dim", self.subspace_dim, high=n_columns, limit="the number of columns")

        if not self.affine:
            points = unit_points(points)
        coordinates = self._coordinates(points, rng, device, reduce=lasso is None)
        found = cluster_points(
            coordinates, self.n_clusters, rng, lasso=lasso, n_atoms=n_landmarks, progress=self.progress
        )
        labels = np.unique(found.labels, return_inverse=True)[1]
        bases, offsets = self._subspaces(points, coordinates, labels, rng)

        self.labels_ = like_input(torch.from_numpy(labels), X)
        self.n_clusters_ = len(bases)
        self.bases_ = [like_input(basis, X) for basis in bases]
        self.offsets_ = like_input(offsets, X)
        self.affinity_matrix_ = found.affinity
        self.trace_ = found.trace
        return self

    @overload
    def predict(self, X: Tensor) -> Tensor: ...
    @overload
    def predict(self, X: Table) -> Array: ...
    def predict(self, X: Matrix) -> Any:
        """Return the cluster whose subspace is nearest to each row of `X`.

        Parameters
        ----------
        X : matrix of shape (n, d)
            Points with the columns of those that were fitted.

        Returns
        -------
        array of shape (n,)
            Cluster numbers from 0, as a tensor if `X` is one.
        """
        check_is_fitted(self)
        rows = as_rows(self._checked(X, reset=False), resolve_device(self.device, X))
        bases = [torch.asarray(basis, device=rows.device, copy=True) for basis in self.bases_]
        offsets = torch.asarray(self.offsets_, device=rows.device, copy=True) if self.affine else None
        return like_input(rows.stack(lambda block: nearest_subspace(block, bases, offsets)), X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Keep a given subspace as it is. A clone of a fitted PCA would not be fitted."""
        twin = super().__sklearn_clone__()
        twin.projection = self.projection
        return twin

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"projection": components_of(self.projection)}

    def _checked(self, X: Any, reset: bool) -> Points:
        if isinstance(X, np.ndarray):
            # scikit-learn's callers rely on its own errors for arrays of the wrong kind or shape.
            check_array(X, ensure_all_finite=False, ensure_min_samples=0)
        points = as_points(X)
        validate_data(self, X if hasattr(X, "columns") else points, reset=reset, skip_check_array=True)
        return points

    def _coordinates(
        self, points: Points, rng: np.random.Generator, device: torch.device, reduce: bool
    ) -> Tensor:
        """Return dense points that lie near linear subspaces."""
        if self.projection is not None or self.n_components is not None:
            projection = "gaussian" if self.projection is None else self.projection
            points = project(points, projection, self.n_components, rng)
        rows = as_rows(points, device)
        if reduce and rows.n_columns > GRAM_COLUMNS:
            coordinates = rows.times(leading_axes(rows, GRAM_COLUMNS // 4, rng)[1])
        else:
            coordinates = dense_rows(rows)
        return lifted(coordinates) if self.affine else coordinates

    def _subspaces(
        self, points: Points, coordinates: Tensor, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[list[Tensor], Tensor]:
        """Return each cluster's basis and offset."""
        dimension = self.subspace_dim
        if dimension is None:
            order = rng.permutation(len(labels))
            fit = held_out_fit(unit_rows(coordinates[order]), labels[order])
            # Lifting added a dimension to every affine subspace.
            dimension = max(fit.dimension - bool(self.affine), 1)
        bases = []
        offsets = coordinates.new_zeros(labels.max() + 1, points.shape[1])
        for label, offset in enumerate(offsets):
            members = points[labels == label]
            rows = as_rows(members, coordinates.device)
            if self.affine:
                rows = rows.scaled(Scaling.about(offset.copy_(torch.from_numpy(members.mean(axis=0)))))
            bases.append(fit_basis(rows, dimension, rng, adapt=self.subspace_dim is None))
        return bases, offsets
