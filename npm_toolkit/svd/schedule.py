"""How many noisy power steps to take, and each one's share of the budget.

The schedule is a function of released values, and its shares always add up to the same total. So it may adapt
at no cost in privacy, as the accounting in docs/privacy.md shows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from npm_toolkit.linalg.loop import Iterate, Trace, power_iterations
from npm_toolkit.linalg.shrinkage import Estimate
from npm_toolkit.privacy.handle import Handle
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.progress import track
from npm_toolkit.svd.solution import Request


@dataclass(frozen=True)
class ScheduleSettings:
    # Kept back for the singular values, which are far fewer numbers than the vectors.
    values_share: float = 0.03
    # Above this signal-to-noise ratio, convergence and capped rows limit accuracy more than noise does.
    high_snr: float = 6.0
    # Laplace noise grows with the number of steps, not with its root, so extra steps need this many
    # times the signal-to-noise ratio.
    pure_penalty: float = 4.0
    # Steps that are added each time that the signal-to-noise ratio doubles.
    steps_per_doubling: int = 4
    most_steps: int = 40
    # A floor on the ratio of two eigenvalues, whose logarithm is a denominator.
    least_gap: float = 1.01
    # What the pool forgets is lost to the result, so the last step gets up to this many steps' shares more.
    last_step_bonus: float = 3.0
    # No pass over the data is added to win less than this part of the variance.
    negligible_gain: float = 3e-3
    # The noise scale at ε of about 1. A larger budget asks for a closer answer, in proportion.
    usual_noise: float = 4.0


SETTINGS = ScheduleSettings()


@dataclass(frozen=True)
class Reading:
    """What the latest released product says. The defaults stand before the first.

    Attributes
    ----------
    snr : float
        The k-th singular value over the denoised noise of one step, were the plan at its fewest steps.
    memory : float
        The weight that earlier products keep in the pool. They average noise away, but slow convergence.
    steps : int
        The number of steps, in all, that are worth their noise.
    signal_norms : tensor, optional
        The length of the signal in each column.
    """

    snr: float = 0.0
    memory: float = 1.0
    steps: int = 0
    signal_norms: Tensor | None = None


# From a basis, a share and the last reading, to the next block and what its release says.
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
        """Plan for what remains of the budget, less a reserve: by default that of the singular values."""
        total = data.remaining - (reserve or SETTINGS.values_share)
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
            trace.append(iterate.record("power"))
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
        """Judge a step of this `share`, whose noise is `slack` times that of the tightest clipping."""
        k = self.request.k
        root_n = math.sqrt(len(product.value))
        signal = float(estimate.signal_norms[k - 1])
        snr = signal / (product.scale * root_n)
        denoising = float(estimate.noise_left[k - 1]) ** -0.5
        memory = 1 / (1 + (snr * denoising / SETTINGS.high_snr) ** 2)
        # Undo the effect of the plan itself on the noise, or more steps would argue for fewer.
        snr *= slack * (self.total / self.fewest / share) ** (1 if self.pure else 0.5)
        headroom = snr / (SETTINGS.high_snr * (SETTINGS.pure_penalty if self.pure else 1))
        affordable = self.fewest + SETTINGS.steps_per_doubling * math.log2(max(headroom, 1))
        # Each step divides the error of a random start by the gap, and two more settle the clipping.
        gap = max(signal / float(estimate.signal_norms[-1]), SETTINGS.least_gap)
        useful = 2 + math.log(1 + snr * root_n) / math.log(gap)
        steps = int(min(affordable, useful, SETTINGS.most_steps))
        return Reading(snr * denoising, memory, steps, estimate.signal_norms)

    def planned_steps(self, reading: Reading, before: Tensor | None, basis: Tensor) -> int:
        """Return the number of steps in all, now that one has turned the basis from `before`.

        The extra steps are dropped once the iterates have settled, so that more rows need no more passes.
        """
        if self.request.iterations or reading.signal_norms is None or reading.steps <= self.fewest:
            return self.fewest
        if before is None:
            return reading.steps
        tolerance = SETTINGS.negligible_gain * min(self.noise / SETTINGS.usual_noise, 1)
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
