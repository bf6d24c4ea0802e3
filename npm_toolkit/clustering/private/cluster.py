"""Differentially private subspace clustering: the entry point and its two results."""

import warnings
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypedDict, Unpack, overload

import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.clustering.bases import nearest_subspace
from npm_toolkit.clustering.pipeline import cluster_points
from npm_toolkit.clustering.private import points as private_points
from npm_toolkit.clustering.private.subspaces import private_subspaces
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.engine.loop import Trace
from npm_toolkit.mechanisms.plan import Request
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.cells import ProtectedCells
from npm_toolkit.privacy.handle import Grant
from npm_toolkit.privacy.ledger import Ledger
from npm_toolkit.privacy.receipt import Receipt
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import Entry, Row
from npm_toolkit.runtime.checks import check_choice, check_count
from npm_toolkit.runtime.devices import Device, like_input, require_memory
from npm_toolkit.runtime.randomness import Seed
from npm_toolkit.runtime.types import Array, Matrix, Table, Values

# With no hint from the caller, the release has room for subspaces of this dimension.
_ASSUMED_DIMENSION = 5
_FEWEST_COMPONENTS = 20


@dataclass(frozen=True)
class PrivateLabels(Generic[Values]):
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

    labels: Values
    release: Values
    affinity: sparse.csr_array
    projection: str
    trace: Trace
    receipt: Receipt

    def __repr__(self) -> str:
        return f"<PrivateLabels: {len(self.labels):,} points; {self.receipt.headline}>"


@dataclass(frozen=True)
class PrivateSubspaces(Generic[Values]):
    """The result under `Row`. Its attributes may be published; what `predict` returns may not.

    Attributes
    ----------
    subspaces : array of shape (n_clusters, subspace_dim, d)
        Orthonormal rows for each cluster.
    trace : tuple of Record
    receipt : Receipt
    """

    subspaces: Values
    trace: Trace
    receipt: Receipt

    def __repr__(self) -> str:
        count, dimension, d = self.subspaces.shape
        return (
            f"<PrivateSubspaces: {count} of dimension {dimension} in {d:,} columns; {self.receipt.headline}>"
        )

    @overload
    def predict(self, X: Tensor, *, device: Device = None) -> Tensor: ...
    @overload
    def predict(self, X: Table, *, device: Device = None) -> Array: ...
    def predict(self, X: Matrix, *, device: Device = None) -> Any:
        """Return the nearest subspace of each row. A label is not private: it is for its own row alone."""
        rows = as_rows(X, device)
        bases = torch.asarray(self.subspaces, device=rows.device, copy=True)
        if rows.n_columns != bases.shape[2]:
            raise ValueError(f"X has {rows.n_columns} columns, and the subspaces have {bases.shape[2]}.")
        return like_input(rows.stack(lambda block: nearest_subspace(block, bases)), X)


class _Options(TypedDict, total=False):
    n_components: int | None
    subspace_dim: int | None
    projection: Literal["auto", "subspace", "sign"]
    ledger: Ledger | None
    seed: Seed
    device: Device
    progress: bool


