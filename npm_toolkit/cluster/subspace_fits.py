"""Fit a subspace to each cluster: to judge labels, to correct them, and to label new points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.cluster.points import leading_axes, principal_axes
from npm_toolkit.data.limits import RANK_TOLERANCE
from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.linalg.eigen import SPARE_VECTORS
from npm_toolkit.linalg.subspaces import fix_signs, orthonormalize

# No subspace is fitted with more dimensions than this.
_MAX_DIMENSION = 64
# The margin levels off at the true dimension, so the first one that comes this near to the best is taken.
_NEAR_BEST = 0.1
# This many points of a cluster settle its subspace and its mean margin, whatever the size of the data.
_POINTS_PER_CLUSTER = 500
# Labels are corrected for at most this many rounds.
_MAX_ROUNDS = 30
# Eigenvalues fall by at least this factor where a subspace ends, even under noise as long as the points.
_EDGE = 2.0
# Above this dimension a graph goes round a crossing, and a neighbourhood no longer settles a subspace.
_MAX_CROSSING_DIMENSION = 3
# Crossings are sought among at most this many clusters, as the time grows with their cube.
_MAX_CROSSING_CLUSTERS = 20
# Of this many neighbourhoods for each cluster, some avoid every crossing. Together they could just cover it.
_NEIGHBOURHOODS = 8


class Fit(NamedTuple):
    """How well subspaces explain some labels, from −1 to 1, and the dimension at which they do."""

    margin: float
    dimension: int


def held_out_fit(points: Tensor, labels: np.ndarray) -> Fit:
    """Fit subspaces to half of the unit points and score the other half, both ways round.

    A point's margin is (b − a)/(b + a), where a and b are its squared distances to its own cluster's subspace
    and to the nearest other one. The points come in random order.
    """
    clusters = [np.flatnonzero(labels == label)[:_POINTS_PER_CLUSTER] for label in np.unique(labels)]
    typical = int(np.median([len(cluster) for cluster in clusters]))
    most = max(1, min(points.shape[1] - 1, typical // 2, _MAX_DIMENSION))
    margins = []
    for half in (0, 1):
        held_out = np.concatenate([cluster[half::2] for cluster in clusters])
        tested = points[held_out]
        own = points.new_ones(len(tested), most)
        other = points.new_ones(len(tested), most)
        for cluster in clusters:
            axes = principal_axes(points[cluster[1 - half :: 2]], most)[1]
            squares = torch.nn.functional.pad((tested @ axes) ** 2, (0, most - axes.shape[1]))
            distances = (1 - squares.cumsum(dim=1)).clamp(min=RANK_TOLERANCE)
            member = torch.as_tensor(labels[held_out, None] == labels[cluster[0]], device=points.device)
            own = torch.where(member, distances, own)
            other = torch.where(member, other, torch.minimum(other, distances))
        margins.append((other - own) / (other + own))
    by_dimension = torch.cat(margins).mean(dim=0).cpu().numpy()
    best = by_dimension.max()
    return Fit(float(best), 1 + int(np.argmax(by_dimension >= best - _NEAR_BEST * abs(best))))


def are_flat(points: Tensor, labels: np.ndarray, dimension: int) -> bool:
    """Tell whether most clusters' eigenvalues drop onto a level floor after `dimension` directions."""
    flat = []
    for label in np.unique(labels):
        members = points[np.flatnonzero(labels == label)[:_POINTS_PER_CLUSTER]]
        values = principal_axes(members, dimension + SPARE_VECTORS)[0]
        flat.append(len(values) <= dimension or _drops_to_floor(values, dimension))
    return 2 * sum(flat) > len(flat)


def _drops_to_floor(values: Tensor, count: int) -> bool:
    """Tell whether the eigenvalues drop after the first `count` by more than all the rest fall."""
    return bool(values[count - 1] / values[count] > max(_EDGE, float(values[count] / values[-1])))


def refined(points: Tensor, labels: np.ndarray, dimension: int, movable: np.ndarray) -> np.ndarray:
    """Send each `movable` unit point to its likeliest cluster, and refit, until few move.

    A cluster is a Gaussian with `dimension` strong directions, and all share one level of noise. A shared
    level keeps a cluster of mixed points from attracting more. No cluster is left empty.
    """
    n_points, n_columns = points.shape
    for _ in range(_MAX_ROUNDS):
        sizes = np.bincount(labels)
        models = {c: principal_axes(points[labels == c], dimension) for c in np.flatnonzero(sizes).tolist()}
        unexplained = 1 - sum(float(values.sum()) for values, _ in models.values()) / n_points
        noise = max(unexplained / max(n_columns - dimension, 1), RANK_TOLERANCE)
        costs = points.new_full((n_points, len(sizes)), torch.inf)
        for label, (values, axes) in models.items():
            # Twice the negative log-likelihood, less what is the same for all clusters.
            strength = (values / sizes[label] / noise).clamp(min=1)
            costs[:, label] = (
                1 - (points @ axes).square_() @ (1 - 1 / strength)
            ) / noise + strength.log().sum()
        moved = np.where(movable, costs.argmin(dim=1).cpu().numpy(), labels)
        if np.count_nonzero(np.bincount(moved)) < len(models):
            break
        # Fewer moves than one in each cluster's sample would not change a subspace.
        if np.mean(moved != labels) < 1 / _POINTS_PER_CLUSTER:
            return moved
        labels = moved
    return labels


