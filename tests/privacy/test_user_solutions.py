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
    block = Observed.by_user(read, read.values, torch.device(device))
    # The first user keeps no rating, as when none of their items is in the catalogue.
    solved = ratings._Solved.of(torch.tensor(items, device=device), block.take(block.rows > 0))

    ridge = np.diag(ratings.NOISE_VARIANCE / np.r_[ratings.USER_BIAS_VARIANCE, np.ones(rank)])
    for user in range(block.n_rows):
        own = (read.users == user) & (user > 0)
        rated = items[read.items[own]]
        design = np.c_[np.ones(len(rated)), rated[:, 1:]]
        inverse = np.linalg.inv(design.T @ design + ridge)
        expected = inverse @ design.T @ (read.values[own] - rated[:, 0])
        np.testing.assert_allclose(solved.users[user].cpu(), expected, atol=1e-12)
        np.testing.assert_allclose(solved.variances[user].cpu(), inverse.diagonal()[1:], atol=1e-12)
