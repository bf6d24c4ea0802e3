"""The noisy power method for `Entry` and `Spectral` privacy, on a symmetric or a rectangular matrix."""

import math

import torch

from npm_toolkit.engine.loop import power_iterations
from npm_toolkit.engine.subspaces import orthonormalize
from npm_toolkit.mechanisms.denoising import blend_with_diagonal, shrink_rows
from npm_toolkit.mechanisms.flattened import ProductStep
from npm_toolkit.mechanisms.plan import Request, Schedule, Solution
from npm_toolkit.mechanisms.trust import share_above
from npm_toolkit.privacy.cells import ProtectedCells
from npm_toolkit.runtime.devices import require_memory
from npm_toolkit.runtime.randomness import gaussian

_PRODUCTS = 10
# Pure releases add up, so pooling wins back less of a finely divided budget.
_PURE_PRODUCTS = 4


def power(cells: ProtectedCells, request: Request) -> Solution:
    """Iterate on A if it is symmetric, or on A and Aᵀ in turn; then release A within the result."""
    k, n, d, symmetric = request.k, cells.n_rows, cells.n_columns, cells.symmetric
    width = min(k + max(1, k // 10), n, d) if request.refine else k
    require_memory(8 * 24 * (n + d) * width, f"Iterating on {n + d:,} × {width:,}", "Lower k.", cells.device)
    products = _PURE_PRODUCTS if cells.pure else _PRODUCTS
    schedule = Schedule(cells, request, products if symmetric else products // 2)
    step = ProductStep(cells, request, schedule)
    right, trace = schedule.run(power_iterations(step, gaussian(cells.rng, (d, width), cells.device)))
    estimate, pool = step.last.estimate, step.forward.pool
    left = right if symmetric else orthonormalize(shrink_rows(*pool.image(right, rotate=False)).block)

    core = cells.two_sided_product(left, right, cells.remaining)
    shape = estimate.strengths.copysign(core.value.diagonal()) if symmetric else estimate.strengths
    blended = blend_with_diagonal(core, shape, width**2) if request.refine else core.value
    u, values, vh = torch.linalg.svd((blended + blended.T) / 2 if symmetric else blended)
    return Solution(
        right=right @ vh[:k].T,
        values=values[:k],
        value_noise=torch.full_like(values[:k], core.scale),
        noise_floor=2 * math.sqrt(width) * core.scale,
        mostly_noise=(estimate.mostly_noise | (values < 2 * core.scale))[:k],
        alignment=share_above(values[:k], 2 * math.sqrt(width) * core.scale),
        trace=trace,
        left=left @ u[:, :k],
    )
