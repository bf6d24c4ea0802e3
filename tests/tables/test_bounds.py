import numpy as np
import pytest

import npm_toolkit as nt

X = np.random.default_rng(0).random((3000, 3))


@pytest.mark.parametrize(
    "declared",
    [
        {"bounds": (0, 1e-170)},
        {"bounds": (0, [1, 1e-80, 1])},
        {"bounds": (1e120, None)},
        {"bounds": (None, -1e200), "log": [0]},
        {"max_norm": 1e-99},
        {"max_norm": 1e99},
    ],
)
def test_absurd_bounds_are_refused_before_the_charge(declared):
    ledger = nt.Ledger(1, 1e-6)
    with pytest.raises(ValueError, match="Rescale the data"):
        nt.PrivatePCA(2, epsilon=1, delta=1e-6, ledger=ledger, **declared).fit(X)
    assert ledger.spent == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("high", [1e-50, 1e50, 1e99])
@pytest.mark.parametrize("standardize", [True, False])
def test_the_most_extreme_bounds_that_are_accepted_run(high, standardize):
    pca = nt.PrivatePCA(2, epsilon=1, delta=1e-6, bounds=(0, high), standardize=standardize, random_state=0)
    assert np.isfinite(pca.fit(X * min(high, 1e50)).explained_variance_noise_).all()


@pytest.mark.parametrize("max_norm", [1e-99, 1e99])
def test_an_absurd_length_of_rows_is_refused_before_the_charge(max_norm):
    ledger = nt.Ledger(1, 1e-6)
    with pytest.raises(ValueError, match="Rescale the data"):
        nt.private_svd(X * max_norm, 2, unit=nt.Row(max_norm), epsilon=1, delta=1e-6, ledger=ledger)
    assert ledger.spent == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_column_with_equal_bounds_can_be_standardized():
    random = np.random.default_rng(0)
    X = random.random((6000, 3)) + random.random((6000, 1))
    settings = {"epsilon": 2, "delta": 1e-6, "standardize": True, "random_state": 0}
    with pytest.warns(UserWarning, match="unreliable: 0"):
        pca = nt.PrivatePCA(1, bounds={0: (3, 3), 1: None, 2: None}, **settings).fit(X)
    assert pca.mean_ == pytest.approx([3, 1, 1], abs=0.02)
    assert abs(pca.components_[0]) == pytest.approx([0, 0.5**0.5, 0.5**0.5], abs=0.05)
