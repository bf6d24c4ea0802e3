"""``npm-toolkit demo``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import say
from npm_toolkit.cli.outputs import check_outputs, files_in, print_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURES = ("spectrum.png", "accuracy.png", "trace.png", "landmarks.png")
_DELTA = 1e-6


def demo(
    out: Annotated[Path | None, typer.Option(help="Save the pictures in this folder.", metavar="DIR")] = None,
    device: options.Device = None,
) -> None:
    """Run all three uses on bundled and generated data, each beside its non-private baseline."""
    paths = files_in(out, _PICTURES) if out else []
    check_outputs([], files=paths)

    from npm_toolkit import plots

    figures = [*_svd(device), _completion(device), _clustering(device)]
    print("The noise is fresh on every run, so the private figures vary a little.")
    print("Scores and baselines use the raw data: on real data they would be for the curator only.")
    if out:
        for figure, path in zip(figures, paths, strict=True):
            plots.save(figure, path)
        say(f"Saved {', '.join(_PICTURES)} in {out}.")


def _svd(device: str | None) -> "list[Figure]":
    import numpy as np
    from sklearn.datasets import load_digits

    import npm_toolkit as nt
    from npm_toolkit.diagnostics.svd import captured_variance

    print("1. Private SVD: 10 components of 1,797 handwritten digits")
    print("   The images are centred and scaled beforehand. PrivatePCA does that privately.\n")
    images = load_digits().data
    images -= images.mean(axis=0)
    images /= np.linalg.norm(images, axis=1, keepdims=True)
    epsilons = [0.5, 1, 2, 4]
    results = {
        e: nt.private_svd(images, 10, unit=nt.Row(1), epsilon=e, delta=_DELTA, device=device)
        for e in epsilons
    }
    scores = [captured_variance(images, result.components) for result in results.values()]
    exact = captured_variance(images, np.linalg.svd(images, full_matrices=False).Vh[:10])
    rows = [(f"private, ε = {e:g}", f"{score:.1%}") for e, score in zip(epsilons, scores, strict=True)]
    print_rows([("", "variance captured, of the most possible"), *rows, ("not private", f"{exact:.1%}")])
    shown = results[1]
    print(f"\nEach run has its own receipt. The one for ε = 1:\n{shown.receipt}\n\n", flush=True)
    return [
        nt.plots.spectrum(
            shown.singular_values, noise_floor=shown.noise_floor, noise=shown.singular_value_noise
        ),
        nt.plots.accuracy(epsilons, scores, baseline=exact, label="Captured variance"),
    ]


def _completion(device: str | None) -> "Figure":
    import pandas as pd

    import npm_toolkit as nt
    from npm_toolkit.cli.scores import score

    n_users, n_items, n_ratings = 10_000, 200, 400_000
    print(f"2. Matrix completion: {n_ratings:,} generated star ratings, {n_users:,} users, {n_items} items\n")
    users, items, stars = nt.datasets.ratings(n_users, n_items, n_ratings, seed=0)
    ratings = pd.DataFrame({"user": users, "item": items, "rating": stars})
    test, train = ratings[: n_ratings // 10].copy(), ratings[n_ratings // 10 :]
    published = nt.private_complete(
        train, rating_range=(1, 5), epsilon=1, delta=_DELTA, items=range(n_items), device=device
    )
    private = score(published.fold_in(train, device=device), test)
    exact = score(nt.complete(train, rank=8, device=device), test)
    print_rows(
        [
            ("", "RMSE on held-out ratings (lower is better)"),
            ("each user's own mean", f"{exact['baseline_rmse']:.3f}"),
            ("private, ε = 1", f"{private['rmse']:.3f}"),
            ("not private", f"{exact['rmse']:.3f}"),
        ]
    )
    print(f"\n{published.receipt}\n\n", flush=True)
    return nt.plots.trace(published.trace)


def _clustering(device: str | None) -> "Figure":
    import npm_toolkit as nt
    from npm_toolkit.diagnostics.clustering import accuracy

    print("3. Clustering people: 12,000 generated rows near 4 subspaces of 60 columns\n")
    points, truth = nt.datasets.union_of_subspaces(12_000, 60, 4, 4, 0.3, seed=0)
    private = nt.private_cluster(points, 4, unit=nt.Row(1), epsilon=1, delta=_DELTA, device=device)
    exact = nt.SubspaceClustering(4, n_landmarks=1000, device=device).fit(points)
    print_rows(
        [
            ("", "points labelled right"),
            (f"private, ε = {private.receipt.epsilon:g}", f"{accuracy(truth, private.predict(points)):.1%}"),
            ("not private", f"{accuracy(truth, exact.labels_):.1%}"),
        ]
    )
    print(f"\n{private.receipt}\n\n", flush=True)
    return nt.plots.landmark_graph(private.affinity, private.landmark_labels)
