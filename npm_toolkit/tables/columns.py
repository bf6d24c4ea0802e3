"""Find each numeric column's location and scale, from few people and from loose bounds or none.

1. A histogram of magnitudes places each column to within an octave or two.
2. In each of a few rounds, a cell x adds the point (1 + iz)/(1 − iz) on the unit circle, for z = (x − m)/w.
   The mean of those points has an angle that tells the location, and a length that tells the scale. A
   particle filter (Gordon, Salmond and Smith, 1993) keeps a posterior for each column.
   The next m and w come from it.
3. With enough people, a second histogram about m shows the tails, which step 2 is blind to.

Every choice here is post-processing of earlier releases. The model only steers: if it fits badly, accuracy
suffers and privacy does not.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import convolve1d
from scipy.special import ndtri, softmax

from npm_toolkit.privacy.row_sums import MISSING_POINT
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import significant
from npm_toolkit.tables.bounds import Ranges


@dataclass(frozen=True)
class ColumnSettings:
    # The share of the budget for the histogram of magnitudes, if every column has bounds.
    search_share: float = 0.08
    # Without bounds there are more octaves in which noise can pass for data.
    unbounded_search_share: float = 0.22
    # The share for all rounds of sums on the circle together.
    circle_share: float = 0.2
    rounds: int = 4
    # The share for the histogram of tails.
    tails_share: float = 0.1
    # The error of the model in a mean point on the circle. No release is made more exact than that.
    misfit: float = 0.04
    # The relative error of the model in a bin of magnitudes.
    bin_misfit: float = 0.15
    # The tails are released if a bin's noise would be under this fraction of the people.
    tails_noise: float = 0.02
    # From one bin of an unseen tail to the next, the count falls by this factor at least.
    slowest_decay: float = 0.75
    # That factor itself falls by this one at each bin.
    steepening: float = 0.97
    # With this fraction of a column at the anchor, its other values are too few to measure.
    rare_spike: float = 0.9
    particles: int = 384


SETTINGS = ColumnSettings()
# Magnitudes are sought in this many octaves, down from the bounds.
_OCTAVES = 128
# Where a column has no bounds, the search starts here.
_UNBOUNDED = 2.0**64
# Models are tried at this many of a column's likeliest octaves.
_TRIED_OCTAVES = 12
# A model's histogram reaches this many octaves below its own, and above.
_BELOW = 7
_ABOVE = 3
# Columns are taken this many at a time, which bounds the memory of a wide table.
_BATCH = 256
# The usual shape of a column's histogram of magnitudes.
_MATCHED_FILTER = (0.4, 1, 1, 0.4)
# The histogram of tails has this many bins on each side, this many octaves apart.
_TAIL_BINS = 96
_TAIL_STEP = 0.5


@dataclass(frozen=True, eq=False)
class Columns:
    """Estimates for each numeric column.

    Attributes
    ----------
    location, scale, present : arrays of shape (d,)
        The mean, the standard deviation, and the fraction of the cells that is not missing.
    location_error, scale_error : arrays of shape (d,)
        Standard errors: of the location in units of the scale, and of the scale's logarithm.
    rare_size : array of shape (d,)
        Where nearly all values are at the anchor, the likely size of the others, and otherwise 0.
    tail_sizes, tail_weights : arrays of shape (d, bins)
        Distances from the location in units of the scale, and the fraction of the people seen at each.
    """

    location: np.ndarray
    scale: np.ndarray
    present: np.ndarray
    location_error: np.ndarray
    scale_error: np.ndarray
    rare_size: np.ndarray
    tail_sizes: np.ndarray
    tail_weights: np.ndarray

    def tail_variances(self, clip: np.ndarray, radius: float, length: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance that each histogram keeps and loses when cells, and then rows, are clipped.

        `length` is that of a usual row.
        """
        squares = self.tail_sizes**2
        clipped = np.minimum(squares, clip[:, None] ** 2)
        kept = clipped * np.minimum(radius**2 / (clipped + length**2), 1)
        return (self.tail_weights * kept).sum(axis=1), (self.tail_weights * (squares - kept)).sum(axis=1)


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
        self.deviation *= np.exp(steps[1] * np.clip(scale_error[:, None], 0.1, 2))


def locate_columns(rows: ProtectedRows, ranges: Ranges, n: float) -> Columns:
    """Spend part of the budget on the numeric columns of about `n` people."""
    d = ranges.n_numeric
    anchor = ranges.anchor
    particles, present = _search(rows, ranges, n)
    is_rare = np.median(particles.spike, axis=1) > SETTINGS.rare_spike
    rare_size = is_rare * np.median(np.hypot(particles.mean, particles.deviation), axis=1)
    l1_factor = np.sqrt(2 * d) if rows.pure else 1
    share = rows.share_for(
        l1_factor * np.sqrt(d), n * SETTINGS.misfit / 2, SETTINGS.circle_share / SETTINGS.rounds
    )
    for _ in range(SETTINGS.rounds):
        mean, scale, mean_error, _ = particles.summary()
        width = 2 * np.hypot(scale, mean_error)
        scaling = ranges.scaling(anchor + _padded(mean, anchor), _padded(width, anchor + 1), rows.device)
        sums, noise = rows.circle_sums(scaling, d, share)
        point = (sums.cpu().numpy() @ [1, 1j] / n - (1 - present) * MISSING_POINT) / present
        variance = (noise / (n * present)) ** 2 + SETTINGS.misfit**2
        misses = abs(particles.expected_point(mean, width) - point[:, None]) ** 2
        particles.update(-misses / (2 * variance[:, None]), rows.rng)

    mean, scale, mean_error, scale_error = particles.summary()
    location = np.clip(anchor[:d] + mean, ranges.low[:d], ranges.high[:d])
    nothing = np.zeros((d, 0))
    found = Columns(location, scale, present, mean_error / scale, scale_error, rare_size, nothing, nothing)
    if rows.noise_scale(d if rows.pure else np.sqrt(d), SETTINGS.tails_share) > SETTINGS.tails_noise * n:
        return found
    return _with_tails(rows, ranges, n, found)


