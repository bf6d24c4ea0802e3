"""The noisy power method for `Entry` and `Spectral` privacy, on a symmetric or a rectangular matrix.

References
----------
Hardt and Roth, "Beyond Worst-Case Analysis in Private Singular Vector Computation", STOC 2013.
Hardt and Price, "The Noisy Power Method: A Meta Algorithm with Applications", NeurIPS 2014.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.pooling import Pool
from npm_toolkit.linalg.shrinkage import Estimate, blend_with_diagonal, shrink_rows
from npm_toolkit.linalg.subspaces import orthonormalize
from npm_toolkit.privacy.clipping import clip_factors, row_norms
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.units import Spectral
from npm_toolkit.svd.bootstrap import bootstrap_iteration, chance_above
from npm_toolkit.svd.schedule import Reading, Schedule
from npm_toolkit.svd.solution import Request, Solution, half_noise_size, reconcile


@dataclass(frozen=True)
class EntrySettings:
    # The fewest products with the matrix or its transpose.
    products: int = 10
    # Pure releases add up, so pooling wins back less of a finely divided budget.
    pure_products: int = 4
    # The signal-to-noise ratio at which the cap on a multiplier's rows reaches their typical length.
    unbiased_snr: float = 6.0
    # The cap is at least this part of the typical length. There, nearly all rows are equally long.
    lowest_cap: float = 0.05
    # Dividing a singular value by a cosine is taken to be right to this part of what it adds.
    correction_error: float = 0.1
    # Flattening hides a hub, and so lowers the very ratio that would relax it. So once the first column's
    # ratio is past this, the cap follows that too.
    relaxing_snr: float = 12.0
    # It does so up to this part of that column's largest entry, which is small where there is no hub.
    relaxing_part: float = 0.25
    # This part is believed of what that division adds beyond what an eigenvector could give.
    believed_excess: float = 0.2
    # A direction that the flattening hid may have the least cosine that was seen, to this power.
    hiding: float = 1.5


SETTINGS = EntrySettings()


class PooledProducts:
    """Noisy products with A, or with Aᵀ, and the estimate that all of them give together."""

    estimate: Estimate

    def __init__(self, cells: ProtectedCells, request: Request, transposed: bool) -> None:
        self._cells = cells
        self._request = request
        self._transposed = transposed
        self.pool = Pool()

    def release(
        self, basis: Tensor, share: float, reading: Reading, name: str = "power step"
    ) -> tuple[Noisy, float]:
        """Return the product, and its noise as a multiple of what the tightest cap would have given."""
        multiplier, slack = flattened(basis, self._cells, self._request, reading)
        product = self._cells.product(multiplier, share, name, transposed=self._transposed)
        self.pool.add(multiplier, product, reading.memory if self._request.refine else 0)
        self.estimate = shrink_rows(*self.pool.image(basis))
        return product, slack


def flattened(
    basis: Tensor, cells: ProtectedCells, request: Request, reading: Reading
) -> tuple[Tensor, float]:
    """Cap the rows of a basis, which is public. Return that, and the cap over their typical length.

    Under `Entry` the noise follows the multiplier's longest row, which is to say its coherence. The cap
    rises as the noise falls, or its bias would stay.
    """
    if not request.refine or isinstance(cells.unit, Spectral):
        return basis, 1.0
    lengths = row_norms(basis)[:, None]
    norms = basis.abs().sum(dim=1, keepdim=True) if cells.pure else lengths
    typical = float(norms.square().mean().sqrt())
    cap = max((reading.snr / SETTINGS.unbiased_snr) ** 1.5, SETTINGS.lowest_cap)
    if reading.signal_norms is not None:
        first_snr = reading.snr * float(reading.signal_norms[0] / reading.signal_norms[request.k - 1])
        if first_snr > SETTINGS.relaxing_snr:
            peak = float(basis[:, 0].abs().max() / basis[:, 0].square().mean().sqrt())
            cap = max(cap, min(first_snr / SETTINGS.unbiased_snr, SETTINGS.relaxing_part * peak))
    # Spare columns are mostly noise, and their long rows are not worth paying for. The limit also
    # keeps the cap and the signal-to-noise ratio from driving each other up.
    wanted = row_norms(basis[:, : request.k])
    cap = min(cap, float(wanted.max() / wanted.square().mean().sqrt()))
    factors = clip_factors(norms, cap * typical)
    # One scale for all multipliers keeps the pool's weights meaningful.
    return basis * (factors * (lengths.norm() / (lengths * factors).norm())), max(cap, 1)


class ProductStep:
    """A product with A if the unit says that it is symmetric, and otherwise one with A and one with Aᵀ."""

    def __init__(self, cells: ProtectedCells, schedule: Schedule) -> None:
        self._schedule = schedule
        transposes = [False] if cells.symmetric else [False, True]
        self.sides = [PooledProducts(cells, schedule.request, transposed) for transposed in transposes]

    def __call__(self, basis: Tensor, share: float, reading: Reading) -> tuple[Noisy, Reading]:
        for side in self.sides:
            product, slack = side.release(basis, share / len(self.sides), reading)
            if self._schedule.request.refine:
                reading = self._schedule.read(product, side.estimate, share, slack)
                product = Noisy(side.estimate.block, product.scale)
            if side is not self.sides[-1]:
                basis = orthonormalize(product.value)
        return product, reading


def power(cells: ProtectedCells, request: Request) -> Solution:
    """Iterate on A if it is symmetric, or on A and Aᵀ in turn. Then release A within the result."""
    k = request.k
    n = cells.n_rows
    d = cells.n_columns
    symmetric = cells.symmetric
    width = min(k + max(1, k // 10), n, d) if request.refine else k
    require_memory(8 * 24 * (n + d) * width, f"Iterating on {n + d:,} × {width:,}", "Lower k.", cells.device)
    products = SETTINGS.pure_products if cells.pure else SETTINGS.products
    schedule = Schedule.of(cells, request, products if symmetric else products // 2)
    step = ProductStep(cells, schedule)
    right, trace, _ = schedule.run(step, gaussian(cells.rng, (d, width), cells.device))
    estimate = step.sides[-1].estimate
    pool = step.sides[0].pool
    left = right if symmetric else orthonormalize(shrink_rows(*pool.image(right, rotate=False)).block)

    core = cells.two_sided_product(left, right, cells.remaining)
    shape = estimate.signal_norms.copysign(core.value.diagonal()) if symmetric else estimate.signal_norms
    blended = blend_with_diagonal(core, shape, width**2) if request.refine else core.value
    u, inner, vh = torch.linalg.svd((blended + blended.T) / 2 if symmetric else blended)
    right = right @ vh.T
    left = left @ u[:, :k]

    squared_cosines = vh.square() @ estimate.squared_cosines(request.refine)
    values, errors, cosines, seen = _singular_values(pool, right, Noisy(inner, core.scale), squared_cosines)
    # Flattening shortens each direction by its own cosine, and so may change their order.
    distortion = float(squared_cosines @ (1 - cosines) / squared_cosines.sum()) / 2
    order = values[:k].argsort(descending=True)
    squared_cosines[:k] = squared_cosines[order]
    chance = estimate.chance_alignment(right[:, order], k)
    n_products = len(trace) * len(step.sides)
    alignment = bootstrap_iteration(values, squared_cosines, chance, d, n_products, distortion)
    if width > k:
        hidden = seen.min() / cosines[:k].min() ** SETTINGS.hiding
        alignment = alignment.minimum(chance_above(values[order], float(seen.min()), float(hidden)))
    floor = max(half_noise_size(values[order[-1]], squared_cosines[k - 1]), float(errors[order[-1]]))
    reliability = reconcile(values[order], floor, squared_cosines[:k] < 0.5, alignment, d)
    return Solution(right[:, order], values[order], errors[order], *reliability, trace, left[:, order])


def coordinates(
    cells: ProtectedCells, request: Request, start: Tensor, steps: int, reserve: float
) -> tuple[Noisy, Trace]:
    """Find the leading subspace by noisy power steps, then spend `reserve` on the rows' coordinates in it."""
    schedule = Schedule.of(cells, request, steps, reserve)
    step = ProductStep(cells, schedule)
    basis, trace, reading = schedule.run(step, start)
    step.sides[0].release(basis, cells.remaining, reading, "compressed points")
    # The power steps measured the same points, so the pool adds their evidence to the last release.
    points, variances = step.sides[0].pool.image(basis)
    return Noisy(points, math.sqrt(variances.mean())), trace


