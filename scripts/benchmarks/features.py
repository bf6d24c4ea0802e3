"""Every feature as users call it, through the library and as a whole command, on small and large input.

No default was tuned on these shapes. The peer is not private. As a command, it is a script that imports its
library, reads the same file and fits.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import npm_toolkit as nt
from benchmarks import inputs
from benchmarks.harness import in_new_process, print_table, race

PRIVATE = {"epsilon": 1, "delta": 1e-6}
FLAGS = "--epsilon 1 --delta 1e-6"
# The large input has this many times the people of the small one.
GROWTH = 50


@dataclass(frozen=True)
class Input:
    """Makes `data` for a number of people. It is stored as `file`, which the code `read` loads as X."""

    make: Callable[[int], Any]
    people: int
    file: str
    read: str


@dataclass(frozen=True)
class Feature:
    """`ours` takes the data. The `command` and the `peer`, which is code on X, stand for the same job."""

    input: Input
    ours: Callable[[Any], object]
    command: str
    peer_name: str
    peer: str


def table(n: int) -> pd.DataFrame:
    """Six groups of people in 17 columns with their own units."""
    rng = np.random.default_rng(0)
    cells = 2 * rng.normal(size=(6, 17))[rng.integers(0, 6, n)] + rng.normal(size=(n, 17))
    return pd.DataFrame((cells + 9) * 10 ** rng.uniform(0, 3, 17)).add_prefix("x").round(3)


def holes(n: int) -> pd.DataFrame:
    return table(n).mask(np.random.default_rng(1).random((n, 17)) < 0.15)


def ratings(n: int) -> pd.DataFrame:
    columns = nt.datasets.ratings(n, 2500, 40 * n, seed=0)
    return pd.DataFrame(dict(zip(("user", "item", "rating"), columns, strict=True)))


def words(n: int) -> sparse.csr_array:
    return inputs.sparse_matrix(n)[:, :12_000]


def graph(n: int) -> sparse.csr_array:
    return inputs.power_law_graph(n, 9 * n, 0.6)


CSV = "import pandas; X = pandas.read_csv(file)"
TABLE = Input(table, 8000, "table.csv", CSV)
HOLES = Input(holes, 2000, "holes.csv", CSV)
RATINGS = Input(ratings, 600, "ratings.csv", CSV)
DENSE = Input(
    partial(inputs.dense_matrix, n_columns=512), 3000, "dense.npy", "import numpy; X = numpy.load(file)"
)
WORDS = Input(words, 5000, "words.npz", "import scipy.sparse; X = scipy.sparse.load_npz(file)")
GRAPH = Input(
    graph,
    2000,
    "edges.txt",
    "import pandas, scipy.sparse; i, j = pandas.read_csv(file, sep=' ', header=None).to_numpy().T; "
    "X = scipy.sparse.csr_array((i * 0 + 1.0, (i, j)), (max(*i, *j) + 1,) * 2); X += X.T",
)
POINTS = Input(
    lambda n: nt.datasets.union_of_subspaces(n, 40, 7, 4, 0.1, seed=0)[0], 600, "points.npy", DENSE.read
)

STANDARD = "Z = (X - X.mean()) / X.std()"
PCA = "from sklearn.decomposition import PCA"
SVD = "from sklearn.utils.extmath import randomized_svd"
SURPRISE = (
    "import surprise; "
    "surprise.SVD().fit(surprise.Dataset.load_from_df(X, surprise.Reader()).build_full_trainset())"
)
IMPLICIT = (
    "import implicit.als, scipy.sparse, threadpoolctl\n"
    "clicks = scipy.sparse.csr_matrix((X.rating.astype('f4') * 0 + 1, (X.user, X.item)))\n"
    "with threadpoolctl.threadpool_limits(1, 'blas'):\n"
    "    implicit.als.AlternatingLeastSquares().fit(clicks, show_progress=False)"
)
IMPUTER = (
    "import sklearn.experimental.enable_iterative_imputer, sklearn.impute; "
    "sklearn.impute.IterativeImputer().fit_transform(X)"
)
CATALOGUE = {"items": range(2500)}

FEATURES = {
    "table-pca": Feature(
        TABLE,
        lambda X: nt.PrivatePCA(3, standardize=True, **PRIVATE).fit(X),
        f"pca FILE -k 3 --standardize {FLAGS} --out out",
        "`PCA`",
        f"{PCA}; {STANDARD}; PCA(3).fit(Z)",
    ),
    "table-regression": Feature(
        TABLE,
        lambda X: nt.PrivateCovariance(**PRIVATE).fit(X).regression("x0").summary(),
        "",
        "`LinearRegression`",
        "from sklearn.linear_model import LinearRegression; LinearRegression().fit(X.iloc[:, 1:], X.x0)",
    ),
    "table-clusters": Feature(
        TABLE,
        lambda X: nt.private_cluster(X, 6, **PRIVATE),
        f"cluster FILE --schema schema.toml -k 6 {FLAGS} --out out",
        "`KMeans`",
        f"from sklearn.cluster import KMeans; {STANDARD}; KMeans(6).fit(Z)",
    ),
    "table-filling": Feature(
        HOLES,
        lambda X: nt.private_complete(X.to_numpy(), standardize=True, **PRIVATE).fold_in(X.to_numpy()),
        f"complete FILE --wide --standardize {FLAGS} --model model.npz --filled filled.csv",
        "`IterativeImputer`",
        IMPUTER,
    ),
    "dense-pca": Feature(
        DENSE,
        lambda X: nt.PrivatePCA(16, **PRIVATE).fit(X),
        f"pca FILE -k 16 {FLAGS} --out out",
        "`PCA`",
        f"{PCA}; PCA(16).fit(X)",
    ),
    "dense-svd": Feature(
        DENSE,
        lambda X: nt.private_svd(X, 16, unit=nt.Row(1), **PRIVATE),
        f"svd FILE -k 16 --max-norm 1 {FLAGS} --out out",
        "`randomized_svd`",
        f"{SVD}; randomized_svd(X, 16)",
    ),
    "entry-svd": Feature(
        DENSE,
        lambda X: nt.private_svd(X, 16, unit=nt.Entry(0.01), **PRIVATE),
        f"svd FILE -k 16 --max-change 0.01 {FLAGS} --out out",
        "`randomized_svd`",
        f"{SVD}; randomized_svd(X, 16)",
    ),
    "sparse-svd": Feature(
        WORDS,
        lambda X: nt.private_svd(X, 16, unit=nt.Row(1), **PRIVATE),
        f"svd FILE -k 16 --max-norm 1 {FLAGS} --out out",
        "`randomized_svd`",
        f"{SVD}; randomized_svd(X, 16)",
    ),
    "graph-embedding": Feature(
        GRAPH,
        lambda X: nt.private_svd(X, 32, unit=nt.Edge(), **PRIVATE),
        f"svd FILE -k 32 --nodes PEOPLE {FLAGS} --out out",
        "`randomized_svd`",
        f"{SVD}; randomized_svd(X, 32)",
    ),
    "graph-communities": Feature(
        GRAPH,
        lambda X: nt.private_cluster(X, 6, unit=nt.Edge(), **PRIVATE),
        f"cluster FILE -k 6 --nodes PEOPLE {FLAGS} --out out",
        "`randomized_svd`, `KMeans`",
        f"{SVD}; from sklearn.cluster import KMeans; KMeans(6).fit(randomized_svd(X, 6)[0])",
    ),
    "private-ratings": Feature(
        RATINGS,
        lambda X: nt.private_complete(X, rating_range=(1, 5), **CATALOGUE, **PRIVATE),
        f"complete FILE --columns user,item,rating --rating-range 1 5 {FLAGS} --model model.npz",
        "Surprise",
        SURPRISE,
    ),
    "ratings": Feature(RATINGS, nt.complete, "complete FILE --model model.npz", "Surprise", SURPRISE),
    "private-clicks": Feature(
        RATINGS,
        lambda X: nt.private_recommender(X[["user", "item"]], **CATALOGUE, **PRIVATE),
        f"complete FILE --implicit --min-rating 1 --columns user,item,rating {FLAGS} --model model.npz",
        "`implicit`",
        IMPLICIT,
    ),
    "clicks": Feature(
        RATINGS,
        lambda X: nt.recommender(X[["user", "item"]]),
        "complete FILE --implicit --min-rating 1 --model model.npz",
        "`implicit`",
        IMPLICIT,
    ),
    "subspaces": Feature(
        POINTS,
        lambda X: nt.SubspaceClustering(7).fit(X),
        "cluster FILE -k 7",
        "`SpectralClustering`",
        "from sklearn.cluster import SpectralClustering; "
        "SpectralClustering(7, affinity='nearest_neighbors', eigen_solver='lobpcg').fit(X)",
    ),
}


def store(data: Any, path: Path) -> None:
    if path.suffix == ".csv":
        data.to_csv(path, index=False)
        path.with_name("schema.toml").write_text(f"columns = {list(data.columns)}")
    elif path.suffix == ".txt":
        np.savetxt(path, np.transpose(sparse.triu(data).nonzero()), "%d")
    elif path.suffix == ".npz":
        sparse.save_npz(path, data, compressed=False)
    else:
        np.save(path, data)


def measure(name: str, growth: int) -> list[str]:
    """Return our seconds and the ratio to the peer's, for the library and for the command."""
    warnings.simplefilter("ignore")
    feature = FEATURES[name]
    people = feature.input.people * growth
    data = feature.input.make(people)
    ours = partial(feature.ours, data)
    times = [race(ours, partial(exec, feature.peer, {"X": data}), repeats=3 if growth == 1 else 1)]
    if feature.command:
        with tempfile.TemporaryDirectory() as folder:
            file = feature.input.file
            store(data, Path(folder, file))
            words = feature.command.replace("FILE", file).replace("PEOPLE", str(people)).split()
            script = f"file = {file!r}\n{feature.input.read}\n{feature.peer}"
            run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
            commands = [sys.executable, "-m", "npm_toolkit", *words], [sys.executable, "-c", script]
            times.append(race(*(partial(run, each) for each in commands), repeats=1, warm_up=False))
    cells = [f"{seconds:.2g} ({seconds / theirs:.1f})" for seconds, theirs in times]
    return [*cells, "–"][:2]


def report(names: list[str], data: Path | None) -> None:
    """Print one table, with a row for each name."""

    def rows() -> Iterator[list[str]]:
        for name in names:
            small, large = (in_new_process(measure, name, growth) for growth in (1, GROWTH))
            feature = FEATURES[name]
            yield [
                name,
                f"{feature.input.people:,}",
                feature.peer_name,
                small[0],
                large[0],
                small[1],
                large[1],
            ]

    print_table(["Feature", "People", "Peer", "Library", f"× {GROWTH}", "Command", f"× {GROWTH}"], rows())


SECTIONS = FEATURES
