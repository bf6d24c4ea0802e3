import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_digits

import npm_toolkit as nt
from npm_toolkit.diagnostics.svd import captured_variance
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.svd.by_row import RescaledStep

rng = np.random.default_rng(0)
TALL = rng.standard_normal((3000, 12)) * 0.8 ** np.arange(12) @ np.linalg.qr(rng.standard_normal((12, 12))).Q
TALL /= np.linalg.norm(TALL, axis=1).max()
AXES = np.linalg.qr(rng.standard_normal((60, 60))).Q
INDEFINITE = AXES * np.r_[30, -24, 18, np.linspace(-6, 6, 57)] @ AXES.T

MECHANISMS = {
    "row power": (TALL, {"unit": nt.Row(1), "method": "power", "delta": 1e-6}),
    "row pure power": (TALL, {"unit": nt.Row(1), "method": "power", "delta": 0}),
    "row covariance": (TALL, {"unit": nt.Row(1), "method": "covariance", "delta": 1e-6}),
    "row pure covariance": (TALL, {"unit": nt.Row(1), "method": "covariance", "delta": 0}),
    "row exponential": (TALL, {"unit": nt.Row(1), "method": "exponential", "delta": 0}),
    "entry": (TALL, {"unit": nt.Entry(0.1), "delta": 1e-6}),
    "pure entry": (TALL, {"unit": nt.Entry(0.1), "delta": 0}),
    "edge": (INDEFINITE, {"unit": nt.Entry(1, symmetric=True), "delta": 1e-6}),
    "pure edge": (INDEFINITE, {"unit": nt.Entry(1, symmetric=True), "delta": 0}),
    "spectral": (INDEFINITE, {"unit": nt.Spectral(0.1), "delta": 1e-6}),
    "pure spectral": (INDEFINITE, {"unit": nt.Spectral(0.1), "delta": 0}),
}
every_mechanism = pytest.mark.parametrize(("X", "options"), MECHANISMS.values(), ids=MECHANISMS)


@every_mechanism
def test_a_large_budget_gives_the_exact_svd(X, options, device):
    result = nt.private_svd(X, 3, epsilon=1e5, seed=0, device=device, **options)
    left, values, right = np.linalg.svd(X, full_matrices=False)
    np.testing.assert_allclose(result.singular_values, values[:3], rtol=0.01)
    np.testing.assert_allclose(abs(result.components @ right[:3].T), np.eye(3), atol=0.03)
    np.testing.assert_allclose(result.components @ result.components.T, np.eye(3), atol=1e-10)
    assert sum(release.share for release in result.receipt.releases) == pytest.approx(1)
    assert all(record.coherence >= 1 and record.noise_scale > 0 for record in result.trace)
    if isinstance(options["unit"], nt.Row):
        assert result.left_vectors is None
    else:
        rebuilt = result.left_vectors * result.singular_values @ result.components
        assert np.linalg.norm(rebuilt - left[:, :3] * values[:3] @ right[:3]) < 0.05 * values[0]


@every_mechanism
def test_the_textbook_form_works_too(X, options):
    steps = {"iterations": 15} if options.get("method", "power") == "power" else {}
    result = nt.private_svd(X, 3, epsilon=1e5, seed=0, refine=False, **steps, **options)
    assert captured_variance(X, result.components) > 0.99


@every_mechanism
def test_sparse_input_and_any_scale_give_the_same_vectors(X, options):
    expected = nt.private_svd(X, 2, epsilon=30, seed=0, **options).components
    unit = options["unit"]
    for factor in (2.0**-27, 2.0**27):
        scaled = type(unit)(
            *(value * factor if type(value) is float else value for value in vars(unit).values())
        )
        result = nt.private_svd(
            sparse.csr_array(X * factor), 2, epsilon=30, seed=0, **options | {"unit": scaled}
        )
        np.testing.assert_allclose(result.components, expected, atol=1e-5)


@every_mechanism
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("fill", [0, 1, 1e30])
def test_degenerate_matrices_give_orthonormal_components(X, options, size, fill):
    if not isinstance(options["unit"], nt.Row):
        fill = min(fill, 1e6)  # Unclipped entries have a limit.
    result = nt.private_svd(np.full((size, size), fill), size, epsilon=1, seed=0, **options)
    np.testing.assert_allclose(result.components @ result.components.T, np.eye(size), atol=1e-10)
    assert np.isfinite([result.singular_values, result.singular_value_noise]).all()


@every_mechanism
def test_noise_is_announced_and_signal_is_not(X, options):
    with pytest.warns(MostlyNoiseWarning, match="larger epsilon"):
        nt.private_svd(X, 5, epsilon=1e-3, seed=0, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MostlyNoiseWarning)
        nt.private_svd(X, 3, epsilon=1000, seed=0, **options)


