"""What one released covariance answers at ε = 1, against the exact answers for the raw table."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

import npm_toolkit as nt
from benchmarks.harness import print_table
from benchmarks.tables import DELTA, RUNS, Table, tables

TARGETS = [("tv16", "whiteadv"), ("vietnam", "illness"), ("bfi", "N1"), ("credit", "PAY_AMT4")]
TARGETS += [("nlswork", "ln_wage"), ("randhie", "disea")]
SITES = (0.05, 0.1, 0.15, 0.3, 0.4)


def release(table: Table) -> nt.PrivateCovariance:
    covariance = nt.PrivateCovariance(epsilon=1, delta=DELTA, bounds=table.bounds, missing="pairwise")
    return covariance.fit(table.frame, groups=table.person or False)


def loadings(data: Path | None) -> None:
    def row(table: Table) -> list[str]:
        exact = np.linalg.eigh(table.matrix(standardize=True)).eigenvectors[:, :-4:-1]
        covered = []
        widths = []
        for _ in range(RUNS):
            pca = release(table).pca(3, standardize=True)
            low, high = pca.loading_intervals(sampling=False)
            signed = exact * np.sign((exact * pca.components_.T).sum(axis=0))
            covered.append((low <= signed) & (signed <= high))
            widths.append(high - low)
        name = f"{table.name}, {len(table.frame):,} rows"
        return [name, f"{np.mean(covered):.0%}", f"{np.median(widths):.3f}"]

    print_table(
        ["Table", "Covered", "Median width"], map(row, [*tables(data, "tables"), *tables(data, "small")])
    )


def regression(data: Path | None) -> None:
    by_name = {table.name: table for table in tables(data, "tables")}

    def row(name: str, target: str) -> list[str]:
        table = by_name[name]
        scale = pd.Series(table.exact[1], table.bounds)
        matrix = pd.DataFrame(table.matrix(standardize=True), scale.index, scale.index)
        cross = matrix[target].drop(target)
        among = matrix.loc[cross.index, cross.index]
        exact = np.linalg.solve(among, cross)
        fits = [release(table).regression(target).summary(sampling=False) for _ in range(RUNS)]
        fits = [fit.mul(scale[cross.index] / scale[target], axis=0) for fit in fits]
        explained = np.mean([2 * fit.coef @ cross - fit.coef @ among @ fit.coef for fit in fits])
        r_squared = (f"{value / matrix.loc[target, target]:.3f}" for value in (exact @ cross, explained))
        covered = np.mean([(fit.low <= exact) & (exact <= fit.high) for fit in fits])
        width = np.median([fit.high - fit.low for fit in fits])
        return [f"{name}, `{target}`", *r_squared, f"{covered:.0%}", f"{width:.3f}"]

    header = ["Table and target", "R², exact", "R², private", "Covered", "Median width"]
    print_table(header, (row(*each) for each in TARGETS))


def sites(data: Path | None) -> None:
    """10,000 people are sorted by one column, another in each run, and cut into five unequal sites."""

    def row(table: Table) -> list[str]:
        scores = []
        for run, column in enumerate(list(table.bounds)[:RUNS]):
            people = table.frame.sample(10_000, random_state=run).sort_values(column)
            whole = replace(table, frame=people, k=3)
            edges = np.round(10_000 * np.cumsum([0, *SITES])).astype(int)
            parts = [release(replace(table, frame=people[a:b])) for a, b in pairwise(edges)]
            found = nt.combine(parts, same_people=False), parts[-1], release(whole)
            scores.append([whole.captured(each.pca(3, standardize=True).components_) for each in found])
        return [table.name, *(f"{score:.3f}" for score in np.mean(scores, axis=0))]

    chosen = (table for table in tables(data, "tables") if table.name in ("credit", "vietnam", "tv16"))
    print_table(["Table", "Five sites, combined", "The largest alone", "One curator"], map(row, chosen))


SECTIONS = {"loadings": loadings, "regression": regression, "sites": sites}
