"""Accuracy on real data, with secure noise: the SVD, graphs, ratings, clicks and clustering."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table
from benchmarks.inputs import labelled, matrix, power_law_graph, split
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.diagnostics.completion import prediction_errors
from npm_toolkit.diagnostics.ranking import top_n
from npm_toolkit.diagnostics.svd import captured_variance, principal_angles

RUNS = 3
RATINGS = {"MovieLens-1M": "ml1m_split", "latest-small": "mlsmall_split", "Jester": "jester_split"}
CLICKS = {"MovieLens-1M": "ml1m_clicks", "Gowalla": "gowalla_clicks"}
POINTS = {"MNIST": "mnist60k", "pendigits": "pendigits", "Yale B": "yaleb32", "COIL-20": "coil20"}


def captured(X: Any, k: int, variants: list[dict[str, Any]], **options: Any) -> list[str]:
    """Return the mean captured variance of `private_svd` under each variant of the options."""
    best = np.square(svds(X, k, return_singular_vectors=False)).sum()

    def score(variant: dict[str, Any]) -> float:
        found = nt.private_svd(X, k, **options, **variant).components
        return np.square(X @ found.T).sum() / best

    return [f"{np.mean([score(variant) for _ in range(RUNS)]):.3f}" for variant in variants]


def svd(data: Path | None) -> None:
    variants = [{}, {"method": "power"}, {"method": "power", "refine": False}]

    def row(name: str) -> list[str]:
        X = matrix(name, data)
        scores = captured(X, 10, variants, unit=nt.Row(1), epsilon=1, delta=1e-6)
        return [name, "{:,} × {:,}".format(*X.shape), *scores]

    names = ("digits", "MNIST", "words", "spiked", "spiked, rotated")
    print_table(["Data", "Shape", "`auto`", "`power`", "Textbook"], map(row, names))


def public(data: Path | None) -> None:
    """20 components at ε = 1: from private rows, from a public sample, and from both."""
    pixels, kinds = labelled("mnist60k", data)
    pictures = normalize(pixels - pixels.mean(axis=0))
    rng = np.random.default_rng(0)
    words = matrix("words", data)
    words = words[rng.permutation(words.shape[0])]
    cases = {
        "2,000 digits; 200 alike": (pictures[:2000], pictures[-200:]),
        "2,000 digits under 5; 200 others": (pictures[kinds < 5][:2000], pictures[kinds >= 5][:200]),
        "5,000 pages of words; 300 alike": (words[:5000], words[-300:]),
        "5,000 digits; 200 rows of noise": (pictures[:5000], rng.normal(size=(200, 784))),
    }

    def row(name: str) -> list[str]:
        X, sample = cases[name]
        alone, both = captured(X, 20, [{}, {"public": sample}], unit=nt.Row(1), epsilon=1, delta=1e-6)
        return [name, alone, f"{captured_variance(X, svds(sample, 20)[2]):.3f}", both]

    print_table(["Private rows; public rows", "Private alone", "Public alone", "Both"], map(row, cases))


def coherence(_: Path | None) -> None:
    """Error under `Entry` on a rank-2 matrix with fixed singular values, spread over n/μ of its n rows."""

    def errors(n: int, mu: int) -> str:
        support = n // mu
        vectors = np.zeros((2, n))
        vectors[:, :support] = [np.ones(support), np.resize([1, -1], support)]
        vectors /= np.sqrt(support)
        block = sparse.csr_array(vectors[:, :support].T * [2000, 1500] @ vectors[:, :support])
        block.resize(n, n)
        run = partial(nt.private_svd, block, 2, unit=nt.Entry(1, symmetric=True), epsilon=1, delta=1e-6)

        def median_sine(refine: bool) -> float:
            found = [run(refine=refine).components for _ in range(RUNS)]
            return np.median([principal_angles(vectors, each).sin for each in found])

        return f"{median_sine(refine=False):.3f} / {median_sine(refine=True):.3f}"

    mus = (1, 4, 16, 64)
    rows = ([f"{n:,}", *(errors(n, mu) for mu in mus)] for n in (256, 2048))
    print_table(["n", *(f"μ = {mu}" for mu in mus)], rows)


def graphs(data: Path | None) -> None:
    graph = matrix("ego-Facebook", data)
    sources, targets = graph.nonzero()
    variants = [{"method": method} for method in ("auto", "power", "randomized-response")]

    def modularity(labels: np.ndarray) -> float:
        inside = np.mean(labels[sources] == labels[targets])
        return inside - np.square(np.bincount(labels[sources]) / len(sources)).sum()

    def row(epsilon: float) -> list[object]:
        options = {"unit": nt.Edge(), "epsilon": epsilon, "delta": 1e-6}
        found = [modularity(nt.private_cluster(graph, 10, **options).labels) for _ in range(RUNS)]
        return [epsilon, *captured(graph, 5, variants, **options), f"{np.mean(found):.2f}"]

    print_table(["ε", "`auto`", "Power steps", "Randomized response", "Modularity"], map(row, (1, 2, 4)))


def hubs(data: Path | None) -> None:
    variants = [{"unit": nt.Edge(), "epsilon": epsilon} for epsilon in (1, 2, 4, 8)]
    variants += [{"unit": nt.Entry(1, symmetric=True), "epsilon": 8}]

    def row(n_nodes: int, n_edges: int, exponent: float) -> list[object]:
        graph = power_law_graph(n_nodes, n_edges, exponent)
        return [f"{n_nodes:,}", exponent, *captured(graph, 5, variants, method="power", delta=1e-6)]

    rows = row(2000, 20_000, 0.9), row(38_000, 290_000, 0.7)
    print_table(["Nodes", "Exponent", "ε = 1", "ε = 2", "ε = 4", "ε = 8", "`Entry`, ε = 8"], rows)


def ratings(data: Path | None) -> None:
    def row(label: str, name: str) -> list[str]:
        train, test = split(name, data)
        rating_range = tuple(np.load(data_file(data, f"{name}.npz"))["rating_range"])
        catalogue = np.union1d(train[1], test[1])

        def private(epsilon: float, items: np.ndarray | None) -> float:
            model = nt.private_complete(
                train, rating_range=rating_range, epsilon=epsilon, delta=1e-5, items=items
            )
            return prediction_errors(model.fold_in(train), test).rmse

        plain = prediction_errors(nt.complete(train), test)
        errors = [plain.baseline_rmse, *(private(epsilon, catalogue) for epsilon in (1, 4, 10))]
        errors += [private(4, None), plain.rmse]
        return [label, *(f"{error:.3f}" for error in errors), f"{plain.coverage:.1%}"]

    header = ["Data", "User's mean", "ε = 1", "4", "10", "4, no catalogue", "Not private", "Covered"]
    print_table(header, map(row, RATINGS, RATINGS.values()))


def clicks(data: Path | None) -> None:
    def row(label: str, name: str) -> list[str]:
        train, test = split(name, data)
        private = partial(nt.private_recommender, train, delta=1e-5, items=np.union1d(train[1], test[1]))
        scores = [top_n(private(epsilon=each).fold_in(train), test, 10) for each in (1, 4, 10)]
        plain = top_n(nt.recommender(train), test, 10)
        figures = [plain["popular_ndcg"], *(score["ndcg"] for score in scores), plain["ndcg"]]
        return [label, *(f"{figure:.3f}" for figure in figures)]

    print_table(["Data", "Popularity", "ε = 1", "4", "10", "Not private"], map(row, CLICKS, CLICKS.values()))


def shop(data: Path | None) -> None:
    """Repeat purchases in a grocer's log, and six releases of MovieLens-1M combined."""
    log = np.load(data_file(data, "grocery_log.npz"))
    train, test = split("grocery_log", data)
    model = nt.private_recommender(train, epsilon=1, delta=1e-5, items=range(int(log["n_items"])))
    times = log["day"][~log["is_test"]]
    scores = top_n(model.fold_in(train, time=times, time_format="days"), test, repeats=True)
    figures = [scores[f"{prefix}ndcg"] for prefix in ("popular_", "history_", "")]

    train, test = split("ml1m_clicks", data)
    items = np.union1d(train[1], test[1])
    weeks = [nt.private_recommender(train, epsilon=0.996, delta=1e-5, items=items) for _ in range(6)]
    for model in weeks[0], nt.combine(weeks, same_people=True):
        figures.append(top_n(model.fold_in(train), test)["ndcg"])
    header = ["Grocer: popular", "Own history", "With the model", "MovieLens-1M: one release", "Six combined"]
    print_table(header, [[f"{figure:.3f}" for figure in figures]])


def clustering(data: Path | None) -> None:
    def data_sets() -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
        for label, name in POINTS.items():
            yield label, labelled(name, data)
        yield "Crossing subspaces", nt.datasets.union_of_subspaces(20_000, 9, 5, 4, 0.05, seed=0)

    def rows() -> Iterator[list[str]]:
        for label, (points, truth) in data_sets():
            k = len(np.unique(truth))
            unit_rows = normalize(points)
            private = partial(nt.private_cluster, unit_rows, k, unit=nt.Row(1), delta=1e-6)
            runs = [[KMeans(k).fit_predict(points)]]
            runs += [[private(epsilon=each).predict(unit_rows) for _ in range(RUNS)] for each in (1, 4)]
            runs += [[nt.SubspaceClustering(k).fit_predict(points)]]
            scores = (np.mean([accuracy(truth, labels) for labels in run]) for run in runs)
            yield [label, f"{len(points):,}", str(k), *(f"{score:.0%}" for score in scores)]

    print_table(["Data", "Points", "Clusters", "`KMeans`", "ε = 1", "ε = 4", "Not private"], rows())


SECTIONS = {
    section.__name__: section
    for section in (svd, public, coherence, graphs, hubs, ratings, clicks, shop, clustering)
}
