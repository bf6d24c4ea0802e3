"""Private item factors, by the noisy power method or from one release of the item-item matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.completion.private.census import Census
from npm_toolkit.completion.private.per_user import solve_users, unbiased_values, unit_length
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.user_blocks import UserBlocks
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.loop import Iterate, Noisy, Record, power_iterations
from npm_toolkit.engine.subspaces import fix_signs, rayleigh_ritz, unit_rows
from npm_toolkit.engine.systems import packed_indices
from npm_toolkit.privacy import user_queries
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.runtime.randomness import gaussian

POWER_STEPS = 10
# The part of a step's share that pays for whitening the users' factors, a tiny matrix.
WHITENING_PART = 0.05
# A user's weighted residuals are clipped to a little under their usual length.
CLIP = 0.7
# Older steps had worse user factors, so each counts this much of the next in the running average.
DECAY = 0.75
# A rating pulls its own user toward its item. That echo steadies a noisy iteration, but it also fits the
# ratings' own noise. It is left out once that has this many times the variance of the whole budget's noise.
LEAVE_OUT_RATIO = 4
# The usual size of an item's factors, and the least that a direction keeps while it may still grow.
FACTOR_DEVIATION, DORMANT_DEVIATION = 0.2, 0.1

# The part of the item-item share that pays for the residuals. Their denominators need less.
RESIDUALS_PART = 0.85
# The part of a rating's variance that other items can explain. The rest of the diagonal is noise.
SHARED_VARIANCE = 0.2
# A denominator counts as at least this many deviations of its noise.
DENOMINATOR_FLOOR = 3
# The released matrix is small and public, so its eigenvectors get a generous width and count of steps.
EXTRA_WIDTH, EIGEN_STEPS = 10, 30


def power_steps(
    users: UserBlocks, budget: Budget, census: Census, biases: Tensor, start: Tensor, share: float
) -> Iterator[Iterate]:
    """Yield item factors, spending `share` on each step: solve the users exactly, release the item side."""
    rank = start.shape[1]
    average, weight, squared_weight = torch.zeros_like(start), 0.0, 0.0
    leave_out = census.signal * census.mean_weight >= LEAVE_OUT_RATIO * budget.noise_scale(1, 1)

    def step(iterate: Iterate) -> Noisy:
        nonlocal average, weight, squared_weight
        items = Side.certain(iterate.block, biases)
        solved = users.map(partial(_Solved.of, items))
        query = user_queries.user_gram(solved, lambda block: unit_rows(block.users.factors))
        whitening = _inverse_root(budget.release(query, share * WHITENING_PART, "user factors' covariance"))
        query = user_queries.item_products(
            solved, partial(_step_parts, census, items, whitening, leave_out), CLIP
        )
        sums = budget.release(query, share * (1 - WHITENING_PART), "item factors")

        # A whitened user of length 1 is their factors over √rank.
        estimate = math.sqrt(rank) * sums.value / census.weight_sums[:, None]
        weight, squared_weight = DECAY * weight + 1, DECAY**2 * squared_weight + 1
        average = average.lerp(estimate, 1 / weight)
        noise = census.variances(rank * sums.scale**2 * squared_weight / weight**2, CLIP**2)
        floor = DORMANT_DEVIATION if iterate.index + 1 < POWER_STEPS else 0
        return Noisy(_shrunk(average, noise[:, None], floor), sums.scale)

    return power_iterations(step, DORMANT_DEVIATION * start)


def item_item_factors(
    users: UserBlocks,
    budget: Budget,
    census: Census,
    biases: Tensor,
    rank: int,
    share: float,
    rng: np.random.Generator,
) -> tuple[Tensor, list[Record]]:
    """Release the items' correlations once, and return the factors of those that stand above the noise."""
    items = Side.certain(biases.new_zeros(len(biases), 0), biases)
    query = user_queries.item_gram(users, partial(_unit_residuals, census, items))
    products = budget.release(query, share * RESIDUALS_PART, "item-item residuals")
    query = user_queries.item_gram(users, census.weights)
    weights = budget.release(query, share * (1 - RESIDUALS_PART), "item-item weights")

    # Symmetric noise has half the variance off the diagonal.
    denominators = weights.value.clamp(min=DENOMINATOR_FLOOR * weights.scale / math.sqrt(2))
    correlations = (products.value / denominators).fill_diagonal_(SHARED_VARIANCE)
    variances = (products.scale**2 / 2 + denominators * census.mean_weight**2) / denominators**2
    # Well-measured items count for more, or the noisiest would supply the leading eigenvectors.
    trust = denominators.mean(dim=1).sqrt()
    matrix = correlations * trust.outer(trust)
    noise_edge = 2 * float((variances * trust.outer(trust) ** 2).sum(dim=1).mean().sqrt())

    def step(iterate: Iterate) -> Tensor:
        # The shift keeps the noise's negative eigenvalues from competing.
        return matrix @ iterate.basis + noise_edge * iterate.basis

    start = gaussian(rng, (len(biases), min(rank + EXTRA_WIDTH, len(biases))), biases.device)
    iterates = list(islice(power_iterations(step, start), EIGEN_STEPS))
    basis = iterates[-1].basis
    values, rotation = rayleigh_ritz(basis, matrix @ basis)
    # The least-squares estimate of a spike in symmetric noise: nothing up to the edge, then √(λ² − edge²).
    values = (values[:rank].clamp(min=noise_edge) ** 2 - noise_edge**2).clamp(min=0).sqrt()
    vectors = basis @ rotation[:, :rank]
    factors = vectors * fix_signs(vectors) * values.sqrt() / trust[:, None]
    return factors, [iterate.record("item-item") for iterate in iterates]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Solved(Observed):
    """A block with its users' solutions and their factors' variances, which both releases of a step use."""

    users: Side
    variances: Tensor

    @classmethod
    def of(cls, items: Side, block: Observed) -> "_Solved":
        users = solve_users(block, items)
        first, second = packed_indices(users.means.shape[1], users.means.device)
        variances = users.covariances[:, first == second][:, 1:]
        cells = block.offsets, block.columns, block.values, block.n_columns
        return cls(*cells, users=Side.certain(users.factors, users.biases), variances=variances)


