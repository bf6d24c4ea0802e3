"""Accuracy of private clustering, with secure noise on five draws of the data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table
from npm_toolkit.diagnostics.clustering import accuracy

ENTRY = {"unit": nt.Entry(0.16), "n_components": 20}
SETTINGS = [
    ((4000, 4000, 4, 5, 0), ENTRY, (0.75, 1, 1.5)),
    ((4000, 4000, 4, 5, 0), ENTRY | {"projection": "sign"}, (1, 4)),
    ((20_000, 100, 5, 5, 0.3), {"unit": nt.Row(1), "subspace_dim": 5}, (0.5, 1)),
]


def score(points: np.ndarray, truth: np.ndarray, epsilon: float, options: dict[str, Any]) -> float:
    result = nt.private_cluster(points, len(set(truth)), epsilon=epsilon, delta=1e-6, **options)
    return accuracy(truth, result.predict(points) if isinstance(options["unit"], nt.Row) else result.labels)


def generated(data: Path | None) -> None:
    def rows() -> Iterator[list[object]]:
        for shape, options, epsilons in SETTINGS:
            draws = [nt.datasets.union_of_subspaces(*shape, seed=seed) for seed in range(5)]
            setting = ", ".join(f"{name}={value!r}" for name, value in options.items() if name != "unit")
            for epsilon in epsilons:
                scores = [score(*draw, epsilon, options) for draw in draws]
                unit = f"`{type(options['unit']).__name__}`, `{setting}`"
                yield [f"union{shape}", unit, epsilon, f"{np.mean(scores):.1%}", f"{min(scores):.1%}"]

    print_table(["Data", "Setting", "ε", "Mean", "Worst of 5"], rows())


def faces(data: Path | None) -> None:
    """Real data, as unit rows."""
    yale = np.load(data_file(data, "yaleb32.npz"))
    points = normalize(yale["X"])
    options = {"unit": nt.Entry(0.16), "n_components": 100}
    rows = ([epsilon, f"{score(points, yale['y'], epsilon, options):.0%}"] for epsilon in (4, 16, 64, 256))
    print_table(["Yale B, `Entry(0.16)`, p = 100: ε", "Accuracy"], rows)


SECTIONS = {"generated": generated, "faces": faces}
