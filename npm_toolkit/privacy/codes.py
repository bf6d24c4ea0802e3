"""Compress points, and write each as a short, non-negative combination of landmarks.

Everything here treats each row by itself, and may run inside a query: its products are exact, a tie goes to
the lower index, and the rest is arithmetic cell by cell.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npm_toolkit.data.devices import add_at
from npm_toolkit.data.matrix.blocks import Block, DenseBlock
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.privacy.integers import FINE_STEPS, Grid, product, rounded
from npm_toolkit.privacy.row_sums import DenseRows, IntegerRows, Operand, directions, integer_rows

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
    """The map from x to (x / scale − centre)·axes, normalized. `by_direction` puts ‖x‖ for the scale.

    The centred rows are usually up to `radius` long. A `scaling` centres and scales in their place, and the
    result is then not normalized, so that it keeps distances.
    """

    axes: Tensor
    centre: Tensor
    scale: Tensor
    radius: float
    by_direction: bool
    scaling: Scaling | None = None

    def __call__(self, block: Block, compiled: bool) -> Tensor:
        if self.by_direction:
            block = directions(block, compiled).scaled(Scaling.about(self.centre))
        else:
            block = block.scaled(self.scaling or Scaling.about(self.centre * self.scale, 1 / self.scale))
        grid = Grid(self.radius, compiled=compiled)
        points = integer_rows(replace(block, counts=None), grid).times(Operand.of(self.axes, grid))
        return points if self.scaling else directions(DenseBlock(block.rows, points), compiled).dense()


def unit_points(points: Tensor, compiled: bool = False) -> DenseRows:
    """Round points of length at most 1."""
    block = DenseBlock(slice(None), points)
    grid = Grid(1.0, compiled=compiled)
    cells, lengths = rounded(block, grid)
    return DenseRows(grid, block.row_counts, lengths, cells)


@dataclass(frozen=True, eq=False)
class Codes:
    """For each point, `weights` on the landmarks that `columns` numbers."""

    weights: Tensor
    columns: Tensor

    def votes(self, labels: Tensor, n_labels: int) -> Tensor:
        """Return for each point the label whose landmarks hold most of its code."""
        tally = self.weights.new_zeros(len(self.weights), n_labels)
        # A code can be empty, and then the nearest landmark decides.
        tally.scatter_(1, labels[self.columns[:, :1]], 1e-9)
        # One landmark at a time, as CUDA adds to the same place in no fixed order.
        for columns, weights in zip(self.columns.split(1, 1), self.weights.split(1, 1), strict=True):
            tally.scatter_add_(1, labels[columns], weights)
        return tally.argmax(dim=1)

    def gram(self, n_landmarks: int) -> Tensor:
        """Return Σ ccᵀ over the points' codes c."""
        cells = self.columns[:, :, None] * n_landmarks + self.columns[:, None, :]
        products = self.weights[:, :, None] * self.weights[:, None, :]
        total = add_at(products.new_zeros(n_landmarks**2), cells.flatten(), products.flatten())
        return total.view(n_landmarks, n_landmarks)


def exact_codes(points: IntegerRows, landmarks: Tensor) -> Codes:
    """Return each unit point's code on unit landmarks, from exact products."""
    # The scores leave room in their last bits for the landmark's number, so no two are equal.
    room = 2 ** len(landmarks).bit_length()
    operand = Operand.of(landmarks.T, points.grid, 2**51 / (FINE_STEPS * room))
    numbers = torch.arange(len(landmarks), dtype=torch.float64, device=landmarks.device)
    scores = points.integer_times(operand.integers).sub_(numbers / room)
    nearest = scores.topk(min(NEAREST, len(landmarks)), dim=1)
    correlations = nearest.values * operand.scales[nearest.indices] * points.units[:, None]
    overlaps = product(operand.integers, operand.integers, len(operand.integers))
    return elastic_net(correlations, nearest.indices, overlaps * operand.scales.outer(operand.scales))


def elastic_net(correlations: Tensor, nearest: Tensor, overlaps: Tensor) -> Codes:
    """Minimize ½‖x − cL‖² + λ‖c‖₁ + ½λ‖c‖² over c ≥ 0 on each point's `nearest`, by coordinate descent."""
    # The points run along the last dimension, where torch is fast.
    correlations = correlations.T.contiguous()
    columns = nearest.T.contiguous()
    overlaps = overlaps.flatten()[columns[:, None] * len(overlaps) + columns]
    penalty = _PENALTY * correlations[0].clamp(min=0)
    slopes = correlations - penalty
    weights = torch.zeros_like(correlations)
    for _ in range(_SWEEPS):
        for j, weight in enumerate(weights):
            best = (slopes[j] + weight).div_(1 + penalty).clamp_(min=0)
            slopes += overlaps[j] * (weight - best)
            weight.copy_(best)
    return Codes(weights.T.contiguous(), nearest)


def nearest_centre(points: IntegerRows, centres: Tensor) -> Tensor:
    """Return for each point z the number of the centre c with the least ‖z − c‖."""
    operand = Operand.of(centres.T, points.grid)
    squares = (operand.integers * operand.integers).sum(dim=0) * operand.scales * operand.scales
    return points.times(operand).sub_(squares / 2).argmax(dim=1)


def best_form(points: DenseRows, forms: Tensor) -> Tensor:
    """Return for each point z the number of the matrix A with the largest zᵀAz. A score fits an int64."""
    largest = forms.abs().max().clamp(min=1) * forms.shape[1]
    rounded_forms = (forms / largest * FINE_STEPS).round()
    cells = points.cells.long()
    scores = [product(points.cells.T, form, len(form)).mul_(cells).sum(dim=1) for form in rounded_forms]
    return torch.stack(scores, dim=1).argmax(dim=1)


@dataclass(frozen=True, eq=False)
class Classifier:
    """Labels a compressed point by the best of the `forms`, its nearest landmark, or else its code's vote."""

    landmarks: Tensor
    labels: Tensor
    n_clusters: int
    forms: Tensor | None = None
    by_distance: bool = False

    def __call__(self, points: DenseRows) -> Tensor:
        if self.by_distance:
            return self.labels[nearest_centre(points, self.landmarks)]
        if self.forms is None:
            return exact_codes(points, self.landmarks).votes(self.labels, self.n_clusters)
        return best_form(points, self.forms)
