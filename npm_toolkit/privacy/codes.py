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
from npm_toolkit.privacy.integers import FINE_STEPS, Grid, product
from npm_toolkit.privacy.row_sums import DenseRows, Operand, directions, integer_rows

# A point is coded on this many landmarks, those most correlated with it. About half get a weight above 0.
NEAREST = 8
# Each point has a correlation with every landmark, so blocks of points are kept to this height.
CODED_AT_ONCE = 2**13
# λ in the elastic net, as a fraction of the least λ that would leave the code empty.
_PENALTY = 0.5
# The ridge makes the problem strongly convex, so that few sweeps settle a code.
_SWEEPS = 6


@dataclass(frozen=True, eq=False)
class Embedding:
    """The map from x to scaling(x)·axes. With `by_direction`, x is first scaled to length 1.

    The scaled rows are clipped to length `radius`.
    """

    axes: Tensor
    scaling: Scaling
    radius: float
    by_direction: bool = False

    def __call__(self, block: Block, compiled: bool) -> Tensor:
        block = (directions(block, compiled) if self.by_direction else block).scaled(self.scaling)
        grid = Grid(self.radius, compiled=compiled)
        return integer_rows(replace(block, counts=None), grid).times(Operand.of(self.axes, grid))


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


def _products(points: DenseRows, operand: Operand) -> Tensor:
    """Return the exact products of the integers. They are stored by rows, which are then fast to search."""
    return product(operand.integers, points.cells.T, len(operand.integers)).T.double()


def exact_codes(points: DenseRows, landmarks: Tensor) -> Codes:
    """Return each unit point's code on unit landmarks, from exact products."""
    # The scores leave room in their last bits for the landmark's number, so no two are equal.
    room = 2 ** len(landmarks).bit_length()
    operand = Operand.of(landmarks.T, points.grid, 2**51 / (FINE_STEPS * room))
    numbers = torch.arange(len(landmarks), dtype=torch.float64, device=landmarks.device)
    scores = _products(points, operand).sub_(numbers / room)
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


def nearest_centre(points: DenseRows, centres: Tensor) -> Tensor:
    """Return for each point z the number of the centre c with the least ‖z − c‖."""
    operand = Operand.of(centres.T, points.grid)
    squares = (operand.integers * operand.integers).sum(dim=0) * operand.scales * operand.scales
    scores = _products(points, operand).mul_(operand.scales).mul_(points.units[:, None])
    return scores.sub_(squares / 2).max(dim=1).indices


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

    def __call__(self, compressed: Tensor, compiled: bool = False) -> Tensor:
        block = DenseBlock(slice(None), compressed)
        grid = Grid(1.0, compiled=compiled)
        points = integer_rows(block if self.by_distance else directions(block, compiled), grid)
        assert isinstance(points, DenseRows)
        if self.by_distance:
            return self.labels[nearest_centre(points, self.landmarks)]
        if self.forms is None:
            return exact_codes(points, self.landmarks).votes(self.labels, self.n_clusters)
        return best_form(points, self.forms)
