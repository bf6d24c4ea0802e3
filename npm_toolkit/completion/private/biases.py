"""Private item biases: alternate exact user biases with a noisy weighted mean of each item's residuals."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from npm_toolkit.completion.private.census import Census
from npm_toolkit.completion.private.per_user import NOISE_VARIANCE, solve_users, unbiased_values
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.user_blocks import UserBlocks
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.loop import Iterate, Noisy, Record, power_iterations
from npm_toolkit.privacy import user_queries
from npm_toolkit.privacy.budget import Budget

# A user's weighted residuals have about this length, so few users are clipped by much.
CLIP = 0.85
# How far item biases lie from a line in log popularity, and how far that line's two terms lie from 0.
BIAS_DEVIATION, LINE_DEVIATION = 0.3, 0.4


class BiasFit:
    """The item biases so far. Every round's release is pooled, in proportion to its share of the budget."""

    def __init__(self, users: UserBlocks, budget: Budget, census: Census) -> None:
        self._users, self._budget, self._census = users, budget, census
        self._spent = 0.0
        self._pooled = self.biases = torch.zeros_like(census.popularity)
        self.variances = torch.full_like(self.biases, BIAS_DEVIATION**2)

    def refine(self, shares: Sequence[float]) -> list[Record]:
        """Run a round for each share."""
        iterates = power_iterations(lambda iterate: self._round(iterate, shares), self.biases[:, None])
        return [next(iterates).record("biases") for _ in shares]

    def _round(self, iterate: Iterate, shares: Sequence[float]) -> Noisy:
        census, share = self._census, shares[iterate.index]
        residuals = partial(_weighted_residuals, census, Side.certain(iterate.block[:, :0], self.biases))
        sums = self._budget.release(
            user_queries.item_sums(self._users, residuals, CLIP), share, "item biases"
        )

        self._spent += share
        estimate = self.biases + sums.value / census.weight_sums
        self._pooled = self._pooled.lerp(estimate, share / self._spent)
        noise = census.variances(sums.scale**2 * share / self._spent, NOISE_VARIANCE)
        precisions = 1 / (noise + BIAS_DEVIATION**2)
        line = _popularity_line(census.popularity, self._pooled, precisions)
        self.biases = line.lerp(self._pooled, BIAS_DEVIATION**2 * precisions)
        self.variances = BIAS_DEVIATION**2 * noise * precisions
        return Noisy(self.biases[:, None], sums.scale)


def _weighted_residuals(census: Census, items: Side, block: Observed) -> Tensor:
    return census.weights(block) * unbiased_values(block, solve_users(block, items), items)


def _popularity_line(popularity: Tensor, biases: Tensor, precisions: Tensor) -> Tensor:
    """Return each item's point on the ridge regression of the biases on log popularity."""
    logs = popularity.log()
    design = torch.stack([torch.ones_like(logs), logs - (logs * popularity).sum() / popularity.sum()])
    gram = design * precisions @ design.T
    gram.diagonal().add_(LINE_DEVIATION**-2)
    return torch.linalg.solve(gram, design @ (precisions * biases)) @ design
