"""Rank items under user-level privacy, in three stages.

1. Release each item's popularity.
2. Release the covariance of the popular items, and take its leading eigenvectors as factors.
3. Weigh each factor by how far it stands above the privacy noise and the sampling noise.
"""

import math
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.limits import GRAM_COLUMNS
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.shrinkage import noise_edge
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.users import ProtectedUsers
from npm_toolkit.progress import stages
from npm_toolkit.recommend.catalogue import COUNTS_SHARE, WEIGHT_EXPONENT
from npm_toolkit.recommend.popularity import ItemCounts
from npm_toolkit.recommend.ranking_state import RankingFit
from npm_toolkit.tensors import to_numpy


@dataclass(frozen=True)
class RankingSettings:
    # The share of the factors' budget for items past the head, if there are any.
    tail_share: float = 0.3
    # At least this many items get factors. While fewer have a clear count, the counts are released again.
    fewest_items: int = 30
    # A count is clear at this many standard deviations of its noise.
    clear_count: float = 4.0
    # A covariance's noise grows as the root of its items, so the m-th item needs a count of this times σ√m.
    least_count: float = 0.85
    # The most factors that are chosen by default.
    most_rank: int = 256
    # An eigenvector is used if its eigenvalue passes this fraction of the largest that noise alone gives.
    least_eigenvalue: float = 0.65
    # Under privacy noise alone, it reaches half its weight at this fraction more.
    half_weight: float = 0.2


SETTINGS = RankingSettings()


def rank_items(
    users: ProtectedUsers, counts: Noisy | None, rank: int | None, progress: bool
) -> tuple[RankingFit, bool]:
    """Spend the whole budget. `counts` holds the items' counts, if selection has released them.

    Return the fit, and whether it has tastes: a second eigenvalue above the noise. The first is popularity.
    """
    with stages(2, "Private recommender", progress) as advance:
        counts = _popularity(users, counts, rank)
        popularity = counts.value
        kept, head = _popular_items(users, popularity)
        weights = torch.zeros_like(popularity)
        weights[kept] = (popularity[kept].clamp(min=0) + counts.scale) ** WEIGHT_EXPONENT
        raw = to_numpy(popularity.float())
        released = ItemCounts(raw, np.full_like(raw, counts.scale))
        alone = RankingFit.of_popularity(users.catalogue, released, (sha256(raw.tobytes()).hexdigest(),))
        alone = replace(alone, weights=to_numpy(weights.float()))
        if rank == 0 or len(kept) < 2:
            return alone, False
        advance()

        tail_share = users.remaining * SETTINGS.tail_share if len(kept) > len(head) else 0.0
        gram, scale = users.restricted(head).weight_gram(weights[head], users.remaining - tail_share)
        # Each user adds 1 to the trace.
        n_users = max(float(gram.trace()), scale * math.sqrt(len(head)))
        # The diagonal says how popular an item is, and nothing of what goes with it. In sparse data it would
        # give each popular item a direction of its own.
        values, basis = (part.flip(-1) for part in torch.linalg.eigh(gram.fill_diagonal_(0)))
        # Sampling gives entry (i, j) the variance Σ xᵢ²xⱼ² over the users, and all entries about n_users.
        sampling = noise_edge(math.sqrt(n_users) / len(head), len(head))
        privacy = noise_edge(scale / math.sqrt(2), len(head))
        edge = math.hypot(privacy, sampling)
        # As ε grows, sampling noise takes the place of privacy noise in the filter's ridge.
        ridge = math.hypot(SETTINGS.half_weight * privacy, sampling**2 / edge)
        # Without the diagonal, eigenvalues are lower by its mean. Where that exceeds the noise, real
        # directions fall under 0, so the excess is put back.
        excess = max(n_users / len(head) - edge, 0)
        strengths = _filter(values + excess, ridge + excess, privacy, rank)
        if values[0] <= edge or not len(strengths):
            return alone, False

        vectors = basis.new_zeros(len(popularity), len(strengths))
        vectors[head] = basis[:, : len(strengths)]
        tracer = Tracer()
        tracer.note("covariance", vectors[head], scale)
        if tail_share:
            scale = _place_tail(users.restricted(kept), vectors, weights, kept, head)
            tracer.note("power", vectors[kept], scale)
    factors = vectors * strengths.sqrt() / torch.where(weights > 0, weights, 1.0)[:, None]
    # In this unit, popularity weighs as much as a typical user's score along the first eigenvector.
    unit = (values[0] / n_users).sqrt() / (popularity * weights).norm()
    # Popularity counts for more as noise nears the first eigenvalue, or sampling alone explains the second.
    blend = edge / values[0] + (sampling / values[1].clamp(min=sampling)) ** 2
    biases = (float(blend * unit) * released.shrunk).astype(np.float32)
    fit = replace(
        alone, method="spectral", factors=to_numpy(factors.float()), biases=biases, trace=tracer.trace
    )
    return fit, bool(values[1] > edge)


def _popularity(users: ProtectedUsers, counts: Noisy | None, rank: int | None) -> Noisy:
    """Release the items' counts, and once more if not even the popular items stand out."""
    counts = counts or users.item_counts(users.remaining if rank == 0 else COUNTS_SHARE)
    n_clear = (counts.value > SETTINGS.clear_count * counts.scale).sum()
    if rank == 0 or n_clear >= min(SETTINGS.fewest_items, len(counts.value)):
        return counts
    again = users.item_counts(users.remaining / 2)
    weight = counts.scale**2 / (counts.scale**2 + again.scale**2)
    return Noisy(counts.value.lerp(again.value, weight), again.scale * math.sqrt(weight))


def _popular_items(users: ProtectedUsers, popularity: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions of the items that get factors, and of their head, which is in the covariance."""
    order = popularity.argsort(descending=True)
    places = torch.arange(1, len(order) + 1, device=order.device)
    n_clear = int((popularity[order] > SETTINGS.least_count * users.noise_scale() * places.sqrt()).sum())
    kept = order[: max(n_clear, SETTINGS.fewest_items)]
    return kept.sort().values, kept[:GRAM_COLUMNS].sort().values


def _filter(values: Tensor, ridge: float, privacy: float, rank: int | None) -> Tensor:
    """Return a Wiener filter's weights for the leading eigenvalues. `privacy` is the privacy noise's edge."""
    # One user alone can give an eigenvalue of up to 1.
    floor = 0 if rank else math.hypot(SETTINGS.least_eigenvalue * privacy, 1)
    floor = max(floor, float(values[min(rank or SETTINGS.most_rank, len(values) - 1)]))
    above = values[values > floor] - floor
    return above**2 / (above**2 + max(ridge, floor - privacy) ** 2)


def _place_tail(users: ProtectedUsers, vectors: Tensor, weights: Tensor, kept: Tensor, head: Tensor) -> float:
    """Fill in the rows of `vectors` past the head, by a power step from the head's. Return its noise."""
    image, scale = users.weight_step(weights[kept], vectors[kept], users.remaining)
    # On the head, the step is the known vectors times a small matrix. A ridge regression inverts that matrix.
    stretch = vectors[kept].T @ image
    known = vectors[head]
    ridge = scale**2 * len(kept) * torch.eye(len(stretch), dtype=image.dtype, device=image.device)
    vectors[kept] = torch.linalg.solve(stretch @ stretch.T + ridge, stretch @ image.T).T
    vectors[head] = known
    return scale
