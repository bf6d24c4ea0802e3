"""Join several releases into one, by post-processing."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from npm_toolkit.recommend.combined_ranking import pooled_fit
from npm_toolkit.recommend.ranking_model import RankingModel
from npm_toolkit.storage.public_receipt import combined_receipt

# ruff: noqa: SLF001


def combine(releases: Iterable[Any], *, same_people: bool) -> Any:
    """Join releases of the same columns, or private ranking models. This reads no data and spends no budget.

    Parameters
    ----------
    releases : sequence of PrivateCovariance, or of RankingModel
        A `PrivatePCA` stands for its `release_`. Models may differ in their catalogues.
    same_people : bool
        False says that nobody is in two releases, as for separate hospitals. The result describes all the
        people together, and has the largest of the releases' ε and δ. True says that they may be in all. The
        releases are then averaged by their noise, and their costs compose.

    Returns
    -------
    PrivateCovariance or RankingModel
        A model holds no users: call `fold_in` on it.

    Raises
    ------
    ValueError
        If the releases differ in their columns, bounds or what they protect, or if one is given twice.
    """
    if not isinstance(same_people, bool | np.bool_):
        raise TypeError(f"same_people must be True or False, not {same_people!r}.")
    if not isinstance(releases, Iterable) or isinstance(releases, str):
        raise TypeError(f"Pass a list of releases, not {type(releases).__name__}.")
    given = list(releases)
    if not given:
        raise ValueError("There are no releases to combine.")
    join = _joined_models if isinstance(given[0], RankingModel) else _joined_covariances
    return join(given, bool(same_people))


def _joined_models(models: list[Any], same_people: bool) -> RankingModel:
    for number, model in enumerate(models, 1):
        if not isinstance(model, RankingModel):
            raise TypeError(f"A ranking model cannot be combined with a {type(model).__name__}.")
        if model.receipt is None:
            raise ValueError(f"Model {number} is not private. Fit one model to all the events instead.")
        if model._fit.counts is None:
            raise ValueError(f"Model {number} is from before version 0.3, and kept no counts. Leave it out.")
    fits = [model._fit for model in models]
    _refuse_repeats([source for fit in fits for source in fit.sources])
    if len(fits) == 1:
        return RankingModel(fits[0])
    receipt = combined_receipt([fit.receipt for fit in fits], same_people=same_people)
    return RankingModel(pooled_fit(fits, [fit.counts for fit in fits], receipt, same_people))


def _joined_covariances(releases: list[Any], same_people: bool) -> Any:
    # This imports scikit-learn and torch, which models do not need.
    from npm_toolkit.tables.combined_tables import as_covariance, joined_tables

    given = [as_covariance(each) for each in releases]
    sources = [source for each in given for source in each._sources]
    _refuse_repeats(sources)
    return given[0] if len(given) == 1 else joined_tables(given, sources, same_people)


def _refuse_repeats(sources: list[str]) -> None:
    if len(set(sources)) < len(sources):
        raise ValueError("One release is given twice, or is already inside a combined one. Give it once.")
