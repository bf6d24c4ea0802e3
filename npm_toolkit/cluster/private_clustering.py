"""The entry point of private clustering: it checks the arguments, and hands the data to a mechanism."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Required, TypeAlias, TypedDict, Unpack, overload

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from npm_toolkit.cluster.local_means import DIRECTIONS
from npm_toolkit.cluster.private_communities import private_communities
from npm_toolkit.cluster.private_lloyd import MOST_LANDMARKS
from npm_toolkit.cluster.private_people import cluster_people
from npm_toolkit.cluster.private_points import cluster_entries
from npm_toolkit.cluster.private_profiles import FurtherColumns
from npm_toolkit.cluster.private_results import (
    PrivateCommunities,
    PrivateLabels,
    PrivateLandmarks,
    PrivateSubspaces,
)
from npm_toolkit.cluster.private_subspaces import private_subspaces
from npm_toolkit.cluster.projections import components_of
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
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.svd.lengths import check_sizes
from npm_toolkit.svd.private import SVDResult
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import resolve
from npm_toolkit.tables.bounds import Bounds, declared_ranges, declared_schema
from npm_toolkit.tables.pca import PrivatePCA
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Array, GroupIds, Matrix, Table

Projection = Literal["auto", "subspace", "sign"] | PrivatePCA | SVDResult[Any]


class _Options(TypedDict, total=False):
    epsilon: Required[float]
    delta: Required[float]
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


class _PeopleOptions(_Options, total=False):
    unit: Row | None
    subspace_dim: None
    bounds: Bounds | None
    categories: Mapping[Any, Iterable[Any]] | None
    log: Iterable[Any] | None
    standardize: bool
    missing: Literal["pairwise", "mean", "drop"] | None


Count: TypeAlias = int | Literal["auto"]


@overload
def private_cluster(
    X: Tensor, n_clusters: Count, **options: Unpack[_PeopleOptions]
) -> PrivateLandmarks[Tensor]: ...
@overload
def private_cluster(
    X: Table, n_clusters: Count, **options: Unpack[_PeopleOptions]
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
    if isinstance(unit, Edge):
        refuse_groups(groups)
        if (n_components, subspace_dim, projection) != (None, None, "auto"):
            raise ValueError("n_components, subspace_dim and projection do not apply to Edge. Drop them.")
        edges = ProtectedEdges(X, unit, parameters, device)
        check_count("n_clusters", n_clusters, 1, edges.n_rows, "the nodes")
        found = private_communities(edges, n_clusters)
        if found.mostly_noise:
            _warn_of_noise("fewer communities or a denser graph")
        receipt = receipt_of(edges, "The labels may be published.")
        return PrivateCommunities(like_input(found.labels, X), found.method, found.trace, receipt)
    if isinstance(unit, Entry):
        check_choice("With Entry, projection", projection, ("auto", "subspace", "sign"))
        refuse_groups(groups)
        if unit.symmetric:
            raise ValueError(
                "Clustering takes a table of points, so use Entry without symmetric=True, or Edge()."
            )
        cells = ProtectedCells(X, unit, parameters, device)
        hint = None if subspace_dim is None else _checked_dimension(subspace_dim, cells.n_columns)
        labels, mostly_noise = cluster_entries(
            X, cells, n_clusters, n_components, hint, str(projection), progress
        )
        if mostly_noise:
            _warn_of_noise("a smaller max_change or fewer components")
        return labels

    check_sizes([], [], unit.max_norm)
    earlier = _earlier_release(projection)
    if subspace_dim is not None and (n_components is not None or earlier is not None):
        raise ValueError("subspace_dim sets the compression, so drop n_components and projection.")
    schema = earlier.schema_ if isinstance(earlier, PrivatePCA) else None
    if is_table and earlier is None:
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
    most = d = rows.n_columns
    if earlier is not None:
        rows.include(earlier.receipt_ if isinstance(earlier, PrivatePCA) else earlier.receipt)
        most, found_in = components_of(earlier).shape
        if found_in != d:
            raise ValueError(f"The projection was found in {found_in} columns, and X has {d}.")
    dimension = 1 if subspace_dim is None else _checked_dimension(subspace_dim, d)
    width = min(max(DIRECTIONS, n_clusters * dimension), most)
    if n_components is not None:
        width = check_count("n_components", n_components, 1, most, "the columns to compress to")
    m = max(2 * n_clusters, MOST_LANDMARKS)
    cells_held = 8 * m * m + d * (24 * width + 3 * m) + (12 * n_clusters * width**2 if subspace_dim else 0)
    require_memory(
        8 * cells_held, f"Finding {n_clusters:,} clusters in {d:,} columns", "Ask for fewer.", rows.device
    )
    request = resolve(rows, Request(width, progress=progress))

    if subspace_dim is not None:
        bases, is_clear, trace = private_subspaces(rows, n_clusters, dimension, request)
        if 2 * is_clear.sum() < n_clusters:
            _warn_of_noise("more rows, fewer columns or a tighter max_norm")
        receipt = receipt_of(rows, "The subspaces may be published. A row's label is for that row alone.")
        return PrivateSubspaces(like_input(bases.mT, X), trace, receipt, rows.schema)
    result = cluster_people(
        X,
        table=(declared_ranges(bounds, None, log, rows.schema, d), standardize) if is_table else None,
        whole=rows.complete() if missing == "drop" else rows,
        n_clusters=None if is_sought else n_clusters,
        request=request,
        earlier=earlier,
        compress=n_components is not None,
        further=further,
    )
    if result.mostly_noise:
        cause = f"There are too few people for {len(result.sizes)} clusters. "
        _warn_of_noise("more people or fewer clusters", cause)
    return result


def _earlier_release(projection: Any) -> PrivatePCA | SVDResult[Any] | None:
    """Refuse anything without a receipt: a plain matrix or PCA would publish what it was fitted on."""
    if isinstance(projection, str) and projection == "auto":
        return None
    if isinstance(projection, PrivatePCA):
        check_is_fitted(projection)
        if projection.log is not None:
            raise ValueError(
                "A PCA with log= cannot be a projection. Take the logarithms first, for both calls."
            )
    elif not isinstance(projection, SVDResult):
        found = repr(projection) if isinstance(projection, str) else type(projection).__name__
        raise ValueError(
            f'With Row, projection must be "auto", a fitted PrivatePCA or a result of private_svd, '
            f"not {found}. The named projections apply to Entry."
        )
    return projection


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


def _checked_dimension(subspace_dim: int, n_columns: int) -> int:
    # At d every subspace would hold every row.
    return check_count("subspace_dim", subspace_dim, 1, n_columns - 1, "below the number of columns")


def _warn_of_noise(remedy: str, cause: str = "") -> None:
    message = f"{cause}The clustering is mostly noise. What would help: a larger epsilon, {remedy}."
    warnings.warn(message, MostlyNoiseWarning, stacklevel=3)
