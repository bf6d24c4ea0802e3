"""The prior over a user's or an item's factors, and folding in: solving new users under that prior."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import Ratings
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.recommend.half_step import BandedObserved, Posterior, half_step, pack
from npm_toolkit.recommend.model import joined_users
from npm_toolkit.recommend.rating_state import Beliefs, Fit, KnownUsers, StoredPrior
from npm_toolkit.tensors import without_autocast


@dataclass(frozen=True, eq=False)
class Prior:
    """A Gaussian over a row's [bias, factors], whose mean is `weights` applied to the row's `features`."""

    weights: Tensor
    covariance: Tensor
    patterns: Tensor
    log_count_range: Tensor

    def features(self, observed: Observed) -> Tensor:
        """Return for each row: 1, its log count, and the direction of its columns' summed patterns."""
        low, high = self.log_count_range
        activity = observed.counts.to(low.dtype).log1p().clamp(low, high)[:, None] - (low + high) / 2
        return torch.cat([torch.ones_like(activity), activity, unit_rows(observed.sum(self.patterns))], dim=1)

    def posterior(self, observed: Observed, features: Tensor, other: Posterior, noise: float) -> Posterior:
        """Return the belief about each row after its ratings, whose noise has variance `noise`."""
        ridge = (noise * torch.linalg.inv(self.covariance)).to(features.dtype)
        return half_step(observed, other, ridge, features @ self.weights, noise)


def newcomer(posterior: Posterior, counts: Tensor) -> Posterior:
    """Return one row for an unknown id: the mean and covariance of the quarter with the fewest ratings."""
    fewest = counts <= counts.kthvalue(1 + len(counts) // 4).values
    mean = posterior.means[fewest].mean(dim=0, keepdim=True)
    deviations = posterior.means[fewest] - mean
    scatter = pack(deviations.T @ deviations) / len(deviations)
    return Posterior(mean, scatter + posterior.covariances[fewest].mean(dim=0, keepdim=True))


@without_autocast()
def with_users(fit: Fit, known: KnownUsers, ratings: Ratings, device: torch.device) -> KnownUsers:
    """Return the users of `ratings`, followed by the other known users."""
    n_users = len(ratings.user_ids)
    n_items = len(fit.item_ids)
    n_bytes = 2 * n_users * fit.unknown_user.covariances.nbytes
    require_memory(n_bytes, f"Folding in {n_users:,} users", "Fold in fewer at a time.", device)

    items = fit.items
    stored = fit.prior
    if fit.receipt is None:
        used = ratings.within(fit.item_ids)
    else:
        used = _with_unknown_items(ratings, fit)
        rows = np.arange(int(used.items.max(initial=n_items)) + 1).clip(max=n_items)
        items = items[rows]
        stored = replace(stored, patterns=stored.patterns[rows])
    values = fit.to_values(used.values, used.items).astype(items.means.dtype)
    observed = replace(BandedObserved.by_user(used, values, device), n_columns=len(items.means))
    prior = Prior(**_tensors(stored, device))
    posterior = prior.posterior(
        observed, prior.features(observed), Posterior(**_tensors(items, device)), fit.noise
    )
    if not posterior.means.isfinite().all():
        raise ValueError("ratings holds values far beyond the model's own scale. Check their units.")
    mean_ratings = np.bincount(ratings.users, ratings.values) / np.bincount(ratings.users)
    ids, rated, kept = joined_users(known, ratings, fit.item_ids)
    beliefs = Beliefs.of(posterior).followed_by(known.side[kept])
    return KnownUsers(ids, beliefs, rated, np.append(mean_ratings, known.mean_ratings[kept]))


def _tensors(stored: Beliefs | StoredPrior, device: torch.device) -> dict[str, torch.Tensor]:
    # torch takes no read-only array, and a pickle that is mapped from a file gives those.
    return {
        name: torch.from_numpy(np.require(array, requirements="W")).to(device)
        for name, array in vars(stored).items()
    }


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
