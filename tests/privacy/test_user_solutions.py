import numpy as np
import pytest
import torch

from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.privacy import ratings
from npm_toolkit.reading.rating_input import as_ratings


@pytest.mark.parametrize("rank", [0, 4])
def test_each_user_gets_the_ridge_solution_of_their_own_ratings(rank, device):
    rng = np.random.default_rng(0)
    read = as_ratings(np.where(rng.random((40, 9)) < 0.4, rng.normal(size=(40, 9)), np.nan))
    items = rng.normal(size=(9, rank + 1))
    item_variances, patterns = rng.random((9, rank + 1)), rng.normal(size=(9, 2))
    weights, variances, noise = rng.normal(size=(3, rank + 1)), 0.1 + rng.random(rank + 1), 0.7
    arrays = items, item_variances, patterns, weights, variances
    model = ratings.PublicModel(*(torch.tensor(array, device=device) for array in arrays), noise)
    block = Observed.by_user(read, read.values, torch.device(device))
    # The first user keeps no rating, as when none of their items is in the catalogue.
    solved = ratings._Solved.of(model, block.take(block.rows > 0))

    for user in range(block.n_rows):
        own = (read.users == user) & (user > 0)
        rated = items[read.items[own]]
        design = np.c_[np.ones(len(rated)), rated[:, 1:]]
        direction = patterns[read.items[own]].sum(axis=0)
        prior_mean = np.r_[1, direction / (np.linalg.norm(direction) or 1)] @ weights
        ridge = noise / variances + np.r_[0, item_variances[read.items[own], 1:].sum(axis=0)]
        inverse = np.linalg.inv(design.T @ design + np.diag(ridge))
        expected = inverse @ (design.T @ (read.values[own] - rated[:, 0]) + noise / variances * prior_mean)
        np.testing.assert_allclose(solved.users[user].cpu(), expected, atol=1e-12)
        np.testing.assert_allclose(solved.variances[user].cpu(), noise * inverse.diagonal(), atol=1e-12)
