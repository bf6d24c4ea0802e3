"""What private clustering returns, by unit."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, overload

import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.cluster.subspace_fits import nearest_subspace
from npm_toolkit.data.devices import Device
from npm_toolkit.data.matrix.inputs import open_rows
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.privacy.codes import CODED_AT_ONCE, Classifier
from npm_toolkit.privacy.row_sums import directions
from npm_toolkit.storage.archive import Saved
from npm_toolkit.storage.public_receipt import Receipt
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Array, Matrix, Table, Values


@dataclass(frozen=True)
class PrivateLabels(Saved, Generic[Values]):
    """The result under `Entry`. All of it may be published.

    Attributes
    ----------
    labels : array of shape (n,)
    release : array of shape (n, p)
        The noisy compressed points. Clustering them again costs no privacy.
    affinity : sparse array of shape (n, n)
        The graph that was cut, built from the release.
    projection : {"subspace", "sign"}
    trace : tuple of Record
        The private power steps, if any, and then the spectral step.
    receipt : Receipt
    """

    _KIND: ClassVar[str] = "labels"
    _SHAPES: ClassVar[dict[str, str]] = {"labels": "n", "release": "np", "affinity": "nn"}

    labels: Values
    release: Values
    affinity: sparse.csr_array
    projection: str
    trace: Trace
    receipt: Receipt

    def __repr__(self) -> str:
        return f"<PrivateLabels: {len(self.labels):,} points; {self.receipt.headline}>"


@dataclass(frozen=True)
class PrivateCommunities(Saved, Generic[Values]):
    """The result under `Edge`. All of it may be published.

    Attributes
    ----------
    labels : array of shape (n,)
        Each node's community.
    method : {"randomized-response", "power"}
    trace : tuple of Record
    receipt : Receipt
    """

    _KIND: ClassVar[str] = "communities"
    _SHAPES: ClassVar[dict[str, str]] = {"labels": "n"}

    labels: Values
    method: str
    trace: Trace
    receipt: Receipt

    def __repr__(self) -> str:
        return f"<PrivateCommunities: {len(self.labels):,} nodes, by {self.method}; {self.receipt.headline}>"


class _Labeller(Saved):
    """A result by which each row can label itself."""

    @overload
    def predict(self, X: Tensor, *, device: Device = None) -> Tensor: ...
    @overload
    def predict(self, X: Table, *, device: Device = None) -> Array: ...
    def predict(self, X: Matrix, *, device: Device = None) -> Any:
        """Return each row's cluster. A label is not private: it is for its own row alone.

        Parameters
        ----------
        X : matrix of shape (n, d)
            Rows with the columns of those that were clustered.
        device : str or torch.device, optional

        Returns
        -------
        array of shape (n,)
            Cluster numbers from 0, as a tensor if `X` is one.
        """
        return like_input(self._labels(X, device), X)

    def _labels(self, X: Matrix, device: Device) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class PrivateSubspaces(_Labeller, Generic[Values]):
    """The result with `subspace_dim`. Its attributes may be published; what `predict` returns may not.

    Attributes
    ----------
    subspaces : array of shape (n_clusters, subspace_dim, d)
        Orthonormal rows for each cluster. A row is in the cluster whose subspace is nearest.
    trace : tuple of Record
    receipt : Receipt
    """

    _KIND: ClassVar[str] = "subspaces"
    _SHAPES: ClassVar[dict[str, str]] = {"subspaces": "krd"}

    subspaces: Values
    trace: Trace
    receipt: Receipt
    schema: Schema | None = None

    def __repr__(self) -> str:
        count, dimension, d = self.subspaces.shape
        return (
            f"<PrivateSubspaces: {count} of dimension {dimension} in {d:,} columns; {self.receipt.headline}>"
        )

    def _labels(self, X: Matrix, device: Device) -> Tensor:
        rows = _rows_to_label(X, self.subspaces.shape[2], device, self.schema)
        bases = torch.asarray(self.subspaces, device=rows.device, copy=True)
        return rows.stack(lambda block: nearest_subspace(block, bases))


@dataclass(frozen=True)
class PrivateLandmarks(_Labeller, Generic[Values]):
    """The result for people. Its attributes may be published; what `predict` returns may not.

    Attributes
    ----------
    landmarks : array of shape (m, d)
        Typical rows, each a noisy average of many people, in the input's columns.
    landmark_labels : array of shape (m,)
    centres : array of shape (n_clusters, d)
        The noisy mean of each cluster's rows, in the columns' own units and within any bounds. For a column
        under `log` it is the geometric mean, and for a level its share.
    centre_noise : array of shape (n_clusters, d), or None
        The standard deviation of the noise in each. None only in a result of an earlier version.
    sizes : array of shape (n_clusters,)
        The noisy number of people in each cluster.
    size_noise : float or None
        The standard deviation of the noise in a size. None only in a result of an earlier version.
    mostly_noise : bool
        Whether the run warned that it had too few people for its clusters.
    affinity : sparse array of shape (m, m)
        The landmarks' graph, which was cut unless subspaces were found. If `by_distance`, just their sizes.
    axes, offset, by_direction, compressed_landmarks
        A row x, first scaled to length 1 if `by_direction`, is compressed to x·axes − offset, and coded on
        the compressed landmarks.
    by_distance : bool
        If so, a compressed row is not scaled to length 1, and takes the label of its nearest landmark.
    limits : three lists, or None
        For a table, each column's least and greatest value, and the shift under its logarithm or NaN.
    subspace_dims : array of shape (n_clusters,), or None
        If the clusters were found to be subspaces, the dimension of each, after compression.
    quadratic_forms : array of shape (n_clusters, p, p), or None
        Then no code is used: a compressed row z is in the cluster whose matrix A has the largest zᵀAz.
    profiles, profile_noise : arrays of shape (n_clusters, c), or None
        Each cluster's means of `means_of` and shares of `shares_of`, and their noise's standard deviation.
    profile_columns : tuple
        The names of those c columns. A level's is "column=level".
    schema, fill
        How a table's columns are read, and what a missing value counts as.
    trace : tuple of Record
    receipt : Receipt
    """

    _KIND: ClassVar[str] = "landmarks"
    _SHAPES: ClassVar[dict[str, str]] = {
        "landmarks": "md",
        "landmark_labels": "m",
        "centres": "kd",
        "sizes": "k",
        "affinity": "mm",
        "axes": "dp",
        "offset": "p",
        "compressed_landmarks": "mp",
        "fill": "d?",
        "centre_noise": "kd?",
        "subspace_dims": "k?",
        "quadratic_forms": "kpp?",
        "profiles": "kc?",
        "profile_noise": "kc?",
    }

    landmarks: Values
    landmark_labels: Values
    centres: Values
    sizes: Values
    affinity: sparse.csr_array
    axes: Values
    offset: Values
    by_direction: bool
    compressed_landmarks: Values
    trace: Trace
    receipt: Receipt
    schema: Schema | None = None
    fill: Values | None = None
    subspace_dims: Values | None = None
    quadratic_forms: Values | None = None
    profiles: Values | None = None
    profile_noise: Values | None = None
    profile_columns: tuple[Hashable, ...] = ()
    centre_noise: Values | None = None
    by_distance: bool = False
    limits: list[list[float]] | None = None
    size_noise: float | None = None
    mostly_noise: bool = False

    def __post_init__(self) -> None:
        if not all(label in range(len(self.centres)) for label in self.landmark_labels.tolist()):
            raise ValueError("a landmark's label is that of no cluster")
        for values in self.profiles, self.profile_noise:
            if len(self.profile_columns) != (0 if values is None else values.shape[1]):
                raise ValueError("the profiles do not fit their columns")

    def __repr__(self) -> str:
        counts = f"{len(self.centres)} clusters of {len(self.landmarks)} landmarks"
        return f"<PrivateLandmarks: {counts} in {len(self.axes):,} columns; {self.receipt.headline}>"

    def _labels(self, X: Matrix, device: Device) -> Tensor:
        rows = _rows_to_label(X, len(self.axes), device, self.schema)
        axes, offset, landmarks, labels = (
            torch.asarray(array, device=rows.device, copy=True).contiguous()
            for array in (self.axes, self.offset, self.compressed_landmarks, self.landmark_labels)
        )
        fill, forms = (
            None if array is None else torch.asarray(array, device=rows.device, copy=True)
            for array in (self.fill, self.quadratic_forms)
        )
        classifier = Classifier(landmarks, labels, len(self.centres), forms, self.by_distance)
        if self.limits is not None:
            low, high, shifts = axes.new_tensor(self.limits)
            logs = None if shifts.isnan().all() else shifts
            rows = rows.scaled(Scaling(low, high, torch.zeros_like(low), torch.ones_like(low), logs, fill))
        rows = rows.filled(fill).at_most(CODED_AT_ONCE)
        rows = rows.mapped(directions) if self.by_direction else rows
        return rows.stack(lambda block: classifier(block.times(axes) - offset))


def _rows_to_label(X: Matrix, n_columns: int, device: Device, schema: Schema | None) -> Rows:
    rows = open_rows(X, device, schema, once=True)
    if rows.n_columns != n_columns:
        raise ValueError(f"X has {rows.n_columns} columns, and the clusters were found in {n_columns}.")
    return rows
