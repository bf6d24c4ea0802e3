"""The prior over a user's or an item's factors, and folding in: solving new users under that prior."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import Ratings
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.recommend.half_step import BandedObserved, half_step, pack
from npm_toolkit.recommend.model import joined_users
from npm_toolkit.recommend.rating_state import Fit, KnownUsers, Posterior, Prior
from npm_toolkit.tensors import to_numpy, without_autocast


def features_of(observed: Observed, prior: Prior) -> Tensor:
    """Return for each row: 1, its log count, and the direction of its columns' summed patterns."""
    low, high = prior.log_count_range
    activity = observed.counts.to(low.dtype).log1p().clamp(low, high)[:, None] - (low + high) / 2
    return torch.cat([torch.ones_like(activity), activity, unit_rows(observed.sum(prior.patterns))], dim=1)


def posterior_of(
    observed: Observed, prior: Prior, features: Tensor, other: Posterior, noise: float
) -> Posterior:
    """Return the belief about each row after its ratings, whose noise has variance `noise`."""
    ridge = (noise * torch.linalg.inv(prior.covariance)).to(features.dtype)
    return half_step(observed, other, ridge, features @ prior.weights, noise)


def rarest_quarter(counts: Tensor) -> Tensor:
    """Mark the rows with the fewest ratings, which an unknown id is taken to resemble."""
    return counts <= counts.kthvalue(1 + len(counts) // 4).values


def newcomer(posterior: Posterior, counts: Tensor) -> Posterior:
    """Return a model's row for an unknown id: the mean and covariance of the `rarest_quarter`."""
    fewest = rarest_quarter(counts)
    mean = posterior.means[fewest].mean(dim=0, keepdim=True)
    deviations = posterior.means[fewest] - mean
    scatter = pack(deviations.T @ deviations) / len(deviations)
    return Posterior(mean, scatter + posterior.covariances[fewest].mean(dim=0, keepdim=True)).map(to_numpy)


@without_autocast()
def with_users(fit: Fit, known: KnownUsers, ratings: Ratings, device: torch.device) -> KnownUsers:
    """Return the users of `ratings`, followed by the other known users."""
    n_users = len(ratings.user_ids)
    n_items = len(fit.item_ids)
    n_bytes = 2 * n_users * fit.unknown_user.covariances.nbytes
    require_memory(n_bytes, f"Folding in {n_users:,} users", "Fold in fewer at a time.", device)

    items = fit.items
    prior = fit.prior
    used = listed = ratings.within(fit.item_ids)
    if fit.receipt is not None:
        used = _with_unknown_items(ratings, fit)
        rows = np.arange(int(used.items.max(initial=n_items)) + 1).clip(max=n_items)
        items = items[rows]
        prior = replace(prior, patterns=prior.patterns[rows])
    values = fit.to_values(used.values, used.items).astype(items.means.dtype)
    observed = replace(BandedObserved.by_user(used, values, device), n_columns=len(items.means))

    def to_device(array: np.ndarray) -> Tensor:
        # torch takes no read-only array, and a pickle that is mapped from a file gives those.
        return torch.from_numpy(np.require(array, requirements="W")).to(device)

    prior = prior.map(to_device)
    posterior = posterior_of(observed, prior, features_of(observed, prior), items.map(to_device), fit.noise)
    if not posterior.means.isfinite().all():
        raise ValueError("ratings holds values far beyond the model's own scale. Check their units.")
    mean_ratings = np.bincount(ratings.users, ratings.values) / np.bincount(ratings.users)
    ids, rated, kept = joined_users(known, listed)
    side = posterior.map(to_numpy).followed_by(known.side[kept])
    return KnownUsers(ids, side, rated, np.append(mean_ratings, known.mean_ratings[kept]))


def _with_unknown_items(ratings: Ratings, fit: Fit) -> Ratings:
    """Number the ratings by a private model's items. It may lack most, which still show the user's bias.

    Each of a user's unknown items gets its own column past the last, as a GPU needs distinct, sorted columns.
    """
    found = fit.item_ids.find(ratings.item_ids).astype(np.int32)[ratings.items]
    order = np.lexsort((found < 0, ratings.users))
    items = found[order]
    unknown = found[order] < 0
    owners = ratings.users[unknown]
    items[unknown] = len(fit.item_ids) + np.arange(len(owners)) - np.searchsorted(owners, owners)
    return replace(ratings, items=items, values=ratings.values[order].clip(fit.scale.low, fit.scale.high))
