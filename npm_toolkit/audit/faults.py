"""The three exact checks. Each yields a sentence for every fault that it finds."""

import math
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np
import torch
from scipy.stats import norm

from npm_toolkit.audit.cases import Case
from npm_toolkit.audit.neighbours import CANARY
from npm_toolkit.audit.runs import Run
from npm_toolkit.audit.tape import Draw, aligned

# Floating-point error on inputs this small. The budget allows for far more, which would hide small faults.
_ROUNDING = 1e-8


def find_faults(case: Case, recorded: Run, replayed: Run) -> dict[str, list[str]]:
    """Return what each check that fails has found."""
    unpaid = [*receipt_faults(case, recorded), *receipt_faults(case, replayed)]
    # Sensitivities are read from the receipt, so its lines must be those of the draws.
    comparable = not unpaid and _plan(recorded) == _plan(replayed)
    faults = {
        "receipt": unpaid,
        "sensitivity": list(sensitivity_faults(recorded, replayed)) if comparable else [],
        "leak": list(leak_faults(recorded, replayed)),
    }
    return {check: found for check, found in faults.items() if found}


def receipt_faults(case: Case, run: Run) -> Iterator[str]:
    """Match the draws to the receipt's lines, and add up their cost without the library's accountant."""
    receipt = run.receipt
    if (receipt.epsilon, receipt.delta) != (case.epsilon, case.delta):
        yield f"The receipt states ε = {receipt.epsilon:g}, δ = {receipt.delta:g}, not what was asked for."
    for number, (draw, line) in enumerate(zip_longest(run.draws, receipt.releases), 1):
        if draw is None or line is None or (draw.mechanism, draw.scale) != (line.mechanism, line.scale):
            drawn = f"{draw.mechanism} noise of scale {draw.scale:.6g}" if draw else "missing"
            yield f"Draw {number} is {drawn}, and the receipt has {line or 'no line for it'}."
            return
    if sum(draw.keys is not None for draw in run.draws) > (receipt.selection_delta > 0):
        yield "Items were selected with no δ set aside."

    lines = receipt.releases
    epsilon = case.epsilon
    if "randomized response" in [line.mechanism for line in lines[:2]]:
        # It is pure, as are any degrees before it. Later releases must read other pairs, so each side gets
        # what the degrees left. `sensitivity_faults` checks that no neighbour moves both.
        *degrees, response = lines[: 1 if lines[0].mechanism == "randomized response" else 2]
        epsilon -= sum(line.sensitivity / line.scale for line in degrees)
        if response.sensitivity / response.scale > epsilon or any(
            line.mechanism != "laplace" for line in degrees
        ):
            yield "The randomized response and the releases before it pass ε."
        lines = lines[len(degrees) + 1 :]
        if not lines:
            return
    costs = [line.sensitivity / line.scale for line in lines]
    if {line.mechanism == "gaussian" for line in lines} != {case.delta > 0}:
        yield f"The kind of noise does not fit δ = {case.delta:g}."
    elif case.delta:
        mu = math.hypot(*costs)
        delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
        if delta + receipt.selection_delta > case.delta:
            yield f"The releases add up to δ = {delta + receipt.selection_delta:.6g}."
    elif sum(costs) > epsilon:
        yield f"The releases add up to ε = {sum(costs) + case.epsilon - epsilon:.6g}."


def sensitivity_faults(recorded: Run, replayed: Run) -> Iterator[str]:
    """Compare how far the neighbour moved each exact value with the sensitivity that was charged."""
    responded = False
    for line, draw, other in zip(recorded.receipt.releases, recorded.draws, replayed.draws, strict=True):
        bound = line.sensitivity * (1 + _ROUNDING)
        if not (moved := movement(draw, other)) <= bound:
            yield f"{line.name!r} moved by {moved:.6g}, and its sensitivity is {line.sensitivity:.6g}."
        if responded and moved > _ROUNDING * line.sensitivity:
            yield f"{line.name!r} reads a pair that the randomized response has paid for."
        responded |= line.mechanism == "randomized response" and moved > 0
        if draw.keys is not None:
            # The selection's threshold counts on a user's t own keys being few, each of weight up to 1/√t.
            first, second = aligned(draw, other)
            own = (first + second)[(first == 0) != (second == 0)]
            if len(own) > draw.max_keys or (own * math.sqrt(len(own)) > bound).any():
                yield f"{line.name!r} has {len(own)} keys of one user, with weights up to {own.max():.6g}."


def movement(draw: Draw, other: Draw) -> float:
    """Return the distance between two exact values, as their mechanism measures it."""
    first, second = aligned(draw, other)
    if draw.mechanism == "exponential":
        # A score that rises in one direction and falls in another costs the sum of the two.
        changes = torch.linalg.eigvalsh(first - second)
        return float(changes[-1].clamp(min=0) - changes[0].clamp(max=0))
    return float(torch.linalg.vector_norm(first - second, 2 if draw.mechanism == "gaussian" else 1))


def leak_faults(recorded: Run, replayed: Run) -> Iterator[str]:
    """Look for the canary, and for any difference between two runs that saw the same releases."""
    first = recorded.published
    second = replayed.published
    # NumPy's strings are UTF-32.
    marks = CANARY.encode(), CANARY.encode("utf-32-le")
    for path, value in [*first.items(), *second.items()]:
        if any(mark in value.tobytes() for mark in marks):
            yield f"{path} holds an id of the canary user."
    if _plan(recorded) != _plan(replayed):
        yield "Which releases are made, or their noise, depends on something that was not released."
    for path in first | second:
        if path not in first or path not in second or not _same(first[path], second[path]):
            yield f"{path} depends on something that was not released."


def _plan(run: Run) -> list[tuple[str, float, object]]:
    return [(draw.mechanism, draw.scale, draw.keys is None and draw.exact.shape) for draw in run.draws]


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # BLAS may round one product in two ways, by where its operands lie in memory.
    return first.tobytes() == second.tobytes() or (
        first.dtype.kind == "f" and np.allclose(first, second, rtol=1e-10, atol=1e-12, equal_nan=True)
    )