def uncrossed(points: Tensor, labels: np.ndarray, fit: Fit) -> np.ndarray:
    """Return clearly better labels than those that gave `fit`, if there are any, or else the same ones.

    The graph of lines or planes that cross is a few long arms that meet, and its cheapest cut may pair the
    wrong arms. So subspaces are fitted to neighbourhoods. The points have length 1 and come in random order.
    """
    n_clusters = len(np.unique(labels))
    if not 1 < n_clusters <= _MAX_CROSSING_CLUSTERS or fit.dimension > _MAX_CROSSING_DIMENSION:
        return labels
    # A search overfits the margin, so new labels must come halfway to the perfect margin of 1.
    needed = (1 + fit.margin) / 2
    # Wrongly paired arms do not show their dimension, so each is tried.
    for dimension in range(2, min(_MAX_CROSSING_DIMENSION + 1, points.shape[1])):
        start = _nearest_local_subspace(points, n_clusters, dimension)
        if len(np.unique(start)) < n_clusters:
            continue
        found = refined(points, start, dimension, np.ones(len(points), bool))
        margin = held_out_fit(points, found).margin
        if margin > needed:
            labels = found
            needed = margin
    return labels


def _nearest_local_subspace(points: Tensor, n_clusters: int, dimension: int) -> np.ndarray:
    """Label the points by the neighbourhoods' subspaces that together lie nearest to a sample of them."""
    sample = points[: _POINTS_PER_CLUSTER * n_clusters // 2]
    size = min(max(len(sample) // (_NEIGHBOURHOODS * n_clusters), 2 * dimension), len(sample))
    neighbourhoods = (sample[: _NEIGHBOURHOODS * n_clusters] @ sample.T).abs().topk(size).indices
    bases = [principal_axes(sample[rows], dimension)[1] for rows in neighbourhoods]
    distances = torch.stack([_distances(sample, basis) for basis in bases])
    chosen = [0] * n_clusters
    nearest = distances.new_ones(n_clusters, len(sample))
    # One pass picks subspaces greedily, and a second exchanges each for the best one given the rest.
    for place in [*range(n_clusters), *range(n_clusters)]:
        nearest[place] = 1
        chosen[place] = int(torch.minimum(distances, nearest.amin(dim=0)).sum(dim=1).argmin())
        nearest[place] = distances[chosen[place]]
    return torch.stack([_distances(points, bases[i]) for i in chosen], dim=1).argmin(dim=1).cpu().numpy()


def _distances(points: Tensor, basis: Tensor) -> Tensor:
    return (1 - (points @ basis).square().sum(dim=1)).clamp(min=0).sqrt()


def fit_basis(members: Rows, dimension: int, rng: np.random.Generator, *, adapt: bool = False) -> Tensor:
    """Return orthonormal rows that span the members' leading `dimension` directions, or all that they have.

    With `adapt`, `dimension` is a guess, and gives way to a nearby drop of the spectrum onto a flat floor.
    """
    count = 2 * (dimension + SPARE_VECTORS)
    values, axes = leading_axes(members, count, rng)
    if adapt and len(values) > 1:
        if len(values) < min(count, members.n_rows, members.n_columns):
            values = torch.cat([values, RANK_TOLERANCE * values[:1]])
        steepest = 1 + int((values[:-1] / values[1:])[: 2 * dimension].argmax())
        if _drops_to_floor(values, steepest):
            dimension = steepest
    basis = orthonormalize(axes[:, :dimension])
    return (basis * fix_signs(basis)).T


def nearest_subspace(block: Block, bases: Sequence[Tensor] | Tensor, offsets: Tensor | None = None) -> Tensor:
    """Return the number of the subspace nearest to each row. A basis has orthonormal rows.

    Subspaces pass through the origin, or through the rows of `offsets`.
    """
    distances = []
    for label, basis in enumerate(bases):
        shifted = block if offsets is None else block.scaled(Scaling.about(offsets[label]))
        distances.append(shifted.norms**2 - shifted.times(basis.T).square().sum(dim=1))
    return torch.stack(distances, dim=1).argmin(dim=1)
