"""Differentially private clustering: the entry point, and its choice of mechanism."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from npm_toolkit.cluster import private_landmarks as landmarks
from npm_toolkit.cluster import private_points
from npm_toolkit.cluster.private_communities import private_communities
from npm_toolkit.cluster.private_landmarks import Subspace, about_private_mean
from npm_toolkit.cluster.private_people import cluster_people, matrix_space, pca_space, table_space
from npm_toolkit.cluster.private_profiles import FurtherColumns, private_profiles
from npm_toolkit.cluster.private_results import (
    PrivateCommunities,
    PrivateLabels,
    PrivateLandmarks,
    PrivateSubspaces,
)
from npm_toolkit.cluster.private_subspaces import private_subspaces
from npm_toolkit.cluster.ssc import cluster_points
from npm_toolkit.data.checks import check_choice, check_count
from npm_toolkit.data.devices import Device, require_memory
from npm_toolkit.data.frames import column_names, opened, without_ids
from npm_toolkit.data.randomness import Seed
from npm_toolkit.data.schema import Schema
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import Edge, Entry, Row, refuse_groups
from npm_toolkit.storage.ledger import Ledger
from npm_toolkit.storage.public_receipt import Receipt, receipt_of
from npm_toolkit.svd.lengths import check_sizes
from npm_toolkit.svd.private import SVDResult
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import resolve
from npm_toolkit.tables.bounds import Bounds, Ranges, declared_ranges, declared_schema
from npm_toolkit.tables.pca import PrivatePCA
from npm_toolkit.tensors import array_like_input, like_input
from npm_toolkit.types import Array, GroupIds, Matrix, Table

EarlierRelease: TypeAlias = PrivatePCA | SVDResult[Any]


@dataclass(frozen=True)
class Earlier:
    """An earlier release, used again as the projection of a clustering."""

    release: EarlierRelease
    components: Any
    receipt: Receipt

    @classmethod
    def of(cls, projection: Any) -> "Earlier | None":
        """Refuse anything without a receipt: a plain matrix or PCA would publish what it was fitted on."""
        if isinstance(projection, str) and projection == "auto":
            return None
        if isinstance(projection, PrivatePCA):
            check_is_fitted(projection)
            if projection.log is not None:
                raise ValueError(
                    "A PCA with log= cannot be a projection. Take the logarithms first, for both calls."
                )
            return cls(projection, projection.components_, projection.receipt_)
        if isinstance(projection, SVDResult):
            return cls(projection, projection.components, projection.receipt)
        found = repr(projection) if isinstance(projection, str) else type(projection).__name__
        raise ValueError(
            f'With Row, projection must be "auto", a fitted PrivatePCA or a result of private_svd, '
            f"not {found}. The named projections apply to Entry."
        )

    @property
    def schema(self) -> Schema | None:
        """How the table is to be read, so that its columns are those of the release."""
        return self.release.schema_ if isinstance(self.release, PrivatePCA) else None

    @property
    def ranges(self) -> Ranges:
        """What the release's columns were clamped to, where it says so."""
        limits = getattr(self.release, "_limits", None)
        return Ranges(*np.transpose(limits)) if limits else Ranges.of_ball(self.components.shape[1], np.inf)

    def width(self, n_columns: int) -> int:
        """Return the number of components, after checking that they fit the data."""
        k, d = self.components.shape
        if d != n_columns:
            raise ValueError(f"The projection was found in {d} columns, and X has {n_columns}.")
        return int(k)

    def subspace(self, p: int, device: torch.device) -> Subspace:
        """Return the first `p` components. An SVD's mean is left at 0."""

        def tensor(array: Any) -> Tensor:
            return torch.asarray(array, dtype=torch.float64, device=device, copy=True)

        release = self.release
        components = tensor(self.components[:p]).T
        if isinstance(release, SVDResult):
            values = tensor(release.singular_values[:p]).clamp(min=release.noise_floor)
            return Subspace(components, values, torch.zeros_like(components[:, 0]))
        spread = math.sqrt(float(release.explained_variance_[:p].sum())) or release.radius_
        return Subspace(
            components,
            tensor(release.singular_values_[:p]),
            tensor(release.mean_),
            release.radius_,
            spread,
            tensor(release.scale_),
        )


