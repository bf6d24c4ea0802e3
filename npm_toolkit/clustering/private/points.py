"""Release compressed points under `Entry` privacy. Clustering the release afterwards is free.

Points are released as XQ + noise and normalized only afterwards. Normalizing first, as Theorem 21 of the
compressed clustering paper does, has no such bound once Q is known.
"""

import math

import torch

from npm_toolkit.clustering.projections import sign_matrix
from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.engine.loop import Noisy, Trace, power_iterations
from npm_toolkit.mechanisms.plan import Request, Schedule
from npm_toolkit.privacy.product_queries import product, transposed_product
from npm_toolkit.privacy.units import Entry
from npm_toolkit.svd.by_entry import FlattenedProduct, alternate

_ROUNDS = 5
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


def through_signs(unit: Entry, rows: Rows, request: Request) -> tuple[Noisy, Trace]:
    """Release the points times a ±1 matrix, whose equal rows waste none of the sensitivity."""
    d, p, budget = rows.n_columns, request.k, request.budget
    if p == d:
        multiplier = torch.eye(d, dtype=torch.float64, device=rows.device)
    else:
        multiplier = sign_matrix(d, p, request.rng, rows.device) / math.sqrt(p)
    return budget.release(product(unit, rows, multiplier), budget.remaining, "compressed points"), ()


def through_subspace(unit: Entry, rows: Rows, request: Request) -> tuple[Noisy, Trace]:
    """Find the points' leading subspace by noisy power steps, and release their coordinates in it."""
    p, budget = request.k, request.budget
    schedule = Schedule(request, _PURE_ROUNDS if budget.pure else _ROUNDS, reserve=_RELEASE_SHARE)
    forward = FlattenedProduct(product, unit, rows, request, schedule)
    backward = FlattenedProduct(transposed_product, unit, rows, request, schedule)
    start = sign_matrix(rows.n_columns, p, request.rng, rows.device)
    basis, trace = schedule.run(power_iterations(alternate(forward, backward, schedule), start))
    forward(basis, budget.remaining, "compressed points")
    # The power steps measured the same points, so the pool adds their evidence to the last release.
    points, variances = forward.pool.image(basis)
    return Noisy(points, math.sqrt(variances.mean())), trace


PROJECTIONS = {"subspace": through_subspace, "sign": through_signs}
