"""A released histogram of the rows' lengths: where to clip, and how much clipping removes."""

import math
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy.ndimage import maximum_filter1d
from scipy.special import fdtr, fdtri, ndtri, softmax

from npm_toolkit.conventions import ROUGH_SHARE
from npm_toolkit.data.limits import BLOCK_CELLS
from npm_toolkit.notices import ClippingWarning
from npm_toolkit.privacy.integers import MOST_COARSE_STEPS
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import BOUND_LIMIT


@dataclass(frozen=True)
class LengthSettings:
    # The chance that noise alone makes any bin of a histogram stand out.
    false_alarm: float = 3e-4
    # Just above a significant bin a tail is likely, so the significance threshold drops to this fraction.
    threshold_in_tail: float = 0.36
    # The threshold rises back to its full value over this many octaves.
    tail_octaves: float = 3
    # Bins per octave ≈ (people / noise of a count) / signal_per_bin.
    signal_per_bin: float = 7
    # From this fraction on, clipping is likely to have changed the components and not only their sizes.
    large_loss: float = 0.15
    # Grid steps in the RMS cell, on a coarse grid. Rounding then adds 0.04% to the variance, and a cell of
    # up to 6 × RMS fits in a byte.
    steps_per_cell: float = 20
    # A narrower matrix, or one of less than a block, gains no time in 8 bits.
    least_coarse_columns: int = 128


SETTINGS = LengthSettings()
# The errors of variances use value⁴, which must fit a float64. So a bound beyond NO_LIMIT, such as the
# largest float, counts as no bound, and a range narrower than 1 / NO_LIMIT is refused.
NO_LIMIT = math.sqrt(BOUND_LIMIT)
# Assume that HIDDEN × (noise of a count) people lie beyond the last significant bin.
HIDDEN = 0.4
# The relative error of a parametric model's count in one bin, and so of the variance that it restores.
BIN_MISFIT = 0.18
# A bin edge lies at AT_THE_BOUND × the bound, so that rows of exactly that length count as unclipped.
AT_THE_BOUND = 1.001
# A fitted histogram spans this many octaves.
OCTAVES = 128
# Each model spans this many octaves on either side of its median.
_MODEL_OCTAVES = 8
# Squared lengths are modelled as F(d₁, d₂), like those of a multivariate t. These are the candidates for
# d₁, the effective number of columns.
_DIMENSIONS = (1, 2, 4, 8, 16, 40, 128, 1024)
# The candidates for d₂, each with a prior weight. A smaller d₂ gives a heavier tail.
_TAILS = {3.0: 0.3, 4.5: 0.5, 8.0: 1.0, 20.0: 1.0, 1e4: 2.0}


