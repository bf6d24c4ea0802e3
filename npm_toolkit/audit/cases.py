"""Every mechanism that the library ships, called as a user would call it. A new mechanism gets a row here."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np

import npm_toolkit as nt
from npm_toolkit.audit import forms, neighbours
from npm_toolkit.audit.forms import LONG, SHORT, Form, matrix_forms, rating_forms, table_forms
from npm_toolkit.audit.neighbours import Pair
from npm_toolkit.cluster import private_mixture, private_people, private_topics
from npm_toolkit.conventions import USUAL_DELTA as DELTA
from npm_toolkit.data.matrix.inputs import open_rows
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.units import Edge, Entry, Row, Spectral
from npm_toolkit.recommend import ranking_mechanism
from npm_toolkit.svd import by_edge, lengths
from npm_toolkit.tables import preparation, table_estimator

# Small, because n runs cannot show an ε above about log(n/4): a larger claim could never be refuted.
EPSILON = 1.0
# Hubs are split off only at an ε at which randomized response flips few pairs.
_HUB_EPSILON = 2.0
# With few items completion takes the item-item method, and with many the power method.
_FEW_ITEMS = 6
_MANY_ITEMS = 40

# A case's `pairs` and `stored`.
Inputs = tuple[dict[str, Pair], dict[Form, Pair]]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    """A private `function` of (data, epsilon=, delta=, seed=), and the neighbours to try it on.

    `pairs` are passed as they are. Each of `stored` is first put into its form.
    """

    name: str
    function: Function
    delta: float
    pairs: dict[str, Pair]
    stored: dict[Form, Pair] = field(default_factory=dict)
    epsilon: float = EPSILON


def _patched(function: Function, module: Any, **attributes: Any) -> Function:
    """Return `function`, run with these attributes of `module` replaced, to force one of its routes."""
    # Without `partial`, `patch` would alter a function that it has wrapped before.
    return patch.multiple(module, **attributes)(partial(function))


def _tuned(function: Function, module: Any, **changes: Any) -> Function:
    return _patched(function, module, SETTINGS=replace(module.SETTINGS, **changes))


def _fit(
    estimator: Function, X: Any, seed: int, groups: Any = None, public: Any = None, **options: Any
) -> Any:
    return estimator(random_state=seed, **options).fit(X, groups=groups, public=public)


_PCA = partial(_fit, nt.PrivatePCA, n_components=2)
_SVD = partial(nt.private_svd, k=2)
_CLUSTER = partial(nt.private_cluster, n_clusters=2)
_CLUSTER_ROWS = partial(_CLUSTER, unit=Row(1))
_BY_DISTANCE = _patched(_CLUSTER_ROWS, private_people, _needs_a_graph=lambda *_: False)
_BY_DIRECTION = _patched(_CLUSTER_ROWS, private_people, _needs_a_graph=lambda *_: True)


def all_cases() -> list[Case]:
    of_tables = _svd_cases, _pca_cases, _sample_cases, _coarse_cases, _table_cases, _covariance_cases
    of_clusters = _clustering_cases, _people_cases, _projection_cases, _search_cases, _profile_cases
    groups = *of_tables, _public_cases, _completion_cases, _recommender_cases, *of_clusters, _graph_cases
    return [case for group in groups for case in group()]


def _gaussian_and_pure(
    name: str, function: Function, pairs: dict[str, Pair], stored: dict[Form, Pair]
) -> list[Case]:
    """A pure run makes the same queries, so its forms would reach no more code."""
    return [Case(name, function, DELTA, pairs, stored), Case(name, function, 0.0, pairs)]


def _by_person(name: str, function: Function) -> Case:
    pairs = {"a person with many rows": neighbours.with_person(SHORT)}
    return Case(f"{name}, by person", _by_first_column(function), DELTA, pairs)


def _rows() -> Inputs:
    return neighbours.row_pairs(), matrix_forms(neighbours.stored_rows)


def _entries(symmetric: bool) -> Inputs:
    stored = partial(neighbours.stored_entries, symmetric=symmetric)
    return neighbours.entry_pairs(symmetric), matrix_forms(stored)


def _tables(**fill: float) -> Inputs:
    pairs = {
        name: (first.fillna(fill), last.fillna(fill))
        for name, (first, last) in neighbours.table_pairs().items()
    }
    return pairs, table_forms(pairs["a person far outside the bounds"])


def _users(n_items: int) -> Inputs:
    return neighbours.user_pairs(n_items), rating_forms(neighbours.stored_users(n_items))


def _svd_cases() -> Iterator[Case]:
    rows = _rows()
    spectral = neighbours.spectral_pairs(), matrix_forms(neighbours.stored_spectral)
    settings: list[tuple[str, Any, str, Inputs]] = [
        ("Row, power", Row(1), "power", rows),
        ("Row, covariance", Row(1), "covariance", rows),
        ("Row, exponential", Row(1), "exponential", rows),
        ("Entry", Entry(1), "power", _entries(symmetric=False)),
        ("symmetric Entry", Entry(1, symmetric=True), "power", _entries(symmetric=True)),
        ("Spectral", Spectral(1), "power", spectral),
    ]
    for name, unit, method, (pairs, stored) in settings:
        deltas = (0.0,) if method == "exponential" else (DELTA, 0.0)
        function = partial(_SVD, unit=unit, method=method)
        yield from (
            Case(f"SVD, {name}", partial(function, refine=True), delta, pairs, stored) for delta in deltas
        )
        # An unrefined run makes the same queries, so its forms would reach no more code.
        yield from (
            Case(f"SVD, {name}, unrefined", partial(function, refine=False), delta, pairs) for delta in deltas
        )


def _pca_cases() -> Iterator[Case]:
    dense, stored = _rows()
    sparse = neighbours.as_sparse(dense)
    standardized = partial(_PCA, standardize=True)
    logged = partial(standardized, bounds=(-1, None), log=[0, 2])
    for delta in (DELTA, 0.0):
        yield Case("PCA, dense", partial(_PCA, bounds=(-1, 2)), delta, dense, stored)
        yield Case("PCA, sparse", partial(_PCA, bounds=(-1, 2)), delta, sparse)
        yield Case("PCA, sparse, power", partial(_PCA, max_norm=1, method="power"), delta, sparse, stored)
        yield Case("PCA, no bounds", _PCA, delta, dense)
        yield Case("PCA, standardized, no bounds", standardized, delta, dense, stored)
        yield Case("PCA, sparse, standardized, logarithms", logged, delta, sparse)
    yield Case("PCA, exponential", partial(standardized, method="exponential"), 0.0, dense)
    # Zero is within these bounds, so the zeros of sparse rows lie far from the centre.
    far = partial(_PCA, bounds=(0, 2 * neighbours.FAR))
    pairs = {"rows far from the origin": neighbours.far_rows(SHORT)}
    yield Case("PCA, far from the origin", far, DELTA, pairs, matrix_forms(neighbours.far_rows))


def _coarse_cases() -> Iterator[Case]:
    pair = neighbours.wide_column(LONG)
    inputs = (
        {"a row that alone fills a wide column": pair},
        dict.fromkeys((forms.BLOCKS, forms.COMPILED), pair),
    )
    functions: dict[str, Any] = {"SVD": partial(_SVD, unit=Row(1)), "PCA": partial(_PCA, max_norm=1)}
    for (name, function), method in product(functions.items(), ("power", "covariance")):
        coarse = _tuned(_patched(function, lengths, BLOCK_CELLS=1), lengths, least_coarse_columns=1)
        yield Case(f"{name}, coarse grid, {method}", partial(coarse, method=method), DELTA, *inputs)


def _sample_cases() -> Iterator[Case]:
    """The added person comes first, which would shift a sample that went by position."""

    def prepare(*args: Any, **choices: Any) -> preparation.Preparation:
        prepared = preparation.prepare(*args, **choices)
        return replace(prepared, radius=16 * prepared.radius)

    def sampled(n_people: int) -> Function:
        fit = partial(_PCA, standardize=True)
        return _tuned(fit, preparation, sample_signal=0, least_sample=n_people / 7, largest_sample=1)

    rows = nt.datasets.spiked(6000, SHORT, n_spikes=2, seed=0)
    pair = neighbours.with_row(rows, 1e9, 0)
    yield Case("PCA, from a sample", sampled(len(rows)), DELTA, {"a huge row": pair})
    # The sums that were taken ahead at so wide a radius must be taken again.
    too_wide = _patched(sampled(len(rows)), table_estimator, prepare=prepare)
    yield Case("PCA, from a sample whose radius is replaced", too_wide, DELTA, {"a huge row": pair})
    halved = _patched(_BY_DISTANCE, private_people, sample_of=lambda rows, n, _: (rows.sample(0.5), n / 2))
    yield Case("clusters, from a sample", halved, DELTA, {"a huge row": pair})
    rows = np.c_[np.arange(len(rows)) // 3, rows[:, 1:]]
    pair = rows, np.insert(rows, np.arange(0, len(rows), 99), np.r_[-1, np.full(SHORT - 1, 1e9)], axis=0)
    yield Case(
        "PCA, from a sample, by person",
        _by_first_column(sampled(len(rows) // 3)),
        DELTA,
        {"a person with many rows": pair},
        dict.fromkeys((forms.BLOCKS, forms.SPARSE_PARTS), pair),
    )


def _table_cases() -> Iterator[Case]:
    def cluster(X: Any, **options: Any) -> Any:
        # The projection is released from other rows, and is the same for both neighbours.
        earlier = table(tables["a person far outside the bounds"][0], 0, epsilon=EPSILON, delta=DELTA)
        return _CLUSTER_ROWS(X, projection=earlier, groups="person", **options)

    tables, stored = _tables()
    fit = partial(_PCA, missing="pairwise", standardize=True, groups="person")
    table = partial(fit, bounds=dict.fromkeys("abc", (-100, 100)), categories={"kind": ["x", "y"]})
    yield from _gaussian_and_pure("PCA of a table, by person", table, tables, stored)
    yield Case("PCA of complete rows, by person", partial(table, missing="drop"), DELTA, tables)
    unbounded = partial(table, bounds=None, log=["b"], method="power")
    yield Case("PCA of a table, no bounds, power", unbounded, DELTA, tables)
    yield Case("PCA of a table, not standardized", partial(table, standardize=False), DELTA, tables)
    yield Case("clustering of a table, an earlier PCA, by person", cluster, DELTA, tables)
    stored = matrix_forms(partial(neighbours.with_person, allows_missing=True))
    del stored[forms.DASK_ARRAY]  # Its rows cannot be matched with ids.
    pairs = {"a person with missing values": neighbours.with_person(SHORT, allows_missing=True)}
    standardized = _by_first_column(partial(fit, bounds=(-9, 9)))
    yield Case("PCA, standardized, by person", standardized, DELTA, pairs, stored)
    yield _by_person("SVD, power", partial(_SVD, unit=Row(1), method="power"))
    yield _by_person("clustering", partial(_CLUSTER_ROWS, subspace_dim=1))


def _covariance_cases() -> Iterator[Case]:
    """A covariance makes the queries of a PCA, so it needs no forms. It keeps more of their answers."""
    fit = partial(_fit, nt.PrivateCovariance)
    table = partial(fit, groups="person", categories={"kind": ["x", "y"]}, log=["b"], missing="mean")
    yield Case("covariance of a table, by person", table, DELTA, neighbours.table_pairs())
    bounded = partial(fit, bounds=(-1, 2), standardize=False)
    yield Case("covariance, not standardized", bounded, 0.0, neighbours.row_pairs())


def _public_cases() -> Iterator[Case]:
    """Public rows steer the queries, and must not change what one person can add to them."""

    def steered(function: Function, X: Any, **options: Any) -> Any:
        return function(X, public=nt.datasets.spiked(200, X.shape[1], n_spikes=2, seed=1), **options)

    svd = partial(_SVD, unit=Row(1))
    for name, function, delta in (
        ("SVD, power", partial(svd, method="power"), DELTA),
        ("SVD, exponential", svd, 0.0),
        ("PCA", _PCA, DELTA),
        ("standardized PCA", partial(_PCA, standardize=True), DELTA),
    ):
        yield Case(f"{name}, public rows", partial(steered, function), delta, neighbours.row_pairs())


def _by_first_column(function: Function) -> Function:
    """Take the people from column 0, in whatever form the matrix is stored."""

    def grouped(X: Any, **options: Any) -> Any:
        first = open_rows(X, schema=Schema(allows_missing=True)).stack(lambda block: block.dense()[:, 0])
        return function(X, groups=first, **options)

    return grouped


def _completion_cases() -> Iterator[Case]:
    fit = partial(
        nt.private_complete,
        rating_range=neighbours.RATING_RANGE,
        max_items_per_user=neighbours.MAX_ITEMS_PER_USER,
        allow_unusable=True,
    )
    for name, rank, n_items in (
        ("biases", 0, _FEW_ITEMS),
        ("item-item", 2, _FEW_ITEMS),
        ("power", 2, _MANY_ITEMS),
        ("chosen rank", None, _MANY_ITEMS),
    ):
        inputs = _users(n_items)
        yield Case(
            f"completion, {name}, catalogue", partial(fit, rank=rank, items=range(n_items)), DELTA, *inputs
        )
        yield Case(f"completion, {name}, selection", partial(fit, rank=rank), DELTA, *inputs)
    inputs = _users(_FEW_ITEMS)
    table = partial(fit, items=range(_FEW_ITEMS))
    yield Case("completion of a table", partial(table, standardize=True, rating_range=None), DELTA, *inputs)
    yield Case("completion of a table, selection", partial(fit, standardize=True), DELTA, inputs[0])
    # Beside this range every column is narrow, so the released test chooses the table.
    yield Case("completion of a table, by its test", partial(table, rating_range=(0, 1e6)), DELTA, inputs[0])


def _recommender_cases() -> Iterator[Case]:
    cap = neighbours.MAX_ITEMS_PER_USER
    fit = partial(nt.private_recommender, min_rating=2, allow_unusable=True, max_items_per_user=cap)
    listed = partial(fit, items=range(_MANY_ITEMS))
    inputs = _users(_MANY_ITEMS)
    yield Case("recommender, catalogue", listed, DELTA, *inputs)
    # A short head sends the other items through the power step.
    long_tail = _patched(partial(listed, rank=3), ranking_mechanism, GRAM_COLUMNS=12)
    yield Case("recommender, long tail", long_tail, DELTA, *inputs)
    yield Case("recommender, selection", fit, DELTA, *inputs)


def _clustering_cases() -> Iterator[Case]:
    rows = _rows()
    entries = _entries(symmetric=False)
    for delta in (DELTA, 0.0):
        for projection in ("sign", "subspace"):
            function = partial(_CLUSTER, unit=Entry(1), n_components=3, projection=projection)
            yield Case(f"clustering, Entry, {projection}", function, delta, *entries)
        # Pure runs make the same queries, and take long on long rows.
        stored = rows[1] if delta else {}
        yield Case(
            "clustering, Row, subspaces", partial(_CLUSTER_ROWS, subspace_dim=1), delta, rows[0], stored
        )
        yield Case("clustering, Row, by distance", _BY_DISTANCE, delta, rows[0], stored)
        yield Case("clustering, Row, by direction", _BY_DIRECTION, delta, rows[0], stored)
    sought = partial(_CLUSTER_ROWS, n_clusters="auto", n_components=2)
    yield Case("clustering, Row, compressed, auto", sought, DELTA, rows[0])


def _people_cases() -> Iterator[Case]:
    columns: dict[str, Any] = {
        "bounds": {"a": (-100, 100), "b": (0, None)},
        "categories": {"kind": ["x", "y"]},
    }
    fit = partial(_CLUSTER, **columns, log=["b"], missing="pairwise", groups="person")
    tables, stored = _tables()
    name = "clustering of a table, by person"
    yield from _gaussian_and_pure(name, fit, tables, stored)
    yield Case(f"{name}, complete rows, auto", partial(fit, n_clusters="auto", missing="drop"), DELTA, tables)


def _search_cases() -> Iterator[Case]:
    # The search for subspaces is made to run on any rows, in few rounds, and its mixture is kept.
    search = _patched(
        _BY_DIRECTION,
        private_mixture,
        _affordable_rounds=lambda *_: 3,
        MOST_ASYMMETRY=math.inf,
        _LEAST_GAP=0,
        _LEAST_LOSS=-math.inf,
    )
    name = "clustering, Row, a search for subspaces"
    yield from _gaussian_and_pure(name, search, neighbours.row_pairs(), {})
    yield _by_person(name, search)
    # Any rows are taken for texts. The skipped test makes a `count` and a `total`, as later steps do.
    topics = _patched(_CLUSTER_ROWS, private_topics, holds_topics=lambda *_, **__: True)
    yield from _gaussian_and_pure("clustering, Row, topics", topics, *_rows())
    yield _by_person("clustering, Row, topics", topics)


def _profile_cases() -> Iterator[Case]:
    further: dict[str, Any] = {"means_of": {"a": (-1, 1), "b": (0, 5)}, "shares_of": {"kind": ["x", "y"]}}
    fit = partial(_CLUSTER_ROWS, **further, groups="person")
    # Only the further columns may have missing values.
    yield from _gaussian_and_pure("clustering with profiles, by person", fit, *_tables(c=0))


def _projection_cases() -> Iterator[Case]:
    """The projection is released from other rows, and is the same for both neighbours."""
    pairs = {"a huge row": neighbours.row_pairs()["a huge row"]}
    others = pairs["a huge row"][0][::-1]
    with warnings.catch_warnings(action="ignore"):
        svd = nt.private_svd(others, 3, unit=Row(1), epsilon=EPSILON, delta=DELTA, seed=0)
        pca = nt.PrivatePCA(3, max_norm=1, epsilon=EPSILON, delta=DELTA, random_state=0).fit(others)
    for name, fit in ("by distance", _BY_DISTANCE), ("by direction", _BY_DIRECTION):
        yield Case(f"clustering, Row, an earlier SVD, {name}", partial(fit, projection=svd), DELTA, pairs)
        yield Case(f"clustering, Row, an earlier PCA, {name}", partial(fit, projection=pca), DELTA, pairs)


def _graph_cases() -> Iterator[Case]:
    svd = partial(_SVD, unit=Edge())
    pairs = neighbours.edge_pairs()
    stored = dict.fromkeys((forms.BLOCKS, forms.SPARSE_PARTS, forms.DASK_ARRAY), pairs["one more edge"])
    for name, choice in ("power", lambda *_: False), (by_edge.RESPONSE, lambda *_: True):
        yield Case(f"SVD, Edge, {name}", partial(svd, method=name), DELTA, pairs, stored)
        communities = _patched(partial(_CLUSTER, unit=Edge()), by_edge, prefers_response=choice)
        yield Case(f"communities, {name}", communities, DELTA, pairs)
    split = partial(svd, method="power")
    for delta in (DELTA, 0.0):
        yield Case("SVD, Edge, hub split", split, delta, neighbours.hub_pairs() | pairs, stored, _HUB_EPSILON)
    never = _patched(svd, by_edge, prefers_response=lambda *_: False)
    after_degrees = _patched(svd, by_edge, prefers_response=lambda _, k, degrees=None: degrees is not None)
    no_hubs = _tuned(never, by_edge, edges_per_flip=math.inf)
    for name, chosen in ("no hubs", no_hubs), ("some hubs", never), ("all hubs", after_degrees):
        yield Case(f"SVD, Edge, auto, {name}", chosen, DELTA, neighbours.hub_pairs(), epsilon=_HUB_EPSILON)
