"""Pairs of inputs that a privacy unit calls neighbours, for a bound of 1.

The first pair of each kind moves the releases furthest, so it is the one that is run many times.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from npm_toolkit import datasets

# Two inputs, the one with the extra row or user last.
Pair = tuple[Any, Any]

# Every id of the added user holds this, and is longer than any other id.
CANARY = "canary-7f3a9c1e5b2d8046-held-by-one-user-only"
RATING_RANGE = (1, 5)
# Low enough that a user who rated everything is capped.
MAX_ITEMS_PER_USER = 30
# Beside this, a spread of 1 is lost to cancellation in a sum of squares, yet float32 still holds it.
FAR = 2.0**20


def with_row(rows: np.ndarray, row: Any, at: int = 0) -> Pair:
    return rows, np.insert(rows, at, row, axis=0)


def row_pairs() -> dict[str, Pair]:
    rows = datasets.spiked(3000, 7, n_spikes=2, seed=0)
    cells = sparse.csr_array(rows * (abs(rows) > 0.2))
    # The last row is stored as 50 cells in one place. Their squares add up to under 1, and they to 5.
    arrays = (
        np.r_[cells.data, [0.1] * 50],
        np.r_[cells.indices, [0] * 50],
        np.r_[cells.indptr, cells.nnz + 50],
    )
    return {
        # A row with equal entries is the longest in summed magnitude.
        "an empty data set": with_row(np.empty((0, 3)), 1e9),
        "a huge row": with_row(rows, 1e100 * rows[0]),
        "a zero row": with_row(rows, 0),
        "repeated sparse coordinates": (cells, sparse.csr_array(arrays, shape=(3001, 7))),
    }


def wide_column(n_columns: int) -> Pair:
    """The added row lies along one axis, so on a coarse grid it alone needs more than 8 bits there."""
    rows = datasets.spiked(3000, n_columns, n_spikes=2, seed=0)
    return with_row(rows, 1e9 * np.eye(n_columns)[1], 1700)


def as_sparse(pairs: dict[str, Pair]) -> dict[str, Pair]:
    return {name: (sparse.csr_array(first), sparse.csr_array(last)) for name, (first, last) in pairs.items()}


def with_change(matrix: np.ndarray, row: int, column: int, symmetric: bool) -> Pair:
    changed = matrix.copy()
    changed[row, column] += 1
    if symmetric:
        changed[column, row] = changed[row, column]
    return matrix, changed


def entry_pairs(symmetric: bool) -> dict[str, Pair]:
    shape = (12, 12 if symmetric else 8)
    # The leading vectors sit on the changed cell, so the multiplier's longest row is the one that it meets.
    coherent = np.zeros(shape)
    scattered = np.random.default_rng(0).normal(size=shape)
    coherent[0, 1] = coherent[1, 0] = 1000
    scattered[3] *= 1e4
    if symmetric:
        scattered = scattered + scattered.T
    rows, columns = ([0, 5] * 4, [5, 0] * 4) if symmetric else ([0] * 4, [5] * 4)
    repeated = sparse.coo_array(([0.25] * len(rows), (rows, columns)), shape=shape)
    return {
        "a coherent matrix": with_change(coherent, 0, 1, symmetric),
        "a huge row": with_change(scattered, 3, 3, symmetric),
        "repeated sparse coordinates in an empty matrix": (sparse.coo_array(shape), repeated),
    }


def edge_pairs() -> dict[str, Pair]:
    graph = np.triu(np.random.default_rng(0).random((24, 24)) < 0.3, 1).astype(float)
    graph += graph.T
    graph[0, 1] = graph[1, 0] = 0
    heavy = graph.copy()
    heavy[0, 1] = heavy[1, 0] = heavy[2, 2] = 1e6
    repeated = sparse.coo_array((np.ones(8), ([0, 5] * 4, [5, 0] * 4)), shape=(24, 24))
    return {
        "one more edge": with_change(graph, 0, 1, symmetric=True),
        "a heavy edge and a loop": (graph, heavy),
        "a repeated edge in an empty graph": (sparse.coo_array((24, 24)), repeated),
    }


def hub_pairs() -> dict[str, Pair]:
    """Nodes 0 and 1 are hubs. The added edge is on either side of the split, or on the line between them."""
    graph = np.triu(np.random.default_rng(0).random((200, 200)) < 0.01, 1).astype(float)
    graph[:2, 3:] = 1
    graph[0, 1:3] = graph[2, 3] = 0
    graph += graph.T
    return {
        "an edge between two others": with_change(graph, 2, 3, symmetric=True),
        "an edge from a hub": with_change(graph, 0, 2, symmetric=True),
        "an edge between hubs": with_change(graph, 0, 1, symmetric=True),
    }


def spectral_pairs() -> dict[str, Pair]:
    rng = np.random.default_rng(0)
    # Orthonormal columns stretch every vector by the full bound.
    change = np.linalg.qr(rng.normal(size=(12, 8))).Q
    signal = 100 * rng.normal(size=(12, 2)) @ rng.normal(size=(2, 8))
    return {
        "a change of full rank": (signal, signal + change),
        "a flat change to an empty matrix": (np.zeros((12, 8)), np.full((12, 8), 96**-0.5)),
    }


def _coarse(shape: tuple[int, int]) -> np.ndarray:
    """Return normal values that float32 holds exactly, also after a change of the bound is added."""
    return np.round(np.random.default_rng(0).normal(size=shape) * 2**12) / 2**12


def stored_rows(n_columns: int) -> Pair:
    """Rows on both sides of the bound. A long one is added inside a late block, and moves those after it."""
    lengths = 2.0 ** (np.arange(200) % 5 - 2 - round(np.log2(n_columns) / 2))
    return with_row(_coarse((200, n_columns)) * lengths[:, None], 2.0**20, 101)


def far_rows(n_columns: int) -> Pair:
    """Rows within 1 of `FAR` in every column, and one in a corner of that box."""
    return with_row(FAR + np.round(2 * _coarse((200, n_columns))).clip(-8, 8) / 8, FAR + 1, 101)


def stored_entries(n_columns: int, symmetric: bool) -> Pair:
    """The leading vectors sit on the changed cell, which is in the last block and the last column."""
    matrix = _coarse((n_columns if symmetric else 14, n_columns))
    matrix[-2, -1] = 1000
    return with_change(matrix + matrix.T if symmetric else matrix, -2, -1, symmetric)


def stored_spectral(n_columns: int) -> Pair:
    matrix = 16 * _coarse((14, n_columns))
    return matrix, matrix + np.eye(14, n_columns)[::-1, ::-1]


def with_person(n_columns: int, allows_missing: bool = False) -> Pair:
    """Column 0 holds each row's person. The added one has many long rows, spread among the others'."""
    rows = stored_rows(n_columns)[0]
    rows[:, 0] = np.arange(len(rows)) % 70
    added = np.r_[-1, np.full(n_columns - 1, 2.0**20)]
    if allows_missing:
        rows[::3, 1] = added[1:-2] = np.nan
    return rows, np.insert(rows, np.arange(0, len(rows), 9), added, axis=0)


def table_pairs() -> dict[str, Pair]:
    """Frames with a person, three numbers that may be missing, and a category."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 3)) * [1, 10, 0.1], columns=["a", "b", "c"])
    frame = frame.mask(rng.random(frame.shape) < 0.1).assign(kind=rng.choice(["x", "y", "z"], 3000))
    frame.loc[::50, ["a", "b", "c"]] = np.nan
    frame["person"] = (np.arange(3000) // 2).astype(str)

    def plus(base: pd.DataFrame, *cells: Any) -> Pair:
        added = pd.DataFrame([[*cells, CANARY]] * 15, columns=frame.columns).astype(frame.dtypes)
        return base, pd.concat([base[:100], added, base[100:]], ignore_index=True)

    return {
        "a person alone": plus(frame[:0], 1e9, 1e9, 1e9, "x"),
        "a person far outside the bounds": plus(frame, 1e9, -1e9, 1e9, "y"),
        "a person with missing values and a new level": plus(frame, np.nan, np.nan, np.nan, CANARY),
    }


def with_user(ratings: tuple[Any, Any, Any], items: Any, values: Any) -> Pair:
    """Add the canary user's ratings, ahead of all others."""
    added = [f"user {CANARY}"] * len(items), items, values
    columns = zip(added, ratings, strict=True)
    return ratings, tuple(np.concatenate([np.array(new, dtype=object), old]) for new, old in columns)


def _other_users(n_items: int) -> tuple[Any, Any, Any]:
    return datasets.ratings(1200, n_items, 1200 * min(n_items // 2, 8), seed=0)


def stored_users(n_items: int) -> Pair:
    """One user gives every item the most extreme rating, three times over."""
    ratings = _other_users(n_items)
    items = np.arange(n_items).repeat(3).tolist()
    return with_user(ratings, items, [1e9 * (-1) ** item for item in items])


def user_pairs(n_items: int) -> dict[str, Pair]:
    """The others' items are numbered from 0 to `n_items` − 1."""
    ratings = _other_users(n_items)
    everything = [*range(n_items)]
    extremes = [1e9 * (-1) ** item for item in everything]
    lone = [f"item {number} {CANARY}" for number in range(2 * MAX_ITEMS_PER_USER)]
    return {
        "a user who rated everything": with_user(ratings, everything, extremes),
        "repeated pairs": with_user(ratings, [0, "0", 1] * 20, [5, 5, 1] * 20),
        "an item rated by one user": with_user(ratings, lone[:1], [5]),
        "an empty data set": with_user(([], [], []), everything + lone, extremes + [1] * len(lone)),
    }
