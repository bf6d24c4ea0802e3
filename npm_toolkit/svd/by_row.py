"""The three mechanisms for `Row` privacy. Each finds eigenvectors of XᵀX, where the rows of X are clipped.

References
----------
Hardt and Price, "The Noisy Power Method: A Meta Algorithm with Applications", NeurIPS 2014.
Dwork, Talwar, Thakurta and Zhang, "Analyze Gauss: Optimal Bounds for Privacy-Preserving Principal Component
Analysis", STOC 2014.
Amin, Dick, Kulesza, Muñoz Medina and Vassilvitskii, "Differentially Private Covariance Estimation",
NeurIPS 2019.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npm_toolkit.conventions import ROUGH_SHARE, STATISTIC_SHARE
from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.limits import COVARIANCE_COLUMNS
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Trace, Tracer
from npm_toolkit.linalg.pooling import Pool
from npm_toolkit.linalg.shrinkage import Estimate, blend_with_diagonal, shrink_rows
from npm_toolkit.linalg.subspaces import orthonormalize
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track
from npm_toolkit.svd.bootstrap import bootstrap_iteration
from npm_toolkit.svd.covariance import ReleasedMatrix, decreasing_eigenpairs
from npm_toolkit.svd.schedule import SETTINGS as SCHEDULE
from npm_toolkit.svd.schedule import Reading, Schedule
from npm_toolkit.svd.solution import Request, Solution, half_noise_size, reconcile


@dataclass(frozen=True)
class RowSettings:
    # Each direction takes a d × d eigendecomposition, but is far more accurate than Laplace noise.
    most_exponential_columns: int = 5000
    # Pure releases add up, so pooling wins back less of a finely divided budget.
    pure_steps: int = 3
    # τ starts at this part of the bound on a row, and so under every row.
    least_threshold: float = 1e-9
    # The signal-to-noise ratio at which τ reaches the typical ‖z‖. From there, bias costs more than noise.
    unbiased_snr: float = 4.0
    # Rescaling favours directions of many rows over those of a few long rows, by about this part.
    rescaling_distortion: float = 0.25

    def fewest_steps(self, pure: bool) -> int:
        return self.pure_steps if pure else SCHEDULE.steps


SETTINGS = RowSettings()


def automatic(n_columns: int, pure: bool) -> str:
    """Return the method that "auto" stands for. The number of rows is private, so it plays no part."""
    if pure:
        return "exponential" if n_columns <= SETTINGS.most_exponential_columns else "power"
    return "covariance" if n_columns <= COVARIANCE_COLUMNS else "power"


def choose(method: str, rows: ProtectedRows, k: int) -> str:
    """Replace "auto" by a method, and check that it can run."""
    d = rows.n_columns
    if method == "auto":
        method = automatic(d, rows.pure)
    if method == "exponential" and not rows.pure:
        raise ValueError('method="exponential" needs delta=0.')
    if method == "power":
        job = f"Iterating on {d:,} × {k:,}"
        require_memory(8 * 24 * d * k, job, "Ask for fewer components.", rows.device)
    else:
        require_square(rows, 'Use method="power".')
    return method


def require_square(rows: ProtectedRows, advice: str) -> None:
    """Refuse a mechanism that holds d × d matrices, if they would not fit in memory."""
    d = rows.n_columns
    require_memory(8 * 11 * d * d, f"The covariance of {d:,} columns", advice, rows.device)


class _Eigenpairs(NamedTuple):
    """Vectors v as columns. For each: ‖Xv‖², its standard error, whether v is mostly noise, its alignment."""

    vectors: Tensor
    values: Tensor
    errors: Tensor
    noisy: Tensor
    alignment: Tensor


class RescaledStep:
    """One noisy power step on Σ x·zᵀ / max(‖z‖, τ), where z = Qᵀx.

    With τ at the bound on a row, this is the textbook step XᵀXQ. A smaller τ lets each row use all of the
    sensitivity that it is charged for, at the price of some bias. So τ starts near zero, and rises past the
    typical ‖z‖ as the noise falls.
    """

    estimate: Estimate

    def __init__(self, rows: ProtectedRows, schedule: Schedule, count: float) -> None:
        self._rows = rows
        self._schedule = schedule
        self._count = count
        self._refine = schedule.request.refine
        self._pool = Pool()
        self._weights: Tensor | float = 1.0
        self._slack = 1.0
        self.threshold = rows.unit.max_norm * (SETTINGS.least_threshold if self._refine else 1)

    def __call__(self, basis: Tensor, share: float, reading: Reading) -> tuple[Noisy, Reading]:
        multiplier = basis * self._weights
        product = self._rows.power_step(multiplier, self.threshold, share)
        contributions = float(multiplier.flatten() @ product.value.flatten())
        self._pool.add(multiplier, product, reading.memory if self._refine else 0)
        del multiplier
        if self._refine and (public := self._schedule.request.public):
            self.estimate = public.shrunk(*self._pool.pair(basis))
        else:
            self.estimate = shrink_rows(*self._pool.image(basis))
        if not self._refine:
            return product, reading
        reading = self._schedule.read(product, self.estimate, share, self._slack)
        self._retune(max(contributions, 0) / self._count, reading.snr)
        return Noisy(self.estimate.block, product.scale), reading

    @property
    def distortion(self) -> float:
        """The relative error that rescaling leaves in the eigenvalues. It fades as τ passes the rows."""
        return SETTINGS.rescaling_distortion / self._slack**2 if self._refine else 0.0

    def _retune(self, mean_contribution: float, snr: float) -> None:
        """Set the next step's weights and τ. A row contributes ‖z‖² / max(‖z‖, τ) to the trace of QᵀY."""
        # Whitening stops the strongest directions from using up each row's unit of length.
        norms = self.estimate.signal_norms
        self._weights = (norms[self._schedule.request.k - 1] / norms).sqrt().clamp(max=1)
        bound = self._rows.unit.max_norm
        typical_norm = max(mean_contribution, math.sqrt(mean_contribution * self.threshold))
        typical_norm = min(max(typical_norm, SETTINGS.least_threshold * bound), bound)
        # Past the typical ‖z‖ little bias is left to remove, while the noise still grows, so τ rises slower.
        ratio = snr / SETTINGS.unbiased_snr
        self.threshold = min(typical_norm * min(ratio**0.5, ratio**0.25), bound)
        self._slack = max(self.threshold / typical_norm, 1)