@pytest.mark.parametrize("method", ["power", "covariance", "exponential"])
def test_the_row_count_is_private_so_zero_rows_run(method):
    result = nt.private_svd(np.empty((0, 5)), 3, unit=nt.Row(1), epsilon=1, delta=0, method=method)
    assert result.components.shape == (3, 5)


def test_digits_at_epsilon_one():
    X = load_digits().data
    X -= X.mean(axis=0)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    for method, least in (("auto", 0.945), ("power", 0.93)):
        runs = (
            nt.private_svd(X, 10, unit=nt.Row(1), epsilon=1, delta=1e-6, method=method, seed=seed)
            for seed in range(3)
        )
        assert np.mean([captured_variance(X, run.components) for run in runs]) > least


def test_the_refinements_beat_the_textbook_algorithm():
    X = nt.datasets.spiked(5000, 400, 4, seed=0)
    textbook, refined = (
        nt.private_svd(X, 4, unit=nt.Row(1), epsilon=1, delta=1e-6, method="power", refine=refine, seed=0)
        for refine in (False, True)
    )
    assert captured_variance(X, refined.components) > 0.9 > 0.6 > captured_variance(X, textbook.components)


def test_many_rows_buy_no_needless_passes_but_a_large_budget_buys_a_closer_answer():
    X = np.random.default_rng(0).standard_normal((200_000, 40)) / np.sqrt(np.arange(1, 41))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    usual, generous = (
        nt.private_svd(X, 5, unit=nt.Row(1), epsilon=epsilon, delta=1e-6, method="power", seed=0)
        for epsilon in (1, 1e4)
    )
    assert len(usual.trace) <= 6 < len(generous.trace)
    assert captured_variance(X, usual.components) > 0.997
    assert captured_variance(X, generous.components) > 0.9999


def test_the_clipping_threshold_settles():
    X = np.random.default_rng(0).standard_normal((50_000, 100)) / np.arange(1, 101)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    thresholds, retune = [], RescaledStep._retune

    def watched(step, *released):
        retune(step, *released)
        thresholds.append(step.threshold)

    with patch.object(RescaledStep, "_retune", watched):
        nt.private_svd(X, 10, unit=nt.Row(1), epsilon=2, delta=1e-6, method="power", iterations=12, seed=0)
    assert max(thresholds[5:]) < 1.1 * min(thresholds[5:]) < 1


def test_the_reported_noise_of_a_singular_value_is_its_spread():
    runs = [nt.private_svd(TALL, 1, unit=nt.Row(1), epsilon=3, delta=1e-6, seed=seed) for seed in range(60)]
    spread = np.std([run.singular_values[0] for run in runs])
    assert spread == pytest.approx(runs[0].singular_value_noise[0], rel=0.3)


@pytest.mark.parametrize(
    ("columns", "delta", "method"), [(5, 1e-6, "covariance"), (10**5, 1e-6, "power"), (5, 0, "exponential")]
)
def test_auto_goes_by_the_columns_and_keeps_wide_input_sparse(columns, delta, method):
    X = sparse.eye_array(200_000, columns)
    assert nt.private_svd(X, 1, unit=nt.Row(1), epsilon=1, delta=delta).method == method


def test_torch_in_gives_torch_out_and_the_input_is_untouched(device):
    X = torch.tensor(10 * TALL, device=device)
    result = nt.private_svd(X, 2, unit=nt.Row(1), epsilon=1, delta=1e-6, method="power")
    assert result.components.device == result.singular_values.device == X.device
    assert np.array_equal(X.cpu().numpy(), 10 * TALL)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 13}, ValueError, "number of columns"),
        ({"k": 1.5}, TypeError, "whole number"),
        ({"k": 3, "X": TALL[:2], "unit": nt.Entry(1)}, ValueError, "shorter side"),
        ({"unit": None}, TypeError, r"Row\(max_norm\)"),
        ({"unit": nt.Entry(1), "method": "covariance"}, ValueError, "With Entry"),
        ({"iterations": 3, "method": "covariance"}, ValueError, "With iterations"),
        ({"unit": nt.Entry(1, symmetric=True), "X": TALL[:12]}, ValueError, "not symmetric"),
        ({"X": sparse.eye_array(2, 10**6), "method": "covariance"}, MemoryError, 'GB.*method="power"'),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        nt.private_svd(**{"X": TALL, "k": 2, "unit": nt.Row(1), "epsilon": 1, "delta": 1e-6} | changes)
