import numpy as np
import pytest
import torch

from npm_toolkit.reading.rating_input import as_ratings
from npm_toolkit.recommend.half_step import (
    BandedObserved,
    half_step,
    pack,
    solve_in_place,
    sweep_on_device,
    unpack,
)
from npm_toolkit.recommend.rating_state import Posterior


def test_sums_over_bands_of_columns_match_a_dense_product():
    rng = np.random.default_rng(0)
    ratings = as_ratings(np.where(rng.random((9, 30_000)) < 0.5, 1.0, np.nan))
    observed = BandedObserved.by_user(ratings, ratings.values.astype(np.float32), torch.device("cpu"))
    pattern, table = np.zeros((9, observed.n_columns)), rng.integers(9, size=(observed.n_columns, 3))
    pattern[ratings.users, ratings.items] = 1
    np.testing.assert_array_equal(observed.sum(torch.tensor(table).float()), pattern @ table)


def positive_definite(rng, count, size):
    roots = rng.standard_normal((count, size, 2 * size))
    return roots @ roots.mT / size


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-3)])
@pytest.mark.parametrize("rank", [0, 3, 33])
def test_half_step_solves_the_expected_normal_equations(rank, dtype, tolerance, device):
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random((70, 9)) < 0.7)
    ratings = as_ratings((users, items, rng.standard_normal(len(users))))
    means, covariances = rng.standard_normal((9, rank + 1)), positive_definite(rng, 9, rank + 1)
    ridge, centres = positive_definite(rng, 1, rank + 1)[0], rng.standard_normal((70, rank + 1))

    def tensor(array):
        return torch.tensor(array.astype(dtype), device=device)

    observed = BandedObserved.by_user(ratings, ratings.values.astype(dtype), torch.device(device))
    other = Posterior(tensor(means), pack(tensor(covariances)))
    solved = half_step(observed, other, tensor(ridge), tensor(centres), 0.5)

    for user in range(70):
        gram, right = ridge.copy(), ridge @ centres[user]
        own = ratings.users == user
        for item, value in zip(ratings.items[own], ratings.values[own], strict=True):
            design = np.r_[1, means[item, 1:]]
            gram += np.outer(design, design) + np.pad(covariances[item, 1:, 1:], (1, 0))
            right += (value - means[item, 0]) * design - np.r_[0, covariances[item, 0, 1:]]
        np.testing.assert_allclose(solved.means[user].cpu(), np.linalg.solve(gram, right), atol=tolerance)
        np.testing.assert_allclose(
            unpack(solved.covariances[user]).cpu(), np.linalg.inv(gram) / 2, atol=tolerance
        )


@pytest.mark.parametrize(
    "solve", [solve_in_place, lambda matrices, right: sweep_on_device(matrices, right, 1e-15)]
)
def test_a_singular_system_spoils_neither_itself_nor_the_rest(solve, device):
    rng = np.random.default_rng(0)
    matrices = positive_definite(rng, 1500, 12)
    matrices[0], matrices[1] = 0, 1
    right = (matrices @ rng.standard_normal((1500, 12, 1)))[..., 0]
    packed, solutions = pack(torch.tensor(matrices, device=device)), torch.tensor(right, device=device)
    solve(packed, solutions)
    np.testing.assert_allclose((matrices @ solutions.cpu().numpy()[..., None])[..., 0], right, atol=1e-9)
    np.testing.assert_allclose(unpack(packed).cpu()[2:], np.linalg.inv(matrices[2:]), atol=1e-9)
