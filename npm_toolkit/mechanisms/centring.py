"""Find the data's mean, and a radius around it to clip to, paying for both."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.engine.subspaces import clip_rows
from npm_toolkit.privacy import row_queries
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.units import Row

_COUNT_SHARE = 0.005
_RADIUS_SHARE = 0.015
_MEAN_SHARE = 0.025
# Radii are tried in steps of 2^¼, down to a millionth of the largest.
_RADII_PER_OCTAVE = 4
_OCTAVES = 20
# A bin this many standard deviations high is not noise: one in 30,000 empty bins would be.
_SIGNIFICANT = 4.0
# Under Laplace noise the same odds take more.
_SIGNIFICANT_PURE = 7.0


@dataclass(frozen=True)
class Centring:
    """Released values: the row count, the mean, a clipping radius, and the summed squared clipped lengths."""

    count: float
    mean: Tensor
    radius: float
    energy: float


def private_centring(
    rows: Rows, centre: Tensor, radius: float, budget: Budget, rng: np.random.Generator
) -> Centring:
    """Shrink a public ball that holds the rows to one around their mean.

    A loose ball makes a noisy mean, and a wrong mean a loose ball, so the two are refined in turn.
    """
    count = budget.release(row_queries.count(rows), _COUNT_SHARE, "row count")
    n = max(float(count.value), 1.0)
    mean, clip = centre, radius

    def next_radius() -> float:
        return _private_radius(
            rows.centred_on(mean, clip), radius + float((mean - centre).norm()), clip, budget, rng
        )

    for _ in range(2):
        clip = next_radius()
        total = budget.release(row_queries.total(Row(clip), rows.centred_on(mean, clip)), _MEAN_SHARE, "mean")
        # Trust the step as far as it stands above its noise, and never leave the ball.
        trust = (1 - len(mean) * total.scale**2 / total.value.square().sum()).clamp(min=0)
        mean = centre + clip_rows((mean - centre + trust * total.value / n)[None], radius)[0]
    clip = next_radius()
    query = row_queries.energy(Row(clip), rows.centred_on(mean, clip))
    return Centring(n, mean, clip, float(budget.release(query, _COUNT_SHARE, "total variance").value))


def _private_radius(
    rows: Rows, largest: float, fallback: float, budget: Budget, rng: np.random.Generator
) -> float:
    """Return a radius from a noisy histogram of lengths, or `fallback` if no bin stands above the noise."""
    steps = torch.arange(-_OCTAVES * _RADII_PER_OCTAVE, 1, dtype=torch.float64, device=rows.device)
    # A random offset keeps rows of one length off an edge, where rounding would choose their bin.
    edges = largest * 2 ** ((steps + rng.random()) / _RADII_PER_OCTAVE)
    counts, scale = budget.release(row_queries.norm_histogram(rows, edges), _RADIUS_SHARE, "radius")
    counts = counts * (counts > scale * (_SIGNIFICANT_PURE if budget.pure else _SIGNIFICANT))
    if not counts.any():
        return fallback
    # Widening the radius adds noise as heavy as about σ√d rows, so clip that many, but never most rows.
    affordable = min(budget.noise_scale(math.sqrt(rows.n_columns), 1), float(counts.sum()) / 2)
    beyond = counts.sum() - counts.cumsum(dim=0)
    return min(float(edges[beyond <= affordable][0]), largest)
