import math

import dp_accounting
import pytest
from dp_accounting.pld import PLDAccountant
from scipy.stats import norm

from npm_toolkit.privacy.accounting import gaussian_epsilon, gaussian_mu, log_delta, selection_threshold


@pytest.mark.parametrize("delta", [1e-3, 1e-6, 1e-12])
@pytest.mark.parametrize("epsilon", [0.01, 0.1, 1, 10, 100])
def test_the_curve_agrees_with_dp_accounting(epsilon, delta):
    sigma = dp_accounting.get_sigma_gaussian(epsilon, delta)
    assert 1 / gaussian_mu(epsilon, delta) == pytest.approx(sigma, rel=1e-6)
    assert gaussian_epsilon(1 / sigma, delta) == pytest.approx(epsilon, rel=1e-6)


def test_composition_agrees_with_a_numerical_accountant():
    scales = [3.0, 5.0, 8.0]
    accountant = PLDAccountant()
    for scale in scales:
        accountant.compose(dp_accounting.GaussianDpEvent(scale))
    mu = math.hypot(*(1 / scale for scale in scales))
    assert gaussian_epsilon(mu, 1e-6) == pytest.approx(accountant.get_epsilon(1e-6), rel=1e-4)


@pytest.mark.parametrize("delta", [0.5, 1e-6, 1e-100])
@pytest.mark.parametrize("epsilon", [1e-4, 1, 1e3, 1e4, 1e9])
def test_calibration_is_tight_and_errs_toward_more_noise(epsilon, delta):
    mu = gaussian_mu(epsilon, delta)
    assert log_delta(epsilon, mu) <= math.log(delta) < log_delta(epsilon, mu * (1 + 1e-6))


@pytest.mark.parametrize("scale", [0.01, 1, 30])
def test_no_count_of_own_items_passes_the_threshold_more_often_than_delta(scale):
    threshold = selection_threshold(scale, 50, 1e-6)
    odds = [-math.expm1(t * norm.logcdf(threshold, t**-0.5, scale)) for t in range(1, 51)]
    assert max(odds) == pytest.approx(1e-6, rel=1e-6)
