"""Prepare rows for a PCA: release their number, a centre, the columns' scales if asked, and a radius.

1. The people are counted. If they are many, the steps below read a random sample of them.
2. To standardize, `columns.py` locates each numeric column, and each category's levels are counted.
3. A histogram of the rows' distances from the centre gives a radius. While the centre is poor beside it, the
   mean of the rows clipped to that radius gives a better centre, and the histogram is released again.

The centre need only be near the mean where a covariance follows, which takes the rest of its error off.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npm_toolkit.linalg.shrinkage import shrink_rows
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import Lengths, on_fitting_grid
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.columns import Columns, locate_columns


@dataclass(frozen=True)
class PreparationSettings:
    """Each release takes the share that brings its relative error down to a goal, but at most `…_share`."""

    # A large table is prepared from a sample of this many people for each unit of noise in a cell's sum.
    sample_signal: float = 2500
    least_sample: float = 50_000
    # A sample of more than this fraction would save too little time.
    largest_sample: float = 0.4
    # A sample is kept in memory, so it has at most 1 GB of float64 cells.
    sample_cells: float = 2**27
    # A sample will do if less of the variance than this is in doubt at the end of its tail.
    sample_doubt: float = 0.03
    # The preparation is repeated on all people only if this share of the budget is left.
    left_to_repeat: float = 0.75
    # A relative error of the covariance that is not worth clipping for.
    negligible_noise: float = 5e-4
    # The radius grows by at most this factor for that, so that the noise still vanishes as ε grows.
    most_widening: float = 4.0
    count_share: float = 0.02
    # For the frequencies of the levels, or of missing values.
    levels_share: float = 0.04
    levels_error: float = 0.001
    lengths_share: float = 0.03
    # The goal for the count and for a bin of lengths, for each column: with many, the covariance needs more.
    error_per_column: float = 4e-5
    # For each round that moves the centre.
    mean_share: float = 0.11
    # The fraction of the rows that is not clipped on its way into a mean.
    covered: float = 0.7
    mean_rounds: int = 8
    # No round is begun that would leave less of the budget than this.
    least_left: float = 0.3
    # The error of the centre, over the rows' length, that a covariance can still take off.
    rough_centre: float = 0.35
    # The error that may be left for the other mechanisms.
    fine_centre: float = 0.06
    # With few people, standardized cells are clipped here. The limit widens as the noise falls.
    least_clip: float = 2.3
    # What a distortion by clipping counts beside noise of the same size, times the root of the columns.
    harm: float = 1.0
    # Standardizing undoes most of that distortion.
    standardized_harm: float = 0.15
    # Several noisy power steps on several columns err about this many times as much as one mean does.
    power_noise: float = 7.0


SETTINGS = PreparationSettings()


@dataclass(frozen=True, eq=False)
class Preparation:
    """A row becomes (x − `centre`) / `scale`, with cells within ±`clip`, and is clipped to `radius`.

    Attributes
    ----------
    count, count_error : float
        The number of people, and its standard error as a fraction of it.
    present : array of shape (d,)
        The fraction of each column that is not missing.
    centre_error : float
        The length of the centre's error, over the root mean square of the rows' lengths.
    lengths : Lengths
        Those of the prepared rows, before they are clipped.
    columns : Columns or None
        The estimates for the numeric columns, if they were standardized.
    method : str
        The mechanism that the rows are prepared for.
    level_error : float
        The standard error of a level's frequency in `centre`, if the levels were counted.
    """

    ranges: Ranges
    count: float
    count_error: float
    present: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    clip: np.ndarray
    centre_error: float
    lengths: Lengths
    radius: float
    columns: Columns | None
    standardized: bool
    method: str
    level_error: float = math.inf

    def view(self, rows: ProtectedRows) -> ProtectedRows:
        """Return the prepared rows."""
        scaling = self.ranges.scaling(self.centre, self.scale, rows.device, self.clip)
        return on_fitting_grid(rows.scaled(scaling, self.radius), self.lengths, self.count)

    @property
    def longest(self) -> float:
        return min(self.ranges.longest(self.centre, self.scale), float(np.linalg.norm(self.clip)))

    def measured(self, rows: ProtectedRows, guess: float, prior_width: float) -> "Preparation":
        """Release the histogram of lengths. Its median is likely within `prior_width` octaves of `guess`."""
        share = rows.share_for(
            1, self.count * SETTINGS.error_per_column * rows.n_columns, SETTINGS.lengths_share
        )
        view = rows.scaled(self.ranges.scaling(self.centre, self.scale, rows.device, self.clip), guess)
        lengths = Lengths.fitted(view, self.count, share, self.longest or 1.0, guess, prior_width)
        return replace(self, lengths=lengths, radius=lengths.quantile(SETTINGS.covered))

    def with_best_radius(self, rows: ProtectedRows) -> "Preparation":
        """Choose the radius for the mechanism, which takes the rest of the budget."""
        d = rows.n_columns
        noise = rows.noise_scale(d if rows.pure else math.sqrt(d), rows.remaining) / self.count
        harm = SETTINGS.standardized_harm if self.standardized else SETTINGS.harm
        if self.method == "power":
            radius = self.lengths.radius(SETTINGS.power_noise * noise, harm, degree=1)
        else:
            radius = self.lengths.radius(noise, harm / math.sqrt(d), degree=2)
            # Rows that the histogram missed are let in as far as the noise stays negligible.
            affordable = math.sqrt(self.lengths.mean_square() * SETTINGS.negligible_noise / noise)
            radius = float(np.clip(affordable, radius, SETTINGS.most_widening * radius))
        return replace(self, radius=min(radius, self.longest or radius))


def prepare(rows: ProtectedRows, ranges: Ranges, *, standardize: bool, method: str) -> Preparation:
    """Spend part of the budget on a centre, scales and a radius."""
    count, count_error = _count(rows)
    on_people = partial(_prepared, ranges, count, count_error, standardize, method)
    enough = SETTINGS.sample_signal * rows.noise_scale(rows.n_columns ** (1 if rows.pure else 0.5))
    chance = math.ceil(2**16 * max(enough, SETTINGS.least_sample) / count) / 2**16
    fits = chance * count * rows.n_columns <= SETTINGS.sample_cells
    if rows.can_sample and fits and chance <= SETTINGS.largest_sample:
        prepared = on_people(rows.sample(chance), chance)
        # A sample misses rare values and the end of a heavy tail. If it shows either, all people are read.
        has_rare = prepared.columns is not None and prepared.columns.rare_size.any()
        is_enough = not has_rare and prepared.lengths.tail_doubt < SETTINGS.sample_doubt
        if is_enough or rows.remaining < SETTINGS.left_to_repeat:
            return prepared.with_best_radius(rows)
    return on_people(rows, 1.0).with_best_radius(rows)


def _prepared(
    ranges: Ranges,
    count: float,
    count_error: float,
    standardize: bool,
    method: str,
    rows: ProtectedRows,
    chance: float,
) -> Preparation:
    """Prepare from `rows`, which hold each of `count` people with this `chance`."""
    d = rows.n_columns
    n = count * chance
    signal = count / (d * rows.noise_scale(d if rows.pure else 1))
    # Where there are more people than the sample, its size is off by chance too.
    sampling_error = math.sqrt(1 / n - 1 / count)
    ones = np.ones(d)
    start = Preparation(
        ranges=ranges,
        count=n,
        count_error=math.hypot(count_error, sampling_error),
        present=ones,
        centre=ranges.anchor,
        scale=ones,
        clip=math.inf * ones,
        centre_error=1.0,
        lengths=Lengths(ones, ones, 1),
        radius=1.0,
        columns=None,
        standardized=standardize,
        method=method,
    )
    clip = SETTINGS.least_clip * max(math.sqrt(signal / 25), 1)
    prepared = _standardized(rows, start, clip) if standardize else _placed(rows, start)
    l1_factor = math.sqrt(d) if rows.pure else 1
    goal = SETTINGS.rough_centre if method == "covariance" else SETTINGS.fine_centre
    for _ in range(SETTINGS.mean_rounds):
        share = rows.share_for(l1_factor, n * goal / 3 / math.sqrt(d), SETTINGS.mean_share)
        noise = math.sqrt(d) * rows.noise_scale(l1_factor, share) / n
        error = noise * prepared.radius / math.sqrt(prepared.lengths.mean_square())
        left = rows.remaining - share - SETTINGS.lengths_share
        if prepared.centre_error < goal or error > 0.7 * prepared.centre_error or left < SETTINGS.least_left:
            break
        prepared = _recentred(rows, prepared, share)
    return replace(
        prepared,
        count=count,
        count_error=count_error,
        centre_error=math.hypot(prepared.centre_error, sampling_error),
        level_error=math.hypot(prepared.level_error, sampling_error),
    )


def _count(rows: ProtectedRows) -> tuple[float, float]:
    """Count the people cheaply, and again if they are few. Return their number and its relative error."""
    count, noise = rows.count(SETTINGS.count_share / 20)
    n = float(count)
    goal = 2 * SETTINGS.error_per_column * rows.n_columns * max(n, noise)
    if noise > goal:
        share = rows.share_for(1, goal, SETTINGS.count_share)
        again, its_noise = rows.count(share)
        weight = noise**2 / (noise**2 + its_noise**2)
        n += weight * (float(again) - n)
        noise = its_noise * math.sqrt(weight)
    n = max(n, noise, 1.0)
    return n, noise / n


def _placed(rows: ProtectedRows, start: Preparation) -> Preparation:
    """Start from the anchor or from the middle of the bounds, whichever the rows lie nearer to."""
    ranges = start.ranges
    d = ranges.n_numeric
    if rows.schema.allows_missing and d:
        # A histogram with one bin on each side, for the sake of its bin of missing values.
        share = rows.share_for(math.sqrt(d), start.count * SETTINGS.levels_error, SETTINGS.levels_share)
        counts, noise = rows.cell_histogram(
            ranges.scaling(start.centre, start.scale, rows.device), d, 0, 1, share
        )
        missing = counts[:, -1].cpu().numpy()
        present = np.clip(1 - missing * (missing > 2 * noise) / start.count, 0.05, 1)
        start = replace(start, present=np.r_[present, start.present[d:]])
    if not math.isfinite(longest := start.longest or 1.0):
        return start.measured(rows, 16 * math.sqrt(rows.n_columns), 8)
    first = start.measured(rows, longest / 4, 4)
    if not np.isfinite([ranges.low, ranges.high]).all():
        return first
    middle = (ranges.low + ranges.high) / 2
    # Rows that lie this near the anchor are further from the middle.
    if (
        first.lengths.quantile(0.5) < np.linalg.norm(middle - start.centre) / 2
        or not (middle - start.centre).any()
    ):
        return first
    second = replace(start, centre=middle).measured(rows, longest / 2, 2)
    return min(first, second, key=lambda each: each.lengths.mean_square())


def _standardized(rows: ProtectedRows, start: Preparation, limit: float) -> Preparation:
    ranges, n = start.ranges, start.count
    d = ranges.n_numeric
    centre, scale, clip, present = (
        part.copy() for part in (start.centre, start.scale, start.clip, start.present)
    )
    columns = None
    error = 0.0
    if d:
        columns = locate_columns(rows, ranges, n)
        centre[:d] = columns.location
        scale[:d] = columns.scale
        present[:d] = columns.present
        error = float(np.sqrt(np.mean(np.minimum(columns.location_error, 1) ** 2)))
        clip[:d] = limit
    if ranges.n_levels:
        centre[d:], level_error = _level_shares(rows, ranges, n)
        start = replace(start, level_error=level_error)
        least = np.clip(2 * level_error, 1 / max(n, 2), 0.5)
        # A covariance can weigh a category again afterwards, so its many levels need not lengthen the rows.
        freedom = np.maximum(np.repeat(ranges.n_levels, ranges.n_levels) - 1, 1)
        damping = np.sqrt(freedom) if start.method == "covariance" else 1
        scale[d:] = np.sqrt(np.maximum(centre[d:], least) * damping)
    found = replace(start, centre=centre, scale=scale, clip=clip, present=present, columns=columns)
    guess = math.sqrt(d + (centre * (1 - centre) / scale**2)[d:].sum()) or 1.0
    return replace(found, centre_error=error).measured(rows, guess, 0.5)


def _level_shares(rows: ProtectedRows, ranges: Ranges, n: float) -> tuple[np.ndarray, float]:
    """Release the fraction of the people at each level. Return those, and their standard error."""
    d = ranges.n_numeric
    # The numeric columns are clamped to one value, so that only the categories lengthen a row.
    clip = np.where(np.arange(rows.n_columns) < d, 0.0, np.inf)
    scaling = ranges.scaling(ranges.anchor, np.ones(rows.n_columns), rows.device, clip)
    radius = math.sqrt(len(ranges.n_levels))
    share = rows.share_for(radius, n * SETTINGS.levels_error, SETTINGS.levels_share)
    counts, noise = rows.scaled(scaling, radius).total(share, "levels")
    return np.clip(counts[d:].cpu().numpy() / n, 0, 1), noise / n


def _recentred(rows: ProtectedRows, prepared: Preparation, share: float) -> Preparation:
    """Move the centre by the mean of the clipped rows, and measure their lengths again."""
    total, noise = prepared.view(rows).total(share)
    shrunk = shrink_rows(total[:, None], total.new_full((1,), noise**2)).block[:, 0]
    step = shrunk.cpu().numpy() / (prepared.count * prepared.present)
    ranges = prepared.ranges
    if prepared.standardized:
        # The levels were counted, with no bias from clipping.
        step[ranges.n_numeric :] = 0
    centre = np.clip(prepared.centre + prepared.scale * step, ranges.low, ranges.high)
    error = math.sqrt(len(step)) * noise / prepared.count
    left = math.sqrt(max(prepared.lengths.mean_square() - step @ step, error**2, prepared.radius**2 / 100))
    moved = replace(prepared, centre=centre).measured(rows, left, 2)
    # The step is also off by the count's error, and by what clipping took from it.
    shortfall = math.hypot(prepared.count_error, 1 - math.sqrt(prepared.lengths.mean_weight(prepared.radius)))
    error = math.hypot(error, shortfall * float(np.linalg.norm(step)))
    return replace(moved, centre_error=min(error / math.sqrt(moved.lengths.mean_square()), 1))
