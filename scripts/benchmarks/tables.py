"""PrivatePCA on real tables of people: its accuracy, its own error estimates, and other private tools."""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table

RUNS = 10
DELTA = 1e-6
# The seconds that a peer gets for five fits.
PATIENCE = 10
PERSON = {"nlswork": "idcode", "randhie": "zper"}


@dataclass(frozen=True)
class Table:
    name: str
    frame: pd.DataFrame
    bounds: dict[str, list[float]]
    k: int
    person: str | None = None

    @cached_property
    def exact(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means, deviations and pairwise covariance. A person has weight 1."""
        values = self.frame[list(self.bounds)].to_numpy(float)
        weights = np.ones(len(values))
        if self.person:
            weights /= self.frame.groupby(self.person)[self.person].transform("size").to_numpy()
        known = ~np.isnan(values)
        present = weights[:, None] * known
        mean = np.nansum(present * values, axis=0) / present.sum(axis=0)
        centred = np.nan_to_num(values - mean)
        pairs = present.T @ known
        # Column i's mean among the people who have column j too.
        shifts = (centred.T * weights) @ known / pairs
        covariance = (centred.T * weights) @ centred / pairs - shifts * shifts.T
        scale = np.sqrt(covariance.diagonal())
        return mean, np.where(scale > 0, scale, 1), covariance * pairs / (pairs - 1)

    def matrix(self, standardize: bool) -> np.ndarray:
        _, scale, covariance = self.exact
        return covariance / np.outer(scale, scale) if standardize else covariance

    def fit(self, bounded: bool = True, **options: object) -> nt.PrivatePCA:
        bounds = self.bounds if bounded else dict.fromkeys(self.bounds)
        options = {"epsilon": 1, "delta": DELTA, "standardize": True} | options
        pca = nt.PrivatePCA(self.k, bounds=bounds, missing="pairwise", **options)
        return pca.fit(self.frame, groups=self.person or False)

    def captured(self, components: np.ndarray, standardize: bool = True) -> float:
        matrix = self.matrix(standardize)
        return np.trace(components @ matrix @ components.T) / np.linalg.eigvalsh(matrix)[-self.k :].sum()


def tables(data: Path | None, folder: str) -> Iterator[Table]:
    for name, bounds in json.loads(data_file(data, f"{folder}/bounds.json").read_text()).items():
        frame = pd.read_csv(data_file(data, f"{folder}/{name}.csv.gz"))
        if folder == "small":
            yield Table(name, frame, bounds, 3 if len(bounds) >= 8 else 2)
        else:
            yield Table(name, frame, bounds, 4, PERSON.get(name))


def scores(table: Table) -> list[float]:
    """Return the captured variance with and without bounds, and the median errors of `mean_` and `scale_`."""
    mean, scale, _ = table.exact
    fits = [table.fit() for _ in range(RUNS)]
    return [
        np.mean([table.captured(fit.components_) for fit in fits]),
        np.mean([table.captured(table.fit(bounded=False).components_) for _ in range(RUNS)]),
        np.median([abs(fit.mean_ - mean) / scale for fit in fits]),
        np.median([abs(fit.scale_ / scale - 1) for fit in fits]),
    ]


def accuracy(data: Path | None) -> None:
    def rows() -> Iterator[list[str]]:
        for folder, suffix in ("small", ""), ("tables", ", whole"):
            for table in tables(data, folder):
                yield [table.name + suffix, *(f"{score:.3f}" for score in scores(table))]

    print_table(["Table", "Captured", "With no bounds", "`mean_`", "`scale_`"], rows())


def samples(data: Path | None) -> Iterator[Table]:
    """Yield 200 to 10,000 people of each table, with their ranges rounded out and then widened."""
    rng = np.random.default_rng(0)
    for table, n, width in product(tables(data, "tables"), (200, 500, 2000, 10_000), (1, 30, 1000)):
        people = table.frame.drop_duplicates(table.person) if table.person else table.frame
        if len(people) >= n:
            frame = people.sample(n, random_state=rng)[list(table.bounds)]
            reach = width * 10 ** np.ceil(np.log10(frame.abs().max().clip(lower=1)))
            bounds = {name: [-reach[name] * (frame[name].min() < 0), reach[name]] for name in frame}
            yield replace(table, frame=frame, bounds=bounds, k=3, person=None)


def judged(table: Table, standardize: bool) -> dict[str, float]:
    """Fit once, and compare its error estimates with the exact PCA of the raw table."""
    values, axes = np.linalg.eigh(table.matrix(standardize))
    fit = table.fit(standardize=standardize)
    overlaps = (fit.components_ @ axes[:, : -table.k - 1 : -1]) ** 2
    truth = overlaps.sum(axis=1)
    deviation = fit.explained_variance_noise_[0]
    return {
        "Standardized": standardize,
        "People": len(table.frame),
        "Vouches falsely": ((fit.alignment_ > 0.9) & (truth < 0.6)).any(),
        "Error of `alignment_`": abs(fit.alignment_ - truth).mean(),
        "Of `component_alignment_`": abs(fit.component_alignment_ - overlaps.diagonal()).mean(),
        "First variance covered": abs(fit.explained_variance_[0] - values[-1]) <= 2 * deviation,
        "Its deviation": deviation / values[-1],
    }


def trust(data: Path | None) -> None:
    fits = pd.DataFrame(judged(table, each) for table in samples(data) for each in (True, True, False, False))
    summary = dict.fromkeys(fits.columns[2:], "mean") | {"Its deviation": "median"}
    groups = [*fits.groupby(["Standardized", "People"]), (("All", "All"), fits)]
    print_table(
        [*fits.columns[:2], "Fits", *summary],
        ([*key, len(part), *(f"{value:.3f}" for value in part.agg(summary))] for key, part in groups),
    )


def diffprivlib_pca(rows: np.ndarray, k: int) -> np.ndarray:
    from diffprivlib.models import PCA

    return PCA(k, epsilon=1, centered=True, data_norm=1).fit(rows).components_


def opendp_pca(rows: np.ndarray, k: int) -> np.ndarray:
    import opendp.prelude as dp

    dp.enable_features("contrib", "honest-but-curious", "floating-point")
    n, d = rows.shape
    pca = dp.sklearn.decomposition.PCA(epsilon=1.0, row_norm=1.0, n_samples=n, n_features=d, n_components=k)
    return pca.fit(rows).components_


def our_svd(rows: np.ndarray, k: int) -> np.ndarray:
    return nt.private_svd(rows, k, unit=nt.Row(1), epsilon=1, delta=0).components


def on_prepared_rows(tool: Callable[[np.ndarray, int], np.ndarray], table: Table) -> str:
    """Give a tool exactly standardized rows of length 1 for nothing. A rejection sampler may never end."""
    mean, scale, _ = table.exact
    rows = np.nan_to_num((table.frame[list(table.bounds)].to_numpy(float) - mean) / scale)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9) * (1 + 1e-9)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            found = pool.starmap_async(tool, [(rows, table.k)] * 5).get(PATIENCE)
        except multiprocessing.TimeoutError:
            return "–"
    return f"{np.mean([table.captured(each) for each in found]):.2f}"


def peers(data: Path | None) -> None:
    def row(table: Table) -> list[str]:
        raw = np.mean([table.captured(table.fit(delta=0).components_) for _ in range(RUNS)])
        prepared = [on_prepared_rows(tool, table) for tool in (our_svd, diffprivlib_pca, opendp_pca)]
        return [table.name, *prepared, f"{raw:.2f}"]

    header = ["Table", "`private_svd`", "diffprivlib", "OpenDP", "`PrivatePCA`, from raw values"]
    print_table(header, map(row, tables(data, "small")))


SECTIONS = {"accuracy": accuracy, "trust": trust, "peers": peers}
