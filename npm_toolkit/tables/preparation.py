"""Prepare rows for a PCA: release their number, a centre, the columns' scales if asked, and a radius.

1. The people are counted. If they are many, the steps below read a random sample of them.
2. To standardize, `columns.py` locates each numeric column, and `cells.py` measures every column by itself.
3. A histogram of the rows' distances from the centre gives a radius. While the centre is poor beside it, the
   mean of the rows clipped to that radius gives a better centre, and the histogram is released again.

The centre need only be near the mean, since the second moments that follow take the rest of its error off.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from npm_toolkit.conventions import STATISTIC_SHARE
from npm_toolkit.linalg.shrinkage import shrink_rows
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import NO_LIMIT, Lengths, on_fitting_grid
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.cells import Cells, levels, measure_cells, present_numbers
from npm_toolkit.tables.columns import locate_columns
from npm_toolkit.tables.moments import CLEAR
from npm_toolkit.tables.plan import PLAN
from npm_toolkit.tables.sample import Sample


@dataclass(frozen=True)
class PreparationSettings:
    # A large table is prepared from a sample of this many people for each unit of noise in a release: in a
    # histogram of lengths or, to standardize, in a cell's sum.
    sample_signal: float = 2500
    # A sample has at least this many people, and five times as many to standardize.
    least_sample: float = 10_000
    # A sample of more than this fraction would save too little time.
    largest_sample: float = 0.4
    # A relative error of the covariance that is not worth clipping for.
    negligible_noise: float = 5e-4
    # The radius grows by at most this factor for that, so that the noise still vanishes as ε grows.
    most_widening: float = 4.0
    # The fraction of the rows that is not clipped on its way into a mean.
    covered: float = 0.7
    # The error of the centre, over the rows' length, that a covariance can still take off.
    rough_centre: float = 0.35
    # A heavy tail lowers its column's weight, until its cells are at most this many times √d.
    longest_cell: float = 1.4
    # The error of the location that the columns' search gives, in units of their scale.
    location_error: float = 0.12
    # Standardizing undoes most of the distortion by clipping, so that it counts this much beside noise.
    standardized_harm: float = 0.15
    # Several noisy power steps on several columns err about this many times as much as one mean does.
    power_noise: float = 7.0


SETTINGS = PreparationSettings()


@dataclass(frozen=True, eq=False)
class Preparation:
    """A row is clamped to `low` and `high`, becomes (x − `centre`) / `scale`, and is clipped to `radius`.

    For a covariance, each of the `marked` columns adds one that says where its cell is missing.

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
    cells : Cells or None
        What was measured of each column by itself, if they were standardized.
    method : str
        The mechanism that the rows are prepared for.
    sampled : bool
        Whether all this is from a sample, and not from everybody.
    mark_size : float
        What a missing cell's mark is scaled to, or 0 while there are no marks.
    """

    ranges: Ranges
    count: float
    count_error: float
    present: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    centre_error: float
    lengths: Lengths
    radius: float
    cells: Cells | None
    method: str
    sampled: bool
    mark_size: float = 0.0

    @property
    def standardized(self) -> bool:
        return self.cells is not None

    @property
    def mark_of(self) -> np.ndarray:
        """The number of each column's mark, or −1. A category's levels share one."""
        sizes = [1] * self.ranges.n_numeric + list(self.ranges.n_levels)
        has_mark = (self.present[np.cumsum(sizes) - 1] < 1) & (self.mark_size > 0)
        return np.repeat(np.where(has_mark, has_mark.cumsum() - 1, -1), sizes)

    @property
    def marked(self) -> np.ndarray:
        marks, columns = np.unique(self.mark_of, return_index=True)
        return columns[marks >= 0]

    @property
    def mark_scale(self) -> np.ndarray:
        return np.full(len(self.marked), 1 / (self.mark_size or math.inf))

    def scaled(self, rows: ProtectedRows, radius: float) -> ProtectedRows:
        marked = self.marked
        ranges = replace(self.ranges, low=self.low, high=self.high).with_flags(len(marked))
        centre = np.r_[self.centre, 1 - self.present[marked]]
        scaling = ranges.scaling(centre, np.r_[self.scale, self.mark_scale], rows.device)
        return (rows.marked(marked) if marked.size else rows).scaled(scaling, radius)

    def view(self, rows: ProtectedRows) -> ProtectedRows:
        """Return the prepared rows. Equal rows round alike, so a table with intervals keeps a fine grid."""
        view = self.scaled(rows, self.radius)
        return (
            view
            if self.standardized and self.method == "covariance"
            else on_fitting_grid(view, self.lengths, self.count)
        )

    @property
    def longest(self) -> float:
        cells = replace(self.ranges, low=self.low, high=self.high).longest(self.centre, self.scale)
        return math.hypot(cells, *1 / self.mark_scale)

    def measured(
        self, view: ProtectedRows, guess: float, prior_width: float, ahead: bool | None = None
    ) -> "Preparation":
        """Release the histogram of lengths. Its median is likely within `prior_width` octaves of `guess`."""
        # With many columns the covariance needs the budget more.
        share = view.share_for(1, self.count * PLAN.enough * view.n_columns / 2, STATISTIC_SHARE)
        lengths = Lengths.fitted(view, self.count, share, self.longest or 1.0, guess, prior_width, ahead)
        return replace(self, lengths=lengths, radius=lengths.quantile(SETTINGS.covered))

    def with_lengths(self, rows: ProtectedRows, guess: float, prior_width: float) -> "Preparation":
        return self.measured(self.scaled(rows, guess), guess, prior_width)

    def with_best_radius(self, rows: ProtectedRows) -> "Preparation":
        """Choose the radius for the mechanism, which takes the rest of the budget."""
        d = rows.n_columns
        noise = rows.noise_scale(d if rows.pure else math.sqrt(d), rows.remaining) / self.count
        harm = SETTINGS.standardized_harm if self.standardized else 1
        if self.method == "power":
            radius = self.lengths.radius(SETTINGS.power_noise * noise, harm, degree=1)
        else:
            radius = self.lengths.radius(noise, harm / math.sqrt(d), degree=2)
            # Rows that the histogram missed are let in as far as the noise stays negligible.
            affordable = math.sqrt(self.lengths.mean_square() * SETTINGS.negligible_noise / noise)
            widening = SETTINGS.most_widening if self.sampled or not self.standardized else 1
            radius = float(np.clip(affordable, radius, widening * radius))
        return replace(self, radius=min(radius, self.longest or radius))


def sample_of(rows: ProtectedRows, count: float, enough: float) -> tuple[ProtectedRows, float]:
    """Return about `enough` of these `count` people, or all if that would save little. Also their number."""
    chance = math.ceil(2**16 * enough / count) / 2**16
    if rows.can_sample and chance <= SETTINGS.largest_sample:
        return rows.sample(chance), count * chance
    return rows, count


def prepare(
    rows: ProtectedRows,
    ranges: Ranges,
    *,
    standardize: bool,
    method: str,
    goal: float = SETTINGS.rough_centre,
    unit: float = 1.0,
    sample: Sample | None = None,
) -> Preparation:
    """Spend part of the budget on a centre with the error `goal`, on scales and on a radius.

    Rows that are not standardized are measured in multiples of `unit`. A public `sample` spares the search.
    """
    # A cell's sum is no better than the count that it is divided by.
    most = max(STATISTIC_SHARE, PLAN.cells / (rows.n_columns + 1)) if standardize else STATISTIC_SHARE
    count, count_error = _count(rows, most)
    d = rows.n_columns
    l1_factor = math.sqrt(d) if rows.pure else 1
    for_cells = SETTINGS.sample_signal * l1_factor * math.sqrt(d)
    for_centre = max(SETTINGS.sample_signal, l1_factor * math.sqrt(d / PLAN.means) * 10 / goal)
    enough = max(
        rows.noise_scale(for_cells if standardize else for_centre),
        SETTINGS.least_sample * (5 if standardize else 1),
    )
    people, n = sample_of(rows, count, enough)
    # Where there are more people than the sample, its size is off by chance too.
    sampling_error = math.sqrt(1 / n - 1 / count)
    ones = np.ones(d)
    start = Preparation(
        ranges=ranges,
        count=n,
        count_error=math.hypot(count_error, sampling_error),
        present=ones,
        centre=ranges.anchor,
        scale=unit * ones,
        low=ranges.low,
        high=ranges.high,
        centre_error=1.0,
        lengths=Lengths(ones, ones, 1),
        radius=1.0,
        cells=None,
        method=method,
        sampled=people is not rows,
    )
    prepared = _standardized(people, start, sample) if standardize else _centred(people, start, goal, sample)
    centre_error = math.hypot(prepared.centre_error, sampling_error)
    return replace(
        prepared, count=count, count_error=count_error, centre_error=centre_error
    ).with_best_radius(rows)


def _centred(rows: ProtectedRows, start: Preparation, goal: float, sample: Sample | None) -> Preparation:
    """Move the centre in rounds, for as long as that pays."""
    d = rows.n_columns
    n = start.count
    l1_factor = math.sqrt(d) if rows.pure else 1
    start = replace(start, present=_present(rows, start))
    prepared = _at_public_mean(rows, start, sample) if sample else _placed(rows, start)
    # Rows that all lie at the centre would shrink the radius in every round, until it is out of range.
    while prepared.radius > 1 / NO_LIMIT:
        share = rows.share_for(l1_factor, n * goal / 3 / math.sqrt(d), PLAN.means)
        noise = math.sqrt(d) * rows.noise_scale(l1_factor, share) / n
        error = noise * prepared.radius / math.sqrt(prepared.lengths.mean_square())
        left = rows.remaining - share - STATISTIC_SHARE
        if prepared.centre_error < goal or error > 0.7 * prepared.centre_error or left < PLAN.least_left:
            break
        prepared = _recentred(rows, prepared, share)
    if prepared.method != "covariance" or (prepared.present == 1).all():
        return prepared
    # A mark is as large as a usual cell.
    usual = prepared.lengths.quantile(0.5)
    return replace(prepared, mark_size=usual / math.sqrt(d)).with_lengths(rows, usual, 1)


def _present(rows: ProtectedRows, start: Preparation) -> np.ndarray:
    ranges = start.ranges
    present = start.present.copy()
    share = rows.share_for(math.sqrt(rows.n_columns), start.count * PLAN.enough, STATISTIC_SHARE)
    if rows.schema.allows_missing and ranges.n_numeric:
        present[: ranges.n_numeric] = present_numbers(rows, ranges, start.count, share)
    if max(ranges.n_levels, default=0) > 1:
        present[ranges.n_numeric :] = levels(rows, ranges, start.count, start.count_error, share / 2).present
    return present


def _count(rows: ProtectedRows, most_share: float) -> tuple[float, float]:
    """Count the people cheaply, and again if they are few. Return their number and its relative error."""
    count, noise = rows.count(STATISTIC_SHARE / 20)
    n = float(count)
    goal = PLAN.enough * rows.n_columns * max(n, noise)
    if noise > goal:
        share = rows.share_for(1, goal, most_share)
        again, its_noise = rows.count(share)
        weight = noise**2 / (noise**2 + its_noise**2)
        n += weight * (float(again) - n)
        noise = its_noise * math.sqrt(weight)
    n = max(n, noise, 1.0)
    return n, noise / n


def _placed(rows: ProtectedRows, start: Preparation) -> Preparation:
    """Start from the anchor or from the middle of the bounds, whichever the rows lie nearer to."""
    ranges = start.ranges
    if not math.isfinite(longest := start.longest or 1.0):
        return start.with_lengths(rows, 16 * math.sqrt(rows.n_columns), 8)
    first = start.with_lengths(rows, longest / 4, 4)
    if not np.isfinite([ranges.low, ranges.high]).all():
        return first
    middle = (ranges.low + ranges.high) / 2
    # Rows that lie this near the anchor are further from the middle.
    if (
        first.lengths.quantile(0.5) < np.linalg.norm(middle - start.centre) / 2
        or not (middle - start.centre).any()
    ):
        return first
    second = replace(start, centre=middle).with_lengths(rows, longest / 2, 2)
    return min(first, second, key=lambda each: each.lengths.mean_square())


def _at_public_mean(rows: ProtectedRows, start: Preparation, sample: Sample) -> Preparation:
    """Start from the mean of public rows. A cheap release of the private mean says how far off that is."""
    guess = float(np.linalg.norm(sample.deviation / start.scale)) or 1.0
    prepared = replace(start, centre=sample.mean).with_lengths(rows, guess, 1)
    total, noise = prepared.view(rows).total(STATISTIC_SHARE / 2)
    # Noise alone gives a χ² with d degrees of freedom.
    excess = float((total / noise).square().sum()) - len(total) - CLEAR * math.sqrt(2 * len(total))
    offset = max(excess, 0) * (noise / start.count) ** 2 / prepared.lengths.mean_square(prepared.radius)
    return replace(prepared, centre_error=min(math.sqrt(offset + 1 / sample.rows.n_rows), 1))


def _standardized(rows: ProtectedRows, start: Preparation, sample: Sample | None) -> Preparation:
    """Measure each column by itself."""
    ranges, n = start.ranges, start.count
    d = ranges.n_numeric
    columns = locate_columns(rows, ranges, n, sample) if d else None
    cells = measure_cells(rows, ranges, columns, n, start.count_error)
    centre = np.clip(cells.mean, ranges.low, ranges.high)
    scale = np.sqrt(cells.variance)
    reach = np.maximum(centre, 1 - centre)
    low, high = ranges.low.copy(), ranges.high.copy()
    if columns is not None:
        # Both estimates of the location count, by their errors.
        trust = 1 / (1 + (cells.mean_noise[:d] / (SETTINGS.location_error * columns.scale)) ** 2)
        centre[:d] = columns.location + trust * (centre[:d] - columns.location)
        reach[:d] = columns.reach
        # A sample misses the ends of the tails, so only its radius is taken, which everybody then corrects.
        if not start.sampled:
            low[:d], high[:d] = np.clip(columns.usual, low[:d], high[:d])
    if start.method == "covariance":
        # A covariance weighs its columns again afterwards, so that a column may count for less here.
        freedom = np.maximum(np.repeat(ranges.n_levels, ranges.n_levels) - 1, 1)
        scale[d:] = np.sqrt(np.maximum(centre, cells.variance)[d:] * freedom)
        scale = np.maximum(scale, reach / (SETTINGS.longest_cell * math.sqrt(d + len(ranges.n_levels) + 4)))
    else:
        scale[d:] = np.sqrt(np.maximum(centre, cells.variance)[d:])
    if start.sampled:
        # A sample's means and variances differ from everybody's, by more than can be told from the sample.
        nothing = np.zeros(len(scale))
        cells = replace(
            cells,
            mean_noise=np.hypot(cells.mean_noise, reach / math.sqrt(n) * 10),
            mean_bias=nothing,
            variance_error=np.hypot(cells.variance_error, cells.variance),
            unseen=nothing,
            cut_off=nothing,
        )
    scale = np.where(scale > 0, scale, 1.0)
    error = math.sqrt(np.mean(np.minimum(cells.mean_noise / scale, SETTINGS.location_error) ** 2))
    mark_size = float(start.method == "covariance")
    found = replace(
        start,
        present=cells.present,
        centre=centre,
        scale=scale,
        low=low,
        high=high,
        cells=cells,
        mark_size=mark_size,
    )
    guess = math.sqrt((cells.present * cells.variance / scale**2).sum()) or 1.0
    return replace(found, centre_error=error).with_lengths(rows, guess, 0.5)


def _recentred(rows: ProtectedRows, prepared: Preparation, share: float) -> Preparation:
    """Move the centre by the mean of the clipped rows, and measure their lengths again."""
    total, noise = prepared.view(rows).total(share)
    shrunk = shrink_rows(total[:, None], total.new_full((1,), noise**2)).block[:, 0]
    step = shrunk.cpu().numpy() / (prepared.count * prepared.present)
    ranges = prepared.ranges
    centre = np.clip(prepared.centre + prepared.scale * step, ranges.low, ranges.high)
    error = math.sqrt(len(step)) * noise / prepared.count
    left = math.sqrt(max(prepared.lengths.mean_square() - step @ step, error**2, prepared.radius**2 / 100))
    moved = replace(prepared, centre=centre).with_lengths(rows, left, 2)
    # The step is also off by the count's error, and by what clipping took from it.
    shortfall = math.hypot(prepared.count_error, 1 - math.sqrt(prepared.lengths.mean_weight(prepared.radius)))
    error = math.hypot(error, shortfall * float(np.linalg.norm(step)))
    return replace(moved, centre_error=min(error / math.sqrt(moved.lengths.mean_square()), 1))
