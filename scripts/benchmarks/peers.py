"""Our time beside that of the tool that people would use without privacy, at ε = 1."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.utils.extmath import randomized_svd

import npm_toolkit as nt
from benchmarks.harness import data_file, print_table, race
from benchmarks.svd import dense_matrix
from benchmarks.trust import power_law_graph

PRIVATE = {"epsilon": 1, "delta": 1e-6}
Job = tuple[str, str, Callable[[], Any], Callable[[], Any]]


def pca_job(name: str, X: np.ndarray, k: int, **bounds: Any) -> Job:
    ours = partial(nt.PrivatePCA(k, **bounds, **PRIVATE).fit, X)
    return f"`PrivatePCA({k})`, {name}", f"`PCA({k})`", ours, partial(PCA(k).fit, X)


def jobs(data: Path | None) -> Iterator[Job]:
    pixels = np.load(data_file(data, "mnist60k.npz"))["X"].astype(np.float32)
    yield pca_job("raw MNIST as float32", pixels, 10, bounds=(0, 255))
    tall = np.random.default_rng(0).standard_normal((2_000_000, 30)) / np.sqrt(np.arange(1, 31)) + 1
    yield pca_job("2,000,000 × 30 float64", tall, 5, bounds=(-10, 10))
    wide = dense_matrix(50_000)
    yield pca_job("50,000 × 2,000 float32", wide, 10, bounds=(-1, 1))
    ours = partial(nt.private_svd, wide, 10, unit=nt.Row(1), **PRIVATE)
    peer = partial(torch.svd_lowrank, torch.from_numpy(wide), q=20, niter=4)
    yield "`private_svd`, the same, k = 10", "`torch.svd_lowrank(q=20, niter=4)`", ours, peer
    graph = power_law_graph()
    ours = partial(nt.private_svd, graph, 10, unit=nt.Edge(), method="power", **PRIVATE)
    name = "`private_svd`, k = 10, a graph of 38,000 nodes and 290,000 edges, by power steps"
    yield name, "`randomized_svd`", ours, partial(randomized_svd, graph, 10)


def speed(data: Path | None) -> None:
    def row(name: str, peer: str, *contenders: Callable[[], Any]) -> list[str]:
        ours, theirs = race(*contenders, repeats=5)
        return [name, peer, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}"]

    print_table(["Job", "Peer", "Ours", "Its time", "Ratio"], (row(*job) for job in jobs(data)))


SECTIONS = {"speed": speed}