def power(rows: ProtectedRows, request: Request) -> Solution:
    """Run the noisy power method, then release the data's small covariance within its result."""
    k = request.k
    d = rows.n_columns
    width = min(k + max(2, k // 5), d) if request.refine else k
    count = rows.count(ROUGH_SHARE).value if request.refine else 1
    schedule = Schedule.of(rows, request, SETTINGS.fewest_steps(rows.pure))
    step = RescaledStep(rows, schedule, max(float(count), 1))
    start = gaussian(rows.rng, (d, width), rows.device)
    if request.public:
        start = request.public.leading(start)[0]
    basis, trace, _ = schedule.run(step, start)
    estimate = step.estimate
    distortion = step.distortion
    del step  # Frees the pool before the last pass.

    core = rows.projected_gram(basis, rows.remaining)
    n_noisy = width * (width + 1) / 2
    blended = blend_with_diagonal(core, estimate.signal_norms, n_noisy) if request.refine else core.value
    values, rotation = decreasing_eigenpairs(blended)
    if request.public and request.refine:
        # The prior has ordered the directions better than this small release can.
        values, rotation = blended.diagonal(), torch.eye(width).to(blended)
    vectors = basis @ rotation[:, :k]

    squared_cosines = rotation.square().T @ estimate.squared_cosines(request.refine)
    sizes = _signal_values(Noisy(values, core.scale), squared_cosines)
    chance = estimate.chance_alignment(vectors, k)
    if request.public:
        # The prior knows the gaps better than the small release does, and the start was not random.
        alignment = bootstrap_iteration(
            estimate.signal_norms, squared_cosines, chance, d, SCHEDULE.settled_steps
        )
    else:
        alignment = bootstrap_iteration(sizes, squared_cosines, chance, d, len(trace), distortion)
    noisy = (squared_cosines < 0.5) | (values < core.scale)
    found = _Eigenpairs(vectors, values[:k], torch.full_like(alignment, core.scale), noisy[:k], alignment)
    floor = max(half_noise_size(sizes[k - 1], squared_cosines[k - 1]) / 2, core.scale)
    return _solution(found, floor, trace)


def covariance(rows: ProtectedRows, request: Request) -> Solution:
    """Release XᵀX once, and find its eigenvectors by post-processing."""
    k = request.k
    d = rows.n_columns
    matrix, scale = rows.gram(rows.remaining)
    # Averaging the noise with its transpose halved its variance off the diagonal.
    released = ReleasedMatrix.of(matrix, scale / math.sqrt(2), request.public)
    found = released.eigenvectors(k, refine=request.refine, reference=request.reference)
    # An eigenvector is half noise where its Rayleigh quotient is σ√d / 2. Shrinkage can do better.
    floor = scale * (math.sqrt(d) / 2 + 1)
    noisy = (found.quotients < floor) & (found.alignment < 0.5 + k / d)
    pairs = _Eigenpairs(found.vectors, found.quotients, found.quotient_errors, noisy, found.alignment)
    return _solution(pairs, floor, found.trace)


def exponential(rows: ProtectedRows, request: Request) -> Solution:
    """Draw the directions in turn from the exponential mechanism, each orthogonal to those before."""
    k = request.k
    d = rows.n_columns
    draw = rows.direction_sampler()
    share = (rows.remaining - STATISTIC_SHARE * (3 if request.public else 1)) / k
    temperature = rows.noise_scale(rows.unit.max_norm**2, share) / math.sqrt(2)
    vectors = torch.empty(d, 0, dtype=torch.float64, device=rows.device)
    tracer = Tracer(vectors, request.reference)
    for drawn in track(range(k), k, "Private directions", request.progress):
        rest = torch.linalg.qr(vectors, mode="complete").Q[:, drawn:]
        vectors = orthonormalize(torch.cat([vectors, rest @ draw(rest, share)[:, None]], dim=1))
        tracer.note("exponential", vectors, temperature)

    rough = rows.projected_squares(vectors, STATISTIC_SHARE / 2)
    # Around an eigenvector of value λ the density is near a Gaussian of variance temperature / 2λ.
    estimate = shrink_rows(vectors, 1 / (2 * rough.value.clamp(min=0) / temperature + d))
    if request.refine:
        vectors = orthonormalize(estimate.block)
    values = rows.projected_squares(vectors, rows.remaining / (2 if request.public else 1))
    squared_cosines = estimate.squared_cosines(request.refine)
    sizes = _signal_values(values, squared_cosines)
    chance = estimate.chance_alignment(vectors, k)
    if request.public:
        # A draw has no start to steer. So the public directions replace the drawn ones, unless clearly worse.
        axes, cosines, spectrum = request.public.leading(vectors)
        theirs = rows.projected_squares(axes, rows.remaining)
        if (values.value - theirs.value).sum() < values.scale * math.sqrt(2 * k):
            vectors, values, squared_cosines, sizes = axes, theirs, cosines, spectrum
            tracer.note("public", vectors)
    # The exponential mechanism errs as a noisy iteration does once it has settled.
    alignment = bootstrap_iteration(sizes, squared_cosines, chance, d, SCHEDULE.settled_steps)
    noisy = (squared_cosines < 0.5) | (values.value < values.scale)
    found = _Eigenpairs(vectors, values.value, torch.full_like(sizes, values.scale), noisy, alignment)
    # A draw is half noise where its Rayleigh quotient is temperature·d / 2. Shrinkage can do better.
    return _solution(found, max(temperature * d / 2, values.scale), tracer.trace)


def _signal_values(values: Noisy, squared_cosines: Tensor) -> Tensor:
    """Return the values that vectors would have without their noise. A mostly noisy one says little."""
    return values.value.clamp(min=values.scale / 2) / squared_cosines.clamp(min=0.5)


def _solution(found: _Eigenpairs, floor: float, trace: Trace) -> Solution:
    """Turn released eigenvalues of XᵀX into singular values of X, largest first."""
    order = found.values.argsort(descending=True)
    vectors, squares, errors, noisy, alignment = (part[..., order] for part in found)
    values = squares.clamp(min=0).sqrt()
    # The root makes errors lopsided, so an interval of two standard errors is matched on its longer side.
    up = 2 * errors / ((values**2 + 2 * errors).sqrt() + values)
    down = (2 * errors / ((values**2 - 2 * errors).clamp(min=0).sqrt() + values)).minimum(values)
    reliability = reconcile(values, math.sqrt(floor), noisy, alignment, len(vectors))
    return Solution(vectors, values, up.maximum(down) / 2, *reliability, trace)
