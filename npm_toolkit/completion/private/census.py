"""The first releases of a private fit: how many users there are, how they rate, and what is popular."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npm_toolkit.completion.private.per_user import unit_length, user_means
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.user_blocks import UserBlocks
from npm_toolkit.engine.loop import Noisy
from npm_toolkit.privacy import user_queries
from npm_toolkit.privacy.budget import Budget

# A single number needs little of the budget: every user adds to it.
NUMBER_SHARE = 0.01
POPULARITY_SHARE, WEIGHTS_SHARE = 0.05, 0.05
# A user weighs an item by its popularity to this power, which moves signal to the items that lack it.
WEIGHT_EXPONENT = -0.25
# On a range of 4, ratings have a spread near 1. The floor keeps constant ratings from dividing by zero.
MIN_SPREAD = 0.02


@dataclass(frozen=True)
class Census:
    """Released values only. `popularity` and `weight_sums` are floored at the size of their noise.

    `signal` is the size of a typical item's weight sum, over the noise of a release of the whole budget.
    """

    n_users: float
    popularity: Tensor
    weight_sums: Tensor
    mean_weight: float
    signal: float

    def weights(self, block: Observed) -> Tensor:
        """Return the weight of each rating. A user's weights have length 1."""
        return _weights(block, self.popularity)

    def variances(self, privacy_variance: float, rating_variance: float) -> Tensor:
        """Return the variance of each item's weighted mean: privacy noise, and that of having few raters."""
        return (
            privacy_variance + rating_variance * self.mean_weight * self.weight_sums
        ) / self.weight_sums**2


def release_user_count(users: UserBlocks, budget: Budget) -> float:
    query = user_queries.user_total(users, lambda block: block.values.new_ones(block.n_rows), 1.0)
    count = budget.release(query, NUMBER_SHARE, "user count")
    return max(float(count.value), count.scale, 1.0)


def release_mean(
    users: UserBlocks,
    budget: Budget,
    n_users: float,
    statistic: Callable[[Observed], Tensor],
    cap: float,
    name: str,
) -> float:
    """Release the users' mean of a statistic within ±`cap`, shrunk toward 0 as far as the noise calls for."""
    total = budget.release(user_queries.user_total(users, statistic, cap), NUMBER_SHARE, name)
    mean = float(total.value) / n_users / (1 + (total.scale / n_users / (cap / 3)) ** 2)
    return min(max(mean, -cap), cap)


def standardize(users: UserBlocks, budget: Budget, n_users: float) -> tuple[UserBlocks, float, float]:
    """Release the mean and spread of ratings from -2 to 2, and return the ratings in those units too."""
    mean = release_mean(
        users, budget, n_users, lambda block: user_means(block, block.values), 2, "mean rating"
    )

    def excess_spread(block: Observed) -> Tensor:
        return user_means(block, (block.values - mean).square()).sqrt() - 1

    spread = max(1 + release_mean(users, budget, n_users, excess_spread, 1, "rating spread"), MIN_SPREAD)
    return users.map(lambda block: replace(block, values=(block.values - mean) / spread)), mean, spread


def take_census(users: UserBlocks, budget: Budget, n_users: float, counts: Noisy | None) -> Census:
    """Release the items' weight sums, and their `counts` unless selection has given those."""
    if counts is None:
        counts = budget.release(user_queries.item_counts(users), POPULARITY_SHARE, "item counts")
    popularity = counts.value.clamp(min=counts.scale)
    query = user_queries.item_sums(users, lambda block: _weights(block, popularity), 1.0)
    sums = budget.release(query, WEIGHTS_SHARE, "item weights")
    # Each user's squared weights add up to 1, so this is the weights' own weighted mean.
    mean_weight = n_users / max(float(sums.value.sum()), n_users)
    typical_sum = math.sqrt(max(float(sums.value.square().mean()) - sums.scale**2, 0))
    signal = typical_sum / budget.noise_scale(1, 1)
    return Census(n_users, popularity, sums.value.clamp(min=sums.scale), mean_weight, signal)


def _weights(block: Observed, popularity: Tensor) -> Tensor:
    return unit_length(block, block.of_columns(torch.pow(popularity, WEIGHT_EXPONENT)))
