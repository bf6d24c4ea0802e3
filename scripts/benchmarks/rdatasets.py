"""Tables from R that had no part in the defaults, beside the plain mechanism with the same bounds."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import npm_toolkit as nt
from benchmarks.harness import print_table
from benchmarks.plain import DELTA, Plain, conditional_means, correlations, top_components
from benchmarks.r_tables import Table, tables

EPSILONS = (0.25, 1, 4)
RUNS = 3
COMPONENTS = 3
# The share of the rows that completion is tested on, and the share of their cells that is hidden.
HIDDEN = 0.2

CAPTURED = "Captured variance"
MEAN = "Error of a mean"
MEAN_ALONE = "Error of a mean, plain means alone"
CORRELATION = "Error of a correlation"
COVERED = "Means inside 95% intervals"
COMPLETION = "Completion error"

# For each measure, our score and the plain mechanism's.
Scores = dict[str, tuple[float, float]]


def release_scores(table: Table, epsilon: float, rng: np.random.Generator) -> Scores:
    frame = table.frame
    exact = frame.mean().to_numpy()
    pairs = np.triu_indices(frame.shape[1], 1)

    def mean_error(means: np.ndarray) -> float:
        return np.mean(abs(means - exact) / frame.std().to_numpy())

    def correlation_error(matrix: np.ndarray) -> float:
        return abs(matrix - frame.corr().to_numpy())[pairs].mean()

    release = nt.PrivateCovariance(epsilon=epsilon, delta=DELTA, bounds=table.bounds).fit(frame, groups=False)
    ours = release.describe(sampling=False)
    components = release.pca(COMPONENTS, standardize=True).components_
    plain = table.plain(epsilon, rng)
    means, reach = plain.means()
    matrix = correlations(plain.moments()[1])
    return {
        CAPTURED: (table.captured(components), table.captured(top_components(matrix, COMPONENTS))),
        CORRELATION: (correlation_error(release.correlation().to_numpy()), correlation_error(matrix)),
        MEAN: (mean_error(ours["mean"]), mean_error(means)),
        MEAN_ALONE: (mean_error(ours["mean"]), mean_error(plain.means(share=1)[0])),
        COVERED: (
            frame.mean().between(ours["low"], ours["high"]).mean(),
            np.mean(abs(means - exact) <= reach),
        ),
    }


class Holes:
    """A table's rows in two parts: most to fit on, and the rest with some cells hidden."""

    def __init__(self, table: Table) -> None:
        rng = np.random.default_rng(0)
        rows = rng.permutation(table.frame.to_numpy())
        self.table = table
        self.truth, self.train = np.split(rows, [int(HIDDEN * len(rows))])
        self.test = np.where(rng.random(self.truth.shape) < HIDDEN, np.nan, self.truth)
        self.cells = np.isnan(self.test).nonzero()

    def error(self, predictions: np.ndarray) -> float:
        """Return the RMSE in standard deviations, so that the columns' means score about 1."""
        deviations = self.table.frame.std().to_numpy()[self.cells[1]]
        return np.sqrt(np.mean(np.square((predictions - self.truth[self.cells]) / deviations)))

    def exact_error(self) -> float:
        return self.error(
            nt.complete(np.vstack([self.test, self.train]), standardize=True).predict(*self.cells)
        )

    def scores(self, epsilon: float, rng: np.random.Generator) -> Scores:
        model = nt.private_complete(self.train, standardize=True, epsilon=epsilon, delta=DELTA)
        bounds = np.array(list(self.table.bounds.values()))
        plain = conditional_means(self.test, *Plain.of(self.train, bounds, epsilon, rng).moments())
        found = model.fold_in(self.test).predict(*self.cells), plain.clip(*bounds.T)[self.cells]
        return {COMPLETION: (self.error(found[0]), self.error(found[1]))}


def measure(chosen: Iterable[Table], epsilons: Sequence[float], runs: int) -> pd.DataFrame:
    """Return the mean scores of the runs, `ours` and `plain`, by measure, ε and table."""
    rng = np.random.default_rng()
    rows = []
    for table in chosen:
        holes = Holes(table)
        for epsilon in np.repeat(epsilons, runs):
            scores = release_scores(table, epsilon, rng) | holes.scores(epsilon, rng)
            rows += [(name, epsilon, table.name, *pair) for name, pair in scores.items()]
    scores = pd.DataFrame(rows, columns=["measure", "epsilon", "table", "ours", "plain"])
    return scores.groupby(["measure", "epsilon", "table"]).mean()


def summary(name: str, scores: pd.DataFrame) -> str:
    """Return one cell: our figure, the plain mechanism's, and the number of tables on which we lose."""
    if name == COVERED:
        return "{:.0%} / {:.0%}".format(*scores.mean())
    behind = scores["ours"] < scores["plain"] if name == CAPTURED else scores["ours"] > scores["plain"]
    return "{:.3f} / {:.3f} ({})".format(*scores.median(), behind.sum())


def report(chosen: Sequence[Table], epsilons: Sequence[float] = EPSILONS, runs: int = RUNS) -> None:
    scores = measure(chosen, epsilons, runs)
    names = [CAPTURED, CORRELATION, MEAN, MEAN_ALONE, COVERED, COMPLETION]
    print("Medians over the tables, as ours / plain (the number of tables on which ours is worse).\n")
    print_table(
        ["Measure", *(f"ε = {epsilon:g}" for epsilon in epsilons)],
        ([name, *(summary(name, scores.loc[name, epsilon]) for epsilon in epsilons)] for name in names),
    )
    exact = {table.name: Holes(table).exact_error() for table in chosen}
    print(f"Without privacy, the median completion error is {np.median(list(exact.values())):.3f}.\n")

    middle = epsilons[len(epsilons) // 2]

    def row(table: Table) -> list[str]:
        cells = ("{:.3f} / {:.3f}".format(*scores.loc[name, middle, table.name]) for name in names)
        return [table.name, "{:,} × {}".format(*table.frame.shape), *cells, f"{exact[table.name]:.3f}"]

    print_table([f"Table, at ε = {middle:g}", "Shape", *names, "Not private"], map(row, chosen))


def accuracy(_: Path | None) -> None:
    report(list(tables()))


SECTIONS = {"accuracy": accuracy}
