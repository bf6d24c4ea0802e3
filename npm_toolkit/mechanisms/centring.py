"""Find the data's mean, and a radius around it to clip to, paying for both."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.engine.subspaces import clip_rows
from npm_toolkit.privacy.rows import ProtectedRows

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


def private_centring(rows: ProtectedRows, centre: Tensor, radius: float) -> Centring:
    """Shrink a public ball that holds the rows to one around their mean.

    A loose ball makes a noisy mean, and a wrong mean a loose ball, so the two are refined in turn.
    """
    n = max(float(rows.centred(centre, radius).count(_COUNT_SHARE).value), 1.0)
    mean, clip = centre, radius
    for _ in range(2):
        clip = _private_radius(rows.centred(mean, clip), radius + float((mean - centre).norm()))
        total = rows.centred(mean, clip).total(_MEAN_SHARE)
        # Trust the step as far as it stands above its noise, and never leave the ball.
        trust = (1 - len(mean) * total.scale**2 / total.value.square().sum()).clamp(min=0)
        mean = centre + clip_rows((mean - centre + trust * total.value / n)[None], radius)[0]
    clip = _private_radius(rows.centred(mean, clip), radius + float((mean - centre).norm()))
    return Centring(n, mean, clip, float(rows.centred(mean, clip).energy(_COUNT_SHARE).value))


def private_lengths(rows: ProtectedRows, largest: float, share: float) -> tuple[Tensor, Tensor]:
    """Return the upper edges of a histogram of the rows' lengths, and the counts that are not noise."""
    steps = torch.arange(-_OCTAVES * _RADII_PER_OCTAVE, 1, dtype=torch.float64, device=rows.device)
    # A random offset keeps rows of one length off an edge, where rounding would choose their bin.
    edges = largest * 2 ** ((steps + rows.rng.random()) / _RADII_PER_OCTAVE)
    counts, scale = rows.length_histogram(edges, share)
    return edges.clamp(max=largest), counts * (
        counts > scale * (_SIGNIFICANT_PURE if rows.pure else _SIGNIFICANT)
    )


def covering_radius(rows: ProtectedRows, edges: Tensor, counts: Tensor) -> float:
    """Return a radius to clip to, or the rows' own if no bin stands out."""
    if not counts.any():
        return rows.unit.max_norm
    # Widening the radius adds noise as heavy as about σ√d rows, so clip that many, but never most rows.
    affordable = min(rows.noise_scale(math.sqrt(rows.n_columns)), float(counts.sum()) / 2)
    beyond = counts.sum() - counts.cumsum(dim=0)
    return float(edges[beyond <= affordable][0])


def _private_radius(rows: ProtectedRows, largest: float) -> float:
    return covering_radius(rows, *private_lengths(rows, largest, _RADIUS_SHARE))
