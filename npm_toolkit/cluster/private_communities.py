"""Communities of a graph under `Edge` privacy.

The nodes are embedded by regularized spectral clustering, after randomized response or by noisy power steps.
k-means labels them, and label propagation corrects the labels.
"""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from npm_toolkit.cluster.graph_cuts import k_means
from npm_toolkit.conventions import STATISTIC_SHARE
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.eigen import ROUGH_STEPS, leading_pairs
from npm_toolkit.linalg.loop import Iterate, Trace, power_iterations
from npm_toolkit.linalg.shrinkage import noise_edge
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd import by_edge
from npm_toolkit.svd.by_response import Response, width
from npm_toolkit.svd.schedule import SETTINGS as SCHEDULE
from npm_toolkit.tables.moments import CLEAR


@dataclass(frozen=True)
class CommunitySettings:
    # A second eigenvalue under this multiple of the noise's largest is taken for noise.
    least_eigenvalue: float = 1.03

    # Each step keeps this fraction of the earlier steps' sum, which averages their noise.
    momentum: float = 0.6
    # The share of one round of label propagation after the power steps, which take the rest.
    propagation_share: float = 0.3
    # Labels are taken for noise unless their released modularity is significantly above this.
    least_modularity: float = 0.05


SETTINGS = CommunitySettings()


@dataclass(frozen=True)
class Communities:
    labels: Tensor
    method: str
    mostly_noise: bool
    trace: Trace


def private_communities(edges: ProtectedEdges, k: int) -> Communities:
    """Choose the mechanism from public values, and run it."""
    edges.prepare(k)
    # Rows of length 1 use all of the sensitivity, so the steps err as an embedding of half the width does.
    if not by_edge.prefers_response(edges, k / 2):
        return _by_power_steps(edges, k)
    by_edge.check_response(edges, k)
    return _by_response(edges, k)


def _by_response(edges: ProtectedEdges, k: int) -> Communities:
    """Release the graph by randomized response. All that follows is post-processing."""
    n = edges.n_rows
    released = Response(edges)
    raw = released.degrees()
    degrees = by_edge.denoised_degrees(raw)
    # Hubs would take the leading vectors. The added constant keeps weak nodes from taking them instead.
    scaling = (degrees + degrees.mean() + raw.scale).rsqrt()
    start = gaussian(edges.rng, (n, width(k, n)), edges.device)
    edge = noise_edge(released.deviation, n) * float(scaling.pow(4).mean().sqrt())
    values, vectors, trace = leading_pairs(
        lambda block: scaling * released.times(scaling * block),
        start,
        2 * ROUGH_STEPS,
        "response",
        -max(edge, 0.5 * float((degrees * scaling**2).mean())),
    )
    clear = int((values[:k] > edge).sum())
    used = max(clear, min(k, 2))
    # In a spiked model, an eigenvector's cosine with the true one falls as its eigenvalue nears the edge.
    weights = (1 - (edge / values[:used].clamp(min=1e-12)) ** 2).clamp(min=0.05) ** 0.5
    labels = _initial_labels(edges, vectors[:, :used] * weights, k)
    for _ in range(ROUGH_STEPS):
        labels = _best_labels(released.times(_members(labels, k)), labels, degrees)
    return Communities(
        labels, by_edge.RESPONSE, k > 1 and bool(values[1] < SETTINGS.least_eigenvalue * edge), trace
    )


def _by_power_steps(edges: ProtectedEdges, k: int) -> Communities:
    """Run the noisy power method on the modularity matrix, and then release links to each community."""
    ones = torch.ones(edges.n_rows, 1, dtype=torch.float64, device=edges.device)
    degrees = by_edge.denoised_degrees(edges.product(ones, STATISTIC_SHARE, "degrees"))
    # Under Laplace noise the costs of the steps add up faster, so a third are run.
    steps = SCHEDULE.settled_steps // (3 if edges.pure else 1)
    share = (edges.remaining - SETTINGS.propagation_share) / steps
    total = torch.zeros_like(ones)

    def step(iterate: Iterate) -> Noisy:
        nonlocal total
        # With unit rows every node has one vote, a hub too, and uses all of the sensitivity.
        votes = unit_rows(iterate.basis)
        votes = unit_rows(votes - degrees.T @ votes / degrees.sum())
        links, scale = edges.product(votes, share, "power step")
        total = SETTINGS.momentum * total + _beyond_chance(links, votes, degrees)
        return Noisy(total / (degrees + degrees.mean()).sqrt(), scale)

    start = gaussian(edges.rng, (edges.n_rows, max(k - 1, 1)), edges.device)
    trace = []
    for iterate in islice(power_iterations(step, start), steps):
        trace.append(iterate.record("power"))
    labels = _initial_labels(edges, iterate.basis, k)

    members = _members(labels, k)
    links, scale = edges.product(members, edges.remaining, "links to communities")
    labels = _best_labels(links, labels, degrees, stay=scale)
    modularity = float((_beyond_chance(links, members, degrees) * members).sum() / degrees.sum())
    # The modularity sums one noisy cell for each node.
    margin = CLEAR * scale * math.sqrt(edges.n_rows) / float(degrees.sum())
    mostly_noise = k > 1 and modularity - margin < SETTINGS.least_modularity
    return Communities(labels, "power", mostly_noise, tuple(trace))


def _members(labels: Tensor, k: int) -> Tensor:
    return (labels[:, None] == torch.arange(k, device=labels.device)).double()


def _beyond_chance(links: Tensor, block: Tensor, degrees: Tensor) -> Tensor:
    """Turn `links`, the adjacency matrix times `block`, into the modularity matrix times `block`."""
    return links - degrees * (degrees.T @ block) / degrees.sum()


def _best_labels(links: Tensor, labels: Tensor, degrees: Tensor, stay: float = 1e-6) -> Tensor:
    """Give each node the label to which it has most links beyond chance. Its own gets a bonus of `stay`."""
    members = _members(labels, links.shape[1])
    return (_beyond_chance(links, members, degrees) + stay * members).argmax(dim=1)


def _initial_labels(edges: ProtectedEdges, embedding: Tensor, k: int) -> Tensor:
    """Run k-means, in which long rows count for more, because noise turns them less."""
    return k_means(embedding, k, edges.rng, embedding.norm(dim=1) + 1e-12)
