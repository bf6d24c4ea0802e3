"""``demo``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.console import print_rows, say
from npm_toolkit.cli.outputs import check_outputs, files_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from npm_toolkit.storage.public_receipt import Receipt

_PICTURES = ("loadings.png", "landmarks.png", "spectrum.png", "accuracy.png", "trace.png")
_DELTA = 1e-6
_PRIVATE = "private, ε = 1"
_EXACT = "not private"


def demo(
    out: Annotated[Path | None, typer.Option(help="Save the pictures in this folder.", metavar="DIR")] = None,
    device: options.Device = None,
) -> None:
    """Run each use on bundled and generated data, each beside its non-private baseline."""
    paths = files_in(out, _PICTURES) if out else []
    check_outputs([], files=paths)

    from npm_toolkit import plots

    loadings = _table(device)
    _clicks(device)
    landmarks = _clustering(device)
    _graph(device)
    figures = [loadings, landmarks, *_svd(device), _completion(device)]
    print("The noise is fresh on every run, so the private figures vary a little.")
    print("Scores and baselines use the raw data: on real data they would be for the curator only.")
    if out:
        for figure, path in zip(figures, paths, strict=True):
            plots.save(figure, path)
        say(f"Saved {', '.join(_PICTURES)} in {out}.")


def _report(measure: str, scores: dict[str, float], receipt: "Receipt | None", form: str = ".1%") -> None:
    print_rows([("", measure), *((name, format(score, form)) for name, score in scores.items())])
    print(f"\n{receipt}\n\n", flush=True)


def _table(device: str | None) -> "Figure":
    import numpy as np
    import pandas as pd
    from sklearn.decomposition import PCA

    import npm_toolkit as nt
    from npm_toolkit.diagnostics.svd import captured_variance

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
        2, epsilon=1, delta=_DELTA, bounds=bounds, standardize=True, missing="pairwise", device=device
    ).fit(table)
    standardized = ((table - table.mean()) / table.std()).fillna(0).to_numpy()
    fits = {_PRIVATE: private, _EXACT: PCA(2).fit(standardized)}
    scores = {name: captured_variance(standardized, fit.components_) for name, fit in fits.items()}
    _report("variance captured, of the most possible", scores, private.receipt_)
    return nt.plots.loadings(private.loadings())


def _clicks(device: str | None) -> None:
    import numpy as np
    import pandas as pd

    import npm_toolkit as nt
    from npm_toolkit.diagnostics.ranking import top_n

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
    published = nt.private_recommender(train, epsilon=1, delta=_DELTA, items=range(n_items), device=device)
    private = top_n(published.fold_in(train, device=device), test)
    exact = top_n(nt.recommender(train, device=device), test)
    scores = {"most popular": exact["popular_recall"], _PRIVATE: private["recall"], _EXACT: exact["recall"]}
    _report("held-out clicks found in a list of 10", scores, published.receipt)


def _clustering(device: str | None) -> "Figure":
    import npm_toolkit as nt
    from npm_toolkit.diagnostics.clustering import accuracy

    print("3. Clusters of people: 12,000 generated rows near 4 subspaces of 60 columns\n")
    points, truth = nt.datasets.union_of_subspaces(12_000, 60, 4, 4, 0.3, seed=0)
    private = nt.private_cluster(points, 4, unit=nt.Row(1), epsilon=1, delta=_DELTA, device=device)
    exact = nt.SubspaceClustering(4, n_landmarks=300, device=device).fit(points)
    scores = {_PRIVATE: accuracy(truth, private.predict(points)), _EXACT: accuracy(truth, exact.labels_)}
    _report("points labelled right", scores, private.receipt)
    return nt.plots.landmark_graph(private.affinity, private.landmark_labels)


def _graph(device: str | None) -> None:
    import numpy as np
    from scipy import sparse
    from sklearn.cluster import spectral_clustering

    import npm_toolkit as nt
    from npm_toolkit.diagnostics.clustering import accuracy

    truth = np.arange(1500) % 3
    odds = np.where(truth[:, None] == truth, 0.25, 0.02)
    edges = sparse.csr_array(np.triu(np.random.default_rng(0).random(odds.shape) < odds, 1), dtype=float)
    print(f"4. A graph's communities: {len(truth):,} generated nodes, {edges.nnz:,} edges, 3 communities\n")
    graph = edges + edges.T
    private = nt.private_cluster(graph, 3, unit=nt.Edge(), epsilon=1, delta=_DELTA, device=device)
    exact = spectral_clustering(graph, n_clusters=3, eigen_solver="lobpcg", random_state=0)
    scores = {_PRIVATE: accuracy(truth, private.labels), _EXACT: accuracy(truth, exact)}
    _report("nodes in the right community", scores, private.receipt)


def _svd(device: str | None) -> "list[Figure]":
    import numpy as np
    from sklearn.datasets import load_digits

    import npm_toolkit as nt
    from npm_toolkit.diagnostics.svd import captured_variance

    print("5. Private SVD: 10 components of 1,797 handwritten digits")
    print("   The images are centred and scaled beforehand. PrivatePCA does that privately.\n")
    images = load_digits().data
    images -= images.mean(axis=0)
    images /= np.linalg.norm(images, axis=1, keepdims=True)
    epsilons = [0.5, 1, 2, 4]
    results = {
        e: nt.private_svd(images, 10, unit=nt.Row(1), epsilon=e, delta=_DELTA, device=device)
        for e in epsilons
    }
    scores = [captured_variance(images, result.components) for result in results.values()]
    exact = captured_variance(images, np.linalg.svd(images, full_matrices=False).Vh[:10])
    rows = [(f"private, ε = {e:g}", f"{score:.1%}") for e, score in zip(epsilons, scores, strict=True)]
    print_rows([("", "variance captured, of the most possible"), *rows, (_EXACT, f"{exact:.1%}")])
    shown = results[1]
    print(f"\nEach run has its own receipt. The one for ε = 1:\n{shown.receipt}\n\n", flush=True)
    return [
        nt.plots.spectrum(
            shown.singular_values, noise_floor=shown.noise_floor, noise=shown.singular_value_noise
        ),
        nt.plots.accuracy(epsilons, scores, baseline=exact, label="Captured variance"),
    ]


def _completion(device: str | None) -> "Figure":
    import pandas as pd

    import npm_toolkit as nt
    from npm_toolkit.cli.rating_commands import score

    n_users = 8000
    n_items = 200
    n_ratings = 200_000
    print(f"6. Matrix completion: {n_ratings:,} generated star ratings, {n_users:,} users, {n_items} items\n")
    users, items, stars = nt.datasets.ratings(n_users, n_items, n_ratings, seed=0)
    ratings = pd.DataFrame({"user": users, "item": items, "rating": stars})
    test = ratings[: n_ratings // 10].copy()
    train = ratings[n_ratings // 10 :]
    published = nt.private_complete(
        train, rating_range=(1, 5), epsilon=1, delta=_DELTA, items=range(n_items), device=device
    )
    private = score(published.fold_in(train, device=device), test)
    exact = score(nt.complete(train, rank=8, device=device), test)
    scores = {
        "each user's own mean": exact["baseline_rmse"],
        _PRIVATE: private["rmse"],
        _EXACT: exact["rmse"],
    }
    _report("RMSE on held-out ratings (lower is better)", scores, published.receipt, form=".3f")
    return nt.plots.trace(published.trace)
