"""Draw the library's algorithms against their theory. Each figure is written to FOLDER/NAME.png.

convergence  The noisy power method's angle at each step, beside the bound of its convergence lemma.
coherence    The error of a private SVD under `Entry`, against the coherence of the singular vectors.
altmin       The share of low-rank matrices that AltMin recovers, against the share of entries seen.
figure-5     Figure 5 of the compressed Lasso-SSC paper: violation and accuracy over λ and p.
figure-6     Its Figure 6: violation over λ, p and k.
"""

import argparse
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

import npm_toolkit as nt
from npm_toolkit.datasets import union_of_subspaces
from npm_toolkit.diagnostics.clustering import accuracy, relative_violation
from npm_toolkit.diagnostics.svd import principal_angles

SHARES = (0.04, 0.08, 0.12, 0.15, 0.18, 0.22, 0.3)
PENALTIES = [1e-8, 1e-5, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0]
DIMENSIONS = [5, 10, 15, 20, 25, 30, 40, 50, 60]
COUNTS = [2, 5, 10, 20, 30, 50]
# σ is the length of a point's noise. The captions' σ/√d = 0.1 means σ = 1, but the text fits σ = 0.1 better.
NOISES = {"noiseless": 0.0, "σ = 0.1": 0.1, "σ = 1": 1.0}


def convergence(n: int = 200, steps: int = 40) -> Figure:
    """Draw tan θ under three sizes of Gaussian noise, with what the lemma of Hardt and Price promises.

    Let U span the top k eigenvectors, and gap = σₖ − σₖ₊₁. If 4‖UᵀG‖ ≤ gap·cos θ and 4‖G‖ ≤ gap·ε, with
    ε < 1, then one step takes tan θ to at most max(ε, max(ε, (σₖ₊₁/σₖ)^¼)·tan θ). That follows from

        tan θ′ ≤ (σₖ₊₁·sin θ + ‖G‖) / (σₖ·cos θ − ‖UᵀG‖),

    which is drawn too. Both bounds start from the first iterate, and use the measured norms of G.
    """
    rng = np.random.default_rng(0)
    top = 2.0
    rest = 0.5
    vectors = np.linalg.qr(rng.standard_normal((n, n))).Q
    matrix = vectors * np.r_[3, 2.5, top, np.linspace(rest, 0, n - 3)] @ vectors.T
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, size in zip(figure.subplots(1, 3, sharey=True), (1e-2, 1e-3, 1e-4), strict=True):
        trace = nt.noisy_power_method(
            matrix,
            3,
            lambda _, size=size: rng.normal(scale=size / np.sqrt(n), size=(n, 3)),
            iterations=steps,
            reference=vectors[:, :3].T,
            seed=1,
        ).trace
        epsilon = 4 * max(record.noise_norm for record in trace) / (top - rest)
        lemma = [trace[0].angles.tan]
        stepwise = [trace[0].angles.tan]
        for before, record in pairwise(trace):
            if epsilon >= 1 or 4 * record.reference_noise_norm > (top - rest) * before.angles.cos:
                raise ValueError(f"Noise of size {size} breaks the lemma's conditions.")
            lemma.append(max(epsilon, max(epsilon, (rest / top) ** 0.25) * lemma[-1]))
            angle = np.arctan(stepwise[-1])
            outside = rest * np.sin(angle) + record.noise_norm
            stepwise.append(outside / (top * np.cos(angle) - record.reference_noise_norm))
        at = np.arange(steps) + 1
        axes.semilogy(at, [record.angles.tan for record in trace], ".-", label="measured")
        axes.semilogy(at, stepwise, "--", label="the bound on one step, repeated")
        axes.semilogy(at, lemma, ":", label="the lemma, with ε = 4‖G‖/gap")
        axes.set(title=f"‖G‖ ≈ {size:g}, σₖ = {top:g}, σₖ₊₁ = {rest:g}", xlabel="Iteration")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("tan θ to the top three eigenvectors")
    figure.axes[0].legend()
    return figure


