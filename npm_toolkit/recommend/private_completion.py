"""Matrix completion that is private for each user. The argument is in docs/privacy.md."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device, require_memory, resolve_device
from npm_toolkit.data.limits import COVARIANCE_COLUMNS
from npm_toolkit.data.randomness import Seed
from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.ratings import ProtectedRatings
from npm_toolkit.privacy.user_table import ProtectedTable
from npm_toolkit.reading.rating_input import rating_format
from npm_toolkit.recommend.catalogue import MAX_ITEMS_PER_USER, catalogued, public_catalogue
from npm_toolkit.recommend.not_ratings import check_ratings
from npm_toolkit.recommend.rating_mechanism import SETTINGS, fit_ratings, release_user_count
from npm_toolkit.recommend.rating_mechanism import standardize as standardized
from npm_toolkit.recommend.rating_model import RatingModel
from npm_toolkit.recommend.rating_state import Scale
from npm_toolkit.recommend.table_mechanism import fit_table, has_unlike_columns
from npm_toolkit.storage.ledger import Ledger
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.svd.lengths import NO_LIMIT
from npm_toolkit.types import Columns, RatingData


def private_complete(
    ratings: RatingData,
    *,
    rating_range: tuple[float, float] | None = None,
    epsilon: float,
    delta: float,
    items: Iterable[Any] | None = None,
    columns: Columns = None,
    standardize: bool | None = None,
    rank: int | None = None,
    max_items_per_user: int = MAX_ITEMS_PER_USER,
    allow_unusable: bool = False,
    ledger: Ledger | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> RatingModel:
    """Fit a model that may be published: it hides whether any one user's ratings took part.

    The model holds only the item side. Call `fold_in` with a user's own ratings to predict for that user.

    Parameters
    ----------
    ratings : tuple, DataFrame, Dask DataFrame, sparse matrix, ndarray or Tensor
        As for `complete`. A user's rows may lie in any partitions of a Dask data frame.
        A `NotRatingsWarning` describes the raw data, so it is for the curator only.
    rating_range : (float, float)
        The lowest and highest possible rating, known without looking at the data. Ratings are clipped to it.
        A table with ``standardize=True`` needs none.
    epsilon, delta : float
        The guarantee. `delta` must be above 0, and should be well below one over the number of users.
    items : sequence, optional
        The public catalogue; other items' ratings are ignored. A matrix's columns are its catalogue.
        Otherwise items are selected privately, which keeps only popular ones and takes half of `delta`.
    columns : (user, item, rating), optional
        A data frame's columns for these roles. It is needed unless the user's column is called "user" or
        "user_id", in any case or spelling.
    standardize : bool, optional
        True fits a table, each of whose columns (items) has a unit of its own, from its released means and
        covariances. False fits ratings on one scale. By default a released test chooses, if there is a
        catalogue of at most 1,000 items.
    rank : int, optional
        The number of factors, 0 for biases only. By default it is chosen from released values.
    max_items_per_user : int
        Use at most this many of each user's ratings.
    allow_unusable : bool
        Run even if over 99% of the users have no item in the catalogue, which otherwise stops the call.
    ledger : Ledger, optional
        Charge the call to this ledger.
    seed : int, optional
        For tests only: a seeded run is not private.
    device : str or torch.device, optional
        ``"cpu"`` or ``"cuda"``.
    progress : bool
        Show a progress bar on stderr.

    Returns
    -------
    RatingModel
        With a `receipt`, and no users.

    References
    ----------
    F. McSherry and I. Mironov, "Differentially private recommender systems: building privacy into the Netflix
    Prize contenders", KDD 2009, for the biases and the item-item matrix.

    S. Chien, P. Jain, W. Krichene, S. Rendle, S. Song, A. Thakurta and L. Zhang, "Private alternating least
    squares: practical private matrix completion with tighter rates", ICML 2021, for releasing only the items.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> ratings = nt.datasets.ratings(2000, 50, 20_000, seed=0)
    >>> model = nt.private_complete(ratings, rating_range=(1, 5), epsilon=2, delta=1e-6, items=range(50))
    >>> mine = model.fold_in((["me", "me"], [3, 8], [5, 2]))
    >>> len(mine.recommend("me", 3))
    3
    """
    scale = None if standardize and rating_range is None else _range_scale(rating_range)
    parameters = PrivacyParameters(epsilon, delta, ledger, seed, "private_complete")
    device = resolve_device(device, ratings)
    catalogue = public_catalogue(ratings, items)
    width = _checked_width(catalogue, rank, device)
    check_ratings(ratings, columns, warn=not standardize, highest=scale.high if scale else -math.inf)

    read = rating_format(ratings, columns, private=True)
    table = ProtectedTable(
        ratings, read, catalogue, max_items_per_user, parameters, device, width, allow_unusable
    )
    if standardize:
        table, _, note = catalogued(table, catalogue, listed=items is not None)
        return RatingModel(fit_table(table, scale, rank, note))
    assert scale is not None
    users: ProtectedRatings = table.rescaled(scale.offset, scale.unit, (scale.low, scale.high))
    n_users = release_user_count(users)
    users, mean, spread = standardized(users, n_users)
    scale = replace(scale, offset=scale.offset + scale.unit * mean, unit=scale.unit * spread)
    users, counts, note = catalogued(users, catalogue, listed=items is not None)
    is_tested = standardize is None and catalogue is not None and len(catalogue) <= COVARIANCE_COLUMNS
    if is_tested and has_unlike_columns(table, scale):
        return RatingModel(fit_table(table, scale, rank, note))
    fit = fit_ratings(users, n_users, counts, scale, rank, progress)
    limits = f"[{scale.low:g}, {scale.high:g}]"
    return RatingModel(replace(fit, receipt=receipt_of(users, note, f"Ratings were clipped to {limits}.")))


def _range_scale(rating_range: Any) -> Scale:
    """Return the scale on which the possible ratings run from -2 to 2."""
    try:
        low, high = map(float, rating_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise ValueError(
            f"rating_range must be the lowest and the highest possible rating, such as (1, 5), not "
            f"{rating_range!r}. Take them from the rating scale, not from the data. "
            "For a table whose columns have units of their own, pass standardize=True instead."
        )
    # A table's arithmetic would overflow or vanish, and only after the charge.
    if max(-low, high, 1 / (high - low)) > NO_LIMIT:
        raise ValueError(
            f"rating_range must lie within ±{NO_LIMIT:g}, and be at least {1 / NO_LIMIT:g} wide. "
            "Narrow it, or rescale the ratings."
        )
    return Scale(low / 2 + high / 2, (high - low) / 4, low, high)


def _checked_width(catalogue: Ids | None, rank: int | None, device: torch.device) -> int:
    """Return the rank to make room for, unless it is out of range or would not fit."""
    n_items = None if catalogue is None else len(catalogue)
    width = (
        SETTINGS.max_rank if rank is None else check_count("rank", rank, 0, n_items, "the number of items")
    )
    # The items' packed covariances, twice. A selection has at least as many items as it has factors.
    n_bytes = 8 * (n_items or width) * (width + 1) * (width + 2)
    require_memory(n_bytes, f"A private model of rank {width}", "Lower the rank.", device)
    return width
