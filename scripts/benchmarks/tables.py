"""PrivatePCA on real tables of people, from loose bounds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table

RUNS, K = 20, 4
PERSON = {"nlswork": "idcode"}


def true_covariance(frame: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    """Holes are at the column's mean, and columns have variance 1 over their present values."""
    present = weights[:, None] * frame.notna().to_numpy()
    centred = np.nan_to_num(
        frame.to_numpy() - np.nansum(present * frame.to_numpy(), axis=0) / present.sum(axis=0)
    )
    standard = centred / np.sqrt((present * centred**2).sum(axis=0) / present.sum(axis=0))
    return (standard * weights[:, None]).T @ standard


def accuracy(data: Path | None) -> None:
    def row(name: str, bounds: dict[str, list[float]]) -> list[str]:
        frame, person = pd.read_csv(data_file(data, f"tables/{name}.csv.gz")), PERSON.get(name)
        sizes = frame.groupby(person)[person].transform("size").to_numpy() if person else np.ones(len(frame))
        truth = true_covariance(frame[list(bounds)].astype(float), 1 / sizes)
        cells = [f"{name}, by person" if person else name]
        for epsilon in (0.5, 1, 4):
            pca = nt.PrivatePCA(
                K, epsilon=epsilon, delta=1e-6, bounds=bounds, standardize=True, missing="mean"
            )
            found = (pca.fit(frame, groups=person).components_ for _ in range(RUNS))
            captured = np.mean([np.trace(each @ truth @ each.T) for each in found])
            cells.append(f"{captured / np.linalg.eigvalsh(truth)[-K:].sum():.4f}")
        return cells

    tables = json.loads(data_file(data, "tables/bounds.json").read_text())
    print_table(["Table", "ε = 0.5", "ε = 1", "ε = 4"], map(row, tables, tables.values()))


SECTIONS = {"accuracy": accuracy}
