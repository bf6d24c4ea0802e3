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

from npm_toolkit import datasets
from npm_toolkit.audit import neighbours
from npm_toolkit.audit.forms import (
    BLOCKS,
    COMPILED,
    DASK_ARRAY,
    LONG,
    SHORT,
    SPARSE_PARTS,
    Form,
    matrix_forms,
    rating_forms,
    table_forms,
)
from npm_toolkit.audit.neighbours import Pair
from npm_toolkit.cluster import private_communities, private_mixture, private_people, private_topics
from npm_toolkit.cluster.private_clustering import private_cluster
from npm_toolkit.data.matrix.inputs import open_rows
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.units import Edge, Entry, Row, Spectral
from npm_toolkit.recommend import ranking_mechanism as mechanism
from npm_toolkit.recommend.private_completion import private_complete
from npm_toolkit.recommend.private_ranking import private_recommender
from npm_toolkit.svd import hubs, lengths
from npm_toolkit.svd.private import private_svd
from npm_toolkit.tables import preparation, table_estimator
from npm_toolkit.tables.covariance import PrivateCovariance
from npm_toolkit.tables.pca import PrivatePCA

# Small, because n runs cannot show an ε above about log(n/4): a larger claim could never be refuted.
EPSILON = 1.0
DELTA = 1e-6
# Hubs are split off only where flips are rare enough.
_HUB_EPSILON = 2.0
# The fewer items lead completion to the item-item method, and the more to the power method.
_FEW_ITEMS = 6
_MANY_ITEMS = 40

# A case's `pairs` and `stored`.
Inputs = tuple[dict[str, Pair], dict[Form, Pair]]


@dataclass(frozen=True)
class Case:
    """A private `function` of (data, epsilon=, delta=, seed=), and the neighbours to try it on.

    `pairs` are passed as they are. Each of `stored` is first put into its form.
    """

    name: str
    function: Callable[..., Any]
    delta: float
    pairs: dict[str, Pair]
    stored: dict[Form, Pair] = field(default_factory=dict)
    epsilon: float = EPSILON


def all_cases() -> list[Case]:
    return [
        *_svd_cases(),
        *_pca_cases(),
        *_coarse_cases(),
        *_table_cases(),
        *_covariance_cases(),
        *_completion_cases(),
        *_recommender_cases(),
        *_clustering_cases(),
        *_graph_cases(),
    ]


def _rows() -> Inputs:
    return neighbours.row_pairs(), matrix_forms(neighbours.stored_rows)


def _entries(symmetric: bool) -> Inputs:
    stored = partial(neighbours.stored_entries, symmetric=symmetric)
    return neighbours.entry_pairs(symmetric), matrix_forms(stored)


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
    for (name, unit, method, (pairs, stored)), refine, delta in product(
        settings, (True, False), (DELTA, 0.0)
    ):
        if method != "exponential" or not delta:
            function = partial(private_svd, k=2, unit=unit, method=method, refine=refine)
            if refine:
                yield Case(f"SVD, {name}", function, delta, pairs, stored)
            else:
                # It makes the same queries, so its forms would reach nothing more.
                yield Case(f"SVD, {name}, unrefined", function, delta, pairs)


def _pca_cases() -> Iterator[Case]:
    def fit(X: Any, seed: int, groups: Any = None, **options: Any) -> PrivatePCA:
        return PrivatePCA(2, random_state=seed, **options).fit(X, groups=groups)

    dense, stored = _rows()
    sparse = neighbours.as_sparse(dense)
    standardized = partial(fit, standardize=True)
    logged = partial(standardized, bounds=(-1, None), log=[0, 2])
    for delta in (DELTA, 0.0):
        yield Case("PCA, dense", partial(fit, bounds=(-1, 2)), delta, dense, stored)
        yield Case("PCA, sparse", partial(fit, bounds=(-1, 2)), delta, sparse)
        yield Case("PCA, sparse, power", partial(fit, max_norm=1, method="power"), delta, sparse, stored)
        yield Case("PCA, no bounds", fit, delta, dense)
        yield Case("PCA, standardized, no bounds", standardized, delta, dense, stored)
        yield Case("PCA, sparse, standardized, logarithms", logged, delta, sparse)
    yield Case("PCA, exponential", partial(standardized, method="exponential"), 0.0, dense)
    # Zero is within these bounds, so the zeros of sparse rows lie far from the centre.
    far = partial(fit, bounds=(0, 2 * neighbours.FAR))
    pairs = {"rows far from the origin": neighbours.far_rows(SHORT)}
    yield Case("PCA, far from the origin", far, DELTA, pairs, matrix_forms(neighbours.far_rows))
    yield from _sample_cases(standardized)


