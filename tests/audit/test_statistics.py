import numpy as np
import pytest
from scipy.stats import binomtest, norm

from npm_toolkit.audit.cases import all_cases
from npm_toolkit.audit.runs import run_and_replay
from npm_toolkit.audit.statistics import epsilon_lower_bound, log_likelihood_ratio


def test_bound_is_the_ratio_of_exact_binomial_limits_on_the_held_out_runs():
    without, within = np.tile([1.0] + [0] * 9, 400), np.tile([1.0] * 5 + [0] * 5, 400)
    false_rate, true_rate = (binomtest(hits, 3000).proportion_ci(0.95) for hits in (300, 1500))
    expected = np.log((true_rate.low - 0.01) / false_rate.high)
    assert epsilon_lower_bound(without, within, 0.01) == pytest.approx(expected)
    assert epsilon_lower_bound(-within, -without, 0.01) == pytest.approx(expected)


def test_bound_is_close_to_the_epsilon_of_laplace_noise_and_seldom_above():
    samples = np.random.default_rng(0).laplace(size=(100, 2, 4000))
    bounds = np.array([epsilon_lower_bound(without, within + 1, 0) for without, within in samples])
    assert np.median(bounds) > 0.8
    assert (bounds > 1).mean() <= 0.05


def test_likelihood_ratio_agrees_with_the_gaussian_density():
    case = next(case for case in all_cases() if case.name == "SVD, Entry")
    recorded, replayed = run_and_replay(case, *case.pairs["a coherent matrix"], seed=0)
    first, second = (
        sum(norm.logpdf(draw.noisy, draw.exact, draw.scale).sum() for draw in run.draws)
        for run in (recorded, replayed)
    )
    assert log_likelihood_ratio(recorded, replayed) == pytest.approx(first - second)