@dataclass(frozen=True, eq=False)
class Lengths:
    """A typical length for each bin, and the fraction of the people who are estimated to be in it.

    `step` is a bin's width in octaves. `error` is the standard error of log(mean squared length). `count` is
    the sum of the significant bins, and is set by `seen` only. `unseen` is the fraction of the people who
    are assumed to lie beyond the last significant bin.
    """

    lengths: np.ndarray
    weights: np.ndarray
    step: float
    error: float = 0.0
    count: float = 0.0
    unseen: float = 0.0

    @classmethod
    def seen(cls, rows: ProtectedRows, top: float, octaves: int, share: float) -> "Lengths":
        """Release a histogram whose highest edge is `top`, and keep the bins that stand out of the noise."""
        lengths, counts, noise = _released(rows, top, octaves, 4, share)
        # Rows often end at the bound, so a tail is expected in just one bin beyond those that stand out.
        counts = significant(counts, noise, SETTINGS.tail_octaves, rows.pure)
        return cls(lengths, counts / max(counts.sum(), 1), 1 / 4, count=counts.sum())

    @classmethod
    def fitted(
        cls,
        rows: ProtectedRows,
        n: float,
        share: float,
        longest: float,
        guess: float,
        prior_width: float,
        ahead: bool | None = None,
    ) -> "Lengths":
        """Release a histogram of `n` people, and fill the bins that are lost in the noise from a model.

        No length is above `longest`, and the median is likely to be within `prior_width` octaves of `guess`.
        """
        signal = max(n / rows.noise_scale(1, share), 1)
        per_octave = int(
            np.clip(2 ** round(math.log2(signal / SETTINGS.signal_per_bin)), 1, 4 if signal < 1000 else 8)
        )
        # A random offset keeps the bins' width from biasing rows that all have one length.
        top = min(16 * longest, guess * 2 ** (OCTAVES / 2)) * 2 ** rows.rng.random()
        lengths, counts, noise = _released(rows, top, OCTAVES, per_octave, share, ahead)
        clear = significant(counts, noise, 1 / per_octave, rows.pure)
        # The lowest bin holds the rows that lie at the centre, which no model describes.
        n_others = max(n - clear[0], noise)
        log_prior = -np.log1p((np.log2(lengths / guess) / prior_width) ** 2) - 8 * (lengths > 1.5 * longest)
        modelled, error = _modelled(np.r_[0, counts[1:]] / n_others, noise / n_others, log_prior, per_octave)
        modelled *= n_others * (lengths < longest * 2 ** (0.5 / per_octave))
        # Cut the model's tail where fewer than two people would remain.
        modelled *= modelled[::-1].cumsum()[::-1] > min(2, modelled.sum() / 10)
        trust = modelled**2 / (modelled**2 + (noise / BIN_MISFIT / 3) ** 2)
        counts = np.where(clear > 0, clear, np.maximum(modelled + trust * (counts - modelled), 0))
        if not counts[1:].any():
            counts[np.argmin(abs(np.log(lengths / guess)))] = 1e-9
        weights = counts / counts.sum()
        unseen = weights @ (lengths**2 * (clear == 0)) / (weights @ lengths**2)
        error = min(error, 2 * unseen) if clear.any() else error
        # Rows that share one bin may lie anywhere in it.
        return cls(
            lengths,
            weights,
            1 / per_octave,
            math.hypot(error, 0.4 * weights.max() / per_octave),
            unseen=HIDDEN * noise / n,
        )

    def quantile(self, fraction: float) -> float:
        """Return the length that this `fraction` of the rows stay under, apart from those at the centre."""
        totals = self.weights[1:].cumsum()
        return float(self.lengths[1:][np.searchsorted(totals, fraction * totals[-1])] * 2 ** (self.step / 2))

    def mean_square(self, radius: float = math.inf) -> float:
        """Return the mean squared length after clipping to `radius`."""
        return float(self.weights @ np.minimum(self.lengths, radius) ** 2)

    def mean_weight(self, radius: float) -> float:
        """Return the mean of the squared factor by which clipping to `radius` shrinks a row."""
        return min(float(self.weights @ np.minimum(radius / self.lengths, 1) ** 2), 1)

    def flattening(self, radius: float, concentration: float) -> float:
        """Return η such that clipping divides a direction's variance by 1 + 2ηp, for its share p of all.

        For Gaussian rows, η is about the fraction of the rows that is clipped. Gaussian rows also have
        Var(log ‖x‖²) ≈ 2 × `concentration`, where `concentration` = Σ p² over all directions. If the
        observed lengths vary less, η is scaled down in proportion.
        """
        # A row that is barely too long is hardly flattened, so it counts in part.
        excess = np.clip(np.log2(self.lengths / radius) + 0.25, 0, 0.75) / 0.75 * (self.lengths > radius)
        clipped = float(self.weights @ excess) * radius**2 / self.mean_square(radius)
        spread = np.cov(2 * np.log(self.lengths[1:]), aweights=self.weights[1:], ddof=0)
        return clipped * float(spread / max(spread, 2 * concentration, 1e-12))

    def kept_fraction(self, radius: float) -> float:
        """Return the fraction of the summed squared lengths that is left after clipping to `radius`."""
        return self.mean_square(radius) / self.mean_square() if self.weights.any() else 1.0

    def distortion(self, radius: float) -> float:
        """Return the fraction of the variance that clipping moves from long rows to short ones.

        Shrinking all rows alike would do no harm, since it can be undone.
        """
        before = self.lengths**2 / self.mean_square()
        after = np.minimum(self.lengths, radius) ** 2 / self.mean_square(radius)
        return float(self.weights @ abs(after - before)) / 2

    def radius(self, noise: float, harm: float, degree: int) -> float:
        """Return the radius r that minimizes hypot(harm × bias, noise × (r / RMS clipped length)**degree).

        `noise` is the relative error that the release would have if all rows were equally long. The bias is
        the `distortion`, plus the error of restoring the clipped variance.
        """
        low, high = np.log2([self.quantile(0.25), self.quantile(1 - 1e-9)])
        radii = 2 ** np.arange(low - self.step, high + self.step / 2, self.step)

        def loss(radius: float) -> float:
            bias = self.distortion(radius) + BIN_MISFIT * (1 / self.kept_fraction(radius) - 1)
            return math.hypot(harm * bias, noise * (radius**2 / self.mean_square(radius)) ** (degree / 2))

        return float(min(radii, key=loss))


def significant(counts: np.ndarray, noise: float, step: float, pure: bool) -> np.ndarray:
    """Set to 0 the counts that look like noise. The last axis has bins that are `step` octaves apart."""
    chance = SETTINGS.false_alarm / counts.size
    heights = counts / noise / (-math.log(2 * chance) / math.sqrt(2) if pure else -ndtri(chance))
    places = np.arange(counts.shape[-1])
    last_clear = np.maximum.accumulate(np.where(heights > 1, places, -np.inf), axis=-1)
    threshold = np.interp(
        (places - last_clear - 1) * step, [0, SETTINGS.tail_octaves], [SETTINGS.threshold_in_tail, 1]
    )
    return np.where(heights > threshold, counts, 0.0)