def _step_parts(
    census: Census, items: Side, whitening: Tensor, leave_out: bool, block: _Solved
) -> tuple[Tensor, Tensor]:
    """Return for each rating its weighted residual, and its user's whitened direction."""
    values = unbiased_values(block, block.users, items)
    residuals, rows = census.weights(block) * values, block.rows.long()
    if not leave_out:
        return residuals, _as_columns(unit_rows(block.users.factors @ whitening), rows).T
    # Undo, to first order, each rating's own pull on its user.
    factors, rated = _as_columns(block.users.factors, rows), _as_columns(items.factors, block.columns.long())
    errors = values - (factors * rated).sum(dim=0)
    factors.addcmul_(rated.mul_(errors), _as_columns(block.variances, rows), value=-1)
    directions = torch.mm(whitening.T, factors, out=rated)
    lengths = torch.square(directions, out=factors).sum(dim=0).sqrt_()
    return residuals, directions.div_(torch.where(lengths > 0, lengths, 1.0)).T


def _as_columns(table: Tensor, positions: Tensor) -> Tensor:
    """Return `table[positions].T`, contiguous: torch is slow along a short last dimension."""
    return table.T.contiguous().gather(1, positions.expand(table.shape[1], -1))


def _unit_residuals(census: Census, items: Side, block: Observed) -> Tensor:
    return unit_length(
        block, census.weights(block) * unbiased_values(block, solve_users(block, items), items)
    )


def _inverse_root(gram: Noisy) -> Tensor:
    values, vectors = torch.linalg.eigh(gram.value)
    return vectors * values.clamp(min=2 * gram.scale).rsqrt() @ vectors.T


def _shrunk(factors: Tensor, noise: Tensor, floor: float) -> Tensor:
    """Shrink each direction by signal / (signal + noise); the signal is what noise does not explain."""
    trust = (noise + FACTOR_DEVIATION**2) ** -2
    values, vectors = torch.linalg.eigh((factors * trust).T @ factors / trust.sum())
    signal = (values - (noise * trust).sum() / trust.sum()).clamp(min=floor**2)
    return (factors @ vectors * signal / (signal + noise)) @ vectors.T
