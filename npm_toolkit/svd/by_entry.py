"""The noisy power method for `Entry` and `Spectral` privacy, on a symmetric or a rectangular matrix."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.engine.loop import Iterate, Noisy, Step, power_iterations
from npm_toolkit.engine.subspaces import clip_factors, orthonormalize
from npm_toolkit.mechanisms.denoising import Estimate, Pool, blend_with_diagonal, shrink_rows
from npm_toolkit.mechanisms.plan import Request, Schedule, Solution
from npm_toolkit.privacy.product_queries import product, transposed_product, two_sided_product
from npm_toolkit.privacy.sensitive import Sensitive
from npm_toolkit.privacy.units import Entry, Spectral
from npm_toolkit.runtime.devices import require_memory
from npm_toolkit.runtime.randomness import gaussian

_PRODUCTS = 10
# Pure releases add up, so pooling wins back less of a finely divided budget.
_PURE_PRODUCTS = 4
# The clarity at which the cap on a multiplier's rows reaches their typical length.
_UNBIASED_CLARITY = 6.0
# Under heavy noise the cap is this far below the typical length, so that all rows are equally long.
_LOWEST_CAP = 0.05

Query = Callable[[Entry | Spectral, Rows, Tensor], Sensitive]


class FlattenedProduct:
    """Noisy products with A, or with Aᵀ, pooled.

    Under `Entry` the noise follows the multiplier's longest row, which is to say its coherence. The iterate
    is public, so capping its rows lowers the noise for free. The cap rises as the noise falls, or its bias
    would stay.
    """

    estimate: Estimate

    def __init__(
        self, query: Query, unit: Entry | Spectral, rows: Rows, request: Request, schedule: Schedule
    ) -> None:
        self._query, self._unit, self._rows, self._request, self._schedule = (
            query,
            unit,
            rows,
            request,
            schedule,
        )
        self.pool = Pool()

    def __call__(self, basis: Tensor, share: float, name: str = "power step") -> Noisy:
        request, schedule = self._request, self._schedule
        multiplier, slack = basis, 1.0
        if request.refine and isinstance(self._unit, Entry):
            norms = basis.norm(1 if request.budget.pure else 2, dim=1, keepdim=True)
            typical = float(norms.square().mean().sqrt())
            cap = typical * max((schedule.clarity / _UNBIASED_CLARITY) ** 1.5, _LOWEST_CAP)
            # Spare columns are mostly noise, and their long rows are not worth paying for.
            wanted = basis[:, : request.k].norm(dim=1)
            cap = min(cap, typical * float(wanted.max() / wanted.square().mean().sqrt()))
            multiplier = basis * clip_factors(norms, cap)
            # One scale for all multipliers keeps the pool's weights meaningful.
            multiplier *= basis.norm() / multiplier.norm()
            slack = max(cap / typical, 1)
        released = request.budget.release(self._query(self._unit, self._rows, multiplier), share, name)
        self.pool.add(multiplier, released, schedule.memory)
        self.estimate = shrink_rows(*self.pool.image(basis))
        if not request.refine:
            return released
        schedule.observe(released, self.estimate, slack)
        return Noisy(self.estimate.block, released.scale)


def alternate(forward: FlattenedProduct, backward: FlattenedProduct, schedule: Schedule) -> Step:
    """Return the step for a rectangular matrix: a product with A, then one with Aᵀ."""

    def step(iterate: Iterate) -> Noisy:
        left = orthonormalize(forward(iterate.basis, schedule.share / 2).value)
        return backward(left, schedule.share / 2)

    return step


def power(unit: Entry | Spectral, rows: Rows, request: Request) -> Solution:
    """Iterate on A if it is symmetric, or on A and Aᵀ in turn; then release A within the result."""
    k, budget, n, d = request.k, request.budget, rows.n_rows, rows.n_columns
    symmetric = isinstance(unit, Entry) and unit.symmetric
    width = min(k + max(1, k // 10), n, d) if request.refine else k
    require_memory(8 * 24 * (n + d) * width, f"Iterating on {n + d:,} × {width:,}", "Lower k.", rows.device)
    products = _PURE_PRODUCTS if budget.pure else _PRODUCTS
    schedule = Schedule(request, products if symmetric else products // 2)
    forward = FlattenedProduct(product, unit, rows, request, schedule)
    backward = FlattenedProduct(transposed_product, unit, rows, request, schedule)

    def symmetric_step(iterate: Iterate) -> Noisy:
        return forward(iterate.basis, schedule.share)

    step = symmetric_step if symmetric else alternate(forward, backward, schedule)
    right, trace = schedule.run(power_iterations(step, gaussian(request.rng, (d, width), rows.device)))
    estimate = (forward if symmetric else backward).estimate
    left = right if symmetric else orthonormalize(shrink_rows(*forward.pool.image(right, rotate=False)).block)

    core = budget.release(two_sided_product(unit, rows, left, right), budget.remaining, "singular values")
    shape = estimate.strengths.copysign(core.value.diagonal()) if symmetric else estimate.strengths
    blended = blend_with_diagonal(core, shape, width**2) if request.refine else core.value
    u, values, vh = torch.linalg.svd((blended + blended.T) / 2 if symmetric else blended)
    return Solution(
        right=right @ vh[:k].T,
        values=values[:k],
        value_noise=torch.full_like(values[:k], core.scale),
        noise_floor=2 * math.sqrt(width) * core.scale,
        mostly_noise=(estimate.mostly_noise | (values < 2 * core.scale))[:k],
        trace=trace,
        left=left @ u[:, :k],
    )
