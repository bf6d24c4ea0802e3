"""Edge-private singular vectors and communities, on a real graph and on generated ones."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

import npm_toolkit as nt
from benchmarks.harness import print_table
from benchmarks.svd import load, mean_captured
from npm_toolkit.diagnostics.clustering import accuracy

PRIVATE = {"unit": nt.Edge(), "delta": 1e-6}


def modularity(graph: sparse.csr_array, labels: np.ndarray) -> float:
    rows, columns = graph.nonzero()
    return (labels[rows] == labels[columns]).mean() - ((np.bincount(labels[rows]) / len(rows)) ** 2).sum()


def planted(n: int, degree: int, k: int = 10, inside: float = 0.8) -> tuple[sparse.csr_array, np.ndarray]:
    """Degrees follow a power law of exponent 2.5, and this part of the edges is kept `inside` a community."""
    rng, size, m = np.random.default_rng(0), n // k, n * degree // 2
    chances = (np.arange(size) + 1 + size / 1000) ** (-2 / 3)
    first, second = rng.choice(size, (2, m), p=chances / chances.sum())
    home = rng.integers(k, size=m)
    away = np.where(rng.random(m) < inside, home, rng.integers(k, size=m))
    half = sparse.csr_array((np.ones(m), (first * k + home, second * k + away)), shape=(n, n))
    return (half + half.T).sign(), np.arange(n) % k


def facebook(data: Path | None) -> None:
    graph = load("ego-Facebook", data)

    def row(epsilon: float) -> list[object]:
        svd = partial(nt.private_svd, graph, 5, epsilon=epsilon, **PRIVATE)
        methods = ("auto", "power", "randomized-response")
        captured = [mean_captured(graph, 5, lambda m=m: svd(method=m).components, 10) for m in methods]
        found = [nt.private_cluster(graph, 10, epsilon=epsilon, **PRIVATE).labels for _ in range(5)]
        return [
            epsilon,
            *captured,
            svd().method,
            f"{np.mean([modularity(graph, each) for each in found]):.3f}",
        ]

    header = ["ε", "Captured, `auto`", "Power steps", "Randomized response", "`auto` takes", "Modularity"]
    print_table(header, map(row, (1, 2, 4)))


def generated(data: Path | None) -> None:
    def rows() -> Iterator[list[object]]:
        for n, degree in ((40_000, 15), (40_000, 50), (40_000, 150), (400_000, 15), (400_000, 50)):
            graph, truth = planted(n, degree)
            cells: list[object] = [f"{n:,}", f"{graph.nnz / n:.0f}"]
            for epsilon in (1, 2, 4, 8):
                start = time.perf_counter()
                found = nt.private_cluster(graph, 10, epsilon=epsilon, **PRIVATE)
                seconds, by = time.perf_counter() - start, "power" if found.method == "power" else "response"
                cells.append(f"{accuracy(truth, found.labels):.0%} ({by}, {seconds:.0f} s)")
            yield cells

    print_table(["Nodes", "Mean degree", "ε = 1", "ε = 2", "ε = 4", "ε = 8"], rows())


SECTIONS = {"facebook": facebook, "generated": generated}
