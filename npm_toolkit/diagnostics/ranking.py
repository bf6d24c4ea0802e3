"""Exact scores of top-N lists. These figures are not private."""

# Lists are scored as positions, which a model keeps out of its public interface.
# ruff: noqa: SLF001

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.frames import as_frame
from npm_toolkit.data.ratings.ids import encode
from npm_toolkit.reading.roles import find_roles
from npm_toolkit.recommend.model import Model
from npm_toolkit.recommend.ranking_model import RankingModel


def top_n(
    model: Model, test_events: tuple[Any, ...] | pd.DataFrame, n: int = 10, *, repeats: bool = False
) -> dict[str, Any]:
    """Score each user's list of `n` items against held-out events, beside the list of popular items.

    Parameters
    ----------
    model : Model
        Fold the users into a private model first. An unknown user gets the popular items.
    test_events : tuple or DataFrame
        ``(users, items)``, or a data frame with those columns. Values are ignored, and repeats count once.
    n : int
        The length of the lists, which by default leave out the items that a user has already seen.
    repeats : bool
        Let all lists hold those items, as in `Model.recommend`.

    Returns
    -------
    dict
        ``recall``, the fraction of a user's test items in their list, and ``ndcg``, both averaged over the
        users with a test item; ``coverage``, the fraction of the model's items in any list; the same three
        with the prefix ``popular_``; ``n``; and the counts ``users``, ``unknown_users`` and
        ``unknown_items``. A test item that the model does not know counts as missed. With `repeats`, the
        prefix ``history_`` marks the scores of each user's own most frequent items, with no model.

    References
    ----------
    K. Järvelin and J. Kekäläinen, "Cumulated gain-based evaluation of IR techniques", ACM Transactions on
    Information Systems, 2002.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> model = nt.complete((["ann", "bo", "bo"], ["tea", "tea", "jam"], [4, 5, 3]))
    >>> top_n(model, (["ann"], ["jam"]), 1)["recall"]
    1.0
    """
    n = check_count("n", n)
    users, items = _users_and_items(test_events)
    user_ids, users = encode(users, "users")
    item_ids, items = encode(items, "items")
    if len(users) != len(items) or not len(users):
        raise ValueError(
            f"test_events has {len(users)} users and {len(items)} items. Give one of each for every event, "
            "and at least one event."
        )
    users, items = np.divmod(np.unique(users.astype(np.int64) * len(item_ids) + items), len(item_ids))
    catalogue = model._candidates(repeats)
    rows = model._users.ids.find(user_ids)
    columns = catalogue.find(item_ids)
    for what, positions in (("users", rows), ("items", columns)):
        if (positions < 0).all():
            model._warn_unknown(what)

    wanted = (users * len(catalogue) + columns[items])[columns[items] >= 0]
    # An unknown user, at -1, has seen nothing.
    seen = model._users.rated[np.full_like(rows, -1) if repeats else rows]
    rivals = {
        "": model._top(rows, n, np.empty(0, dtype=int), repeats)[0],
        "popular_": _popular_lists(model._by_popularity(), seen, n),
    }
    if repeats and isinstance(model, RankingModel):
        rivals["history_"] = _most_frequent(model._users.counts[rows], n)
    scores: dict[str, Any] = {}
    for prefix, lists in rivals.items():
        figures = _score(lists, wanted, np.bincount(users), len(catalogue), n)
        scores |= {prefix + name: float(figure) for name, figure in figures.items()}
    unknown = {"unknown_users": int((rows < 0).sum()), "unknown_items": int((columns < 0).sum())}
    return scores | {"n": n, "users": len(rows)} | unknown


def _users_and_items(events: Any) -> tuple[Any, Any]:
    if isinstance(events, tuple) and len(events) in (2, 3):
        return events[0], events[1]
    if not isinstance(events := as_frame(events), pd.DataFrame):
        raise TypeError("test_events must be a tuple (users, items), or a data frame with those columns.")
    names = [str(name) for name in events.columns]
    roles = find_roles(names, ("user", "item")) or find_roles(names, ("user", "item", "rating"))
    if roles is None:
        raise ValueError("Cannot tell the user and item columns of test_events. Pass a tuple (users, items).")
    return events.iloc[:, roles.positions[0]], events.iloc[:, roles.positions[1]]


def _popular_lists(order: np.ndarray, seen: scipy.sparse.csr_array, n: int) -> np.ndarray:
    """Return each user's first `n` unseen items of `order`, then -1 if they run out."""
    ranked = seen[:, order].sorted_indices().tocoo()
    # The j-th unseen item has rank j plus the number of seen items with at most j unseen ones before them.
    unseen_before = ranked.col - (np.arange(ranked.nnz) - np.searchsorted(ranked.row, ranked.row))
    skips = np.zeros((seen.shape[0], min(n, len(order)) + 1), dtype=np.int64)
    np.add.at(skips, (ranked.row, unseen_before.clip(max=skips.shape[1] - 1)), 1)
    ranks = (skips + 1).cumsum(axis=1)[:, :-1] - 1
    return np.append(order, -1)[ranks.clip(max=len(order))]


def _most_frequent(counts: scipy.sparse.csr_array, n: int) -> np.ndarray:
    """Return the columns of each row's `n` highest counts, then -1 if they run out."""
    cells = counts.tocoo()
    columns = cells.col[np.lexsort((-cells.data, cells.row))]
    places = np.arange(cells.nnz) - counts.indptr[cells.row]
    lists = np.full((counts.shape[0], min(n, counts.shape[1])), -1)
    lists[cells.row[places < n], places[places < n]] = columns[places < n]
    return lists


def _score(lists: np.ndarray, wanted: np.ndarray, counts: np.ndarray, n_items: int, n: int) -> dict[str, Any]:
    """`wanted` holds ``user * n_items + item`` for each test event, and `counts` each user's total."""
    hits = np.isin(np.arange(len(lists))[:, None] * n_items + lists, wanted) & (lists >= 0)
    ideal_hits = counts.clip(max=n)
    gains = 1 / np.log2(2 + np.arange(max(lists.shape[1], ideal_hits.max())))
    return {
        "recall": (hits.sum(axis=1) / counts).mean(),
        "ndcg": (hits @ gains[: lists.shape[1]] / gains.cumsum()[ideal_hits - 1]).mean(),
        "coverage": len(np.unique(lists[lists >= 0])) / max(n_items, 1),
    }