def _coarse_cases() -> Iterator[Case]:
    def on_coarse_grid(function: Callable[..., Any], X: Any, **options: Any) -> Any:
        with patch.multiple(
            lengths, SETTINGS=replace(lengths.SETTINGS, least_coarse_columns=1), BLOCK_CELLS=1
        ):
            return function(X, **options)

    def pca(X: Any, seed: int, **options: Any) -> PrivatePCA:
        return PrivatePCA(2, max_norm=1, random_state=seed, **options).fit(X)

    pair = neighbours.wide_column(LONG)
    inputs = {"a row that alone fills a wide column": pair}, dict.fromkeys((BLOCKS, COMPILED), pair)
    functions: dict[str, Any] = {"SVD": partial(private_svd, k=2, unit=Row(1)), "PCA": pca}
    for (name, function), method in product(functions.items(), ("power", "covariance")):
        coarse = partial(on_coarse_grid, function, method=method)
        yield Case(f"{name}, coarse grid, {method}", coarse, DELTA, *inputs)


def _sample_cases(fit: Callable[..., Any]) -> Iterator[Case]:
    """The added person comes first, which would shift a sample that went by position."""

    def sampled(n_people: int, X: Any, widening: float = 1, **options: Any) -> Any:
        def prepare(*args: Any, **choices: Any) -> preparation.Preparation:
            prepared = preparation.prepare(*args, **choices)
            return replace(prepared, radius=widening * prepared.radius)

        settings = replace(preparation.SETTINGS, sample_signal=0, least_sample=n_people / 7, largest_sample=1)
        with (
            patch.object(preparation, "SETTINGS", settings),
            patch.object(table_estimator, "prepare", prepare),
        ):
            return fit(X, **options)

    rows = datasets.spiked(6000, SHORT, n_spikes=2, seed=0)
    pair = neighbours.with_row(rows, 1e9, 0)
    yield Case("PCA, from a sample", partial(sampled, len(rows)), DELTA, {"a huge row": pair})
    # The sums that were taken ahead at so wide a radius must be taken again.
    too_wide = partial(sampled, len(rows), widening=16)
    yield Case("PCA, from a sample whose radius is replaced", too_wide, DELTA, {"a huge row": pair})
    rows = np.c_[np.arange(len(rows)) // 3, rows[:, 1:]]
    pair = rows, np.insert(rows, np.arange(0, len(rows), 99), np.r_[-1, np.full(SHORT - 1, 1e9)], axis=0)
    yield Case(
        "PCA, from a sample, by person",
        _by_first_column(partial(sampled, len(rows) // 3)),
        DELTA,
        {"a person with many rows": pair},
        dict.fromkeys((BLOCKS, SPARSE_PARTS), pair),
    )


def _table_cases() -> Iterator[Case]:
    def fit(X: Any, seed: int, groups: Any = "person", missing: Any = "pairwise", **options: Any) -> Any:
        return PrivatePCA(2, missing=missing, random_state=seed, **options).fit(X, groups=groups)

    def cluster(X: Any, **options: Any) -> Any:
        # The projection is released from other rows, and is the same for both neighbours.
        earlier = table(tables["a person far outside the bounds"][0], 0, epsilon=EPSILON, delta=DELTA)
        return private_cluster(X, 2, unit=Row(1), projection=earlier, groups="person", **options)

    tables = neighbours.table_pairs()
    table = partial(
        fit, bounds=dict.fromkeys("abc", (-100, 100)), categories={"kind": ["x", "y"]}, standardize=True
    )
    yield Case("PCA of a table, by person", table, DELTA, tables, table_forms(list(tables.values())[1]))
    yield Case("PCA of a table, by person", table, 0.0, tables)
    dropping = partial(table, missing="drop")
    yield Case("PCA of complete rows, by person", dropping, DELTA, tables)
    unbounded = partial(table, bounds=None, log=["b"], method="power")
    yield Case("PCA of a table, no bounds, power", unbounded, DELTA, tables)
    yield Case("PCA of a table, not standardized", partial(table, standardize=False), DELTA, tables)
    yield Case("clustering of a table, an earlier PCA, by person", cluster, DELTA, tables)
    stored = matrix_forms(partial(neighbours.with_person, allows_missing=True))
    del stored[DASK_ARRAY]  # Its rows cannot be matched with ids.
    pairs = {"a person with missing values": neighbours.with_person(SHORT, allows_missing=True)}
    standardized = _by_first_column(partial(fit, bounds=(-9, 9), standardize=True))
    yield Case("PCA, standardized, by person", standardized, DELTA, pairs, stored)
    pairs = {"a person with many rows": neighbours.with_person(SHORT)}
    for name, function in (
        ("SVD, power", partial(private_svd, k=2, unit=Row(1), method="power")),
        ("clustering", partial(private_cluster, n_clusters=2, unit=Row(1), subspace_dim=1)),
    ):
        yield Case(f"{name}, by person", _by_first_column(function), DELTA, pairs)


def _covariance_cases() -> Iterator[Case]:
    """It makes the queries of a PCA, so its forms would reach nothing more. It keeps more of the answers."""

    def fit(X: Any, seed: int, groups: Any = None, **options: Any) -> PrivateCovariance:
        return PrivateCovariance(random_state=seed, **options).fit(X, groups=groups)

    table = partial(fit, groups="person", categories={"kind": ["x", "y"]}, log=["b"], missing="mean")
    yield Case("covariance of a table, by person", table, DELTA, neighbours.table_pairs())
    bounded = partial(fit, bounds=(-1, 2), standardize=False)
    yield Case("covariance, not standardized", bounded, 0.0, neighbours.row_pairs())


def _by_first_column(function: Callable[..., Any]) -> Callable[..., Any]:
    """Take the people from column 0, in whatever form the matrix is stored."""

    def grouped(X: Any, **options: Any) -> Any:
        first = open_rows(X, schema=Schema(allows_missing=True)).stack(lambda block: block.dense()[:, 0])
        return function(X, groups=first, **options)

    return grouped


def _completion_cases() -> Iterator[Case]:
    fit = partial(
        private_complete,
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
        inputs = neighbours.user_pairs(n_items), rating_forms(neighbours.stored_users(n_items))
        yield Case(
            f"completion, {name}, catalogue", partial(fit, rank=rank, items=range(n_items)), DELTA, *inputs
        )
        yield Case(f"completion, {name}, selection", partial(fit, rank=rank), DELTA, *inputs)
    inputs = neighbours.user_pairs(_FEW_ITEMS), rating_forms(neighbours.stored_users(_FEW_ITEMS))
    table = partial(fit, items=range(_FEW_ITEMS))
    yield Case("completion of a table", partial(table, standardize=True, rating_range=None), DELTA, *inputs)
    # Beside this range every column is narrow, so the released test chooses the table.
    yield Case("completion of a table, by its test", partial(table, rating_range=(0, 1e6)), DELTA, inputs[0])


def _recommender_cases() -> Iterator[Case]:
    def fit(events: Any, head: int = mechanism.SETTINGS.head_items, **options: Any) -> Any:
        # A short head sends the other items through the power step.
        with patch.object(mechanism, "SETTINGS", replace(mechanism.SETTINGS, head_items=head)):
            return private_recommender(
                events,
                min_rating=2,
                allow_unusable=True,
                max_items_per_user=neighbours.MAX_ITEMS_PER_USER,
                **options,
            )

    inputs = neighbours.user_pairs(_MANY_ITEMS), rating_forms(neighbours.stored_users(_MANY_ITEMS))
    yield Case("recommender, catalogue", partial(fit, items=range(_MANY_ITEMS)), DELTA, *inputs)
    yield Case(
        "recommender, long tail", partial(fit, items=range(_MANY_ITEMS), head=12, rank=3), DELTA, *inputs
    )
    yield Case("recommender, selection", fit, DELTA, *inputs)


def _landmarks(least: float, X: Any, **options: Any) -> Any:
    """With a `least` of ∞ the rows go by distance, and with −∞ they fall back on their directions."""
    settings = replace(private_people.SETTINGS, least_for_graph=least, most_unexplained=least)
    with patch.object(private_people, "SETTINGS", settings):
        return private_cluster(X, 2, unit=Row(1), **options)


_BY_DISTANCE = partial(_landmarks, math.inf)
_BY_DIRECTION = partial(_landmarks, -math.inf)


def _clustering_cases() -> Iterator[Case]:
    fit = partial(private_cluster, n_clusters=2)
    rows = _rows()
    entries = _entries(symmetric=False)
    for delta in (DELTA, 0.0):
        for projection in ("sign", "subspace"):
            function = partial(fit, unit=Entry(1), n_components=3, projection=projection)
            yield Case(f"clustering, Entry, {projection}", function, delta, *entries)
        # Pure runs make the same queries, and take long on long rows.
        stored = rows[1] if delta else {}
        yield Case(
            "clustering, Row, subspaces", partial(fit, unit=Row(1), subspace_dim=1), delta, rows[0], stored
        )
        yield Case("clustering, Row, by distance", _BY_DISTANCE, delta, rows[0], stored)
        yield Case("clustering, Row, by direction", _BY_DIRECTION, delta, rows[0], stored)
    sought = partial(private_cluster, n_clusters="auto", unit=Row(1), n_components=2)
    yield Case("clustering, Row, compressed, auto", sought, DELTA, rows[0])
    yield from _people_cases()
    yield from _projection_cases()
    yield from _search_cases()
    yield from _topic_cases()
    yield from _profile_cases()


def _people_cases() -> Iterator[Case]:
    fit = partial(
        private_cluster,
        n_clusters=2,
        bounds={"a": (-100, 100), "b": (0, None)},
        categories={"kind": ["x", "y"]},
        log=["b"],
        missing="pairwise",
        groups="person",
    )
    tables = neighbours.table_pairs()
    name = "clustering of a table, by person"
    yield Case(name, fit, DELTA, tables, table_forms(list(tables.values())[1]))
    yield Case(name, fit, 0.0, tables)
    yield Case(f"{name}, complete rows, auto", partial(fit, n_clusters="auto", missing="drop"), DELTA, tables)


def _search_cases() -> Iterator[Case]:
    def fit(X: Any, **options: Any) -> Any:
        # The search is made to run on any rows, in few rounds, and its mixture is kept.
        always = replace(
            private_mixture.SETTINGS,
            longest_mean=math.inf,
            most_asymmetry=math.inf,
            most_rounds=3,
            least_gap=0,
            least_loss=-math.inf,
        )
        with (
            patch.object(private_mixture, "SETTINGS", always),
            patch.object(private_mixture, "_affordable_rounds", return_value=3),
        ):
            return _BY_DIRECTION(X, **options)

    name = "clustering, Row, a search for subspaces"
    yield Case(name, fit, DELTA, neighbours.row_pairs())
    yield Case(name, fit, 0.0, neighbours.row_pairs())
    pairs = {"a person with many rows": neighbours.with_person(SHORT)}
    yield Case(f"{name}, by person", _by_first_column(fit), DELTA, pairs)


def _topic_cases() -> Iterator[Case]:
    def fit(X: Any, **options: Any) -> Any:
        # Any rows are taken for texts. The test that this skips is a `total`, as the background is.
        with patch.object(private_topics, "holds_topics", return_value=True):
            return private_cluster(X, 2, unit=Row(1), **options)

    name = "clustering, Row, topics"
    yield Case(name, fit, DELTA, *_rows())
    yield Case(name, fit, 0.0, neighbours.row_pairs())
    pairs = {"a person with many rows": neighbours.with_person(SHORT)}
    yield Case(f"{name}, by person", _by_first_column(fit), DELTA, pairs)


def _profile_cases() -> Iterator[Case]:
    fit = partial(
        private_cluster,
        n_clusters=2,
        unit=Row(1),
        means_of={"a": (-1, 1), "b": (0, 5)},
        shares_of={"kind": ["x", "y"]},
        groups="person",
    )
    # Only the further columns may have missing values.
    tables = {
        name: (first.fillna({"c": 0}), last.fillna({"c": 0}))
        for name, (first, last) in neighbours.table_pairs().items()
    }
    name = "clustering with profiles, by person"
    yield Case(name, fit, DELTA, tables, table_forms(list(tables.values())[1]))
    yield Case(name, fit, 0.0, tables)


def _projection_cases() -> Iterator[Case]:
    """The projection is released from other rows, and is the same for both neighbours."""
    pairs = {"a huge row": neighbours.row_pairs()["a huge row"]}
    others = pairs["a huge row"][0][::-1]
    with warnings.catch_warnings(action="ignore"):
        svd = private_svd(others, 3, unit=Row(1), epsilon=EPSILON, delta=DELTA, seed=0)
        pca = PrivatePCA(3, max_norm=1, epsilon=EPSILON, delta=DELTA, random_state=0).fit(others)
    for name, fit in ("by distance", _BY_DISTANCE), ("by direction", _BY_DIRECTION):
        yield Case(f"clustering, Row, an earlier SVD, {name}", partial(fit, projection=svd), DELTA, pairs)
        yield Case(f"clustering, Row, an earlier PCA, {name}", partial(fit, projection=pca), DELTA, pairs)


def _graph_cases() -> Iterator[Case]:
    def communities(X: Any, ratio: float, **options: Any) -> Any:
        # The choice of mechanism is made to fall either way.
        with patch.object(
            private_communities, "SETTINGS", replace(private_communities.SETTINGS, noise_ratio=ratio)
        ):
            return private_cluster(X, 2, unit=Edge(), **options)

    def by_degrees(X: Any, edges_per_flip: float, **options: Any) -> Any:
        with patch.object(
            hubs, "SETTINGS", replace(hubs.SETTINGS, edges_per_flip=edges_per_flip, ordinary_degree=0)
        ):
            return private_svd(X, 2, unit=Edge(), **options)

    pairs = neighbours.edge_pairs()
    stored = dict.fromkeys((BLOCKS, SPARSE_PARTS, DASK_ARRAY), pairs["one more edge"])
    for name, ratio in (("power", 0), ("randomized-response", math.inf)):
        yield Case(
            f"SVD, Edge, {name}", partial(private_svd, k=2, unit=Edge(), method=name), DELTA, pairs, stored
        )
        yield Case(f"communities, {name}", partial(communities, ratio=ratio), DELTA, pairs)
    split = partial(private_svd, k=2, unit=Edge(), method="power")
    for delta in (DELTA, 0.0):
        yield Case("SVD, Edge, hub split", split, delta, neighbours.hub_pairs() | pairs, stored, _HUB_EPSILON)
    for name, least in (("no hubs", math.inf), ("some hubs", hubs.SETTINGS.edges_per_flip), ("all hubs", 0)):
        chosen = partial(by_degrees, edges_per_flip=least)
        yield Case(f"SVD, Edge, auto, {name}", chosen, DELTA, neighbours.hub_pairs(), epsilon=_HUB_EPSILON)