def coherence(
    sizes: Sequence[int] = (256, 1024), mus: Sequence[int] = (1, 4, 16, 64), runs: int = 3
) -> Figure:
    """Draw the median error at ε = 1. The textbook method's should grow as √μ, and hardly with n.

    The matrix has the singular values 2,000 and 1,500, and its singular vectors are flat on n/μ coordinates.
    """

    def error(n: int, mu: int, refine: bool) -> float:
        support = n // mu
        vectors = np.zeros((2, n))
        vectors[:, :support] = np.array([np.ones(support), np.resize([1, -1], support)]) / np.sqrt(support)
        matrix = vectors.T * [2000, 1500] @ vectors
        privacy = {"unit": nt.Entry(1, symmetric=True), "epsilon": 1, "delta": 1e-6}
        found = [nt.private_svd(matrix, 2, **privacy, refine=refine, seed=seed) for seed in range(runs)]
        return np.median([principal_angles(vectors, each.components).sin for each in found])

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Coherence μ", ylabel="sin θ to the true singular vectors")
    for colour, (name, refine) in enumerate({"textbook": False, "default": True}.items()):
        for n, style in zip(sizes, cycle(["o-", "s--"])):
            errors = [error(n, mu, refine) for mu in mus]
            axes.loglog(mus, errors, style, color=f"C{colour}", label=f"{name}, n = {n:,}")
    first = axes.lines[0].get_ydata()[0]
    axes.loglog(mus, first * np.sqrt(np.divide(mus, mus[0])), ":", color="black", label="in proportion to √μ")
    axes.set_xticks(mus, mus)
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    return figure


def altmin(
    n: int = 100, ranks: Sequence[int] = (2, 5), shares: Sequence[float] = SHARES, runs: int = 5
) -> Figure:
    """Draw how often a random n × n matrix is recovered to a relative error of 10⁻⁴, and the median error.

    A matrix of rank r has r·(2n − r) degrees of freedom, and fewer entries than that cannot determine it.
    """

    def error(rank: int, share: float, seed: int) -> float:
        rng = np.random.default_rng(seed)
        truth = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, n))
        sample = np.where(rng.random(truth.shape) < share, truth, np.nan)
        model = nt.complete(sample, rank, "altmin", seed=seed)
        found = model.predict(*np.indices(truth.shape).reshape(2, -1))
        return np.linalg.norm(found - truth.ravel()) / np.linalg.norm(truth)

    figure = Figure(figsize=(10, 4), layout="constrained")
    recovered, median = figure.subplots(1, 2, sharex=True)
    for colour, rank in enumerate(ranks):
        errors = np.array([[error(rank, share, seed) for seed in range(runs)] for share in shares])
        recovered.plot(shares, (errors < 1e-4).mean(axis=1), "o-", label=f"rank {rank}")
        median.semilogy(shares, np.median(errors, axis=1), "o-")
        freedom = rank * (2 * n - rank) / n**2
        recovered.axvline(freedom, color=f"C{colour}", linestyle=":", label="its degrees of freedom")
    recovered.set_ylabel(f"Share of {runs} matrices recovered")
    median.set_ylabel("Median relative error")
    recovered.legend()
    figure.supxlabel(f"Share of the {n} × {n} entries seen", fontsize="medium")
    return figure


def measure(k: int, p: int, penalty: float, noise: float) -> tuple[float, float]:
    """Return the relative violation and the accuracy of one run. A trivial solution's violation is NaN.

    As in the paper, each cluster has 50 points on a random 5-dimensional subspace of R¹⁰⁰, and Ψ is Gaussian.
    """
    points, truth = union_of_subspaces(50 * k, 100, k, 5, noise, seed=0)
    model = nt.SubspaceClustering(k, "gaussian", p, penalty=penalty, subspace_dim=5, random_state=1).fit(
        points
    )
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


def by_noise(fill: Callable[[np.ndarray, float, str], None]) -> Figure:
    """Return a figure with a column of two panels for each level of noise."""
    figure = Figure(figsize=(17, 8), layout="constrained")
    for panels, (name, noise) in zip(figure.subplots(2, len(NOISES)).T, NOISES.items(), strict=True):
        fill(panels, noise, name)
    return figure


FIGURES = {
    "convergence": convergence,
    "coherence": coherence,
    "altmin": altmin,
    "figure-5": partial(by_noise, figure_5),
    "figure-6": partial(by_noise, figure_6),
}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the figures go")
    parser.add_argument("names", nargs="*", help="the figures to draw (default: all)")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.names) - set(FIGURES):
        parser.error(f"no figure {unknown.pop()!r}: choose from {', '.join(FIGURES)}")
    if str(arguments.folder) in FIGURES:
        parser.error(f"name a folder before the figures, as in: out {arguments.folder}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or FIGURES:
        # The runs are seeded, and many are meant to fail: the figures show where.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            figure = FIGURES[name]()
        figure.savefig(path := arguments.folder / f"{name}.png", dpi=110)
        print(path)


if __name__ == "__main__":
    main()