def check_sizes(widths: ArrayLike, sizes: ArrayLike, max_norm: float) -> None:
    """Refuse ranges whose arithmetic would overflow or vanish once the budget is charged."""
    widths = np.append(widths, max_norm)
    sizes = np.append(sizes, np.nan_to_num(max_norm, posinf=0))
    if (widths[widths > 0] < 1 / NO_LIMIT).any() or (sizes > NO_LIMIT).any():
        raise ValueError(
            f"bounds and max_norm must allow a range of at least {1 / NO_LIMIT:g}, and values of size "
            f"{NO_LIMIT:g} or less. Rescale the data."
        )


def lengths_at_bound(rows: ProtectedRows) -> Lengths:
    """Release a cheap histogram of lengths around the caller's `max_norm`, to report how much is clipped."""
    return Lengths.seen(rows, rows.unit.max_norm * AT_THE_BOUND * 2**11, 23, ROUGH_SHARE)


def on_fitting_grid(rows: ProtectedRows, lengths: Lengths, count: float) -> ProtectedRows:
    """Return a view in 8 bits if the rows are many and long, and rounding then stays well under the noise.

    Rounding adds step²/6 to each cell's variance, and count × step²/6 must stay under half of the noise in
    an entry of Σ xxᵀ. So a larger budget needs more steps, and eventually the fine grid.
    """
    d = rows.n_columns
    radius = rows.unit.max_norm
    if d < SETTINGS.least_coarse_columns or count * d < BLOCK_CELLS:
        return rows
    usual_cell = math.sqrt(lengths.mean_square(radius) / d) / radius
    for_noise = math.sqrt(count / (3 * rows.noise_scale()))
    steps = min(max(SETTINGS.steps_per_cell / usual_cell, for_noise), MOST_COARSE_STEPS)
    fits = steps >= for_noise and 1 / 2 <= steps * usual_cell / SETTINGS.steps_per_cell <= 2
    return rows.coarse(int(steps)) if fits else rows


def warn_if_clipped(fraction: float, remedy: str) -> None:
    if fraction > SETTINGS.large_loss:
        message = f"Clipping removed about {fraction:.0%} of the variance, so long rows count for less."
        warnings.warn(f"{message} {remedy}", ClippingWarning, stacklevel=3)


def _released(
    rows: ProtectedRows, top: float, octaves: int, per_octave: int, share: float, ahead: bool | None = None
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each bin's middle, its noisy count, and the noise."""
    edges = top * 2 ** (np.arange(-octaves * per_octave, 1) / per_octave)
    counts, noise = rows.length_histogram(torch.from_numpy(edges).to(rows.device), share, ahead)
    return edges / 2 ** (0.5 / per_octave), counts.cpu().numpy(), noise


def _modelled(
    frequencies: np.ndarray, noise: float, log_prior: np.ndarray, per_octave: int
) -> tuple[np.ndarray, float]:
    """Return the posterior mean of a noisy histogram, and the error of its log mean square."""
    templates, log_weights, log_squares = _templates(per_octave)
    half = _MODEL_OCTAVES * per_octave
    precision = 1 / (noise**2 + (BIN_MISFIT * maximum_filter1d(frequencies, per_octave + 1).clip(min=0)) ** 2)
    weighted = sliding_window_view(np.pad(frequencies * precision, half), 2 * half + 1)
    precisions = sliding_window_view(np.pad(precision, half, mode="edge"), 2 * half + 1)
    posterior = softmax(
        weighted @ templates.T - precisions @ templates.T**2 / 2 + log_weights + log_prior[:, None]
    )
    # A distant second mode would dominate the mean, so it is left out and only widens the error.
    median = np.searchsorted(posterior.sum(axis=1).cumsum(), 0.5)
    near = np.flatnonzero(abs(np.arange(len(frequencies)) - median) <= 1.5 * per_octave)
    found = posterior[near].sum()
    posterior = posterior[near] / found
    mean = np.zeros(len(frequencies) + 2 * half)
    for place, weights in zip(near, posterior, strict=True):
        mean[place : place + 2 * half + 1] += weights @ templates
    logs = log_squares + near[:, None] * math.log(4) / per_octave
    variance = (posterior * (logs - (posterior * logs).sum()) ** 2).sum()
    return mean[half:-half], math.sqrt(variance + 4 * max(1 - found, 0))


@cache
def _templates(per_octave: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each model's histogram about its median, its log prior, and its log mean square."""
    dimensions, tails = (grid.reshape(-1, 1) for grid in np.meshgrid(_DIMENSIONS, list(_TAILS)))
    half = _MODEL_OCTAVES * per_octave
    squares = 4 ** (np.arange(-half, half + 1) / per_octave)
    edges = np.r_[0, squares * 2 ** (1 / per_octave)] * fdtri(dimensions, tails, 0.5)
    templates = np.diff(fdtr(dimensions, tails, edges))
    return templates, np.log([_TAILS[tail] for tail in tails.ravel()]), np.log(templates @ squares)