def tempered(values: Tensor, guessed: Tensor, inner: Noisy, squared_cosines: Tensor) -> tuple[Tensor, Tensor]:
    """Hold estimates of ‖Av‖ to the released uᵀAv. Return them, and the error that this adds.

    For a singular vector with noise, uᵀAv is ‖Av‖ times its cosine. An estimate above that shows that v is
    no such vector, as around a hub, and so that the estimate's own model has failed. Only its `guessed`
    part is in doubt.
    """
    excess = (values - (inner.value + inner.scale) / squared_cosines.sqrt()).clamp(min=0).minimum(guessed)
    return values - (1 - SETTINGS.believed_excess) * excess, SETTINGS.believed_excess * excess


def _singular_values(
    pool: Pool, right: Tensor, inner: Noisy, squared_cosines: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Estimate ‖Av‖ for each column v. Return that, its standard error, cos(v, w) and ‖Aw‖.

    The released uᵀAv, `inner`, falls short, since u is not quite along Av. The pool gives ‖Aw‖ for a
    flattened w, which is ‖Av‖·cos(v, w) if A is small on the rest of w. The two estimates are blended: the
    second counts as far as v is signal and is near w.
    """
    image, variances = pool.image(right, rotate=False)
    cosines = pool.cosines(right)
    noise = variances * len(image)
    squares = (image.square().sum(dim=0) - noise).clamp(min=0)
    spread = (2 * variances * (2 * squares + noise)).sqrt()
    pooled = squares.sqrt() / cosines
    pooled_error = spread / ((squares + spread).sqrt() + squares.sqrt()) / cosines
    pooled_error = pooled_error.hypot(SETTINGS.correction_error * pooled * (1 - cosines))
    # The rest of w matters little near v, and most once the cosine is under about a quarter.
    weight = squared_cosines / (1 + ((1 - cosines) ** 2 / (2 * cosines)) ** 2)
    pooled, doubt = tempered(pooled, pooled - squares.sqrt(), inner, squared_cosines)
    pooled_error = pooled_error.hypot(doubt)
    correction = weight * (pooled - inner.value)
    # The last term lets an interval of two standard errors reach back to the uncorrected value.
    errors = torch.stack([(1 - weight) * inner.scale, weight * pooled_error, correction / 2]).norm(dim=0)
    return inner.value + correction, errors, cosines, squares.sqrt()
