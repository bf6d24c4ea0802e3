"""Release compressed points under `Entry` privacy. Clustering the release is post-processing.

Points are released as XQ + noise, and normalized only afterwards. Normalizing first has no such bound on its
sensitivity once Q is known. In this we depart from Theorem 21 in the supplement to Wang, Wang and Singh,
"A deterministic analysis of noisy sparse subspace clustering for dimensionality-reduced data", ICML 2015.
"""

import math
from typing import Any

from npm_toolkit.cluster.lasso import compile_solver
from npm_toolkit.cluster.private_results import PrivateLabels
from npm_toolkit.cluster.projections import sign_matrix
from npm_toolkit.cluster.ssc import cluster_points
from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import require_memory
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.svd.by_entry import coordinates
from npm_toolkit.svd.schedule import SETTINGS as SCHEDULE
from npm_toolkit.svd.solution import Request
from npm_toolkit.tensors import array_like_input, like_input
from npm_toolkit.types import Matrix

# With no hint from the caller, a release has room for subspaces of this dimension.
_ASSUMED_DIMENSION = 5
# Fewer random columns than this distort inner products too much, however few the clusters.
_FEWEST_COMPONENTS = 20
# A release is mostly noise if its mean square is below this many variances of the noise.
_LEAST_MEAN_SQUARE = 1.25
# Finding the subspace is the hard part, and its steps are pooled into the release as well.
_RELEASE_SHARE = 0.15


def choose_projection(n_rows: int, n_columns: int, n_components: int) -> str:
    """Pick "subspace" or "sign" from the shape, which is public.

    A private subspace lowers the noise by d/p. Finding it takes a signal that grows like p²·log(d/p) / N,
    and the factor 25 marks where that is the signal at which a ±1 projection starts to work.
    """
    gain = n_columns / n_components
    return "subspace" if gain >= 4 and 25 * n_rows >= n_components**2 * math.log(gain) else "sign"


def cluster_entries(
    X: Matrix,
    cells: ProtectedCells,
    n_clusters: int,
    n_components: int | None,
    dimension: int | None,
    projection: str,
    progress: bool,
) -> tuple[PrivateLabels[Any], bool]:
    """Return the result, in the kind of array that `X` is, and whether its release is mostly noise."""
    n, d = cells.n_rows, cells.n_columns
    check_count("n_clusters", n_clusters, 1, n, "the number of rows")
    if n_components is None:
        n_components = min(max(n_clusters * (dimension or _ASSUMED_DIMENSION), _FEWEST_COMPONENTS), d)
    p = check_count("n_components", n_components, 1, d, "the number of columns")
    projection = choose_projection(n, d, p) if projection == "auto" else projection
    p, copies = (min(p, n), 32) if projection == "subspace" else (p, 8)
    what = f"A release of {n:,} × {p:,}"
    require_memory(8 * copies * (n + d) * p, what, "Lower n_components.", cells.device)
    compile_solver()  # It could fail, so it comes before the charge.

    signs = sign_matrix(d, p, cells.rng, cells.device)
    if projection == "subspace":
        # Under Laplace noise the costs of the rounds add up faster, so half are run.
        rounds = SCHEDULE.steps // 2 if cells.pure else SCHEDULE.steps
        release, trace = coordinates(cells, Request(p, progress=progress), signs, rounds, _RELEASE_SHARE)
    else:
        # The rows of a ±1 matrix are equally long, so they waste none of the sensitivity.
        multiplier = signs / math.sqrt(p) if p < d else signs.new_ones(d).diag()
        release, trace = cells.product(multiplier, cells.remaining, "compressed points"), ()
    found = cluster_points(release.value, n_clusters, cells.rng, progress=progress)
    receipt = receipt_of(cells, "The labels and the release may be published.")
    labels, points = array_like_input(found.labels, X), like_input(release.value, X)
    result = PrivateLabels(labels, points, found.affinity, projection, trace + found.trace, receipt)
    return result, bool(release.value.square().mean() < _LEAST_MEAN_SQUARE * release.scale**2)
