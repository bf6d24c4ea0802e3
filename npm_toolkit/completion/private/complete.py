"""Matrix completion that is private for each user. The argument is in docs/privacy.md."""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from npm_toolkit.completion.model.rating_model import Model
from npm_toolkit.completion.model.state import Fit, Scale
from npm_toolkit.completion.private.census import release_mean, release_user_count, standardize, take_census
from npm_toolkit.completion.private.items import MAX_POWER_RANK, fit_items
from npm_toolkit.completion.private.per_user import NOISE_VARIANCE, held_out_excess, user_prior
from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import Ratings, as_ratings, matrix_columns
from npm_toolkit.data.ratings.user_blocks import UserBlocks, capped
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.loop import Noisy, Record
from npm_toolkit.engine.systems import pack
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy import user_queries
from npm_toolkit.privacy.accounting import check_budget
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.ledger import Ledger
from npm_toolkit.privacy.units import User
from npm_toolkit.runtime.checks import check_count
from npm_toolkit.runtime.devices import Device, require_memory, resolve_device
from npm_toolkit.runtime.distributed import is_dask
from npm_toolkit.runtime.randomness import Seed, public_rng

# Clipping bounds a user's effect, not this cap, and the selection threshold grows only with its logarithm.
MAX_ITEMS_PER_USER = 1000
# The threshold is computed for every count up to the cap.
LARGEST_CAP = 10**7
# Without a catalogue, selection takes this share of the budget and this part of δ.
SELECTION_SHARE, SELECTION_DELTA_PART = 0.3, 0.5
# Few users' held-out squared errors lie further than this from the usual one.
ERROR_CAP = 2.0
MIN_NOISE = 0.05
CATALOGUE_ADVICE = "A public catalogue of items would help: it keeps every item and saves budget."