@overload
def private_cluster(
    X: Tensor, n_clusters: int, *, unit: Row, epsilon: float, delta: float, **options: Unpack[_Options]
) -> PrivateSubspaces[Tensor]: ...
@overload
def private_cluster(
    X: Table, n_clusters: int, *, unit: Row, epsilon: float, delta: float, **options: Unpack[_Options]
) -> PrivateSubspaces[Array]: ...
@overload
def private_cluster(
    X: Tensor, n_clusters: int, *, unit: Entry, epsilon: float, delta: float, **options: Unpack[_Options]
) -> PrivateLabels[Tensor]: ...
@overload
def private_cluster(
    X: Table, n_clusters: int, *, unit: Entry, epsilon: float, delta: float, **options: Unpack[_Options]
) -> PrivateLabels[Array]: ...
def private_cluster(
    X: Matrix,
    n_clusters: int,
    *,
    unit: Entry | Row,
    epsilon: float,
    delta: float,
    n_components: int | None = None,
    subspace_dim: int | None = None,
    projection: str = "auto",
    ledger: Ledger | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> PrivateLabels[Any] | PrivateSubspaces[Any]:
    """Cluster the rows of `X` by the subspace that each lies near, under differential privacy.

    Parameters
    ----------
    X : matrix of shape (n, d)
        Any matrix that `private_svd` takes.
    n_clusters : int
    unit : Entry or Row
        `Entry` protects one attribute, not a person, and gives labels that may be published. `Row` protects
        a person, and gives subspaces that may be published.
    epsilon, delta : float
    n_components : int, optional
        With `Entry`: the columns of the release. By default `subspace_dim`, or 5, for each cluster.
    subspace_dim : int
        The dimension of each subspace. `Row` needs it.
    projection : {"auto", "subspace", "sign"}
        With `Entry`: compress onto a private subspace, or with a ±1 matrix. "auto" goes by the shape.
    ledger, seed, device, progress
        As in `private_svd`. A seeded run is not private.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> X, truth = nt.datasets.union_of_subspaces(6000, 20, 2, 3)
    >>> result = nt.private_cluster(X, 2, unit=nt.Row(1), epsilon=2, delta=1e-6, subspace_dim=3)
    >>> result.subspaces.shape, result.predict(X).shape
    ((2, 3, 20), (6000,))
    """
    _check_options(unit, n_components, subspace_dim, projection)
    grant = Grant(epsilon, delta, ledger, seed)
    rows = (
        ProtectedRows(X, unit, grant, device)
        if isinstance(unit, Row)
        else ProtectedCells(X, unit, grant, device)
    )
    d = rows.n_columns
    if subspace_dim is not None:
        # At d every subspace would tie for nearest, and rounding, which other rows affect, would decide.
        subspace_dim = check_count("subspace_dim", subspace_dim, 1, d - 1, "below the number of columns")

    if isinstance(rows, ProtectedRows):
        assert subspace_dim is not None
        request = Request(subspace_dim, progress=progress)
        bases, mostly_noise, trace = private_subspaces(rows, check_count("n_clusters", n_clusters), request)
        if 2 * mostly_noise.sum() > n_clusters:
            _warn_of_noise("more rows, fewer columns or a tighter max_norm")
        receipt = rows.receipt("The subspaces may be published. A row's label is for that row alone.")
        return PrivateSubspaces(like_input(bases.mT, X), trace, receipt)

    n = rows.n_rows
    n_clusters = check_count("n_clusters", n_clusters, 1, n, "the number of rows")
    if n_components is None:
        n_components = min(max(n_clusters * (subspace_dim or _ASSUMED_DIMENSION), _FEWEST_COMPONENTS), d)
    p = check_count("n_components", n_components, 1, d, "the number of columns")
    if projection == "auto":
        projection = private_points.choose_projection(n, d, p)
    if projection == "subspace":
        p = min(p, n)
    copies = 32 if projection == "subspace" else 8
    require_memory(
        8 * copies * (n + d) * p, f"A release of {n:,} × {p:,}", "Lower n_components.", rows.device
    )
    release, trace = private_points.PROJECTIONS[projection](rows, Request(p, progress=progress))
    if release.value.square().mean() < 1.25 * release.scale**2:
        _warn_of_noise("a smaller max_change or fewer components")
    found = cluster_points(release.value, n_clusters, rows.rng, progress=progress)
    return PrivateLabels(
        labels=like_input(torch.from_numpy(found.labels), X),
        release=like_input(release.value, X),
        affinity=found.affinity,
        projection=projection,
        trace=trace + found.trace,
        receipt=rows.receipt("The labels and the release may be published."),
    )


def _check_options(unit: Any, n_components: int | None, subspace_dim: int | None, projection: str) -> None:
    if not isinstance(unit, Entry | Row):
        raise TypeError(f"unit must be Entry(max_change) or Row(max_norm), not {unit!r}.")
    check_choice("projection", projection, ("auto", *private_points.PROJECTIONS))
    if isinstance(unit, Entry) and unit.symmetric:
        raise ValueError("Clustering takes a table of points, so use Entry without symmetric=True.")
    if isinstance(unit, Row) and subspace_dim is None:
        raise ValueError("With Row, pass subspace_dim, the dimension of each subspace.")
    if isinstance(unit, Row) and (n_components is not None or projection != "auto"):
        raise ValueError("n_components and projection apply to Entry. With Row, no points are released.")


def _warn_of_noise(remedy: str) -> None:
    message = f"The clustering is mostly noise. What would help: a larger epsilon, {remedy}."
    warnings.warn(message, MostlyNoiseWarning, stacklevel=3)
