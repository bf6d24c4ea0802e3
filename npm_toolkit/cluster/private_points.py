"""Release compressed points under `Entry` privacy. Clustering the release is post-processing.

Points are released as XQ + noise, and normalized only afterwards. Normalizing first has no such bound on its
sensitivity once Q is known. In this we depart from Theorem 21 in the supplement to Wang, Wang and Singh,
"A deterministic analysis of noisy sparse subspace clustering for dimensionality-reduced data", ICML 2015.
"""

import math

import torch

from npm_toolkit.cluster.lasso import compile_solver
from npm_toolkit.cluster.projections import sign_matrix
from npm_toolkit.data.devices import require_memory
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd.by_entry import coordinates
from npm_toolkit.svd.solution import Request

# Rounds of the noisy power method. Under Laplace noise their costs add up faster, so half are run.
_ROUNDS = 5
# Finding the subspace is the hard part, and its steps are pooled into the release as well.
_RELEASE_SHARE = 0.15


def choose_projection(n_rows: int, n_columns: int, n_components: int) -> str:
    """Pick "subspace" or "sign" from the shape, which is public.

    A private subspace lowers the noise by d/p. Finding it takes a signal that grows like p²·log(d/p) / N,
    and the factor 25 marks where that is the signal at which a ±1 projection starts to work.
    """
    gain = n_columns / n_components
    return "subspace" if gain >= 4 and 25 * n_rows >= n_components**2 * math.log(gain) else "sign"


def private_points(cells: ProtectedCells, projection: str, p: int, progress: bool) -> tuple[Noisy, Trace]:
    """Release the points in `p` columns: in a subspace from noisy power steps, or times a ±1 matrix."""
    n, d = cells.n_rows, cells.n_columns
    p, copies = (min(p, n), 32) if projection == "subspace" else (p, 8)
    require_memory(
        8 * copies * (n + d) * p, f"A release of {n:,} × {p:,}", "Lower n_components.", cells.device
    )
    compile_solver()  # It could fail, so it comes before the charge.
    signs = sign_matrix(d, p, cells.rng, cells.device)
    if projection == "subspace":
        rounds = _ROUNDS // 2 if cells.pure else _ROUNDS
        return coordinates(cells, Request(p, progress=progress), signs, rounds, _RELEASE_SHARE)
    # The rows of a ±1 matrix are equally long, so they waste none of the sensitivity.
    multiplier = signs / math.sqrt(p) if p < d else torch.eye(d, dtype=torch.float64, device=cells.device)
    return cells.product(multiplier, cells.remaining, "compressed points"), ()