def _search(rows: ProtectedRows, ranges: Ranges, n: float) -> tuple[_Particles, np.ndarray]:
    """Release the histogram of magnitudes. Return its posterior, and each column's observed fraction."""
    d = ranges.n_numeric
    anchor = ranges.anchor
    reach = ranges.reach(anchor)
    bounded = np.isfinite(reach)
    unit = np.where(bounded & (reach > 0), reach, _UNBOUNDED) * 2 ** rows.rng.uniform(0.01, 0.3)
    most = SETTINGS.search_share if bounded.all() else SETTINGS.unbounded_search_share
    share = rows.share_for(d if rows.pure else np.sqrt(d), n * SETTINGS.misfit / 8, most)
    released = rows.cell_histogram(ranges.scaling(anchor, unit, rows.device), d, _OCTAVES, 1, share)
    counts = released.value.cpu().numpy() / n
    noise = released.scale / n
    missing = counts[:, -1] * (counts[:, -1] > 2 * noise) if rows.schema.allows_missing else np.zeros(d)
    present = np.clip(1 - missing, min(max(2 * noise, 1 / n), 1), 1)

    frequencies = counts[:, :-1] / present[:, None]
    precision = 1 / ((noise / present[:, None]) ** 2 + (SETTINGS.bin_misfit * frequencies) ** 2)
    magnitudes = unit[:d, None] * 2.0 ** np.arange(1 - _OCTAVES, 1)
    # Values are usually near 1 to 1,000. Where there are bounds, they are more often within a few octaves.
    prior = _normalized(1 / (1 + (np.log2(magnitudes / 16) / 6) ** 2))
    prior += 3 * bounded[:d, None] * _normalized(np.arange(_OCTAVES + 1.0, 1, -1) ** -2)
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
        for at in np.array_split(np.arange(d), 1 + d // _BATCH)
    ]
    return _Particles(*np.concatenate(drawn, axis=1)), present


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
        at_anchor = np.broadcast_to(values[:, _OCTAVES, None, None], (*octaves.shape, 1))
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


def _with_tails(rows: ProtectedRows, ranges: Ranges, n: float, found: Columns) -> Columns:
    """Release a histogram about each location, and take the mean and the scale from it where it is clear."""
    d = len(found.location)
    anchor = ranges.anchor
    unit = found.scale * 2 ** (_TAIL_BINS * _TAIL_STEP - 5 + rows.rng.uniform(0, _TAIL_STEP))
    centre = np.r_[found.location, anchor[d:]]
    scaling = ranges.scaling(centre, _padded(unit, anchor + 1), rows.device)
    counts, noise = rows.cell_histogram(scaling, d, _TAIL_BINS, round(1 / _TAIL_STEP), SETTINGS.tails_share)
    sides = _by_sign(counts[:, :-1].cpu().numpy())
    clear = significant(sides, noise, _TAIL_STEP, rows.pure)
    weights = (clear + _extrapolated(clear, sides, noise)) / (n * found.present[:, None, None])
    sizes = unit[:, None, None] * 2 ** (_TAIL_STEP * (np.arange(_TAIL_BINS) + 0.5 - _TAIL_BINS))
    reach = np.stack([found.location - ranges.low[:d], ranges.high[:d] - found.location], axis=1)[..., None]
    weights *= sizes < reach * 2**_TAIL_STEP
    sizes = np.minimum(sizes, reach) * [[-1], [1]]
    sizes, weights = sizes.reshape(d, -1), weights.reshape(d, -1)
    shift = (weights * sizes).sum(axis=1)
    variance = (weights * sizes**2).sum(axis=1) - shift**2
    # Bins that are lost in the noise only lower this variance, so it is believed if it is the larger one.
    scale = np.sqrt(np.maximum(variance, (found.scale / 2) ** 2))
    location = np.clip(found.location + shift, ranges.low[:d], ranges.high[:d])
    sizes = abs(sizes - shift[:, None]) / scale[:, None]
    return Columns(
        location, scale, found.present, np.full(d, 0.1), np.full(d, 0.15), found.rare_size, sizes, weights
    )


def _extrapolated(clear: np.ndarray, counts: np.ndarray, noise: float) -> np.ndarray:
    """Continue each falling tail into the bins that are lost in the noise, as far as its last person.

    Skewed columns, such as costs, have most of their variance there. The tail steepens as a log-normal does.
    """
    places = np.arange(clear.shape[-1])
    last = np.where(clear > 0, places, 0).max(axis=-1, keepdims=True)
    end = np.take_along_axis(clear, (last - np.arange(4)).clip(0), axis=-1)
    height = end[..., :1]
    ratio = end[..., :2].sum(axis=-1, keepdims=True) / end[..., 2:].sum(axis=-1, keepdims=True).clip(noise)
    falling = (end > 0).all(axis=-1, keepdims=True) & (ratio < 1)
    slowest = np.sqrt(falling * ratio).clip(max=SETTINGS.slowest_decay)
    steps = (places - last).clip(0)
    tails = np.stack(
        [(part * slowest * SETTINGS.steepening**steps) ** steps for part in np.linspace(0.1, 1.1, 6)]
    )
    tails *= height * (steps > 0)
    chances = softmax(-np.square(tails - counts).sum(axis=-1, keepdims=True) / (2 * noise**2), axis=0)
    tail = (chances * tails).sum(axis=0)
    return tail * (tail > 0.5)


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