def private_complete(
    ratings: Any,
    *,
    rating_range: tuple[float, float] | None = None,
    epsilon: float,
    delta: float,
    items: Any = None,
    rank: int | None = None,
    max_items_per_user: int = MAX_ITEMS_PER_USER,
    ledger: Ledger | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> Model:
    """Fit a model that may be published: it hides whether any one user's ratings took part.

    The model holds only the item side. Call `fold_in` with a user's own ratings to predict for that user.

    Parameters
    ----------
    ratings : tuple, DataFrame, Dask DataFrame, sparse matrix, ndarray or Tensor
        As for `complete`. A user's rows may lie in any partitions of a Dask data frame.
    rating_range : (float, float)
        The lowest and highest possible rating, known without looking at the data. Ratings are clipped to it.
    epsilon, delta : float
        The guarantee. `delta` must be above 0, and should be well below one over the number of users.
    items : sequence, optional
        The public catalogue; other items' ratings are ignored. A matrix's columns are its catalogue.
        Otherwise items are selected privately, which keeps only popular ones and takes half of `delta`.
    rank : int, optional
        The number of factors, 0 for biases only. By default it is chosen from released values.
    max_items_per_user : int
        Use at most this many of each user's ratings.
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
    Model
        With a `receipt`, and no users.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> ratings = nt.datasets.ratings(2000, 50, 20_000, seed=0)
    >>> model = nt.private_complete(ratings, rating_range=(1, 5), epsilon=2, delta=1e-6, items=range(50))
    >>> mine = model.fold_in((["me", "me"], [3, 8], [5, 2]))
    >>> len(mine.recommend("me", 3))
    3
    """
    scale = _range_scale(rating_range)
    if check_budget(epsilon, delta)[1] == 0:
        raise ValueError("private_complete uses Gaussian noise, so delta must be above 0, such as 1e-6.")
    rng, device = public_rng(seed), resolve_device(device, ratings)
    cap = check_count("max_items_per_user", max_items_per_user, 1, LARGEST_CAP)
    if items is not None and not pd.api.types.is_list_like(items):
        raise TypeError(f"items must be a sequence of item ids, not {items!r}.")
    catalogue = matrix_columns(ratings) if items is None else encode(items, "items")[0]
    _check_size(catalogue, rank, device)
    selection_delta = SELECTION_DELTA_PART * delta if catalogue is None else 0.0
    budget = Budget(User(), epsilon, delta, seed=seed, ledger=ledger, selection_delta=selection_delta)

    users = (
        UserBlocks.shuffle(ratings, device)
        if is_dask(ratings)
        else UserBlocks.split(as_ratings(ratings), device)
    )
    listed = users.item_ids() if catalogue is None else catalogue
    users = users.map(partial(_lay_out, listed, cap, scale, device))
    n_users = release_user_count(users, budget)
    users, mean, spread = standardize(users, budget, n_users)
    counts, note = None, "The columns are public." if items is None else "The catalogue is public."
    if catalogue is None:
        users, catalogue, counts = _select_items(users, budget, listed, cap)
        note = f"{len(catalogue):,} items were selected privately. {CATALOGUE_ADVICE}"
    trace: list[Record] = []
    if len(catalogue):
        census = take_census(users, budget, n_users, counts)
        method, side, trace = fit_items(users, budget, census, rank, rng, progress)
    else:
        message = f"No item had enough raters to be selected. {CATALOGUE_ADVICE}"
        warnings.warn(message, MostlyNoiseWarning, stacklevel=2)
        method, side = "biases", Side.certain(torch.zeros(1, 0, dtype=torch.float64, device=device))
    excess = partial(held_out_excess, items=side[:-1])
    noise = NOISE_VARIANCE + release_mean(users, budget, n_users, excess, ERROR_CAP, "prediction error")

    prior = user_prior(side)
    unknown_user = Side(prior.weights[:1], pack(prior.covariance)[None])
    scale = replace(scale, offset=scale.offset + scale.unit * mean, unit=scale.unit * spread)
    receipt = budget.receipt(
        note, f"Ratings were clipped to [{scale.low:g}, {scale.high:g}], at most {cap:,} for a user."
    )
    return Model(
        Fit(method, catalogue, side, unknown_user, prior, max(noise, MIN_NOISE), scale, tuple(trace), receipt)
    )


def _range_scale(rating_range: Any) -> Scale:
    """Return the scale on which the possible ratings run from -2 to 2."""
    try:
        low, high = map(float, rating_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise ValueError(
            f"rating_range must be the lowest and the highest possible rating, such as (1, 5), not "
            f"{rating_range!r}. Take them from the rating scale, not from the data."
        )
    return Scale(low / 2 + high / 2, (high - low) / 4, low, high)


def _check_size(catalogue: Ids | None, rank: int | None, device: torch.device) -> None:
    if catalogue is not None and not len(catalogue):
        raise ValueError("items is empty. List the catalogue, or leave items out to select them privately.")
    n_items = None if catalogue is None else len(catalogue)
    width = MAX_POWER_RANK if rank is None else check_count("rank", rank, 0, n_items, "the number of items")
    # The items' packed covariances, twice. A selection has at least as many items as it has factors.
    n_bytes = 8 * (n_items or width) * (width + 1) * (width + 2)
    require_memory(n_bytes, f"A private model of rank {width}", "Lower the rank.", device)


def _select_items(users: UserBlocks, budget: Budget, seen: Ids, cap: int) -> tuple[UserBlocks, Ids, Noisy]:
    """Release the items whose noisy counts pass a threshold. Return their ratings, ids and counts."""
    query = user_queries.item_counts(users)
    names, counts = budget.select(query, seen.text.tolist(), cap, SELECTION_SHARE, "item selection")
    selected = Ids.from_text(names)
    positions = torch.as_tensor(selected.find(seen), dtype=torch.int32, device=users.device)

    def renumbered(block: Observed) -> Observed:
        columns = block.of_columns(positions)
        return replace(block, columns=columns, n_columns=len(names)).take(columns >= 0)

    return users.map(renumbered), selected, counts


def _lay_out(catalogue: Ids, cap: int, scale: Scale, device: torch.device, ratings: Ratings) -> Observed:
    ratings = capped(ratings.within(catalogue), cap)
    return Observed.by_user(ratings, scale.to_values(np.clip(ratings.values, scale.low, scale.high)), device)
