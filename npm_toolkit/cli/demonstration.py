"""What ``demo`` runs: each use on bundled or generated data, beside its non-private baseline."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.cluster import spectral_clustering
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import npm_toolkit as nt
from npm_toolkit.cli.console import print_rows, say
from npm_toolkit.cli.outputs import check_outputs, files_in
from npm_toolkit.conventions import USUAL_DELTA
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.diagnostics.completion import prediction_errors
from npm_toolkit.diagnostics.ranking import top_n
from npm_toolkit.diagnostics.svd import captured_variance

_PICTURES = ("loadings.png", "landmarks.png", "spectrum.png", "accuracy.png", "trace.png")
_BUDGET: dict[str, Any] = {"epsilon": 1, "delta": USUAL_DELTA}
_PRIVATE = "private, ε = 1"
_EXACT = "not private"


def demonstrate(out: Path | None, device: str | None) -> None:
    paths = files_in(out, _PICTURES) if out else []
    check_outputs([], files=paths)
    uses = _table, _clicks, _clustering, _graph, _svd, _completion
    figures = [figure for use in uses for figure in use(device) or ()]
    print("The noise is fresh on every run, so the private figures vary a little.")
    print("Scores and baselines use the raw data: on real data they would be for the curator only.")
    if out:
        for figure, path in zip(figures, paths, strict=True):
            nt.plots.save(figure, path)
        say(f"Saved {', '.join(_PICTURES)} in {out}.")


def _report(measure: str, scores: dict[str, float], receipt: object, form: str = ".1%") -> None:
    print_rows([("", measure), *((name, format(score, form)) for name, score in scores.items())])
    print(f"\n{receipt}\n\n", flush=True)


def _table(device: str | None) -> list[Figure]:
    n = 20_000
    print(f"1. PCA of a table: 2 components of {n:,} generated people, unlike units, missing values\n")
    rng = np.random.default_rng(0)
    career, fitness = rng.standard_normal((2, n))
    table = pd.DataFrame(
        {
            "age": rng.normal(45 + 9 * career, 5),
            "income": rng.normal(50_000 + 12_000 * career, 7000),
            "rooms": rng.normal(4 + 0.8 * career, 0.6),
            "steps": rng.normal(8000 + 2000 * fitness, 1000),
            "pulse": rng.normal(70 - 7 * fitness, 5),
        }
    )
    table.loc[::10, "income"] = np.nan
    bounds = {"age": (0, 120), "income": (0, 1e6), "rooms": (0, 20), "steps": (0, 1e5), "pulse": (0, 250)}
    private = nt.PrivatePCA(
        2, bounds=bounds, standardize=True, missing="pairwise", device=device, **_BUDGET
    ).fit(table)
    standardized = ((table - table.mean()) / table.std()).fillna(0).to_numpy()
    fits = {_PRIVATE: private, _EXACT: PCA(2).fit(standardized)}
    scores = {name: captured_variance(standardized, fit.components_) for name, fit in fits.items()}
    _report("variance captured, of the most possible", scores, private.receipt_)
    return [nt.plots.loadings(private.loadings())]


def _clicks(device: str | None) -> None:
    n_users = 5000
    n_items = 200
    n_genres = 5
    print(f"2. A recommender: generated clicks of {n_users:,} users on {n_items} items\n")
    rng = np.random.default_rng(0)
    liked = np.arange(n_users)[:, None] % n_genres == np.arange(n_items) % n_genres
    odds = np.where(liked, 0.9, 0.06) / np.sqrt(1 + np.arange(n_items) / 10)
    clicks = pd.DataFrame(np.argwhere(rng.random(odds.shape) < odds), columns=["user", "item"])
    held_out = rng.random(len(clicks)) < 0.2
    test = clicks[held_out]
    train = clicks[~held_out]
    published = nt.private_recommender(train, items=range(n_items), device=device, **_BUDGET)
    private = top_n(published.fold_in(train, device=device), test)
    exact = top_n(nt.recommender(train, device=device), test)
    scores = {"most popular": exact["popular_recall"], _PRIVATE: private["recall"], _EXACT: exact["recall"]}
    _report("held-out clicks found in a list of 10", scores, published.receipt)


def _clustering(device: str | None) -> list[Figure]:
    print("3. Clusters of people: 12,000 generated rows near 4 subspaces of 60 columns\n")
    points, truth = nt.datasets.union_of_subspaces(12_000, 60, 4, 4, 0.3, seed=0)
    private = nt.private_cluster(points, 4, unit=nt.Row(1), device=device, **_BUDGET)
    exact = nt.SubspaceClustering(4, n_landmarks=300, device=device).fit(points)
    scores = {_PRIVATE: accuracy(truth, private.predict(points)), _EXACT: accuracy(truth, exact.labels_)}
    _report("points labelled right", scores, private.receipt)
    return [nt.plots.landmark_graph(private.affinity, private.landmark_labels)]


def _graph(device: str | None) -> None:
    truth = np.arange(1500) % 3
    odds = np.where(truth[:, None] == truth, 0.25, 0.02)
    edges = sparse.csr_array(np.triu(np.random.default_rng(0).random(odds.shape) < odds, 1), dtype=float)
    print(f"4. A graph's communities: {len(truth):,} generated nodes, {edges.nnz:,} edges, 3 communities\n")
    graph = edges + edges.T
    private = nt.private_cluster(graph, 3, unit=nt.Edge(), device=device, **_BUDGET)
    exact = spectral_clustering(graph, n_clusters=3, eigen_solver="lobpcg", random_state=0)
    scores = {_PRIVATE: accuracy(truth, private.labels), _EXACT: accuracy(truth, exact)}
    _report("nodes in the right community", scores, private.receipt)


def _svd(device: str | None) -> list[Figure]:
    print("5. Private SVD: 10 components of 1,797 handwritten digits")
    print("   The images are centred and scaled beforehand. PrivatePCA does that privately.\n")
    images = load_digits().data
    images -= images.mean(axis=0)
    images /= np.linalg.norm(images, axis=1, keepdims=True)
    epsilons = [0.5, 1, 2, 4]
    results = {
        e: nt.private_svd(images, 10, unit=nt.Row(1), epsilon=e, delta=USUAL_DELTA, device=device)
        for e in epsilons
    }
    scores = [captured_variance(images, result.components) for result in results.values()]
    exact = captured_variance(images, np.linalg.svd(images, full_matrices=False).Vh[:10])
    named = {f"private, ε = {e:g}": score for e, score in zip(epsilons, scores, strict=True)}
    shown = results[1]
    receipt = f"Each run has its own receipt. The one for ε = 1:\n{shown.receipt}"
    _report("variance captured, of the most possible", named | {_EXACT: exact}, receipt)
    return [
        nt.plots.spectrum(
            shown.singular_values, noise_floor=shown.noise_floor, noise=shown.singular_value_noise
        ),
        nt.plots.accuracy(epsilons, scores, baseline=exact, label="Captured variance"),
    ]


def _completion(device: str | None) -> list[Figure]:
    print("6. Matrix completion: 200,000 generated star ratings, 8,000 users, 200 items\n")
    ratings = nt.datasets.ratings(8000, 200, 200_000, seed=0)
    test, train = zip(*(np.split(column, [len(column) // 10]) for column in ratings), strict=True)
    published = nt.private_complete(train, rating_range=(1, 5), items=range(200), device=device, **_BUDGET)
    private = prediction_errors(published.fold_in(train, device=device), test)
    exact = prediction_errors(nt.complete(train, rank=8, device=device), test)
    scores = {"each user's own mean": exact.baseline_rmse, _PRIVATE: private.rmse, _EXACT: exact.rmse}
    _report("RMSE on held-out ratings (lower is better)", scores, published.receipt, form=".3f")
    return [nt.plots.trace(published.trace)]
