"""Find the data's mean, the columns' scales if asked, and a radius to clip to, paying for each."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npm_toolkit.engine.subspaces import clip_rows
from npm_toolkit.mechanisms.lengths import Lengths
from npm_toolkit.privacy.rows import ProtectedRows

_COUNT_SHARE, _HOLES_SHARE = 0.005, 0.03
_RADIUS_SHARE, _MEAN_SHARE = 0.01, 0.025
# The last histogram must show a few long rows, which may carry a whole component.
_LAST_RADIUS_SHARE = 0.04
# A mean that is off by the first part of the rows' spread adds nothing that a component would show. It is
# still refined if the ball was this many times too wide, unless it is off by the second part only.
_HARMLESS_ERROR, _NEGLIGIBLE_ERROR, _LOOSE = 0.02, 0.002, 2.5
# Standardizing narrows each column's scale by up to about six times in a round. Each has these shares.
_ROUNDS, _ROUND_MEAN_SHARE, _ROUND_SCALE_SHARE = 4, 0.015, 0.04
_LAST_SCALE_SHARE = 0.08
# Standardized rows are about √d long, and their squares about √(3d). These radii, times √d, clip few.
_MEAN_RADIUS, _SQUARES_RADIUS = 1.5, 12.0
# A variance is proved to be at least its estimate less this many deviations.
_PROVED = 2.5
# About how far the rounds leave a variance from the truth, as a part of it.
_DOUBT = 0.2
# A column's scale is known if this part of it is proved.
_PROVED_PART = 0.3
# Clipping lowers variances far more than it changes correlations.
_HARM_IF_RESTORED = 1 / 32
# No standardized row is taken to be longer than this times √d.
_LONGEST = 2.0**8
# Below this part of its mean, a column's spread is rounding error.
_LEAST_SCALE = 1e-12


@dataclass(frozen=True)
class Centring:
    """Released values. Rows become (x − `mean`) / `scale`, clipped to `radius`.

    `energy` is their summed squared length, and `clipped_share` the part of it that clipping removed.
    `diagonal` is what each column's squares add up to before clipping, or NaN where that is not known.
    """

    count: float
    mean: Tensor
    scale: Tensor | None
    radius: float
    energy: float
    clipped_share: float
    diagonal: Tensor | None = None

    def view(self, rows: ProtectedRows) -> ProtectedRows:
        return rows.centred(self.mean, self.radius, self.scale)


def private_centring(rows: ProtectedRows, centre: Tensor, radius: float) -> Centring:
    """Shrink a public ball that holds the rows to one around their mean.

    A loose ball makes a noisy mean, and a wrong mean a loose ball, so the two are refined in turn.
    """
    n, present = _counts(rows, centre, radius)
    mean, clip, d = centre, radius, rows.n_columns
    # The error of a mean, as a part of the radius that its rows were clipped to.
    error = (
        math.sqrt(d) * rows.noise_scale(math.sqrt(d) if rows.pure else 1, _MEAN_SHARE) / float(present.min())
    )
    for number in range(2):
        largest = radius + float((mean - centre).norm())
        # With many people the public ball does for a start, and each pass over them takes time.
        if number or error > _HARMLESS_ERROR:
            around = rows.centred(mean, clip)
            plenty = number and error <= _HARMLESS_ERROR
            lengths = Lengths.up_to(around, largest, _LAST_RADIUS_SHARE if plenty else _RADIUS_SHARE)
            clip = lengths.radius(around)
            little_to_gain = radius < _LOOSE * clip or error * radius < _NEGLIGIBLE_ERROR * clip
            if plenty and little_to_gain and lengths.clipped_share(largest) < _HARMLESS_ERROR:
                return _finished(rows, n, mean, None, lengths, clip)
        step = _mean_step(rows.centred(mean, clip), _MEAN_SHARE) / present
        mean = centre + clip_rows((mean - centre + step)[None], radius)[0]
    largest = radius + float((mean - centre).norm())
    return _finished(
        rows, n, mean, None, Lengths.up_to(rows.centred(mean, clip), largest, _LAST_RADIUS_SHARE), clip
    )


def private_standardizing(rows: ProtectedRows, low: Tensor, high: Tensor, restore: bool) -> Centring:
    """Narrow each column's public range to its mean and standard deviation.

    With `restore`, the covariance will get its diagonal back after clipping, so the radius can be tight.
    """
    root = math.sqrt(rows.n_columns)
    mean, widest = (low + high) / 2, torch.where(high > low, (high - low) / 2, 1.0)
    n, present = _counts(rows, mean, float(widest.norm()))
    scale, floor = widest, _LEAST_SCALE * (mean.abs() + widest)

    def variances(squares: ProtectedRows, share: float) -> tuple[Tensor, Tensor]:
        total, noise = squares.total(share, "scales")
        return total / present, noise / present

    for number in range(_ROUNDS):
        # Within the bounds, a row and its squares are at most about √d long.
        total = rows.centred(mean, root * (_MEAN_RADIUS if number else 1), scale).total(_ROUND_MEAN_SHARE)
        mean = (mean + scale * total.value / present).clamp(low, high)
        squares = rows.centred(mean, root * _MEAN_RADIUS, scale).squared(
            root * (_SQUARES_RADIUS if number else 1)
        )
        found, noise = variances(squares, _ROUND_SCALE_SHARE)
        # Clipping only lowers a variance, so what a round has proved stands. Otherwise a column with a few
        # large values would be clipped more, and so narrowed more, in every round.
        floor = floor.maximum(scale * (found - _PROVED * noise).clamp(min=0).sqrt()).minimum(widest)
        # One deviation of noise is added, so that a scale errs toward too wide and its rows stay short.
        scale = (scale * (found.clamp(min=0) + noise).sqrt()).clamp(floor, widest)

    # Fixed radii understate a column whose variance lies in a few rows, so the last round measures its own.
    standard = rows.centred(mean, root * _MEAN_RADIUS, scale)
    clip = Lengths.up_to(standard, root * _LONGEST, _RADIUS_SHARE).radius(standard, _MEAN_SHARE, power=1)
    mean = (mean + scale * _mean_step(standard.clipped(clip), _MEAN_SHARE) / present).clamp(low, high)
    squares = rows.centred(mean, clip, scale).squared(root * _SQUARES_RADIUS)
    lengths = Lengths.up_to(squares, (root * _LONGEST) ** 2, _LAST_RADIUS_SHARE)
    found, noise = variances(
        squares.clipped(lengths.radius(squares, _LAST_SCALE_SHARE, 1)), _LAST_SCALE_SHARE
    )
    trust = _DOUBT**2 / (_DOUBT**2 + noise**2)
    scale = (scale * (1 + trust * (found.clamp(min=noise) - 1)).sqrt()).clamp(floor, widest)
    lengths = Lengths.up_to(rows.centred(mean, 2 * root, scale), root * _LONGEST, _LAST_RADIUS_SHARE)
    centring = _finished(rows, n, mean, scale, lengths, 2 * root, _HARM_IF_RESTORED if restore else 1)
    if not restore:
        return centring
    # A column with no proved spread may be constant, and restoring it would only raise its noise.
    known = floor > _PROVED_PART * scale
    energy = max(centring.energy, float(present[known].sum()))
    return replace(centring, energy=energy, diagonal=torch.where(known, present, math.nan))


def _counts(rows: ProtectedRows, centre: Tensor, radius: float) -> tuple[float, Tensor]:
    """Return the number of people, and of those with a value in each column."""
    count, noise = rows.centred(centre, radius).count(_COUNT_SHARE)
    n = max(float(count), 1.0)
    if not rows.schema.holes:
        return n, torch.full_like(centre, n)
    holes, noise = rows.hole_marks().total(_HOLES_SHARE, "holes")
    # Most columns have none, and too low a count would make a step overshoot.
    return n, (n - holes * (holes > 2 * noise)).clamp(min=min(max(2 * noise, 1), n))


def _mean_step(rows: ProtectedRows, share: float) -> Tensor:
    """Return the rows' sum, trusted as far as it stands above its noise."""
    total = rows.total(share)
    return total.value * (1 - rows.n_columns / (total.value / total.scale).square().sum()).clamp(min=0)


def _finished(
    rows: ProtectedRows,
    n: float,
    mean: Tensor,
    scale: Tensor | None,
    lengths: Lengths,
    otherwise: float,
    harm: float = 1,
) -> Centring:
    """Choose the radius from `lengths`, or take `otherwise` if they are all noise."""
    radius = lengths.radius(rows.clipped(otherwise), rows.remaining, harm=harm)
    energy = float(rows.centred(mean, radius, scale).energy(_COUNT_SHARE).value)
    return Centring(n, mean, scale, radius, energy, lengths.clipped_share(radius))
