"""The default fit: variational-Bayes alternating least squares, which learns its own regularization.

Every row carries a mean and a covariance. Each sweep solves the users, then the items, and re-estimates
both priors and the noise. A direction that the data do not support shrinks away, so the rank is only a cap.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.limits import FLOAT32_ERROR
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import Ratings
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.subspaces import root_mean_square, unit_rows
from npm_toolkit.progress import track
from npm_toolkit.recommend.altmin import leading_item_directions
from npm_toolkit.recommend.half_step import BandedObserved, certain, right_sides, unpack
from npm_toolkit.recommend.prior import features_of, newcomer, posterior_of
from npm_toolkit.recommend.rating_state import Fit, Posterior, Prior, Scale
from npm_toolkit.tensors import to_numpy, without_autocast

# Real ratings gain little from more factors, and the cost grows with their square.
DEFAULT_RANK = 24
# Real ratings have settled after this many sweeps.
MIN_SWEEPS = 15
MAX_SWEEPS = 100
# After MIN_SWEEPS, stop once the new estimate of the noise exceeds this fraction of the last one.
SETTLED_NOISE_RATIO = 0.99
# Who rated what says much about taste, so the prior's mean regresses on an embedding of this width.
PATTERN_WIDTH = 32
# Each dimension of the embedding needs this many rows to fit its coefficient.
ROWS_PER_PATTERN = 30
# First guesses, for ratings of variance 1. Each also counts as one observation, which steadies tiny data.
START_VARIANCE = 0.1
START_NOISE = 0.5


@without_autocast()
def fit_bayes(
    ratings: Ratings, rank: int, max_sweeps: int, rng: np.random.Generator, device: torch.device, show: bool
) -> Fit:
    low = float(ratings.values.min())
    high = float(ratings.values.max())
    mean = float(ratings.values.mean())
    scale = Scale(mean, root_mean_square(ratings.values - mean) if low < high else abs(mean) or 1, low, high)
    by_user = BandedObserved.by_user(ratings, scale.to_values(ratings.values).astype(np.float32), device)
    by_item = by_user.transposed()
    item_patterns, user_patterns = _patterns(by_user, by_item, rng)
    users = _Learner(by_user, item_patterns, rank)
    items = _Learner(by_item, user_patterns, rank)
    # From a random start, the factors of sparse data shrink away before they find their directions.
    directions = leading_item_directions(by_user, by_item, rank, rng, values=True)
    # Normalize the rows, since a singular vector is larger at items that have more ratings.
    start = unit_rows(directions)
    items.posterior = certain(start)
    noises = [START_NOISE]

    tracer = Tracer(start)
    for sweep in track(range(1, max_sweeps + 1), None, "Fitting", show):
        users.solve(items.posterior, noises[-1])
        users.refit_prior()
        items.solve(users.posterior, noises[-1])
        error = _expected_squared_error(items, users, noises[-1])
        noises.append(max((error + START_NOISE) / (len(ratings) + 1), FLOAT32_ERROR))
        items.refit_prior()
        tracer.note("sweep", items.posterior.factors)
        if sweep >= MIN_SWEEPS and noises[-1] > SETTLED_NOISE_RATIO * noises[-2]:
            break

    # An unknown item gets a pattern of zeros, so rating one does not move a user's prior.
    prior = replace(users.prior, patterns=torch.nn.functional.pad(item_patterns, (0, 0, 0, 1))).map(to_numpy)
    item_side = items.posterior.map(to_numpy).followed_by(newcomer(items.posterior, by_item.counts))
    unknown_user = newcomer(users.posterior, by_user.counts)
    return Fit("bayes", ratings.item_ids, item_side, unknown_user, prior, noises[-1], scale, tracer.trace)


class _Learner:
    """The ratings by user or by item, and those rows' current posterior and prior."""

    posterior: Posterior

    def __init__(self, observed: Observed, patterns: Tensor, rank: int) -> None:
        self.observed = observed
        self._guess = START_VARIANCE * torch.eye(rank + 1, dtype=torch.float64, device=patterns.device)
        weights = patterns.new_zeros(2 + patterns.shape[1], rank + 1)
        log_count_range = torch.stack(observed.counts.float().log1p().aminmax())
        self.prior = Prior(weights, self._guess, patterns, log_count_range)
        self.features = features_of(observed, self.prior)
        gram = self.features.double().T @ self.features.double()
        gram.diagonal().add_(1)
        self._regression = torch.linalg.inv(gram).float() @ self.features.T

    def solve(self, other: Posterior, noise: float) -> None:
        self.posterior = posterior_of(self.observed, self.prior, self.features, other, noise)

    def refit_prior(self) -> None:
        weights = self._regression @ self.posterior.means
        deviations = (self.posterior.means - self.features @ weights).double()
        scatter = deviations.T @ deviations + unpack(self.posterior.covariances.sum(dim=0)) + self._guess
        # The regression has used up one degree of freedom for each feature.
        freedom = max(len(deviations) - len(weights), 1) + 1
        self.prior = replace(self.prior, weights=weights, covariance=scatter / freedom)


def _patterns(by_user: Observed, by_item: Observed, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return item and user embeddings that, summed over a row's ratings, give its singular vector entries."""
    width = min(PATTERN_WIDTH, by_user.n_rows // ROWS_PER_PATTERN, by_item.n_rows // ROWS_PER_PATTERN)
    basis = leading_item_directions(by_user, by_item, width, rng, values=False)
    left, values, right = torch.linalg.svd(by_user.sum(basis), full_matrices=False)
    # A full or block-shaped table has a rank under `width`, and its other singular values are rounding.
    inverses = torch.where(values > 1e-3 * values[:1], 1 / values, 0)
    return basis @ right.T * inverses, left * inverses


def _expected_squared_error(items: _Learner, users: _Learner, noise: float) -> float:
    """Return Σ E(rating − prediction)², from the normal equations that the items have just solved."""
    observed = items.observed
    means = items.posterior.means
    other = users.posterior
    targets = (observed.values - observed.of_columns(other.biases)).square_().sum()
    targets += other.covariances[:, 0] @ users.observed.counts.float()
    explained = (means * right_sides(observed, other)).sum(dtype=torch.float64)
    ridge = noise * torch.linalg.inv(items.prior.covariance)
    penalty = ((items.features @ items.prior.weights - means).double() @ ridge * means).sum()
    uncertainty = noise * means.numel() - (ridge * unpack(items.posterior.covariances.sum(dim=0))).sum()
    return float(targets - explained + penalty + uncertainty)
