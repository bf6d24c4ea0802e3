"""Compress points, and write each as a short, non-negative combination of landmarks.

Everything here treats each row by itself, with a fixed amount of arithmetic, so it may run inside a query.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.engine.subspaces import unit_factors, unit_rows

# A point is coded on this many landmarks, the most correlated. At the penalty below it uses about half.
NEAREST = 8
# Each point has a correlation with every landmark, so blocks of points are kept to this height.
CODED_AT_ONCE = 2**13
# The penalty, as a part of the largest correlation, at which the code would be empty. The ridge is as large.
_PENALTY = 0.5
# The ridge makes the problem strongly convex, so that few sweeps settle a code.
_SWEEPS = 6


@dataclass(frozen=True, eq=False)
class Embedding:
    """The map from x to x·axes − offset, scaled to length 1. With `by_direction`, x is scaled so first.

    A result shorter than `least` is 0. It would be rounding error, which other rows can affect, scaled up.
    """

    axes: Tensor
    offset: Tensor
    by_direction: bool
    least: float = 0.0

    def __call__(self, block: Block) -> Tensor:
        coordinates = block.times(self.axes)
        if self.by_direction:
            coordinates = coordinates * unit_factors(block.norms)[:, None]
        coordinates = coordinates - self.offset
        lengths = coordinates.norm(dim=1, keepdim=True)
        return coordinates * unit_factors(lengths * (lengths > self.least))


@dataclass(frozen=True, eq=False)
class Codes:
    """For each point, `weights` of length 1 (or all 0) on the landmarks that `columns` numbers."""

    weights: Tensor
    columns: Tensor

    def votes(self, labels: Tensor, n_labels: int) -> Tensor:
        """Return for each point the label whose landmarks hold most of its code."""
        tally = self.weights.new_zeros(len(self.weights), n_labels)
        # A code can be empty, and then the nearest landmark decides.
        tally.scatter_(1, labels[self.columns[:, :1]], 1e-9)
        return tally.scatter_add_(1, labels[self.columns], self.weights).argmax(dim=1)

    def gram(self, n_landmarks: int) -> Tensor:
        """Return Σ ccᵀ over the points' codes c."""
        cells = self.columns[:, :, None] * n_landmarks + self.columns[:, None, :]
        products = self.weights[:, :, None] * self.weights[:, None, :]
        total = products.new_zeros(n_landmarks**2).index_add_(0, cells.flatten(), products.flatten())
        return total.view(n_landmarks, n_landmarks)


def landmark_codes(points: Tensor, landmarks: Tensor) -> Codes:
    """Solve each unit point's non-negative elastic net on unit landmarks, by coordinate descent.

    It minimizes ½‖x − cL‖² + λ‖c‖₁ + ½λ‖c‖² over c ≥ 0, and scales c to length 1.
    """
    nearest = (points @ landmarks.T).topk(min(NEAREST, len(landmarks)), dim=1)
    # The points run along the last dimension, where torch is fast.
    correlations, columns = nearest.values.T.contiguous(), nearest.indices.T.contiguous()
    overlaps = (landmarks @ landmarks.T).flatten()[columns[:, None] * len(landmarks) + columns]
    penalty = _PENALTY * correlations[0].clamp(min=0)
    slopes, weights = correlations - penalty, torch.zeros_like(correlations)
    for _ in range(_SWEEPS):
        for j, weight in enumerate(weights):
            best = (slopes[j] + weight).div_(1 + penalty).clamp_(min=0)
            slopes.addcmul_(overlaps[j], weight - best)
            weight.copy_(best)
    return Codes(unit_rows(weights.T.contiguous()), nearest.indices)
