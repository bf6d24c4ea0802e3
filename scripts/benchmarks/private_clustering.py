"""Accuracy of private clustering, with secure noise on five draws of the data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table, race
from npm_toolkit.diagnostics.clustering import accuracy

ENTRY = {"unit": nt.Entry(0.16), "n_components": 20}
SETTINGS = [
    ((4000, 4000, 4, 5, 0), ENTRY, (0.75, 1, 1.5)),
    ((4000, 4000, 4, 5, 0), ENTRY | {"projection": "sign"}, (1, 4)),
    ((20_000, 100, 5, 5, 0.3), {"unit": nt.Row(1), "subspace_dim": 5}, (0.5, 1)),
    ((20_000, 100, 5, 5, 0.3), {"unit": nt.Row(1)}, (0.5, 1)),
    ((20_000, 9, 5, 4, 0.05), {"unit": nt.Row(1), "subspace_dim": 4}, (1,)),
    ((20_000, 9, 5, 4, 0.05), {"unit": nt.Row(1)}, (1,)),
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
                unit = f"`{type(options['unit']).__name__}`, `{setting}`".removesuffix(", ``")
                yield [f"union{shape}", unit, epsilon, f"{np.mean(scores):.1%}", f"{min(scores):.1%}"]

    print_table(["Data", "Setting", "ε", "Mean", "Worst of 5"], rows())


def faces(data: Path | None) -> None:
    """Real data, as unit rows."""
    yale = np.load(data_file(data, "yaleb32.npz"))
    points = normalize(yale["X"])
    options = {"unit": nt.Entry(0.16), "n_components": 100}
    rows = ([epsilon, f"{score(points, yale['y'], epsilon, options):.0%}"] for epsilon in (4, 16, 64, 256))
    print_table(["Yale B, `Entry(0.16)`, p = 100: ε", "Accuracy"], rows)


def people(data: Path | None) -> None:
    """Real data under `Row(1)`, as unit rows: the mean of 8 runs, or of 3 with `subspace_dim`."""

    def rows() -> Iterator[list[object]]:
        for name in ("mnist60k", "pendigits"):
            arrays = np.load(data_file(data, f"{name}.npz"))
            points, truth = normalize(arrays["X"].astype(np.float32)), arrays["y"]
            for dimension, epsilon in ((None, 1), (None, 4), (3, 1), (3, 4)):
                options = {"unit": nt.Row(1), "subspace_dim": dimension}
                scores = [score(points, truth, epsilon, options) for _ in range(3 if dimension else 8)]
                yield [name, dimension, epsilon, f"{np.mean(scores):.1%}", f"{min(scores):.1%}"]

    print_table(["Data", "`subspace_dim`", "ε", "Mean", "Worst"], rows())


def speed(data: Path | None) -> None:
    def row(dtype: type) -> list[str]:
        points = normalize(np.load(data_file(data, "mnist60k.npz"))["X"].astype(dtype))
        ours, theirs = race(
            lambda: nt.private_cluster(points, 10, unit=nt.Row(1), epsilon=1, delta=1e-6),
            lambda: KMeans(10).fit(points),
            repeats=5,
        )
        return [dtype.__name__, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}"]

    print_table(["MNIST, ε = 1", "Ours", "`KMeans(10)`", "Ratio"], map(row, (np.float32, np.float64)))


SECTIONS = {"people": people, "speed": speed, "generated": generated, "faces": faces}
