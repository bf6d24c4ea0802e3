"""Subspace clustering: accuracy, the Lasso's speed, memory and growth."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import npm_toolkit as nt
from benchmarks.harness import data_file, peak_bytes, print_table, race
from npm_toolkit.datasets import union_of_subspaces
from npm_toolkit.diagnostics.clustering import accuracy

SEEDS = range(3)
PENALTY = 0.02


def _labelled(folder: Path | None, name: str) -> tuple[np.ndarray, np.ndarray]:
    data = np.load(data_file(folder, name))
    return data["X"].astype(float), data["y"]


def _score(points: np.ndarray, truth: np.ndarray, seed: int = 0, **settings: object) -> float:
    model = nt.SubspaceClustering(len(np.unique(truth)), random_state=seed, **settings)
    return accuracy(truth, model.fit_predict(points))


def _accuracy_row(name: str, sets: list[tuple[np.ndarray, np.ndarray]], **settings: object) -> list[str]:
    default = [np.mean([_score(*data, seed, **settings) for data in sets]) for seed in SEEDS]
    plain = np.mean([_score(*data, penalty=PENALTY, **settings) for data in sets])
    return [name, f"{np.mean(default):.1%}", f"{min(default):.1%}", f"{plain:.1%}"]


_ACCURACY_HEADER = ["Data", f"Default, mean of {len(SEEDS)} seeds", "Worst seed", f"Plain Lasso at {PENALTY}"]


def generated_accuracy(_: Path | None) -> None:
    def rows() -> Iterator[list[str]]:
        for shape in [(500, 100, 10, 5, 0), (2500, 100, 50, 5, 0)]:
            points, truth = union_of_subspaces(*shape, seed=0)
            yield _accuracy_row(f"union{shape}", [(points, truth)])
            yield _accuracy_row("  every row doubled", [(points.repeat(2, axis=0), truth.repeat(2))])
            yield _accuracy_row("  scaled by 1e-4", [(points * 1e-4, truth)])
        for shape in [(2000, 9, 5, 6, 0), (4000, 20, 4, 5, 1.0)]:
            yield _accuracy_row(f"union{shape}", [union_of_subspaces(*shape, seed=0)])

    print_table(_ACCURACY_HEADER, rows())


def real_accuracy(folder: Path | None) -> None:
    faces, objects = _labelled(folder, "yaleb32.npz"), _labelled(folder, "coil20.npz")
    hopkins = np.load(data_file(folder, "hopkins155.npz"))
    motions = [(hopkins[name], hopkins["y" + name[1:]]) for name in hopkins if name.startswith("X")]
    motions = [(points, truth) for points, truth in motions if len(np.unique(truth)) < 5]

    def rows() -> Iterator[list[str]]:
        yield _accuracy_row("Yale B", [faces])
        for projection in ["gaussian", "sign", "fjlt", "sketch", "sample"]:
            yield _accuracy_row(f"  {projection} to 100", [faces], projection=projection, n_components=100)
        yield _accuracy_row("COIL-20", [objects])
        yield _accuracy_row("Hopkins 155, affine", motions, affine=True)

    print_table(_ACCURACY_HEADER, rows())


def _digits_row(name: str, points: np.ndarray, truth: np.ndarray) -> list[str]:
    from sklearn.cluster import KMeans

    ours: list[float] = []
    theirs: list[float] = []
    # Every run takes a new seed, because the number of rounds of k-means varies widely with it.
    our_time, their_time = race(
        lambda: ours.append(_score(points, truth, len(ours))),
        lambda: theirs.append(accuracy(truth, KMeans(10, random_state=len(theirs)).fit_predict(points))),
    )
    scores = [f"{score:.1%}" for score in (np.mean(ours), min(ours), np.mean(theirs))]
    return [name, *scores, f"{our_time:.2f} s", f"{their_time:.2f} s", f"{our_time / their_time:.1f}×"]


def digits(folder: Path | None) -> None:
    files = {"MNIST": "mnist60k.npz", "pendigits": "pendigits.npz"}
    header = ["Data", "Default, mean of 4 seeds", "Worst seed", "KMeans(10)", "Our time", "Its time", "Ratio"]
    print_table(header, (_digits_row(name, *_labelled(folder, file)) for name, file in files.items()))


def _lasso_row(name: str, points: np.ndarray) -> list[str]:
    import spams

    points = points / np.linalg.norm(points, axis=1, keepdims=True)
    columns = np.asfortranarray(points.T)
    # spams keeps a point out of its own code through a huge weight.
    weights = np.ones((len(points), len(points)), order="F")
    np.fill_diagonal(weights, 1e6)
    ours = partial(nt.sparse_codes, points, PENALTY)
    settings = {"lambda1": PENALTY, "mode": 2, "numThreads": torch.get_num_threads()}
    theirs = partial(spams.lassoWeighted, columns, columns, weights, **settings)
    objectives = [
        0.5 * np.square(points - codes @ points).sum() + PENALTY * abs(codes).sum()
        for codes in (ours(), theirs().T)
    ]
    our_time, their_time = race(ours, theirs, repeats=7)
    times = [f"{our_time:.2f} s", f"{their_time:.2f} s", f"{their_time / our_time:.1f}×"]
    return [name, *times, *(f"{objective:.6f}" for objective in objectives)]


def speed(folder: Path | None) -> None:
    def rows() -> Iterator[list[str]]:
        yield _lasso_row("union(10000, 9, 5, 6, 0)", union_of_subspaces(10_000, 9, 5, 6, seed=0)[0])
        yield _lasso_row("Yale B", _labelled(folder, "yaleb32.npz")[0])

    header = ["Data", "sparse_codes", "spams.lassoWeighted", "Speed-up", "Our objective", "Its objective"]
    print_table(header, rows())


def _cost_row(shape: tuple) -> list[str]:
    points, truth = union_of_subspaces(*shape, seed=0)
    model = nt.SubspaceClustering(shape[2], random_state=0)
    (seconds,) = race(partial(model.fit, points))
    added, peak = peak_bytes(partial(model.fit, points))
    cells = [f"{seconds:.1f} s", f"{added / 1e6:,.0f} MB", f"{peak / 1e6:,.0f} MB"]
    return [f"union{shape}", f"{accuracy(truth, model.labels_):.2%}", *cells]


_COST_HEADER = ["Data", "Accuracy", "Time", "Memory added", "Process peak"]


def memory(_: Path | None) -> None:
    print_table(_COST_HEADER, [_cost_row((50_000, 9, 5, 6, 0))])


def growth(_: Path | None) -> None:
    print_table(_COST_HEADER, (_cost_row((n, 30, 10, 5, 0.1)) for n in (2_500, 10_000, 50_000, 500_000)))


SECTIONS = {
    "generated": generated_accuracy,
    "real": real_accuracy,
    "digits": digits,
    "speed": speed,
    "memory": memory,
    "growth": growth,
}
