"""Release compressed points under `Entry` privacy. Clustering the release is post-processing.

Points are released as XQ + noise, and normalized only afterwards. Normalizing first has no such bound on its
sensitivity once Q is known. In this we depart from Theorem 21 in the supplement to Wang, Wang and Singh,
"A deterministic analysis of noisy sparse subspace clustering for dimensionality-reduced data", ICML 2015.
"""

import math

import torch

from npm_toolkit.cluster.projections import sign_matrix
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd.by_entry import coordinates
from npm_toolkit.svd.solution import Request

# Rounds of the noisy power method under Gaussian noise.
_ROUNDS = 5
# Under Laplace noise the rounds' costs add up faster.
_PURE_ROUNDS = 2
# Finding the subspace is the hard part, and its steps are pooled into the release as well.
_RELEASE_SHARE = 0.15


def choose_projection(n_rows: int, n_columns: int, n_components: int) -> str:
    """Pick "subspace" or "sign" from the shape, which is public.

    A private subspace lowers the noise by d/p. Finding it takes a signal that grows like p²·log(d/p) / N,
    and the factor 25 marks where that is the signal at which a ±1 projection starts to work.
    """
    gain = n_columns / n_components
    return "subspace" if gain >= 4 and 25 * n_rows >= n_components**2 * math.log(gain) else "sign"


def through_signs(cells: ProtectedCells, request: Request) -> tuple[Noisy, Trace]:
    """Release the points times a ±1 matrix, whose equal rows waste none of the sensitivity."""
    d = cells.n_columns
    p = request.k
    if p == d:
        multiplier = torch.eye(d, dtype=torch.float64, device=cells.device)
    else:
        multiplier = sign_matrix(d, p, cells.rng, cells.device) / math.sqrt(p)
    return cells.product(multiplier, cells.remaining, "compressed points"), ()


def through_subspace(cells: ProtectedCells, request: Request) -> tuple[Noisy, Trace]:
    """Find the points' leading subspace by noisy power steps, and release their coordinates in it."""
    start = sign_matrix(cells.n_columns, request.k, cells.rng, cells.device)
    steps = _PURE_ROUNDS if cells.pure else _ROUNDS
    return coordinates(cells, request, start, steps, _RELEASE_SHARE)


PROJECTIONS = {"subspace": through_subspace, "sign": through_signs}
