"""The noise-free eigensolver: Chebyshev-filtered subspace iteration.

References
----------
Zhou, Saad, Tiago and Chelikowsky, "Self-consistent-field calculations using Chebyshev-filtered subspace
iteration", Journal of Computational Physics, 2006.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from npm_toolkit.linalg.loop import Iterate, Trace, power_iterations
from npm_toolkit.linalg.subspaces import by_cholesky, inverse_of, orthonormalize, rayleigh_ritz

Operator = Callable[[Tensor], Tensor]

# One step may amplify the top of the spectrum by this factor. More would cost the weaker vectors digits.
_GAIN_PER_STEP = 1e3
_MAX_DEGREE = 100
# A wide block is filtered this many columns at a time, so that the temporary arrays stay small.
_PANEL = 128
# Up to this condition number of a float32 Gram matrix, its Ritz vectors are orthonormal to three digits.
_GRAM_CONDITION = 1e4
# This many steps of `leading_pairs` find vectors that are noisy, or only a start.
ROUGH_STEPS = 5
# An iteration carries this many vectors beyond those that are wanted, which speeds their convergence.
SPARE_VECTORS = 8


@dataclass(frozen=True)
class Convergence:
    """Asks for `count` converged pairs of an operator whose largest eigenvalue is `highest`.

    Their residuals must fall under `tolerance` times the distance from `highest` to the least Ritz value.
    """

    count: int
    highest: float
    tolerance: float

    def met(self, basis: Tensor, image: Tensor) -> bool:
        values, rotation = rayleigh_ritz(basis, image)
        wanted = rotation[:, : self.count]
        residuals = (image @ wanted - basis @ wanted * values[: self.count]).norm(dim=0)
        return bool(residuals.max() <= self.tolerance * max(self.highest - float(values[-1]), 1e-6))

    def degree(self, lowest: float, cutoff: float) -> int:
        """Return the degree at which a filter of [lowest, cutoff] reaches the gain of one step."""
        # The limits keep the damped interval, and the one above it, from closing.
        damped = min(max((cutoff - lowest) / (self.highest - lowest), 1e-6), 1 - 1e-6)
        return min(math.ceil(math.acosh(_GAIN_PER_STEP) / math.acosh(2 / damped - 1)), _MAX_DEGREE)


def leading_pairs(
    times: Operator,
    start: Tensor,
    steps: int,
    stage: str = "power",
    lowest: float = 0.0,
    until: Convergence | None = None,
) -> tuple[Tensor, Tensor, Trace]:
    """Approximate the largest eigenvalues of a symmetric operator, and their vectors.

    Each step damps the spectrum from `lowest` up to the block's least Rayleigh quotient.

    Parameters
    ----------
    times : callable
        Multiplies a block of columns by the operator.
    start : tensor of shape (n, p)
        A few more columns than are wanted speed the wanted ones up.
    steps : int
        The number of steps, each of two products.
    stage : str
        The name of the steps in the trace.
    lowest : float
        No eigenvalue is far below this.
    until : Convergence, optional
        Stop early once this is met. It bounds the spectrum, so a step can safely take many products.

    Returns
    -------
    values, vectors : tensors of shapes (p,) and (n, p)
        The Ritz pairs, largest first.
    trace : tuple of Record
    """

    def step(iterate: Iterate) -> Tensor:
        image = times(iterate.basis)
        cutoff = max(float((iterate.basis * image).sum(dim=0).min()), lowest)
        degree = until.degree(lowest, cutoff) if until else 2
        return _filtered(times, iterate.basis, image, lowest, cutoff, degree)

    trace = []
    for iterate in islice(power_iterations(step, start), steps):
        trace.append(iterate.record(stage))
        if until and until.met(iterate.basis, times(iterate.basis)):
            break
    values, rotation = rayleigh_ritz(iterate.basis, times(iterate.basis))
    return values, iterate.basis @ rotation, tuple(trace)


def singular_step(
    times: Operator, transposed_times: Operator, block: Tensor, cutoff: float, degree: int
) -> tuple[Tensor, Tensor]:
    """Damp the spectrum of XᵀX under `cutoff` in a block. Return the Ritz pairs of the result, largest first.

    This suits a block so wide that its dense products cost more than those with X. It takes three of them,
    as the block is not orthonormalized unless its Gram matrix would lose digits.
    """

    def gram_times(panel: Tensor) -> Tensor:
        return transposed_times(times(panel))

    panels = map(Tensor.contiguous, block.split(_PANEL, dim=1))
    block = torch.cat(
        [_filtered(gram_times, each, gram_times(each), 0, cutoff, degree) for each in panels], 1
    )
    triangle = by_cholesky(block, _GRAM_CONDITION)
    if triangle is None:
        block = orthonormalize(block)
        triangle = torch.eye(block.shape[1], dtype=block.dtype, device=block.device)
    inverse = inverse_of(triangle)
    image = times(block)
    values, rotation = rayleigh_ritz(inverse, image.T @ image @ inverse)
    return values, block @ (inverse @ rotation)


def _filtered(times: Operator, block: Tensor, image: Tensor, low: float, high: float, degree: int) -> Tensor:
    """Apply the monic polynomial that is smallest on [low, high], given `image`, the block's product."""
    centre = (high + low) / 2
    radius = (high - low) / 2
    previous = block
    current = image.sub_(block, alpha=centre)
    for done in range(1, degree):
        weight = radius**2 / (2 if done == 1 else 4)
        following = times(current).sub_(current, alpha=centre).sub_(previous, alpha=weight)
        previous = current
        current = following
    return current
