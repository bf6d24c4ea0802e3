"""Our time beside a peer's in the same run, and the memory that we add. Private jobs have ε = 1."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import parquet
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

import npm_toolkit as nt
from benchmarks import inputs
from benchmarks.harness import added_bytes, in_new_process, print_table, race

PRIVATE = {"epsilon": 1, "delta": 1e-6}


@dataclass(frozen=True)
class Race:
    job: str
    ours: Callable[[], object]
    peer: str
    theirs: Callable[[], object]
    repeats: int = 5


def row_svd(X: Any) -> Callable[[], object]:
    return partial(nt.private_svd, X, 10, unit=nt.Row(1), **PRIVATE)


def pca(name: str, X: np.ndarray, k: int, bounds: tuple[float, float]) -> Race:
    ours = partial(nt.PrivatePCA(k, bounds=bounds, **PRIVATE).fit, X)
    return Race(f"`PrivatePCA({k})`, {name}", ours, "`PCA`", partial(PCA(k).fit, X))


def tall_matrix() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2_000_000, 30)) / np.sqrt(np.arange(1, 31)) + 1


def pca_tall(data: Path | None, scratch: Path) -> Race:
    return pca("2,000,000 × 30", tall_matrix(), 5, (-10, 10))


def pca_standardized(data: Path | None, scratch: Path) -> Race:
    X = tall_matrix()
    ours = partial(nt.PrivatePCA(5, bounds=(-10, 10), standardize=True, **PRIVATE).fit, X)

    def peer() -> None:
        PCA(5).fit((X - X.mean(axis=0)) / X.std(axis=0))

    return Race("`PrivatePCA(5)`, that standardized", ours, "NumPy, `PCA`", peer)


def pca_mnist(data: Path | None, scratch: Path) -> Race:
    return pca("MNIST", inputs.labelled("mnist60k", data)[0], 10, (0, 255))


def pca_wide(data: Path | None, scratch: Path) -> Race:
    return pca("50,000 × 2,000", inputs.dense_matrix(50_000), 10, (-1, 1))


def pca_embeddings(data: Path | None, scratch: Path) -> Race:
    return pca("300,000 × 384", inputs.dense_matrix(300_000, n_columns=384), 10, (-1, 1))


def svd_dense(data: Path | None, scratch: Path) -> Race:
    X = inputs.dense_matrix(50_000)
    peer = partial(torch.svd_lowrank, torch.from_numpy(X), q=20, niter=4)
    return Race("`private_svd`, 50,000 × 2,000", row_svd(X), "`torch.svd_lowrank`", peer)


def svd_sparse(data: Path | None, scratch: Path) -> Race:
    X = inputs.sparse_matrix(200_000)
    peer = partial(randomized_svd, X, 10)
    return Race("`private_svd`, 10 million sparse entries", row_svd(X), "`randomized_svd`", peer)


def svd_graph(data: Path | None, scratch: Path) -> Race:
    graph = inputs.power_law_graph()
    ours = partial(nt.private_svd, graph, 10, unit=nt.Edge(), **PRIVATE)
    peer = partial(randomized_svd, graph, 10)
    return Race("`private_svd`, `Edge`, 38,000 nodes", ours, "`randomized_svd`", peer)


def svd_parquet(data: Path | None, scratch: Path) -> Race:
    """One matrix, as 20 Parquet files and as .npy. They take 9 GB of the temporary folder."""
    n_rows = 500_000
    piece = 25_000
    (scratch / "pieces").mkdir()
    mapped = np.lib.format.open_memmap(scratch / "rows.npy", "w+", np.float32, (n_rows, 2000))
    for start in range(0, n_rows, piece):
        rows = inputs.dense_matrix(piece, seed=start)
        mapped[start : start + piece] = rows
        table = pa.table({f"x{i}": column for i, column in enumerate(rows.T.copy())})
        parquet.write_table(table, scratch / "pieces" / f"{start:06}.parquet")
    mapped.flush()
    ours = row_svd(scratch / "pieces")
    return Race("`private_svd`, 4 GB of Parquet", ours, "Ours on `.npy`", row_svd(scratch / "rows.npy"), 1)


def complete(data: Path | None, scratch: Path) -> Race:
    import surprise

    train = inputs.split("ml1m_split", data)[0]
    table = surprise.Dataset.load_from_df(pd.DataFrame(dict(enumerate(train))), surprise.Reader())
    peer = partial(surprise.SVD().fit, table.build_full_trainset())
    return Race("`complete`, MovieLens-1M", partial(nt.complete, train), "Surprise's `SVD`", peer, 3)


def complete_growth(data: Path | None, scratch: Path) -> Race:
    large = partial(nt.complete, nt.datasets.ratings(70_000, 10_000, 10**7, seed=0))
    small = partial(nt.complete, nt.datasets.ratings(7000, 10_000, 10**6, seed=0))
    return Race("`complete`, 10 million ratings", large, "Ours on a tenth", small, 1)


def recommender(label: str, name: str, repeats: int, data: Path | None, scratch: Path) -> Race:
    from implicit.als import AlternatingLeastSquares

    train = inputs.split(name, data)[0]
    matrix = sparse.csr_matrix((np.ones(len(train[0]), np.float32), train))

    def peer() -> None:
        with threadpool_limits(1, "blas"):  # As its manual asks.
            AlternatingLeastSquares().fit(matrix, show_progress=False)

    return Race(f"`recommender`, {label}", partial(nt.recommender, train), "`implicit`'s ALS", peer, repeats)


def cluster_private(data: Path | None, scratch: Path) -> Race:
    points = normalize(inputs.labelled("mnist60k", data)[0])
    ours = partial(nt.private_cluster, points, 10, unit=nt.Row(1), **PRIVATE)
    return Race("`private_cluster`, MNIST", ours, "`KMeans`", partial(KMeans(10).fit, points))


def cluster_growth(data: Path | None, scratch: Path) -> Race:
    def fit(n_points: int) -> Callable[[], object]:
        points = nt.datasets.union_of_subspaces(n_points, 30, 10, 5, 0.1, seed=0)[0]
        return partial(nt.SubspaceClustering(10, random_state=0).fit, points)

    return Race("`SubspaceClustering`, 500,000 points", fit(500_000), "Ours on a tenth", fit(50_000), 1)


def lasso(data: Path | None, scratch: Path) -> Race:
    import spams

    penalty = 0.02
    points = normalize(inputs.labelled("yaleb32", data)[0].astype(float))
    columns = np.asfortranarray(points.T)
    # spams keeps a point out of its own code through a huge weight.
    weights = np.ones((len(points), len(points)), order="F")
    np.fill_diagonal(weights, 1e6)
    settings = {"lambda1": penalty, "mode": 2, "numThreads": torch.get_num_threads()}
    peer = partial(spams.lassoWeighted, columns, columns, weights, **settings)
    return Race("`sparse_codes`, Yale B", partial(nt.sparse_codes, points, penalty), "SPAMS", peer)


SECTIONS = {
    "pca-tall": pca_tall,
    "pca-standardized": pca_standardized,
    "pca-mnist": pca_mnist,
    "pca-embeddings": pca_embeddings,
    "pca-wide": pca_wide,
    "svd-dense": svd_dense,
    "svd-sparse": svd_sparse,
    "svd-graph": svd_graph,
    "svd-parquet": svd_parquet,
    "complete": complete,
    "complete-growth": complete_growth,
    "clicks-movielens": partial(recommender, "MovieLens-1M", "ml1m_clicks", 3),
    "clicks-gowalla": partial(recommender, "Gowalla", "gowalla_clicks", 1),
    "cluster-private": cluster_private,
    "cluster-growth": cluster_growth,
    "lasso": lasso,
}


def measure(name: str, data: Path | None) -> list[str]:
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as scratch:
        contest = SECTIONS[name](data, Path(scratch))
        ours, theirs = race(contest.ours, contest.theirs, repeats=contest.repeats)
        memory = added_bytes(contest.ours)
    return [name, contest.job, contest.peer, f"{ours:.2f}", f"{ours / theirs:.2f}", f"{memory / 1e6:,.0f}"]


def report(names: list[str], data: Path | None) -> None:
    """Print one table, with a row for each name."""

    def rows() -> Iterator[list[str]]:
        for name in names:
            try:
                yield in_new_process(measure, name, data)
            except (FileNotFoundError, ModuleNotFoundError) as reason:
                yield [name, f"Skipped: {reason}", "", "", "", ""]

    print_table(["Row", "Job", "Peer", "Seconds", "Ratio", "MB added"], rows())
