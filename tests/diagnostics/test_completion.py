from itertools import pairwise

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.diagnostics.completion import altmin_steps, prediction_errors

RNG = np.random.default_rng(0)
TRUTH = RNG.standard_normal((150, 2)) @ RNG.standard_normal((2, 120))
DRAWS = RNG.random(TRUTH.shape)


def sample(share):
    return np.where(share > DRAWS, TRUTH, np.nan)


def test_prediction_errors_match_a_direct_count():
    model = nt.complete((["a", "a", "b"], [1, 2, 1], [1, 3, 5]), seed=0)
    users, items, values = ["a", "b", "c"], [3, 2, 1], np.array([4, 4, 3])
    errors, misses = prediction_errors(model, (users, items, values)), model.predict(users, items) - values
    assert (errors.rmse, errors.mae) == pytest.approx((np.mean(misses**2) ** 0.5, np.abs(misses).mean()))
    assert (errors.baseline_rmse, errors.baseline_mae) == pytest.approx(((5 / 3) ** 0.5, 1))
    assert (errors.ratings, errors.unknown_users, errors.unknown_items) == (3, 1, 1)


def test_sampling_error_shrinks_with_the_sample_and_vanishes_with_it_all():
    errors = [
        altmin_steps(sample(share), TRUTH, 2, ridge=False, seed=0)[0].sampling_error
        for share in (0.2, 0.6, 1)
    ]
    assert errors[0] > errors[1] > 1e-9 > errors[2]


def test_altmin_converges_as_a_noisy_power_method():
    steps = altmin_steps(sample(0.3), TRUTH, 2, ridge=False, seed=0)
    gap = np.linalg.svd(TRUTH, compute_uv=False)[1]
    for step, following in pairwise(steps[:9]):
        # The sampling error is proportional to the angle, so the two fall together.
        assert step.sampling_error < gap * step.angles.tan
        assert following.angles.tan < step.angles.tan / 2
    assert steps[-1].relative_error < 1e-8


def test_ids_must_be_positions_in_the_truth():
    with pytest.raises(ValueError, match="row and column numbers"):
        altmin_steps((["a"], [0], [1]), TRUTH, 1)
