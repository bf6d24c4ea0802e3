"""Forecasts against real runs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler, normalize

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table
from benchmarks.svd import ROW, load

EPSILONS = (0.25, 0.5, 1, 2, 4)
HEADER = ["Real / forecast", *(f"ε = {epsilon:g}" for epsilon in EPSILONS)]


def compare(X: Any, k: int, delta: float, runs: int, fit: Any = None, **options: Any) -> list[str]:
    """Score `fit`, which is `private_svd` unless given, beside the forecast from X's leading variances."""
    fit = fit or (lambda **budget: nt.private_svd(X, k, unit=ROW, **budget).components)
    energies = svds(X, k, return_singular_vectors=False) ** 2
    shares = energies / (X**2).sum()
    expected = nt.forecast(*X.shape, k, epsilon=EPSILONS, delta=delta, variance_shares=shares, **options)
    real = (
        np.mean([((X @ fit(epsilon=epsilon, delta=delta).T) ** 2).sum() for _ in range(runs)])
        for epsilon in EPSILONS
    )
    pairs = zip(real, expected.captured_variance, strict=True)
    return [f"{energy / energies.sum():.2f} / {value:.2f}" for energy, value in pairs]


def fitted(data: Path | None) -> None:
    """The sets that the concentrations were fitted to."""
    settings = [("digits", 10, 1e-6, 20), ("digits", 5, 0, 20), ("MNIST", 10, 1e-6, 1), ("MNIST", 5, 0, 3)]
    settings += [("words", 10, 1e-6, 3), ("spiked", 10, 1e-6, 3)]

    def rows() -> Iterator[list[str]]:
        for name, k, delta, runs in settings:
            X = load(name, data)
            X = sparse.csr_array(X) if sparse.issparse(X) else X
            yield [f"{name}, k = {k}, δ = {delta:g}", *compare(X, k, delta, runs)]

    print_table(HEADER, rows())


def others(data: Path | None) -> None:
    """PCA, and dense sets. Only pendigits and yaleb32 played no part in choosing the constants."""

    def pca(standardize: bool, **budget: Any) -> np.ndarray:
        return nt.PrivatePCA(5, bounds=(0, 16), standardize=standardize, **budget).fit(pixels).components_

    def rows() -> Iterator[list[str]]:
        for standardize in (False, True):
            X = StandardScaler(with_std=standardize).fit_transform(pixels)
            scores = compare(X, 5, 1e-6, 10, partial(pca, standardize), pca=True, standardize=standardize)
            yield [f"digits, `PrivatePCA(standardize={standardize})`", *scores]
        for name, k in (("pendigits", 5), ("coil20", 10), ("yaleb32", 10)):
            X = np.load(data_file(data, f"{name}.npz"))["X"].astype(float)
            yield [name, *compare(normalize(X - X.mean(axis=0)), k, 1e-6, 3)]

    pixels = load_digits().data
    print_table(HEADER, rows())


SECTIONS = {"fitted": fitted, "others": others}
