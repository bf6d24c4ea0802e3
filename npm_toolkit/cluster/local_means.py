"""Cluster many points that lie near no flat subspace, by coding them on the means of small groups."""

from functools import reduce

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from npm_toolkit.cluster.graph_cuts import KMEANS_SAMPLE, cut_landmarks
from npm_toolkit.cluster.points import principal_axes
from npm_toolkit.data.devices import add_at
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.clipping import normalized
from npm_toolkit.privacy.codes import CODED_AT_ONCE, NEAREST, Codes, elastic_net
from npm_toolkit.tensors import without_autocast

# A point's neighbours are settled by its strong directions, and the weak ones add mostly noise.
DIRECTIONS = 32
# Each direction is scaled by this power of its singular value, so that the first few do not decide alone.
_LEVELLING = -0.3
# More means follow a curved cluster more closely, and take longer.
MAX_MEANS = 1000
# Each must still average this many points.
POINTS_PER_MEAN = 10
# The means need only cover the points, so k-means runs for this many rounds.
_ROUNDS = 6


@without_autocast()
def cluster_on_means(
    points: Tensor, n_clusters: int, rng: np.random.Generator
) -> tuple[np.ndarray, sp.csr_array, Trace]:
    """Label distinct unit points, which come in random order. Also return their graph and the cut's trace.

    In the graph, a mean is represented by the point that is nearest to it.
    """
    centre = points[:KMEANS_SAMPLE].mean(dim=0)
    values, axes = principal_axes(points[:KMEANS_SAMPLE] - centre, DIRECTIONS)
    axes = levelled(axes, values.sqrt())
    points = unit_rows(points @ axes - centre @ axes).float()
    means = _spherical_means(points[:KMEANS_SAMPLE], min(MAX_MEANS, len(points) // POINTS_PER_MEAN))

    runs = [landmark_codes(run, means) for run in points.split(CODED_AT_ONCE)]
    codes = Codes(torch.cat([run.weights for run in runs]), torch.cat([run.columns for run in runs]))
    gram = reduce(torch.add, (run.gram(len(means)).double() for run in runs))
    labels, trace = cut_landmarks(_sharpened(gram), n_clusters, rng)
    nearest = torch.stack([(points[:KMEANS_SAMPLE] @ mean).argmax() for mean in means])
    return codes.votes(labels, n_clusters).cpu().numpy(), _point_graph(codes, nearest), trace


def levelled(axes: Tensor, values: Tensor) -> Tensor:
    """Return the axes, partly whitened by their singular values."""
    relative = values / values.max().clamp(min=torch.finfo(values.dtype).tiny)
    return axes * relative.clamp(min=1e-3) ** _LEVELLING


def _spherical_means(points: Tensor, count: int) -> Tensor:
    """Run k-means by angle from the first `count` points. A mean that loses all its points stays put."""
    means = points[:count]
    for _ in range(_ROUNDS):
        nearest = torch.cat([(run @ means.T).max(dim=1).indices for run in points.split(CODED_AT_ONCE)])
        sums = add_at(torch.zeros_like(means), nearest, points)
        means = torch.where(sums.any(dim=1, keepdim=True), unit_rows(sums), means)
    return means


def _sharpened(gram: Tensor) -> Tensor:
    """Weigh each link by the root of the cosine between its two columns of the codes, and drop the loops.

    Clusters touch through many links that each carry few points, which would add up to a strong tie.
    The cosine itself would also cut a thin cluster where its points are few.
    """
    lengths = torch.where(gram.diagonal() > 0, gram.diagonal().sqrt(), 1.0)
    return (gram * (gram / lengths.outer(lengths)).sqrt()).fill_diagonal_(0)


def _point_graph(codes: Codes, representatives: Tensor) -> sp.csr_array:
    """Link each point to the representatives of the means in its code."""
    weights = codes.weights.double().cpu().numpy()
    columns = representatives[codes.columns].cpu().numpy()
    n_points = len(weights)
    rows, places = np.nonzero((weights > 0) & (columns != np.arange(n_points)[:, None]))
    edges = sp.csr_array((weights[rows, places], (rows, columns[rows, places])), (n_points, n_points))
    return edges + edges.T


def landmark_codes(points: Tensor, landmarks: Tensor) -> Codes:
    """Return each unit point's code on unit landmarks, scaled to length 1. This is not for a private sum."""
    nearest = (points @ landmarks.T).topk(min(NEAREST, len(landmarks)), dim=1)
    codes = elastic_net(nearest.values, nearest.indices, landmarks @ landmarks.T)
    return Codes(normalized(codes.weights, 1.0), codes.columns)
