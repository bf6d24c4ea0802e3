"""Recommendations from events that are private for each user. The argument is in docs/privacy.md."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device, require_memory, resolve_device
from npm_toolkit.data.limits import GRAM_COLUMNS
from npm_toolkit.data.randomness import Seed
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.users import ProtectedUsers
from npm_toolkit.reading.rating_input import event_format
from npm_toolkit.recommend import ranking_mechanism as mechanism
from npm_toolkit.recommend.catalogue import CATALOGUE_ADVICE, MAX_ITEMS_PER_USER, catalogued, public_catalogue
from npm_toolkit.recommend.ranking_model import RankingModel
from npm_toolkit.storage.ledger import Ledger
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.types import Columns, RatingData


def private_recommender(
    events: RatingData,
    *,
    epsilon: float,
    delta: float,
    items: Iterable[Any] | None = None,
    columns: Columns = None,
    min_rating: float | None = None,
    rank: int | None = None,
    max_items_per_user: int = MAX_ITEMS_PER_USER,
    allow_unusable: bool = False,
    ledger: Ledger | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> RankingModel:
    """Fit a recommender that may be published: it hides whether any one user's events took part.

    The model holds only the item side. Call `fold_in` with a user's own events to recommend to that user.
    It lists only items whose released counts stand above their noise, so its lists may be short.

    Parameters
    ----------
    events, columns, min_rating
        As for `recommender`. Here a pair counts once, however often it occurs.
        `events` may also be a Dask data frame.
    epsilon, delta, items, max_items_per_user, allow_unusable, ledger, seed, device
        As for `private_complete`. A seeded run is not private.
    rank : int, optional
        The most factors, 0 for popularity alone. By default it is chosen from released values.
    progress : bool
        Show a progress bar on stderr.

    Returns
    -------
    RankingModel
        With a `receipt`, and no users.

    Warns
    -----
    MostlyNoiseWarning
        If no taste stands above the noise, so that the model is little more than its list of popular items.

    References
    ----------
    F. McSherry and I. Mironov, "Differentially private recommender systems: building privacy into the Netflix
    Prize contenders", KDD 2009, for the noisy item covariance. The filter on it is that of `recommender`.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> users, items, _ = nt.datasets.ratings(2000, 50, 20_000, seed=0)
    >>> model = nt.private_recommender((users, items), epsilon=2, delta=1e-6, items=range(50))
    >>> len(model.fold_in((["me", "me"], [3, 8])).recommend("me", 3))
    3
    """
    parameters = PrivacyParameters(epsilon, delta, ledger, seed, "private_recommender")
    read = event_format(events, columns, min_rating, private=True)
    device = resolve_device(device, events)
    catalogue = public_catalogue(events, items)
    settings = mechanism.SETTINGS
    width = settings.most_rank if rank is None else check_count("rank", rank, 0, GRAM_COLUMNS)
    n_bytes = 8 * 4 * width * len(catalogue or ())
    require_memory(n_bytes, f"A private recommender of rank {width}", "Pass a lower rank.", device)

    users = ProtectedUsers(
        events, read, catalogue, max_items_per_user, parameters, device, allow_unusable=allow_unusable
    )
    users, counts, note = catalogued(users, catalogue, listed=items is not None)
    fit, has_tastes = mechanism.rank_items(users, counts, rank, progress)
    notes = [note]
    is_empty = not fit.biases.any()
    if len(users.catalogue) and (is_empty or (not has_tastes and rank != 0)):
        notes.append("The model is little more than its list of popular items.")
        if is_empty:
            notes[-1] += " That list is empty, as no item's count stands above its noise."
        message = f"{notes[-1]} What would help: more users or a larger epsilon."
        if catalogue is None:
            message += f" {CATALOGUE_ADVICE}"
        warnings.warn(message, MostlyNoiseWarning, stacklevel=2)
    return RankingModel(replace(fit, receipt=receipt_of(users, *notes)))
