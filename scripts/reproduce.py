"""Redraw Figures 5 and 6 of the compressed Lasso-SSC paper: violation and accuracy over λ, p and k.

As there, each cluster has 50 points on a random 5-dimensional subspace of R¹⁰⁰, and Ψ is Gaussian.
"""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from npm_toolkit import SubspaceClustering
from npm_toolkit.datasets import union_of_subspaces
from npm_toolkit.diagnostics.clustering import accuracy, relative_violation

PENALTIES = [1e-8, 1e-5, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0]
DIMENSIONS = [5, 10, 15, 20, 25, 30, 40, 50, 60]
COUNTS = [2, 5, 10, 20, 30, 50]
# σ is the length of a point's noise. The captions' σ/√d = 0.1 means σ = 1, but the text fits σ = 0.1 better.
NOISES = {"noiseless": 0.0, "σ = 0.1": 0.1, "σ = 1": 1.0}


def measure(k: int, p: int, penalty: float, noise: float) -> tuple[float, float]:
    """Return the relative violation and the accuracy of one run. A trivial solution's violation is NaN."""
    points, truth = union_of_subspaces(50 * k, 100, k, 5, noise, seed=0)
    model = SubspaceClustering(k, "gaussian", p, penalty=penalty, subspace_dim=5, random_state=1).fit(points)
    violation = relative_violation(model.affinity_matrix_, truth)
    return violation if model.affinity_matrix_.nnz else np.nan, accuracy(truth, model.labels_)


def draw(axes: Axes, title: str, cells: np.ndarray, x: tuple[str, Sequence], y: tuple[str, Sequence]) -> None:
    """Draw a table of values, light where the result is good."""
    if title.startswith("Accuracy"):
        shades = Normalize(0, 1)(cells)
    else:
        shades = 1 - LogNorm(1e-3, 10)(np.clip(cells, 1e-3, 10).ravel()).reshape(cells.shape)
    axes.imshow(shades, cmap="viridis", vmin=0, vmax=1, origin="lower", aspect="auto")
    for (row, column), value in np.ndenumerate(cells):
        text = "trivial" if np.isnan(value) else f"{value:.0e}" if 0 < value < 0.01 else f"{value:.2g}"
        colour = "white" if shades[row, column] < 0.55 else "black"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    axes.set(title=title, xlabel=x[0], ylabel=y[0])
    axes.set_xticks(range(len(x[1])), [f"{value:g}" for value in x[1]])
    axes.set_yticks(range(len(y[1])), y[1])


def figure_5(panels: np.ndarray, noise: float, name: str) -> None:
    cells = np.array([[measure(10, p, penalty, noise) for penalty in PENALTIES] for p in DIMENSIONS])
    for axes, score, values in zip(panels, ["Relative violation", "Accuracy"], cells.T, strict=True):
        draw(axes, f"{score}, k = 10, {name}", values.T, ("λ", PENALTIES), ("p", DIMENSIONS))


def figure_6(panels: np.ndarray, noise: float, name: str) -> None:
    cells = np.array([[measure(k, 25, penalty, noise)[0] for penalty in PENALTIES] for k in COUNTS])
    draw(panels[0], f"Relative violation, p = 25, {name}", cells, ("λ", PENALTIES), ("k", COUNTS))
    cells = np.array([[measure(k, p, 1e-2, noise)[0] for p in DIMENSIONS[:-1]] for k in COUNTS])
    draw(panels[1], f"Relative violation, λ = 0.01, {name}", cells, ("p", DIMENSIONS[:-1]), ("k", COUNTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for figure-5.png and figure-6.png")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "The solution is trivial")
    for number, fill in [(5, figure_5), (6, figure_6)]:
        figure = Figure(figsize=(17, 8), layout="constrained")
        for panels, (name, noise) in zip(figure.subplots(2, len(NOISES)).T, NOISES.items(), strict=True):
            fill(panels, noise, name)
        figure.savefig(path := arguments.out / f"figure-{number}.png", dpi=110)
        print(path)


if __name__ == "__main__":
    main()
