import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import npm_toolkit as nt
from npm_toolkit.diagnostics.svd import captured_variance

DIGITS, LABELS = load_digits(return_X_y=True)


def pca(k=4, **options):
    return nt.PrivatePCA(k, **{"epsilon": 4, "delta": 1e-6, "bounds": (0, 16), "random_state": 0} | options)


def test_scikit_learn_accepts_it():
    forbidden = {"check_estimators_empty_data_messages": "The row count is private, so zero rows must run."}
    results = check_estimator(pca(1), expected_failed_checks=forbidden, on_skip=None)
    assert {result["check_name"] for result in results if result["status"] == "xfail"} == set(forbidden)


@pytest.mark.parametrize("options", [{}, {"method": "power"}, {"delta": 0}])
def test_a_large_budget_gives_scikit_learns_pca(options, device):
    ours, theirs = pca(epsilon=1e5, device=device, **options).fit(DIGITS), PCA(4).fit(DIGITS)
    for name in ("explained_variance_", "explained_variance_ratio_", "singular_values_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=0.01)
    np.testing.assert_allclose(ours.mean_, theirs.mean_, atol=0.05)
    np.testing.assert_allclose(abs(ours.components_ @ theirs.components_.T), np.eye(4), atol=0.03)
    restored = [model.inverse_transform(model.transform(DIGITS)) for model in (ours, theirs)]
    assert abs(restored[0] - restored[1]).mean() < 0.05


@pytest.mark.parametrize(
    ("shift", "scale", "options"),
    [
        (0, 1, {"bounds": (-1000, 1000)}),
        (0, 1, {"bounds": (np.zeros(64), np.arange(16, 80))}),
        (0, 1, {"bounds": None, "max_norm": 500}),
        (1e4, 1, {"bounds": (0, 2e4)}),
        (0, 1e8, {"bounds": (0, 16e8)}),
        (0, 1e-8, {"bounds": (0, 16e-8)}),
    ],
)
def test_the_radius_follows_the_data_however_loose_the_bounds(shift, scale, options):
    fitted = pca(**options).fit(DIGITS * scale + shift)
    assert 30 < fitted.radius_ / scale < 55
    assert fitted.receipt_.unit == nt.Row(fitted.radius_)
    assert captured_variance(DIGITS - DIGITS.mean(axis=0), fitted.components_) > 0.98


@pytest.mark.parametrize("method", ["covariance", "power"])
def test_sparse_input_gives_the_dense_result(method):
    dense = pca(method=method).fit_transform(DIGITS)
    fitted = pca(method=method).fit(sparse.csr_array(DIGITS))
    # Each of the 64 cells of a sparse row may be rounded a step apart from the dense one.
    steps = 8 * 2**-20 * fitted.radius_
    np.testing.assert_allclose(fitted.transform(sparse.csr_array(DIGITS)), dense, atol=steps)


def test_sparse_input_that_could_not_be_made_dense_is_centred():
    assert pca(1).fit(sparse.eye_array(200_000, 100_000)).components_.shape == (1, 100_000)


def test_it_works_in_a_pipeline_with_named_columns():
    frame = pd.DataFrame(DIGITS).add_prefix("pixel")
    model = make_pipeline(pca(15).set_output(transform="pandas"), RidgeClassifier()).fit(frame, LABELS)
    assert model.score(frame, LABELS) > 0.85
    assert list(model[0].transform(frame).columns[:2]) == ["privatepca0", "privatepca1"]
    with pytest.raises(ValueError, match="feature names"):
        model[0].transform(frame.iloc[:, ::-1])


def test_a_file_is_streamed(tmp_path):
    pd.DataFrame(DIGITS).add_prefix("pixel").to_parquet(tmp_path / "digits.parquet")
    streamed = pca().fit_transform(tmp_path / "digits.parquet")
    np.testing.assert_allclose(streamed, pca().fit_transform(DIGITS), atol=1e-4)


DEGENERATE = {
    "empty": np.empty((0, 4)),
    "one row": np.ones((1, 4)),
    "one column": DIGITS[:, 20:21],
    "constant": np.full((5000, 4), 8),
    "zeros": np.zeros((50, 4)),
}


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("options", [{}, {"method": "power", "bounds": None}, {"delta": 0, "bounds": None}])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("X", DEGENERATE.values(), ids=DEGENERATE)
def test_degenerate_tables_give_finite_attributes(X, standardize, options):
    fitted = pca(X.shape[1], standardize=standardize, whiten=True, **options).fit(X)
    arrays = [value for value in vars(fitted).values() if isinstance(value, np.ndarray | float)]
    assert all(np.isfinite(value).all() for value in [*arrays, fitted.transform(X)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": 1}, "either"),
        ({"bounds": (5, 1)}, "low below high"),
        ({"bounds": (0, np.nan)}, "low below high"),
        ({"bounds": (np.inf, None)}, "low below high"),
        ({"log": [64]}, "log names 64"),
        ({"log": [0], "bounds": None, "max_norm": 1}, "not with max_norm"),
        ({"bounds": (0, [1, 2])}, "two lists of 64"),
        ({"k": 65}, "n_components"),
    ],
)
def test_bad_settings_say_what_to_pass(options, message):
    with pytest.raises(ValueError, match=message):
        pca(**options).fit(DIGITS)
