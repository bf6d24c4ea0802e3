"""Alternating minimization at a given rank, for exact recovery (Hardt, arXiv:1312.0925).

With every cell observed, a half-step is the power step Y = AX. With a sample of them it is Y = AX + G, and
the coherence of X bounds the sampling error G.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.limits import RANK_TOLERANCE
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import Ratings
from npm_toolkit.linalg.eigen import ROUGH_STEPS, leading_pairs
from npm_toolkit.linalg.loop import Iterate, power_iterations
from npm_toolkit.linalg.subspaces import root_mean_square, smooth_orthonormalize
from npm_toolkit.notices import ConvergenceWarning
from npm_toolkit.progress import track
from npm_toolkit.recommend.half_step import certain, half_step
from npm_toolkit.recommend.prior import newcomer
from npm_toolkit.recommend.rating_state import Fit, Prior, Scale
from npm_toolkit.tensors import to_numpy

MAX_SWEEPS = 500
# Stop at this RMS residual, relative to the entries. The error on unobserved cells is a few times larger.
TOLERANCE = 1e-10
# A sweep that changes the residual by a smaller fraction than this has stalled.
STALLED = 1e-7
# The ridge as a fraction of the residual's spectral norm. A ridge half as large fails on some hard matrices.
RIDGE_FRACTION = 0.5
# A ridge zeroes the singular values under a threshold. They are kept at this fraction of the threshold.
DORMANT_FRACTION = 0.1
# This model has no biases, and a ridge of this size holds them at zero.
NO_BIAS = 1e60


@dataclass(frozen=True)
class Sweep:
    """One sweep, on ratings of unit size: `users` solve the items `given`, and `items` solve those users."""

    given: Tensor
    users: Tensor
    items: Tensor
    residual: float
    iterate: Iterate


def altmin_sweeps(
    ratings: Ratings,
    rank: int,
    ridge: bool,
    max_coherence: float | None,
    rng: np.random.Generator,
    device: torch.device,
) -> Iterator[Sweep]:
    """Yield sweeps until the observed entries are fitted or the fit stalls."""
    by_user = Observed.by_user(ratings, altmin_scale(ratings).to_values(ratings.values), device)
    by_item = by_user.transposed()
    n_cells = by_user.n_rows * by_item.n_rows
    density = len(ratings) / n_cells
    # A random matrix on these cells, with entries of size 1, has about this spectral norm.
    spectral_norm = math.sqrt(len(ratings) / by_user.n_rows) + math.sqrt(len(ratings) / by_item.n_rows)
    # The ridge grows with the residual. On a tiny matrix it needs this cap, or neither would ever fall.
    spectral_norm = min(spectral_norm, math.sqrt(density * len(ratings) / rank))
    residuals = [1.0]
    factors: list[Tensor] = []

    def step(iterate: Iterate) -> Tensor:
        penalty = RIDGE_FRACTION * residuals[-1] * spectral_norm if ridge else 0.0
        users = _solve(by_user, iterate.block, penalty)
        items = _solve(by_item, users, penalty)
        factors[:] = iterate.block, users, items
        residuals.append(float((by_user.values - by_user.products(users, items)).square().mean().sqrt()))
        return smoothed(_balanced(users, items, DORMANT_FRACTION * penalty / density))

    def smoothed(block: Tensor) -> Tensor:
        if max_coherence is None:
            return block
        return smooth_orthonormalize(block, max_coherence, rng) * block.norm(dim=0)

    directions = leading_item_directions(by_user, by_item, rank, rng, values=True)
    for iterate in power_iterations(step, smoothed(directions) * (n_cells / rank) ** 0.25):
        given, users, items = factors
        yield Sweep(given, users, items, residuals[-1], iterate)
        if residuals[-1] <= TOLERANCE or abs(residuals[-1] / residuals[-2] - 1) < STALLED:
            return


def altmin_scale(ratings: Ratings) -> Scale:
    return Scale(0.0, root_mean_square(ratings.values) or 1.0)


def fit_altmin(ratings: Ratings, sweeps: Iterator[Sweep], max_sweeps: int, show: bool) -> Fit:
    """Run the sweeps, and warn unless they have recovered the matrix."""
    trace = []
    for last in track(islice(sweeps, max_sweeps), None, "Fitting", show):
        trace.append(last.iterate.record("sweep"))
    device = last.users.device
    user_counts = torch.tensor(np.bincount(ratings.users), device=device)
    item_counts = torch.tensor(np.bincount(ratings.items), device=device)
    reason = _why_unconverged(last, max_sweeps, user_counts, item_counts)
    if reason:
        warnings.warn(f"AltMin has not converged: {reason}", ConvergenceWarning, stacklevel=3)

    users = certain(last.users)
    items = certain(last.items)
    covariance = users.means.T @ users.means / len(users.means)
    # With a floor on variances, a user with fewer ratings than factors can still be solved.
    covariance += RANK_TOLERANCE * torch.eye(len(covariance), device=device)
    covariance[0, 0] = 1 / NO_BIAS
    weights = np.zeros((2, len(covariance)))
    return Fit(
        "altmin",
        ratings.item_ids,
        items.map(to_numpy).followed_by(newcomer(items, item_counts)),
        newcomer(users, user_counts),
        Prior(weights, to_numpy(covariance), np.zeros((len(item_counts) + 1, 0)), np.zeros(2)),
        max(last.residual**2, RANK_TOLERANCE),
        altmin_scale(ratings),
        tuple(trace),
        converged=not reason,
    )


def _solve(observed: Observed, other: Tensor, penalty: float) -> Tensor:
    ridge = other.new_tensor([NO_BIAS] + [penalty] * other.shape[1]).diag()
    return half_step(observed, certain(other), ridge).factors


def _balanced(users: Tensor, items: Tensor, floor: float) -> Tensor:
    """Return V√Σ for ``users @ items.T = UΣVᵀ``, with Σ at least `floor`.

    Equal weight on both sides makes the ridge act as a nuclear-norm penalty. The floor keeps a weak
    direction alive, so that it grows once the ridge has fallen below its singular value.
    """
    basis, triangle = torch.linalg.qr(items)
    _, values, rotation = torch.linalg.svd(torch.linalg.qr(users).R @ triangle.T)
    return basis @ rotation.T * values.clamp(min=floor).sqrt()


def _why_unconverged(last: Sweep, max_sweeps: int, user_counts: Tensor, item_counts: Tensor) -> str:
    """Return why the result may not be the matrix, or nothing."""
    rank = last.users.shape[1]
    freedom = rank * (len(user_counts) + len(item_counts) - rank)
    thin = int((user_counts < rank).sum() + (item_counts < rank).sum())
    if (n_entries := int(user_counts.sum())) < freedom:
        return (
            f"{n_entries} entries cannot determine the {freedom} unknowns of a rank-{rank} matrix. "
            "Lower the rank or observe more entries."
        )
    if thin:
        return f"{thin} rows and columns have fewer than {rank} entries, too few to determine them."
    if last.residual <= TOLERANCE:
        return ""
    advice = "raise max_sweeps" if last.iterate.index == max_sweeps else "try another rank"
    return (
        f"after {last.iterate.index} sweeps the relative residual is {last.residual:.1e}. If the matrix has "
        f'exactly low rank, {advice} or observe more entries. For noisy ratings use method="auto".'
    )


def leading_item_directions(
    by_user: Observed, by_item: Observed, width: int, rng: np.random.Generator, *, values: bool
) -> Tensor:
    """Return an orthonormal basis for the zero-filled matrix of the `values`, or else of ones."""

    def times(block: Tensor) -> Tensor:
        image = by_user.sum(block, by_user.values if values else None)
        return by_item.sum(image, by_item.values if values else None)

    start = gaussian(rng, (by_item.n_rows, width), by_item.values.device).to(by_item.values.dtype)
    return leading_pairs(times, start, ROUGH_STEPS)[1] if width else start
