"""What each user computes from their own ratings and released values alone.

The constants are for ratings that have been scaled to a spread of 1.
"""

import torch
from torch import Tensor

from npm_toolkit.completion.model.prior import Prior
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.engine.half_step import Side, half_step

# What public rating data suggest: users' biases and the rating noise have about these variances.
USER_BIAS_VARIANCE, NOISE_VARIANCE = 0.25, 0.7
# One in this many of a user's ratings is held out when a model is checked.
HOLD_OUT_EVERY = 5


def user_prior(items: Side) -> Prior:
    """Return the prior of a user. Factors have variance 1, so the items' factors carry the scale."""
    variances = items.means.new_tensor([USER_BIAS_VARIANCE] + [1.0] * items.factors.shape[1])
    return Prior.constant(torch.zeros_like(variances), variances.diag(), len(items.means))


def solve_users(block: Observed, items: Side) -> Side:
    return half_step(block, items, NOISE_VARIANCE * torch.linalg.inv(user_prior(items).covariance))


def unbiased_values(block: Observed, users: Side, items: Side) -> Tensor:
    """Return each rating less its user's and its item's bias."""
    return block.values - block.of_rows(users.biases) - block.of_columns(items.biases)


def unit_length(block: Observed, cells: Tensor) -> Tensor:
    """Scale each user's `cells` to length 1. Zeros stay zero."""
    norms = block.totals(cells.square()).sqrt()
    return cells / block.of_rows(torch.where(norms > 0, norms, 1.0))


def user_means(block: Observed, cells: Tensor) -> Tensor:
    return block.totals(cells) / block.counts.clamp(min=1)


def held_out_excess(block: Observed, items: Side) -> Tensor:
    """Return by how much each user's mean squared error exceeds `NOISE_VARIANCE`.

    It is measured on a few of the user's ratings, predicted from the others.
    """
    places = torch.arange(len(block.values), device=block.values.device) - block.of_rows(block.offsets)
    is_held = places % HOLD_OUT_EVERY == 1
    held, users = block.take(is_held), solve_users(block.take(~is_held), items)
    errors = unbiased_values(held, users, items) - held.products(users.factors, items.factors)
    return user_means(held, errors.square() - NOISE_VARIANCE)
