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

from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.pooling import Pool
from npm_toolkit.linalg.shrinkage import Estimate, blend_with_diagonal, shrink_rows, signal_lengths
from npm_toolkit.linalg.subspaces import orthonormalize
from npm_toolkit.privacy.clipping import clip_factors, row_norms
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.units import Spectral
from npm_toolkit.svd.bootstrap import Iterated
from npm_toolkit.svd.schedule import SETTINGS as SCHEDULE
from npm_toolkit.svd.schedule import Reading, Schedule
from npm_toolkit.svd.solution import Request, Solution


@dataclass(frozen=True)
class EntrySettings:
    # The fewest products with δ = 0. Pure releases add up, so pooling wins back less of a divided budget.
    pure_products: int = 4
    # The least cap on a multiplier's rows, as a part of their typical length. Nearly all rows reach it.
    lowest_cap: float = 0.05
    # What is inferred of a singular value, and not measured, is taken to be right to this part.
    inferred_error: float = 0.25
    # Capping hides a hub, which lowers the k-th column's signal-to-noise ratio and so keeps the cap low.
    # Once the first column's ratio passes this value, the cap rises with the first column's ratio too.
    relaxing_snr: float = 12.0
    # That rise stops at this part of the first column's largest entry, which is small if there is no hub.
    relaxing_part: float = 0.25


SETTINGS = EntrySettings()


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
    cap = max((reading.snr / SCHEDULE.high_snr) ** 1.5, SETTINGS.lowest_cap)
    if reading.signal_norms is not None:
        first_snr = reading.snr * float(reading.signal_norms[0] / reading.signal_norms[request.k - 1])
        if first_snr > SETTINGS.relaxing_snr:
            peak = float(basis[:, 0].abs().max() / basis[:, 0].square().mean().sqrt())
            cap = max(cap, min(first_snr / SCHEDULE.high_snr, SETTINGS.relaxing_part * peak))
    # Spare columns are mostly noise, and their long rows are not worth paying for. The limit also
    # keeps the cap and the signal-to-noise ratio from driving each other up.
    wanted = row_norms(basis[:, : request.k])
    cap = min(cap, float(wanted.max() / wanted.square().mean().sqrt()))
    factors = clip_factors(norms, cap * typical)
    # One scale for all multipliers keeps the pool's weights meaningful.
    return basis * (factors * (lengths.norm() / (lengths * factors).norm())), max(cap, 1)


class ProductStep:
    """A product with A if the unit says that it is symmetric, and otherwise one with A and one with Aᵀ."""

    estimate: Estimate

    def __init__(self, cells: ProtectedCells, schedule: Schedule) -> None:
        self._cells = cells
        self._schedule = schedule
        self.pools = [Pool()] if cells.symmetric else [Pool(), Pool()]

    def __call__(self, basis: Tensor, share: float, reading: Reading) -> tuple[Noisy, Reading]:
        for pool in self.pools:
            product, slack = self.release(pool, basis, share / len(self.pools), reading, "power step")
            self.estimate = shrink_rows(*pool.image(basis))
            if self._schedule.request.refine:
                reading = self._schedule.read(product, self.estimate, share, slack)
                product = Noisy(self.estimate.block, product.scale)
            if pool is not self.pools[-1]:
                basis = orthonormalize(product.value)
        return product, reading

    def release(
        self, pool: Pool, basis: Tensor, share: float, reading: Reading, name: str
    ) -> tuple[Noisy, float]:
        """Add a product to one of the pools. Return it, and its noise over that of the tightest cap."""
        request = self._schedule.request
        multiplier, slack = flattened(basis, self._cells, request, reading)
        product = self._cells.product(multiplier, share, name, transposed=pool is not self.pools[0])
        pool.add(multiplier, product, reading.memory if request.refine else 0)
        return product, slack


def width(k: int, n: int) -> int:
    """Return the number of columns to iterate on. Each spare one adds to the noise of all."""
    return min(k + max(1, k // 10), n)


def products(cells: ProtectedCells) -> int:
    """Return the fewest products with the matrix or its transpose."""
    return SETTINGS.pure_products if cells.pure else 2 * SCHEDULE.steps


def power(cells: ProtectedCells, request: Request) -> Solution:
    """Iterate on A if it is symmetric, or on A and Aᵀ in turn. Then release A within the result."""
    k = request.k
    symmetric = cells.symmetric
    columns = width(k, min(cells.n_rows, cells.n_columns)) if request.refine else k
    cells.prepare(columns)
    schedule = Schedule.of(cells, request, products(cells) // (1 if symmetric else 2))
    step = ProductStep(cells, schedule)
    right, trace, _ = schedule.run(step, gaussian(cells.rng, (cells.n_columns, columns), cells.device))
    estimate = step.estimate
    pool = step.pools[0]
    left = right
    if not symmetric:
        image, covariance, _ = pool.times(right)
        left = orthonormalize(shrink_rows(image, covariance.diagonal()).block)

    core = cells.two_sided_product(left, right, cells.remaining)
    shape = estimate.signal_norms.copysign(core.value.diagonal()) if symmetric else estimate.signal_norms
    blended = blend_with_diagonal(core, shape, columns**2) if request.refine else core.value
    u, inner, vh = torch.linalg.svd((blended + blended.T) / 2 if symmetric else blended)
    right = right @ vh.T
    squared_cosines = vh.square() @ estimate.squared_cosines(request.refine)
    image, covariance, guessed = pool.times(right)
    values, errors = singular_values(
        image, covariance.diagonal(), guessed, Noisy(inner, core.scale), squared_cosines
    )
    found = Iterated(right, left @ u, values, errors, squared_cosines, estimate, trace)
    # Flattening may hide a direction that is above the weakest one found, by up to two standard errors.
    most = (values - values.min()) / (2 * errors[:k].max()) if columns > k else None
    return found.judged(k, len(trace) * len(step.pools), most=most)


def coordinates(
    cells: ProtectedCells, request: Request, start: Tensor, steps: int, reserve: float
) -> tuple[Noisy, Trace]:
    """Find the leading subspace by noisy power steps, then spend `reserve` on the rows' coordinates in it."""
    cells.prepare(start.shape[1])
    schedule = Schedule.of(cells, request, steps, reserve)
    step = ProductStep(cells, schedule)
    basis, trace, reading = schedule.run(step, start)
    step.release(step.pools[0], basis, cells.remaining, reading, "compressed points")
    # The power steps measured the same points, so the pool adds their evidence to the last release.
    points, variances = step.pools[0].image(basis)
    return Noisy(points, math.sqrt(variances.mean())), trace


def singular_values(
    image: Tensor, variances: Tensor, guessed: Tensor, inner: Noisy, squared_cosines: Tensor
) -> tuple[Tensor, Tensor]:
    """Estimate ‖Av‖ and its standard error, from a noisy `image` Av and from the released uᵀAv, `inner`.

    For a singular vector with noise, uᵀAv is ‖Av‖ times the cosine. So the `guessed` part of the image
    is not believed where it would take ‖Av‖ past uᵀAv over the cosine.
    """
    values, errors = signal_lengths(image, variances)
    guessed = guessed.minimum(values)
    excess = (values - (inner.value + inner.scale) / squared_cosines.sqrt()).clamp(min=0).minimum(guessed)
    return values - excess, errors.hypot(SETTINGS.inferred_error * guessed).hypot(excess / 2).clamp(
        min=inner.scale
    )