# With no hint from the caller, a release under `Entry` has room for subspaces of this dimension.
_ASSUMED_DIMENSION = 5
# Fewer random columns than this distort inner products too much, however few the clusters.
_FEWEST_COMPONENTS = 20
# A release under `Entry` is mostly noise if its mean square is below this many variances of the noise.
_LEAST_MEAN_SQUARE = 1.25

Projection = Literal["auto", "subspace", "sign"] | EarlierRelease


class _Shared(TypedDict, total=False):
    n_components: int | None
    projection: Projection
    means_of: Mapping[Any, Sequence[float]] | None
    shares_of: Mapping[Any, Sequence[Any]] | None
    allow_unusable: bool
    groups: GroupIds
    ledger: Ledger | None
    seed: Seed
    device: Device
    progress: bool


class _Options(_Shared):
    epsilon: float
    delta: float


class _TableOptions(_Options, total=False):
    bounds: Bounds | None
    categories: Mapping[Any, Iterable[Any]] | None
    log: Iterable[Any] | None
    standardize: bool
    missing: Literal["pairwise", "mean", "drop"] | None


Count: TypeAlias = int | Literal["auto"]


@overload
def private_cluster(
    X: Tensor,
    n_clusters: Count,
    *,
    unit: Row | None = None,
    subspace_dim: None = None,
    **options: Unpack[_TableOptions],
) -> PrivateLandmarks[Tensor]: ...
@overload
def private_cluster(
    X: Table,
    n_clusters: Count,
    *,
    unit: Row | None = None,
    subspace_dim: None = None,
    **options: Unpack[_TableOptions],
) -> PrivateLandmarks[Array]: ...
@overload
def private_cluster(
    X: Tensor, n_clusters: int, *, unit: Row, subspace_dim: int, **options: Unpack[_Options]
) -> PrivateSubspaces[Tensor]: ...
@overload
def private_cluster(
    X: Table, n_clusters: int, *, unit: Row, subspace_dim: int, **options: Unpack[_Options]
) -> PrivateSubspaces[Array]: ...
@overload
def private_cluster(
    X: Tensor, n_clusters: int, *, unit: Entry, subspace_dim: int | None = None, **options: Unpack[_Options]
) -> PrivateLabels[Tensor]: ...
@overload
def private_cluster(
    X: Table, n_clusters: int, *, unit: Entry, subspace_dim: int | None = None, **options: Unpack[_Options]
) -> PrivateLabels[Array]: ...
@overload
def private_cluster(
    X: Tensor, n_clusters: int, *, unit: Edge, **options: Unpack[_Options]
) -> PrivateCommunities[Tensor]: ...
@overload
def private_cluster(
    X: Table, n_clusters: int, *, unit: Edge, **options: Unpack[_Options]
) -> PrivateCommunities[Array]: ...
def private_cluster(
    X: Matrix,
    n_clusters: Count,
    *,
    unit: Edge | Entry | Row | None = None,
    epsilon: float,
    delta: float,
    bounds: Bounds | None = None,
    categories: Mapping[Any, Iterable[Any]] | None = None,
    log: Iterable[Any] | None = None,
    standardize: bool = True,
    missing: Literal["pairwise", "mean", "drop"] | None = None,
    n_components: int | None = None,
    subspace_dim: int | None = None,
    projection: Projection = "auto",
    means_of: Mapping[Any, Sequence[float]] | None = None,
    shares_of: Mapping[Any, Sequence[Any]] | None = None,
    allow_unusable: bool = False,
    groups: GroupIds = None,
    ledger: Ledger | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> PrivateCommunities[Any] | PrivateLabels[Any] | PrivateLandmarks[Any] | PrivateSubspaces[Any]:
    """Cluster the rows of `X` under differential privacy.

    Parameters
    ----------
    X : matrix of shape (n, d)
        Any matrix that `private_svd` takes, or a table that `PrivatePCA` takes.
    n_clusters : int or "auto"
        "auto" finds as many groups of people as gaps part. It is not for `Entry`, `Edge` or `subspace_dim`.
    unit : Row, Entry or Edge, optional
        Without it, `X` is a table of people, who are protected. `Row` also protects a person, and takes the
        rows as they are: `max_norm` only says about how long they are. Both give landmarks by which each row
        can label itself. `Entry` protects one attribute, not a person, and gives labels that may be
        published. With `Edge`, `X` is a graph's adjacency matrix, and the labels are its communities.
    epsilon, delta : float
    bounds, categories, log, standardize, missing
        For a table of people, as in `PrivatePCA`. A missing value counts as its column's mean when its row is
        labelled, and is left out of the centres.
    n_components : int, optional
        The number of columns after compression. There is a default for each unit.
    subspace_dim : int, optional
        With `Row`: release a subspace of this dimension for each cluster, in place of landmarks. Without
        it, released values show whether the clusters are subspaces. With `Entry`: a hint for `n_components`.
    projection : {"auto", "subspace", "sign"}, PrivatePCA or SVDResult
        With `Row`: an earlier release to compress with. It is published with this one and not paid for
        again, so it must protect the same people. With `Entry`: compress onto a private subspace, or with a
        ±1 matrix; "auto" goes by the shape.
    means_of : mapping from column to (low, high), optional
        With `Row`: further columns of `X`, by name or position, with their public bounds. They take no part
        in the clustering, and each cluster's mean of them is released. Missing values are left out of it.
    shares_of : mapping from column to levels, optional
        The same for categories: the share of each cluster that has each level.
    allow_unusable : bool
        As in `PrivatePCA`.
    groups, ledger, seed, device, progress
        As in `private_svd`. A seeded run is not private.

    Returns
    -------
    PrivateLandmarks, PrivateSubspaces, PrivateLabels or PrivateCommunities
        In that order: with no unit or `Row`, with `Row` and `subspace_dim`, with `Entry`, and with `Edge`.

    Warns
    -----
    MostlyNoiseWarning
        If released values show that the clusters are mostly noise.

    References
    ----------
    Landmarks: X. Chen and D. Cai, "Large scale spectral clustering with landmark-based representation",
    AAAI 2011, which is not private.

    Subspaces: Y. Wang, Y.-X. Wang and A. Singh, "Differentially private subspace clustering", NeurIPS 2015.

    Labels: Y. Wang, Y.-X. Wang and A. Singh, "A deterministic analysis of noisy sparse subspace clustering
    for dimensionality-reduced data", ICML 2015. Unlike there, points are normalized after the noise.

    Communities: T. Qin and K. Rohe, "Regularized spectral clustering under the degree-corrected stochastic
    blockmodel", NeurIPS 2013, which is not private.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> X, truth = nt.datasets.union_of_subspaces(6000, 20, 2, 3)
    >>> result = nt.private_cluster(X, 2, unit=nt.Row(1), epsilon=2, delta=1e-6)
    >>> result.centres.shape, result.predict(X).shape
    ((2, 20), (6000,))
    """
    is_table = unit is None
    declares = any(each is not None for each in (bounds, categories, log, missing)) or not standardize
    if declares and not (is_table and isinstance(projection, str)):
        raise ValueError(
            "bounds, categories, log, standardize and missing describe a table of people. Drop unit and "
            "projection, or drop them."
        )
    if is_table and (subspace_dim is not None or isinstance(projection, SVDResult)):
        raise ValueError("subspace_dim, and an SVD as the projection, need unit=Row(max_norm).")
    # Every query of a table goes through a view with a radius of its own.
    unit = Row(1) if unit is None else unit
    if not isinstance(unit, Edge | Entry | Row):
        raise TypeError(
            f"unit must be Entry(max_change) or Row(max_norm), or Edge() for a graph, not {unit!r}."
        )
    parameters = PrivacyParameters(epsilon, delta, ledger, seed, "private_cluster")
    is_sought = isinstance(n_clusters, str) and n_clusters == "auto"
    if is_sought and not (isinstance(unit, Row) and subspace_dim is None):
        raise ValueError('n_clusters="auto" is for people. With Entry, Edge or subspace_dim, pass a number.')
    n_clusters = 1 if is_sought else check_count("n_clusters", n_clusters)
    further = FurtherColumns.declared(means_of, shares_of)
    if further and not (isinstance(unit, Row) and subspace_dim is None):
        raise ValueError("means_of and shares_of need the unit Row, and do not go with subspace_dim.")
    if isinstance(unit, Row):
        check_sizes([], [], unit.max_norm)
    if isinstance(unit, Edge):
        refuse_groups(groups)
        if (n_components, subspace_dim, projection) != (None, None, "auto"):
            raise ValueError("n_components, subspace_dim and projection do not apply to Edge. Drop them.")
        edges = ProtectedEdges(X, unit, parameters, device)
        check_count("n_clusters", n_clusters, 1, edges.n_rows, "the nodes")
        found = private_communities(edges, n_clusters)
        if found.mostly_noise:
            _warn_of_noise("fewer communities or a denser graph", stacklevel=3)
        receipt = receipt_of(edges, "The labels may be published.")
        return PrivateCommunities(like_input(found.labels, X), found.method, found.trace, receipt)
    if isinstance(unit, Entry):
        check_choice("With Entry, projection", projection, ("auto", *private_points.PROJECTIONS))
        refuse_groups(groups)
        if unit.symmetric:
            raise ValueError(
                "Clustering takes a table of points, so use Entry without symmetric=True, or Edge()."
            )
        cells = ProtectedCells(X, unit, parameters, device)
        return _by_entry(X, cells, n_clusters, n_components, subspace_dim, str(projection), progress)

    earlier = Earlier.of(projection)
    if subspace_dim is not None and (n_components is not None or earlier):
        raise ValueError("subspace_dim sets the compression, so drop n_components and projection.")
    schema = earlier.schema if earlier else None
    if is_table and not earlier:
        check_choice("missing", missing, (None, "pairwise", "mean", "drop"))
        names = column_names(X)
        names = names and [name for name in names if not further or name not in further.schema.columns]
        schema = declared_schema(names, bounds, categories, missing is not None, groups)
        if missing == "drop" and further:
            raise ValueError('means_of and shares_of do not go with missing="drop". Pass "pairwise".')
    if further:
        schema = _clustered_columns(X, groups, schema or Schema(), further.schema)
    rows = ProtectedRows(
        X, unit, parameters, device, groups, schema, allow_unusable, further.schema if further else None
    )
    if earlier:
        rows.include(earlier.receipt)
    if subspace_dim is None:
        table = (
            (declared_ranges(bounds, None, log, rows.schema, rows.n_columns), standardize)
            if is_table
            else None
        )
        rows = rows.complete() if missing == "drop" else rows
        return _by_landmarks(
            X, rows, table, None if is_sought else n_clusters, n_components, earlier, further, progress
        )
    request = Request(_checked_dimension(subspace_dim, rows.n_columns), progress=progress)
    bases, mostly_noise, trace = private_subspaces(rows, n_clusters, request)
    if 2 * mostly_noise.sum() > n_clusters:
        _warn_of_noise("more rows, fewer columns or a tighter max_norm", stacklevel=3)
    receipt = receipt_of(rows, "The subspaces may be published. A row's label is for that row alone.")
    return PrivateSubspaces(like_input(bases.mT, X), trace, receipt, rows.schema)


def _clustered_columns(X: Matrix, groups: GroupIds, projected: Schema, further: Schema) -> Schema:
    """Return the columns to cluster: those of an earlier projection, or else all but the further ones."""
    person = groups if isinstance(groups, str) else None
    if person is not None and person in further.columns:
        raise ValueError(f"Column {person!r} stands for the person, so it cannot be data too.")
    names = column_names(X) or range(np.shape(opened(X))[-1])
    further.check(names)
    schema = projected
    if schema.numeric is None:
        others = (name for name in names if name not in further.columns and name != person)
        schema = replace(schema, numeric=without_ids(others))
    schema.check(names)
    if both := [name for name in further.columns if name in schema.columns]:
        raise ValueError(f"Column {both[0]!r} is in the projection, so centres has its mean. Leave it out.")
    if not schema.columns:
        raise ValueError("means_of and shares_of take every column of X, and leave none to cluster.")
    return schema


def _by_landmarks(
    X: Matrix,
    rows: ProtectedRows,
    table: tuple[Ranges, bool] | None,
    n_clusters: int | None,
    n_components: int | None,
    earlier: Earlier | None,
    further: FurtherColumns | None,
    progress: bool,
) -> PrivateLandmarks[Any]:
    """`table` has a table's ranges and whether to standardize it, and is None for a matrix."""
    d = rows.n_columns
    most = earlier.width(d) if earlier else d
    if n_components is None:
        p = landmarks.default_width(n_clusters or 1, most)
    else:
        p = check_count("n_components", n_components, 1, most, "the columns to compress to")
    landmarks.check_memory(rows, n_clusters or 1, p)
    request = resolve(rows, Request(p, progress=progress))

    whole = rows
    if further:
        rows = whole.sub_budget(1 - landmarks.SETTINGS.profiles_share)
    subspace = earlier.subspace(p, rows.device) if earlier else None
    if earlier and isinstance(earlier.release, PrivatePCA):
        space = pca_space(rows, earlier.release, earlier.ranges)
    else:
        space = table_space(rows, *table) if table else matrix_space(rows)
        if subspace is not None:
            subspace = about_private_mean(rows, subspace.components, subspace.values, space.count)
    clusters = cluster_people(
        rows,
        space,
        n_clusters,
        request,
        compress=n_components is not None,
        earlier=subspace,
        is_table=bool(table),
    )
    embedding, found = clusters.embedding, clusters.found
    if clusters.mostly_noise:
        cause = f"There are too few people for {len(clusters.sizes)} clusters. "
        _warn_of_noise("more people or fewer clusters", cause)
    profiles = None
    profile_noise = None
    if further:
        released = private_profiles(whole, further, embedding, clusters.classifier)
        profiles, profile_noise = (like_input(each, X) for each in released)
    ranges = space.ranges
    limits = [ranges.low, ranges.high, np.full(d, np.nan) if ranges.log_shifts is None else ranges.log_shifts]
    return PrivateLandmarks(
        landmarks=array_like_input(clusters.landmarks, X),
        landmark_labels=like_input(found.labels, X),
        centres=array_like_input(clusters.centres, X),
        centre_noise=array_like_input(clusters.centre_noise, X),
        sizes=array_like_input(clusters.sizes, X),
        size_noise=clusters.size_noise,
        mostly_noise=clusters.mostly_noise,
        affinity=sparse.csr_array(found.graph.cpu().numpy()),
        axes=like_input(embedding.axes / embedding.scale[:, None], X),
        offset=like_input(embedding.centre @ embedding.axes, X),
        by_direction=embedding.by_direction,
        by_distance=clusters.classifier.by_distance,
        limits=np.stack(limits).tolist() if embedding.scaling and np.isfinite(limits).any() else None,
        compressed_landmarks=like_input(found.points, X),
        trace=found.trace,
        receipt=receipt_of(rows, "The landmarks may be published. A row's label is for that row alone."),
        schema=rows.schema,
        fill=array_like_input(space.centre, X) if rows.schema.may_be_missing else None,
        subspace_dims=like_input(found.mixture.dimensions, X) if found.mixture else None,
        quadratic_forms=like_input(found.mixture.forms, X) if found.mixture else None,
        profiles=profiles,
        profile_noise=profile_noise,
        profile_columns=tuple(further.schema.encoded_names) if further else (),
    )


def _by_entry(
    X: Matrix,
    cells: ProtectedCells,
    n_clusters: int,
    n_components: int | None,
    subspace_dim: int | None,
    projection: str,
    progress: bool,
) -> PrivateLabels[Any]:
    n = cells.n_rows
    d = cells.n_columns
    dimension = _ASSUMED_DIMENSION if subspace_dim is None else _checked_dimension(subspace_dim, d)
    check_count("n_clusters", n_clusters, 1, n, "the number of rows")
    if n_components is None:
        n_components = min(max(n_clusters * dimension, _FEWEST_COMPONENTS), d)
    p = check_count("n_components", n_components, 1, d, "the number of columns")
    if projection == "auto":
        projection = private_points.choose_projection(n, d, p)
    if projection == "subspace":
        p = min(p, n)
    copies = 32 if projection == "subspace" else 8
    require_memory(
        8 * copies * (n + d) * p, f"A release of {n:,} × {p:,}", "Lower n_components.", cells.device
    )
    release, trace = private_points.PROJECTIONS[projection](cells, Request(p, progress=progress))
    if release.value.square().mean() < _LEAST_MEAN_SQUARE * release.scale**2:
        _warn_of_noise("a smaller max_change or fewer components")
    found = cluster_points(release.value, n_clusters, cells.rng, progress=progress)
    return PrivateLabels(
        labels=like_input(torch.from_numpy(found.labels), X),
        release=like_input(release.value, X),
        affinity=found.affinity,
        projection=projection,
        trace=trace + found.trace,
        receipt=receipt_of(cells, "The labels and the release may be published."),
    )


def _checked_dimension(subspace_dim: int, n_columns: int) -> int:
    # At d every subspace would hold every row.
    return check_count("subspace_dim", subspace_dim, 1, n_columns - 1, "below the number of columns")


def _warn_of_noise(remedy: str, cause: str = "", stacklevel: int = 4) -> None:
    message = f"{cause}The clustering is mostly noise. What would help: a larger epsilon, {remedy}."
    warnings.warn(message, MostlyNoiseWarning, stacklevel=stacklevel)
