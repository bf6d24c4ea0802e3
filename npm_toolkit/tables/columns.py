"""Find each numeric column's location and scale, from few people and from loose bounds or none.

1. A histogram of magnitudes places each column to within an octave or two.
2. In each of a few rounds, a cell x adds the point (1 + iz)/(1 − iz) on the unit circle, for z = (x − m)/w.
   The mean of those points has an angle that tells the location, and a length that tells the scale. A
   particle filter (Gordon, Salmond and Smith, 1993) keeps a posterior for each column.
   The next m and w come from it.
3. With enough people, histograms about m show the tails, which step 2 is blind to.
4. Each column gets ranges to be clamped to, which reach well beyond the values that were seen.

Public rows take the place of steps 1 and 2 if they are like the private ones.
Every choice here is post-processing of earlier releases. The model only steers: if it fits badly, accuracy
suffers and privacy does not.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import convolve1d
from scipy.special import ndtri, softmax

from npm_toolkit.conventions import STATISTIC_SHARE
from npm_toolkit.data.limits import BLOCK_CELLS
from npm_toolkit.privacy.row_sums import MISSING_POINT
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import BIN_MISFIT, HIDDEN, OCTAVES, significant
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.moments import CLEAR, Z_95
from npm_toolkit.tables.plan import PLAN
from npm_toolkit.tables.sample import Sample


@dataclass(frozen=True)
class ColumnSettings:
    # The fewest rounds of sums on the circle.
    rounds: int = 3
    # Further rounds follow while a column's scale still collapses, as a year's does.
    most_rounds: int = 12
    # The error of the model in a mean point on the circle. No release is made more exact than that.
    misfit: float = 0.04
    # The tails are released if a bin's noise would be under this fraction of the people.
    tails_noise: float = 0.02
    # The model's tails are heavy, so its deviation is this many times that of a Gaussian that it fits.
    model_spread: float = 1.25
    # Without a histogram, the values are taken to reach this many deviations from their mean.
    deviations: float = 2.3
    # A range reaches this many times as far as the values that were seen.
    margin: float = 1.5
    # A skewed column's reaches up to this many times as far again. A guess at a scale may be off as much.
    most_skew: float = 16.0
    # With this fraction of a column at the anchor, its other values are too few to locate.
    rare_spike: float = 0.9
    particles: int = 384


SETTINGS = ColumnSettings()
# Where a column has no bounds, the search for its magnitude starts here, and so has 1 in its middle.
_UNBOUNDED = 2.0 ** (OCTAVES // 2)
# A further round must leave this much for the releases that follow it.
_RESERVE = PLAN.histograms + PLAN.cells + STATISTIC_SHARE + PLAN.least_left
# Models are tried at this many of a column's likeliest octaves.
_TRIED_OCTAVES = 12
# A model's histogram reaches this many octaves below its own, and above.
_BELOW = 7
_ABOVE = 3
_SIDES = np.array([[-1], [1]])
# One side of a range is at least this small a part of the other, so that the values do not lie at its end.
_MOST_LOPSIDED = 6
# A mean point on the circle that is longer than this, beyond its error, comes from points in one place.
_ONE_PLACE = 0.86
# The usual shape of a column's histogram of magnitudes.
_MATCHED_FILTER = (0.4, 1, 1, 0.4)
# The histogram of tails starts this many octaves under the scale, and has two bins to an octave.
_INNER_OCTAVES = 5


@dataclass(frozen=True, eq=False)
class Columns:
    """Estimates for each numeric column.

    Attributes
    ----------
    location, scale : arrays of shape (d,)
        The mean and the standard deviation.
    scale_error : array of shape (d,)
        The standard error of the scale's logarithm.
    low, high : arrays of shape (d,)
        The range that a mean is measured in.
    usual : array of shape (2, d)
        The narrower range that cells are clamped to in a covariance.
    reach : array of shape (d,)
        How far from the location values were seen.
    cut_off : array of shape (d,)
        How far clamping to the usual range may move the mean.
    mean_bias, unseen : arrays of shape (d,)
        As in `Marginals`: what people who are too few to show may add to the mean, and to the variance.
    """

    location: np.ndarray
    scale: np.ndarray
    scale_error: np.ndarray
    low: np.ndarray
    high: np.ndarray
    usual: np.ndarray
    reach: np.ndarray
    mean_bias: np.ndarray
    cut_off: np.ndarray
    unseen: np.ndarray


@dataclass
class _Particles:
    """Equally likely models of each column, one row for each: arrays of shape (d, particles).

    A fraction `spike` of the cells lies at the anchor, as costs that are often 0 do. The others follow
    Student's t with 3 degrees of freedom, with this `mean`, from the anchor, and standard `deviation`.
    """

    mean: np.ndarray
    deviation: np.ndarray
    spike: np.ndarray

    def summary(self) -> tuple[np.ndarray, ...]:
        """Return each column's mean and scale, and their errors. Quantiles ignore a far-off second mode."""
        means = (1 - self.spike) * self.mean
        variances = (1 - self.spike) * (self.deviation**2 + self.spike * self.mean**2)
        at = (np.array([0.16, 0.5, 0.84]) * means.shape[1]).astype(int)
        low, mean, high = np.sort(means)[:, at].T
        small, scale, large = np.sqrt(np.sort(variances)[:, at].T)
        return mean, scale, (high - low) / 2, np.log(large / small) / 2

    def expected_point(self, centre: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Return the mean point on the circle under each model. The residue theorem gives it exactly."""
        spread = self.deviation / width[:, None]
        u = 1 / (1 + spread - 1j * (self.mean - centre[:, None]) / width[:, None])
        at_anchor = 1 / (1 + 1j * centre / width)[:, None]
        return 2 * (self.spike * at_anchor + (1 - self.spike) * u * (1 + spread * u)) - 1

    def update(self, log_likelihood: np.ndarray, rng: np.random.Generator) -> None:
        """Resample, and then move each particle a little, so that the posterior can narrow without limit."""
        chosen = _resampled(log_likelihood, self.mean.shape[1], rng)
        self.mean, self.deviation, self.spike = (
            np.take_along_axis(part, chosen, axis=1) for part in (self.mean, self.deviation, self.spike)
        )
        _, _, mean_error, scale_error = self.summary()
        steps = 0.2 * rng.laplace(size=(2, *chosen.shape))
        self.mean += steps[0] * mean_error[:, None]
        # A scale keeps moving after its particles agree, as they may all lie on one side of the truth.
        self.deviation *= np.exp(steps[1] * np.clip(scale_error[:, None], 0.5, 2))


class _Guess(NamedTuple):
    """As in `Columns`, with the fraction of each column at the anchor, and the `ends` of its values."""

    location: np.ndarray
    scale: np.ndarray
    scale_error: np.ndarray
    spike: np.ndarray
    ends: np.ndarray


def _searched(rows: ProtectedRows, ranges: Ranges, n: float) -> _Guess:
    """Run steps 1 and 2."""
    d = ranges.n_numeric
    anchor = ranges.anchor[:d]
    particles, present, signs = _search(rows, ranges, n)
    _refine(rows, ranges, n, particles, present)
    mean, scale, _, scale_error = particles.summary()
    location = np.clip(anchor + mean, ranges.low[:d], ranges.high[:d])
    spike = np.median(particles.spike, axis=1)
    ends = np.median(particles.mean + _SIDES[..., None] * SETTINGS.deviations * particles.deviation, axis=2)
    # The values end at the anchor on a side where none were seen, and reach it if there is a spike.
    signs |= _SIDES * mean > 0
    reach = np.clip(_SIDES * ends, np.where(spike > 0, 0, -np.inf), np.where(signs, np.inf, 0))
    return _Guess(location, scale / SETTINGS.model_spread, scale_error, spike, anchor + _SIDES * reach)


def _confirmed(rows: ProtectedRows, ranges: Ranges, n: float, sample: Sample) -> _Guess | None:
    """Return what public rows say, if one round of step 2 agrees with them in every column."""
    d, m = ranges.n_numeric, sample.rows.n_rows
    # A column that is constant in the sample may still vary in one row of m, as far as its bounds allow.
    scale = np.where(sample.deviation > 0, sample.deviation, (ranges.high - ranges.low) / np.sqrt(m))
    if not ((scale > 0) & (scale < np.inf)).all():
        return None
    scaling = ranges.scaling(sample.mean, 2 * scale, rows.device)
    sums, noise = rows.circle_sums(scaling, d, PLAN.cells / SETTINGS.rounds)
    misses = (sums / n - sample.circle_points(scaling)[:d]).square().sum(dim=1)
    # The largest of d values of χ² with two degrees of freedom is about 2·log d.
    if misses.max() > (2 * np.log(d) + CLEAR**2) * ((noise / n) ** 2 + 1 / (2 * m) + SETTINGS.misfit**2):
        return None
    # The ends of a long tail would leave its column little weight. They are cut as the model's would be.
    reach = SETTINGS.deviations * SETTINGS.model_spread * scale
    ends = np.clip(sample.ends, sample.mean - reach, sample.mean + reach)
    return _Guess(sample.mean[:d], scale[:d], np.full(d, m**-0.5), sample.spike[:d], ends[:, :d])


def locate_columns(rows: ProtectedRows, ranges: Ranges, n: float, sample: Sample | None = None) -> Columns:
    """Spend part of the budget on the numeric columns of about `n` people."""
    d = ranges.n_numeric
    anchor = ranges.anchor[:d]
    guess = (sample and _confirmed(rows, ranges, n, sample)) or _searched(rows, ranges, n)
    location, scale, scale_error, spike, ends = guess
    sensitivity = d if rows.pure else np.sqrt(d)
    noise = rows.noise_scale(sensitivity, PLAN.histograms) / n
    # Where few values are off the anchor, and they do not stand out of the noise, the model only guesses.
    is_hidden = 1 - spike < np.clip(Z_95 * noise, SETTINGS.tails_noise, 1 - SETTINGS.rare_spike)
    places = heights = np.zeros((d, 0))
    for _ in range(SETTINGS.rounds if noise < SETTINGS.tails_noise else 0):
        moved, found, seen, places, heights = _with_tails(rows, ranges, location, scale)
        is_hidden &= abs(seen - anchor).max(axis=0) < abs(location - anchor) + scale
        is_settled = is_hidden | (
            abs(np.log2(np.hypot(found, moved - location) / scale)) < _INNER_OCTAVES / 2
        )
        # Bins that are lost in the noise only narrow a histogram. So it widens what the model says, and takes
        # its place only if the two are far apart.
        ends = np.where(is_settled, _SIDES * np.maximum(_SIDES * ends, _SIDES * seen), seen)
        scale = np.where(is_settled, np.maximum(scale, found), found)
        location = np.where(is_settled & (noise > SETTINGS.tails_noise / 10), location, moved)
        if is_settled.all() or rows.remaining < _RESERVE + PLAN.cells:
            break

    # Hidden values may lie anywhere within the bounds. Equal bounds hide nothing, and give no scale.
    bounds = np.stack([ranges.low[:d], ranges.high[:d]])
    is_bounded = is_hidden & np.isfinite(bounds).all(axis=0) & (bounds[0] < bounds[1])
    most = abs(bounds - location).max(axis=0) * np.sqrt(min(noise, 1 - SETTINGS.rare_spike))
    # But bounds far beyond the model's guess are taken as loose: a scale from them would erase the column.
    is_bounded &= most < SETTINGS.most_skew * scale
    ends = np.where(is_bounded, bounds, ends)
    scale = np.where(is_bounded, most, scale)
    columns = _with_ranges(location, scale, np.where(is_hidden, 1, scale_error), ends, bounds, noise)
    # Values that spread over many octaves stand out in no bin, and yet add up beyond the range.
    beyond = (places < columns.low[:, None]) | (places > columns.high[:, None])
    is_diffuse = (heights * beyond).sum(axis=1) > CLEAR * np.sqrt(beyond.sum(axis=1))
    is_lost = is_diffuse | (is_hidden & ~is_bounded & (noise * n > 1))
    return replace(columns, mean_bias=np.where(is_lost, np.inf, columns.mean_bias))


def _with_ranges(
    location: np.ndarray,
    scale: np.ndarray,
    scale_error: np.ndarray,
    ends: np.ndarray,
    bounds: np.ndarray,
    noise: float,
) -> Columns:
    """Choose ranges beyond the `ends` of what was seen, where `noise` hides this fraction of the people."""
    room = abs(bounds - location)
    least = scale / SETTINGS.most_skew
    reach = np.clip(_SIDES * (ends - location), least, room)
    # The further a column's values reach on one side than on the other, the further its tail may go on.
    skew = np.clip(reach / np.maximum(reach[::-1], least), 1, SETTINGS.most_skew)
    likely = np.minimum(room, SETTINGS.margin * reach * skew)
    # A declared bound that is not much further is used instead, as it leaves no bias.
    widths = np.where(room < SETTINGS.margin**2 * likely * skew, room, likely)
    is_far = (widths > SETTINGS.margin**2 * likely).any(axis=0)
    widths = np.clip(widths[::-1] / _MOST_LOPSIDED, widths, room)
    # Far from a range's middle, the count's error would move a mean, and that error helped choose the range.
    widths = np.where(is_far, widths.max(axis=0), widths)
    low, high = np.where(widths == room, bounds, location + _SIDES * widths)
    # With few people, clamping harder saves more noise than it costs.
    margin = max(SETTINGS.margin * min(SETTINGS.tails_noise / noise, 1) ** 0.5, 1 / SETTINGS.margin)
    usual = np.where(reach == room, room, np.minimum(room, margin * reach))
    beyond = np.minimum(room - widths, widths * np.sqrt(skew))
    tails = np.minimum(room, SETTINGS.margin * reach * np.sqrt(skew)) ** 2 - reach**2
    return Columns(
        location=location,
        scale=scale,
        scale_error=scale_error,
        low=low,
        high=high,
        usual=location + _SIDES * usual,
        reach=reach.max(axis=0),
        mean_bias=HIDDEN * noise * beyond.max(axis=0),
        cut_off=noise * (likely - usual).clip(min=0).max(axis=0),
        unseen=HIDDEN * noise * tails.max(axis=0),
    )


def _refine(
    rows: ProtectedRows, ranges: Ranges, n: float, particles: _Particles, present: np.ndarray
) -> None:
    """Release rounds of sums on the circle, and update the particles."""
    d = ranges.n_numeric
    anchor = ranges.anchor
    l1_factor = np.sqrt(2 * d) if rows.pure else 1
    share = rows.share_for(l1_factor * np.sqrt(d), n * SETTINGS.misfit / 2, PLAN.cells / SETTINGS.rounds)
    for done in range(1, SETTINGS.most_rounds + 1):
        mean, scale, mean_error, _ = particles.summary()
        width = 2 * np.hypot(scale, mean_error)
        scaling = ranges.scaling(anchor + _padded(mean, anchor), _padded(width, anchor + 1), rows.device)
        sums, noise = rows.circle_sums(scaling, d, share)
        point = (sums.cpu().numpy() @ [1, 1j] / n - (1 - present) * MISSING_POINT) / present
        variance = (noise / (n * present)) ** 2 + SETTINGS.misfit**2
        misses = abs(particles.expected_point(mean, width) - point[:, None]) ** 2
        particles.update(-misses / (2 * variance[:, None]), rows.rng)
        # All of a column's points are in one place if it is far narrower than the width.
        is_narrow = (abs(point) > _ONE_PLACE + np.sqrt(variance)) & (np.median(particles.spike, axis=1) == 0)
        particles.deviation[is_narrow] *= 4 ** -rows.rng.random(SETTINGS.particles)
        if done >= SETTINGS.rounds and not (is_narrow.any() and rows.remaining - share > _RESERVE):
            break


def _search(rows: ProtectedRows, ranges: Ranges, n: float) -> tuple[_Particles, np.ndarray, np.ndarray]:
    """Release the histogram of magnitudes. Return its posterior, each column's presence, and its signs."""
    d = ranges.n_numeric
    anchor = ranges.anchor
    reach = ranges.reach(anchor)
    bounded = np.isfinite(reach)
    unit = np.where(bounded & (reach > 0), reach, _UNBOUNDED) * 2 ** rows.rng.uniform(0.01, 0.3)
    most = PLAN.histograms if bounded.all() else PLAN.unbounded_histogram
    share = rows.share_for(d if rows.pure else np.sqrt(d), n * SETTINGS.misfit / 8, most)
    released = rows.cell_histogram(ranges.scaling(anchor, unit, rows.device), d, OCTAVES, 1, share)
    counts = released.value.cpu().numpy() / n
    noise = released.scale / n
    missing = counts[:, -1] * (counts[:, -1] > 2 * noise) if rows.schema.allows_missing else np.zeros(d)
    present = np.clip(1 - missing, min(max(2 * noise, 1 / n), 1), 1)

    frequencies = counts[:, :-1] / present[:, None]
    precision = 1 / ((noise / present[:, None]) ** 2 + (BIN_MISFIT * frequencies) ** 2)
    magnitudes = unit[:d, None] * 2.0 ** np.arange(1 - OCTAVES, 1)
    # Values are usually near 1 to 1,000. Where there are bounds, they are more often within a few octaves.
    prior = _normalized(1 / (1 + (np.log2(magnitudes / 16) / 6) ** 2))
    prior += 3 * bounded[:d, None] * _normalized(np.arange(OCTAVES + 1.0, 1, -1) ** -2)
    near = convolve1d(_by_sign(frequencies).sum(axis=1), _MATCHED_FILTER, mode="constant").clip(min=0)
    evidence = near**2 * precision.max(axis=1, keepdims=True) / (4 * np.square(_MATCHED_FILTER).sum())
    # The columns of one table tend to be alike, so each borrows from the others (empirical Bayes).
    alike = convolve1d(softmax(np.log(prior) + evidence, axis=1), [1, 2, 3, 2, 1], mode="constant")
    log_prior = np.log(
        _normalized(prior) / 2 + _normalized(alike.sum(axis=0) - alike + 1e-9) * (d - 1) / (d + 5)
    )
    octaves = np.argsort(log_prior + evidence)[:, -_TRIED_OCTAVES:]
    limits = np.stack([ranges.low - anchor, ranges.high - anchor], axis=1)[:d]
    drawn = [
        _drawn_models(
            frequencies[at],
            precision[at],
            log_prior[at],
            octaves[at],
            magnitudes[at],
            limits[at],
            SETTINGS.particles,
            rows.rng,
        )
        for at in np.array_split(np.arange(d), 1 + d * _TRIED_OCTAVES * len(_shapes()[1]) // BLOCK_CELLS)
    ]
    by_sign = np.take_along_axis(_by_sign(frequencies), octaves[:, None, -_BELOW:], axis=2).sum(axis=2).T
    return _Particles(*np.concatenate(drawn, axis=1)), present, by_sign > by_sign[::-1] / _MOST_LOPSIDED


def _drawn_models(
    frequencies: np.ndarray,
    precision: np.ndarray,
    log_prior: np.ndarray,
    octaves: np.ndarray,
    magnitudes: np.ndarray,
    limits: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw each column's mean, deviation and spike from their posterior, given a histogram of magnitudes."""
    (means, deviations, spikes), templates, log_weights = _shapes()
    columns = np.arange(len(frequencies))[:, None]

    def windows(values: np.ndarray, mode: Any) -> np.ndarray:
        padded = np.pad(_by_sign(values), [(0, 0), (0, 0), (_BELOW, _ABOVE)], mode)
        around = sliding_window_view(padded, _BELOW + _ABOVE + 1, axis=2)[columns, :, octaves]
        at_anchor = np.broadcast_to(values[:, OCTAVES, None, None], (*octaves.shape, 1))
        return np.concatenate([around.reshape(*octaves.shape, -1), at_anchor], axis=2)

    fit = (
        windows(frequencies * precision, "constant") @ templates.T
        - windows(precision, "edge") @ templates.T**2 / 2
    )
    sizes = magnitudes[columns, octaves, None]
    # An open side is made finite, as it may be multiplied by 0.
    low, high = np.nan_to_num(limits, posinf=1e100, neginf=-1e100).T[..., None, None]
    # The Bhatia–Davis inequality limits the variance within bounds. The grid is coarse, so it gets room.
    outside = 2 * (sizes * means / 1.3 - low) * (high - sizes * means / 1.3) < (sizes * deviations) ** 2
    posterior = fit + log_prior[columns, octaves, None] + log_weights - 8 * outside
    place, shape = np.divmod(_resampled(posterior.reshape(len(frequencies), -1), count, rng), len(means))
    # Each shape stands for half an octave of sizes, and for the spreads up to its neighbours'.
    size = sizes[columns, place, 0] * 2 ** rng.uniform(-0.25, 0.25, place.shape)
    spread = 2 ** rng.uniform(-0.4, 0.4, place.shape)
    return np.stack([means[shape] * size, deviations[shape] * size * spread, spikes[shape]])


def _normalized(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=-1, keepdims=True)


def _by_sign(bins: np.ndarray) -> np.ndarray:
    """Split a histogram into its negative and its positive side, each from the smallest magnitude up."""
    side = (bins.shape[1] - 1) // 2
    return np.stack([bins[:, :side][:, ::-1], bins[:, side + 1 :]], axis=1)


@cache
def _shapes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return models of a column whose size is in the octave up to 1: parameters, histograms, log priors."""
    z = ndtri((np.arange(64) + 0.5) / 64)
    # With their prior weights: positive and skewed, the same mirrored, and on both sides of 0.
    positive = {1e-4: 0.1, 0.003: 0.2, 0.03: 0.4, 0.1: 1, 0.2: 1.5, 0.35: 2, 0.6: 2, 1.0: 1.5}
    slabs = [(np.exp(spread * z), weight) for spread, weight in positive.items()]
    slabs += [(-np.exp(spread * z), 0.05) for spread in (0.003, 0.1, 0.5)]
    slabs += [(z + mean, weight) for mean, weight in {-1: 0.1, 0: 1, 1: 0.5}.items()]
    spikes = {0.0: 1.0, 0.3: 0.15, 0.55: 0.15, 0.8: 0.1, 0.95: 0.05, 0.99: 0.02, 0.999: 0.01}
    edges = 2.0 ** np.arange(-_BELOW - 1, _ABOVE + 1)
    parameters, templates, log_weights = [], [], []
    for (slab, weight), (spike, spike_weight), size in product(slabs, spikes.items(), (2**-0.75, 2**-0.25)):
        values = size * slab / np.sqrt(np.mean(slab**2))
        sides = np.r_[np.histogram(-values, edges)[0], np.histogram(values, edges)[0]]
        parameters.append((values.mean(), values.std(), spike))
        templates.append(np.r_[(1 - spike) * sides / len(values), spike])
        log_weights.append(np.log(weight * spike_weight))
    return np.transpose(parameters), np.array(templates), np.array(log_weights)


def _with_tails(
    rows: ProtectedRows, ranges: Ranges, location: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Release a histogram about each location. Return the mean, the scale, and the ends of what was seen.

    Also return where each bin starts, which is NaN beyond the bounds, and its count over the noise.
    """
    d = len(location)
    anchor = ranges.anchor
    unit = scale * 2 ** (OCTAVES / 2 - _INNER_OCTAVES)
    scaling = ranges.scaling(np.r_[location, anchor[d:]], _padded(unit, anchor + 1), rows.device)
    released, noise = rows.cell_histogram(scaling, d, OCTAVES, 2, PLAN.histograms)
    counts = released[:, :-1].cpu().numpy()
    inner = unit[:, None, None] * 2 ** ((np.arange(OCTAVES) - OCTAVES) / 2)
    room = np.stack([location - ranges.low[:d], ranges.high[:d] - location], axis=1)[..., None]
    clear = (significant(_by_sign(counts), noise, 1 / 2, rows.pure) * (inner <= room)).reshape(d, -1)
    sizes, outer = (
        (np.minimum(inner * 2**part, room) * [[-1], [1]]).reshape(d, -1) for part in (1 / 4, 1 / 2)
    )
    total = np.maximum(clear.sum(axis=1) + counts[:, OCTAVES].clip(min=0), noise)
    shift = (clear * sizes).sum(axis=1) / total
    variance = (clear * sizes**2).sum(axis=1) / total - shift**2 + (shift / 8) ** 2
    ends = np.where(clear > 0, outer, 0)
    is_seen = total > counts.sum(axis=1) / 2
    least = np.where(is_seen, np.maximum(scale / 2**_INNER_OCTAVES, abs(location) * 1e-12), scale)
    moved = np.clip(location + shift * is_seen, ranges.low[:d], ranges.high[:d])
    seen = location + np.stack([ends.min(axis=1), ends.max(axis=1)])
    places = location[:, None] + np.where(inner <= room, inner * _SIDES, np.nan).reshape(d, -1)
    return (
        moved,
        np.sqrt(np.maximum(variance, least**2)),
        seen,
        places,
        _by_sign(counts).reshape(d, -1) / noise,
    )


def _resampled(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` places in each row by systematic resampling."""
    rows = np.arange(len(log_weights))[:, None]
    totals = softmax(log_weights, axis=1).cumsum(axis=1)
    marks = (np.arange(count) + rng.uniform(0.01, 0.99)) / count
    places = np.searchsorted((totals + 2 * rows).ravel(), marks + 2 * rows)
    return places - rows * log_weights.shape[1]


def _padded(numeric: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Extend values for the numeric columns to the categories' columns, which no release here covers."""
    return np.r_[numeric, like[len(numeric) :]]
