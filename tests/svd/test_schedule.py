from dataclasses import replace

import numpy as np
import pytest
import torch

from npm_toolkit.linalg.shrinkage import Estimate
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd.schedule import SETTINGS, Reading, Schedule
from npm_toolkit.svd.solution import Request

N = 100
SCHEDULE = Schedule(Request(2), fewest=5, total=0.9, noise=4.0, pure=False)
USUAL_SHARE = 0.9 / 5
NORMS = torch.tensor([1.2, 1.0, 0.95], dtype=torch.float64)


def reading_at(snr, schedule=SCHEDULE, share=USUAL_SHARE, norms=NORMS):
    block = torch.zeros(N, 3)
    estimate = Estimate(block, norms, torch.ones(3), torch.ones(3), torch.ones(N))
    return schedule.read(Noisy(block, 1 / (snr * N**0.5)), estimate, share, slack=1.0)


def shares_of(schedule, next_reading, settled=False):
    """Run steps that read no data, and return their shares."""
    rng = np.random.default_rng(0)
    shares = []

    def step(basis, share, reading):
        shares.append(share)
        block = basis if settled else torch.from_numpy(rng.standard_normal((N, 3)))
        return Noisy(block, 1.0), next_reading()

    _, trace, _ = schedule.run(step, torch.eye(N, 3, dtype=torch.float64))
    assert len(trace) == len(shares)
    return shares


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_add_up_to_the_total_whatever_is_released(seed):
    rng = np.random.default_rng(seed)
    shares = shares_of(SCHEDULE, lambda: reading_at(10 ** rng.uniform(-3, 6)))
    assert sum(shares) == pytest.approx(0.9, abs=1e-12)
    assert min(shares) > 0
    assert 5 <= len(shares) <= SETTINGS.most_steps


def test_heavy_noise_gets_the_fewest_steps_with_equal_shares():
    assert shares_of(SCHEDULE, lambda: reading_at(0.01)) == pytest.approx(5 * [USUAL_SHARE], rel=1e-4)


def test_little_noise_buys_steps_and_favours_the_last():
    shares = shares_of(SCHEDULE, lambda: reading_at(100))
    assert len(shares) > 10
    assert shares[-1] > 2 * shares[-2]


def test_no_step_is_added_once_the_iterates_have_settled():
    assert len(shares_of(SCHEDULE, lambda: reading_at(100), settled=True)) == 5


def test_a_requested_number_of_steps_is_kept():
    fixed = replace(SCHEDULE, request=Request(2, iterations=5))
    assert len(shares_of(fixed, lambda: reading_at(100))) == 5


def test_pure_steps_and_wide_gaps_get_fewer_steps():
    steps = reading_at(100).steps
    assert reading_at(100, replace(SCHEDULE, pure=True)).steps < steps
    assert reading_at(100, norms=torch.tensor([1.2, 1.0, 0.01])).steps < steps


@pytest.mark.parametrize(("pure", "more_noise"), [(False, 2), (True, 4)])
def test_a_reading_allows_for_the_noise_of_a_smaller_share(pure, more_noise):
    schedule = replace(SCHEDULE, pure=pure)
    assert reading_at(40 / more_noise, schedule, USUAL_SHARE / 4).snr == pytest.approx(40)


def test_before_any_release_the_shares_are_equal():
    assert SCHEDULE.next_share(Reading(), 0.9, 5) == USUAL_SHARE
