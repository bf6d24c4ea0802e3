"""How many noisy power steps to take, and each one's share of the budget.

The schedule depends only on released values, and its shares always add up to the same total. Adapting it
therefore costs no privacy: see "Accounting" in docs/privacy.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from npm_toolkit.conventions import STATISTIC_SHARE, USUAL_DELTA
from npm_toolkit.linalg.loop import Iterate, Trace, power_iterations
from npm_toolkit.linalg.shrinkage import Estimate
from npm_toolkit.privacy.accounting import gaussian_mu
from npm_toolkit.privacy.handle import Handle
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.progress import track
from npm_toolkit.svd.solution import Request


@dataclass(frozen=True)
class ScheduleSettings:
    # The fewest steps of the power method under Gaussian noise. Each takes two products with the matrix.
    steps: int = 5
    # A noisy iteration has settled after about this many steps.
    settled_steps: int = 14
    # Above this signal-to-noise ratio, convergence and capped rows limit accuracy more than noise does.
    high_snr: float = 6.0
    # Over T steps Laplace noise grows as T, and Gaussian noise as √T. So with δ = 0, extra steps start only
    # at a signal-to-noise ratio of pure_penalty × high_snr.
    pure_penalty: float = 4.0
    # Steps that are added each time that the signal-to-noise ratio doubles.
    steps_per_doubling: int = 4
    most_steps: int = 40
    # A floor on the ratio of two eigenvalues, whose logarithm is a denominator.
    least_gap: float = 1.01
    # The last step gets 1 + last_step_bonus × (1 − memory) shares, as it matters most when little is pooled.
    last_step_bonus: float = 3.0
    # Extra steps stop once they would capture less than this fraction of the variance.
    negligible_gain: float = 3e-3


SETTINGS = ScheduleSettings()


@dataclass(frozen=True)
class Reading:
    """Estimates from the latest released product. The defaults apply before the first step.

    Attributes
    ----------
    snr : float
        The k-th singular value over one step's noise after denoising, if the plan had its fewest steps.
    memory : float
        The weight of earlier products in the running average, which lowers noise but slows convergence.
    steps : int
        The number of steps, in all, that are worth their noise.
    signal_norms : tensor, optional
        The length of the signal in each column.
    """

    snr: float = 0.0
    memory: float = 1.0
    steps: int = 0
    signal_norms: Tensor | None = None


# step(basis, share, last reading) returns the next block and the new reading.
Step = Callable[[Tensor, float, Reading], tuple[Noisy, Reading]]


@dataclass(frozen=True)
class Schedule:
    """Spreads the share `total` over `fewest` steps, or over more while the releases show little noise.

    `noise` is the standard deviation of one release of sensitivity 1 that takes the whole budget.
    """

    request: Request
    fewest: int
    total: float
    noise: float
    pure: bool

    @classmethod
    def of(cls, data: Handle[Any], request: Request, steps: int, reserve: float | None = None) -> Self:
        """Plan for the remaining budget minus `reserve`, by default the singular values' share."""
        total = data.remaining - (reserve or STATISTIC_SHARE)
        return cls(request, request.iterations or steps, total, data.noise_scale(), data.pure)

    def run(self, step: Step, start: Tensor) -> tuple[Tensor, Trace, Reading]:
        """Spend the total on steps from `start`. Return the last basis, the trace and the last reading."""
        reading = Reading()
        unspent = self.total
        steps_left = self.fewest
        before = None
        trace = []

        def paid_step(iterate: Iterate) -> Noisy:
            nonlocal reading, unspent
            share = self.next_share(reading, unspent, steps_left)
            unspent -= share
            block, reading = step(iterate.basis, share, reading)
            return block

        iterates = power_iterations(paid_step, start)
        for iterate in track(iterates, None, "Private power steps", self.request.progress):
            trace.append(iterate.record("power", self.request.reference))
            if steps_left == 1:
                break
            steps_left = max(self.planned_steps(reading, before, iterate.basis) - iterate.index, 1)
            before = iterate.basis
        return iterate.basis, tuple(trace), reading

    def next_share(self, reading: Reading, unspent: float, steps_left: int) -> float:
        """Return the share of the next step. The last takes all that is unspent."""
        bonus = SETTINGS.last_step_bonus * (1 - reading.memory) if steps_left > 1 else 0
        return unspent / (steps_left + bonus)

    def read(self, product: Noisy, estimate: Estimate, share: float, slack: float) -> Reading:
        """Return the `Reading` of a step. Its noise is `slack` times what the tightest clipping gives."""
        k = self.request.k
        root_n = math.sqrt(len(product.value))
        signal = float(estimate.signal_norms[k - 1])
        snr = signal / (product.scale * root_n)
        denoising = float(estimate.noise_left[k - 1]) ** -0.5
        memory = 1 / (1 + (snr * denoising / SETTINGS.high_snr) ** 2)
        # Rescale to the share of the shortest plan. Otherwise adding steps would lower the ratio itself.
        snr *= slack * (self.total / self.fewest / share) ** (1 if self.pure else 0.5)
        headroom = snr / (SETTINGS.high_snr * (SETTINGS.pure_penalty if self.pure else 1))
        affordable = self.fewest + SETTINGS.steps_per_doubling * math.log2(max(headroom, 1))
        # Each step divides a random start's error by the eigenvalue ratio. Two more let the clipping settle.
        gap = max(signal / float(estimate.signal_norms[-1]), SETTINGS.least_gap)
        useful = 2 + math.log(1 + snr * root_n) / math.log(gap)
        steps = int(min(affordable, useful, SETTINGS.most_steps))
        return Reading(snr * denoising, memory, steps, estimate.signal_norms)

    def planned_steps(self, reading: Reading, before: Tensor | None, basis: Tensor) -> int:
        """Return the total number of steps, given the basis `before` and after the latest step.

        The extra steps are dropped once the iterates have settled, so that more rows need no more passes.
        """
        if self.request.iterations or reading.signal_norms is None or reading.steps <= self.fewest:
            return self.fewest
        if before is None:
            return reading.steps
        # With less noise than at ε = 1, a smaller gain is worth having.
        tolerance = SETTINGS.negligible_gain * min(self.noise * gaussian_mu(1, USUAL_DELTA), 1)
        missed = _missed_variance(reading.signal_norms, before, basis[:, : self.request.k])
        return self.fewest if missed < tolerance else reading.steps


def _missed_variance(signal_norms: Tensor, before: Tensor, vectors: Tensor) -> float:
    """Estimate the part of the variance that one more step will still miss.

    With ρ = 1 / gap, a direction at an angle θ to its limit misses (1 − ρ)·θ² of its variance, and a step
    turns it by (1 − ρ)·θ. Noise turns it too, which errs toward more steps.
    """
    turns = 1 - (before.T @ vectors).square().sum(dim=0)
    wanted = signal_norms[: vectors.shape[1]]
    gaps = (wanted / signal_norms[-1]).clamp(min=SETTINGS.least_gap)
    return float(wanted @ (turns / (1 - 1 / gaps) / gaps**4) / wanted.sum())
