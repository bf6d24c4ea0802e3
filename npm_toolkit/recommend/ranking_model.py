"""A model that ranks items from events, and its file."""

from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse

from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.reading.event_log import EventLog, read_log
from npm_toolkit.recommend.model import Model, joined_users
from npm_toolkit.recommend.popularity import ItemCounts
from npm_toolkit.recommend.ranking_state import Histories, RankingFit, joined_counts
from npm_toolkit.recommend.scoring import dots
from npm_toolkit.storage.archive import Archive, plain_ids, read_ids
from npm_toolkit.types import Columns, Device, RatingData


def damped(counts: np.ndarray) -> np.ndarray:
    """Return √log₂(1 + count): one event weighs 1, and no habit drowns out the rest of a history."""
    return np.sqrt(np.log2(1 + counts)).astype(np.float32)


class RankingModel(Model):
    """Ranks items for users, as returned by `recommender` and `private_recommender`.

    Its scores put one user's items in order, and are no ratings or probabilities.
    """

    _KIND = "ranking model"
    _fit: RankingFit
    _users: Histories

    def fold_in(
        self,
        events: RatingData,
        *,
        columns: Columns = None,
        min_rating: float | None = None,
        time: Any = None,
        time_format: str | None = None,
        now: Any = None,
        half_life: float | None = None,
        device: Device = None,
    ) -> Self:
        """Return a new model that also knows the users in `events`. The items stay as they are.

        Each user's vector comes from their own events alone. A user who is already known is replaced, so
        pass their whole history. What a private model then recommends to a user is for that user only.

        Parameters
        ----------
        events, columns, min_rating
            As for `recommender`. Counts and repeated rows add up, for ``recommend(repeats=True)``.
        time : column label or sequence, optional
            When each event took place, as dates or Unix seconds. Old events then count less as repeats.
        time_format : {"day-first", "month-first", "yyyymmdd", "days", "seconds"} or str, optional
            How to read times that are ambiguous, such as 03/04/2024 or a spreadsheet's 45385,
            or any ``strptime`` pattern.
        now : date or number, optional
            Age counts from this time, and by default from each user's own last event. No age is below 0.
        half_life : float, optional
            The days in which an event loses half its weight: 90 by default.
        device : str or torch.device, optional
            Checked, but not used: the work is one sparse product on the CPU.

        Returns
        -------
        RankingModel
        """
        log = read_log(events, columns, min_rating, time, time_format, now, half_life)
        if device is not None:
            from npm_toolkit.data.devices import resolve_device

            # One sparse product is too little work to move, but a wrong device is still refused.
            resolve_device(device)
        return type(self)(self._fit, with_users(self._fit, self._users, log))

    def item_table(self) -> pd.DataFrame:
        """Return each item's id, bias, weight and factors, for a serving system.

        A user's vector is Σ weight²·factors / √(Σ weight²) over their items, and an item's score is its bias
        plus that vector times its factors. The manual says how counts enter, and which items are not listed.

        Returns
        -------
        DataFrame
            A row for each item: ``item``, ``bias``, ``weight``, and ``factor_1`` to ``factor_k``.
        """
        table = super().item_table()
        table.insert(2, "weight", self._fit.weights)
        return table

    @property
    def personalized_user_ids(self) -> np.ndarray:
        """The users who have an item with factors. The others get the popular items, as unknown users do."""
        # The last vector is that of an unknown user.
        return self.user_ids[self._users.vectors[:-1].any(axis=1)]

    @property
    def _listed(self) -> np.ndarray:
        return super()._listed if self._fit.counts is None else self._fit.counts.shrunk > 0

    def _candidates(self, repeats: bool) -> Ids:
        own = self._fit.item_ids
        return Ids(own.text.append(self._users.other_items.text)) if repeats else own

    def _list_scores(self, rows: np.ndarray, repeats: bool) -> np.ndarray:
        if not repeats:
            return super()._list_scores(rows, repeats)
        own = self._users.counts[rows].tocoo()
        modelled = self._scores(rows)
        largest = np.abs(modelled).max(axis=1, keepdims=True, initial=np.finfo(np.float32).tiny)
        scores = np.zeros(own.shape)
        scores[:, : modelled.shape[1]] = modelled / largest
        blended = scores[own.row, own.col] + own.data
        np.copyto(scores, -np.inf, where=~np.pad(self._listed, (0, len(self._users.other_items))))
        scores[own.row, own.col] = blended
        return scores

    def _predictions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if not len(self._fit.item_ids):
            return np.zeros(len(rows))
        scores = dots(self._users.vectors, self._fit.factors, rows, columns) + self._fit.biases[columns]
        return np.where(columns < 0, 0.0, scores)

    @staticmethod
    def _contents(fit: RankingFit, users: Histories) -> tuple[dict[str, Any], dict[str, Any]]:
        header = {
            "uses_counts": fit.uses_counts,
            "sources": list(fit.sources),
            "other_items": plain_ids(users.other_items),
        }
        return header, {
            "item_factors": fit.factors,
            "item_weights": fit.weights,
            "item_biases": fit.biases,
            "item_counts": fit.counts and fit.counts.values,
            "item_noise": fit.counts and fit.counts.noise,
            "user_vectors": users.vectors,
            "history_offsets": users.counts.indptr,
            "history_items": users.counts.indices,
            "history_counts": users.counts.data,
        }

    @staticmethod
    def _read_sides(archive: Archive) -> tuple[RankingFit, Histories]:
        def take(name: str, *shape: int | None) -> np.ndarray:
            return archive.array(name, *shape).astype(np.float32, copy=False)

        item_ids = read_ids(archive.header["items"])
        user_ids = read_ids(archive.header["users"])
        n_items = len(item_ids)
        n_users = len(user_ids) + 1
        counts = None
        if "item_counts" in archive.arrays:
            counts = ItemCounts(take("item_counts", n_items), take("item_noise", n_items))
            if (counts.noise <= 0).any():
                raise ValueError("item_noise is not above 0")
        fit = RankingFit(
            str(archive.header["method"]),
            item_ids,
            take("item_factors", n_items, None),
            take("item_weights", n_items),
            take("item_biases", n_items),
            archive.trace,
            archive.receipt,
            counts,
            tuple(map(str, archive.header.get("sources", ()))),
            bool(archive.header.get("uses_counts")),
        )
        vectors = take("user_vectors", n_users, fit.factors.shape[1])
        rated = archive.pattern("rated", n_users, n_items)
        if "history_counts" not in archive.arrays:
            return fit, Histories.uncounted(user_ids, vectors, rated)
        others = read_ids(archive.header["other_items"])
        history = archive.pattern("history", n_users, n_items + len(others))
        history.data = archive.array("history_counts", history.nnz).astype(float)
        return fit, Histories(user_ids, vectors, rated, history, others)


def with_users(fit: RankingFit, known: Histories, log: EventLog) -> Histories:
    """Return the users of `log`, followed by the other known users."""
    new = log.pairs.within(fit.item_ids)
    ids, rated, kept = joined_users(known, new)
    cells = fit.weights[new.items] * (damped(new.values) if fit.uses_counts else 1)
    rows = scipy.sparse.csr_array((cells, (new.users, new.items)), (len(new.user_ids), len(fit.item_ids)))
    norms = np.sqrt(rows.power(2).sum(axis=1))
    vectors = rows @ (fit.factors * fit.weights[:, None]) / np.where(norms > 0, norms, 1)[:, None]
    vectors = np.vstack([vectors, known.vectors[kept]])
    return Histories(ids, vectors, rated, *joined_counts(known, kept, log, fit.item_ids))
