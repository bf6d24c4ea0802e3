"""The item side of a rating model under user-level privacy. It reads released values only.

1. Release the number of users, the ratings' mean and spread, and the items' counts (`ItemWeights`).
2. If the signal allows factors, embed who rated what by noisy power steps (`_patterns`).
3. Alternate: solve each user exactly, and move each item's bias and factors by a noisy Newton step
   (`_Learner`). As in `bayes`, the noise and both priors are learned, and the priors' means are regressions.

On a short catalogue that is densely rated, one noisy item-item matrix gives the factors instead.
`fit_ratings` chooses, and divides the budget.
"""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from npm_toolkit.conventions import NUMBER_SHARE
from npm_toolkit.data.limits import COVARIANCE_COLUMNS
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.shrinkage import noise_edge
from npm_toolkit.linalg.subspaces import fix_signs, orthonormalize
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.ratings import ProtectedRatings, PublicModel
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.users import ProtectedUsers
from npm_toolkit.progress import track
from npm_toolkit.recommend.bayes import DEFAULT_RANK, ROWS_PER_PATTERN, START_NOISE, START_VARIANCE
from npm_toolkit.recommend.catalogue import COUNTS_SHARE, WEIGHT_EXPONENT
from npm_toolkit.recommend.prior import rarest_quarter
from npm_toolkit.recommend.rating_state import Fit, Posterior, Prior, Scale
from npm_toolkit.tables.moments import CLEAR
from npm_toolkit.tensors import to_numpy


@dataclass(frozen=True)
class RatingSettings:
    """Variances are for ratings of spread 1."""

    # The embedding of who rated what takes this share times its squared width: a quarter at the most.
    pattern_share: float = 0.001
    # A floor on the variance of a rating's noise, so that noise cannot close the prediction intervals.
    min_noise: float = 0.05

    # A variance usually changes by this fraction in a step, so a noisier released change is shrunk.
    variance_change: float = 0.1

    # Under this signal-to-noise ratio, factors cost the biases more than they can gain.
    min_factor_signal: float = 6
    # The most factors that Newton steps are given by default.
    max_rank: int = 16
    # Each further step converges better, and adds noise to all. Biases or patterns alone take half as many.
    steps: int = 8
    # A step's curvature gains this fraction of the prior variance, or weak directions would overshoot.
    damping: float = 0.1
    # A user's gradients are clipped to this fraction of their usual length.
    clip: float = 0.7

    # An item-item matrix cannot use who rated what, which says little once the usual user rates this
    # fraction of the items.
    dense_fraction: float = 0.25
    # The biases' share of the budget before an item-item matrix.
    bias_share: float = 0.35
    # The fraction of a rating's variance that other items can explain. The rest of the diagonal is noise.
    common_variance: float = 0.2


SETTINGS = RatingSettings()


def release_user_count(users: ProtectedUsers) -> float:
    count = users.count(NUMBER_SHARE)
    return max(float(count.value), count.scale, 1.0)


def _mean_of(total: Noisy, n_users: float, cap: float, usual: float) -> Tensor:
    """Return the users' mean of a statistic within ±`cap`, shrunk under a prior of 0 ± `usual`."""
    return (total.value / n_users / (1 + (total.scale / n_users / usual) ** 2)).clamp(-cap, cap)


def standardize(users: ProtectedRatings, n_users: float) -> tuple[ProtectedRatings, float, float]:
    """Release the mean and spread of ratings from -2 to 2, and return the ratings in those units too."""
    mean = float(_mean_of(users.mean_ratings(2, NUMBER_SHARE), n_users, 2, 2 / 3))
    excess = users.spreads(mean, 1, NUMBER_SHARE)
    # The spread is later a denominator, so it counts as no less than its own noise.
    spread = max(1 + float(_mean_of(excess, n_users, 1, 1 / 3)), excess.scale / n_users)
    return users.rescaled(mean, spread), mean, spread


@dataclass(frozen=True)
class ItemWeights:
    """What follows from the released counts. A user's `weights` for their items are scaled to length 1.

    `totals` estimates each item's sum of those scaled weights. `signal` is a signal-to-noise ratio: a typical
    item's total, over the noise at the whole budget.
    """

    n_users: float
    counts: Tensor
    weights: Tensor
    totals: Tensor
    signal: float

    @classmethod
    def of(cls, released: Noisy, n_users: float, noise_scale: float) -> "ItemWeights":
        # Most items' counts may be lost in the noise. Those are drawn to the mean of all such items.
        raw, scale = released
        unclear = raw < CLEAR * scale
        least = scale / math.sqrt(len(raw))
        usual = (raw @ unclear.double() / unclear.sum().clamp(min=1)).clamp(min=least)
        clarity = (raw.clamp(min=0) / (CLEAR * scale)) ** 4
        counts = usual + (raw - usual).clamp(min=0) * clarity / (1 + clarity)
        weights = counts.clamp(min=scale) ** WEIGHT_EXPONENT
        totals = counts * weights / (weights.square() @ counts / counts.sum()).sqrt()
        signal = max(float(totals.square().mean().sqrt()) - least, 0) / noise_scale
        return cls(n_users, counts, weights, totals, signal)

    @property
    def affordable_rank(self) -> float:
        """Each further factor thins the signal of all, so their number grows slowly with it."""
        return min(math.sqrt(self.signal), SETTINGS.max_rank)

    @property
    def mean_weight(self) -> float:
        """About 1/√t for the usual user with t ratings, because each user's squared weights add up to 1."""
        return min(self.n_users / float(self.totals.sum()), 1)

    def variances(self, privacy: Tensor | float, sampling: float) -> Tensor:
        """Return the variance of each item's weighted mean, from those of its sum's noise and of one term."""
        totals = self.totals[:, None]
        return (privacy + sampling * self.mean_weight * totals) / totals**2


def fit_ratings(
    users: ProtectedRatings, n_users: float, counts: Noisy | None, scale: Scale, rank: int | None, show: bool
) -> Fit:
    """Spend the rest of the budget. `counts` holds the items' counts, if selection has released them."""
    if not len(users.catalogue):
        return fit_without_items(users, scale)
    items = ItemWeights.of(counts or users.item_counts(COUNTS_SHARE), n_users, users.noise_scale())
    method, rank = _choose(items, rank)
    learner = _Learner(users, items, rank if method == "power" else 0)
    available = users.remaining - NUMBER_SHARE
    if method == "item-item":
        # Where every user rates much of the catalogue, the biases settle at once.
        learner.run(available * SETTINGS.bias_share, 2, show)
        learner.add_item_item_factors(rank, users.remaining - NUMBER_SHARE)
    elif method == "power":
        # Few ratings for each user lower the rank and slow convergence, so a lower rank gets more steps.
        n_steps = SETTINGS.steps * max((int(items.affordable_rank) + 1) / (rank + 1), 1)
        learner.run(available, round(n_steps), show)
    else:
        learner.run(available, SETTINGS.steps // 2, show)
    learner.refit_variances(users.solved(learner.model), users.remaining)
    fit = as_fit(method, users, learner.model, scale)
    # An unknown item has no factors, and a rare item's bias if that is below 0.
    fit.items.biases[-1] = min(float(learner.model.items[rarest_quarter(items.counts), 0].mean()), 0)
    fit.items.covariances[:, 0] = np.append(to_numpy(learner.bias_variances), START_VARIANCE)
    return replace(fit, trace=learner.tracer.trace, popularity=to_numpy(items.counts))


def fit_without_items(users: ProtectedUsers, scale: Scale) -> Fit:
    """Return the model for a selection that kept no item."""
    nothing = torch.zeros(0, 0, dtype=torch.float64, device=users.device)
    return as_fit("biases", users, model_of(nothing, nothing), scale)


def _choose(items: ItemWeights, rank: int | None) -> tuple[str, int]:
    """Return the method, and the rank unless the caller has given it."""
    if items.signal < 1:
        warnings.warn(
            "Too few users rated each item, so the released item side is mostly noise. Predictions will be "
            "near each user's own mean. More users, a shorter catalogue or a larger epsilon would help.",
            MostlyNoiseWarning,
            stacklevel=4,
        )
    n_items = len(items.counts)
    if rank == 0 or (rank is None and items.signal < SETTINGS.min_factor_signal):
        return "biases", 0
    per_user = items.mean_weight**-2
    is_dense = per_user >= SETTINGS.dense_fraction * n_items
    # An item-item matrix has noise in every entry, so it wins only when the signal exceeds the item count.
    if is_dense and n_items <= min(items.signal, COVARIANCE_COLUMNS):
        return "item-item", min(rank or DEFAULT_RANK, n_items)
    # Whatever the budget, a user's own factors need about two ratings each.
    return "power", min(rank or int(min(items.affordable_rank, per_user / 2 + 1)), n_items)


def _rising_shares(total: float, n_steps: int) -> list[float]:
    """Divide a share in the ratio 1 : 2 : 3 and so on, since later steps start from better estimates."""
    return [2 * total * step / (n_steps * (n_steps + 1)) for step in range(1, n_steps + 1)]


def _patterns(users: ProtectedUsers, items: ItemWeights, start: Tensor, tracer: Tracer) -> Tensor:
    """Embed who rated what, by reciprocal averaging: an item lies at the mean of its users, and vice versa.

    The columns have mean 0 and are orthonormal, over items weighed by their totals.
    """
    width = start.shape[1]
    mass = (items.totals / items.totals.sum())[:, None]
    patterns = start
    for share in _rising_shares(SETTINGS.pattern_share * width**2, SETTINGS.steps // 2):
        basis = patterns / items.weights[:, None]
        sums, scale = users.weight_step(items.weights, basis / basis.norm(dim=0).max(), share)
        means = (sums - mass * sums.sum(dim=0)) / items.totals[:, None]
        noise = items.variances(scale**2, 1 / width)
        # The variance of the true means is what noise does not explain, and at least the least noise.
        signal = ((mass**2 * (means.square() - noise)).mean() / mass.square().mean()).clamp(min=noise.min())
        patterns = orthonormalize(means * signal / (signal + noise) * mass.sqrt()) / mass.sqrt()
        tracer.note("patterns", patterns, scale)
    return patterns


def model_of(factors: Tensor, patterns: Tensor) -> PublicModel:
    """Return a model with these item factors, no item biases, and the first guess of the users' prior."""
    items = pad(factors, (1, 0))
    weights = items.new_zeros(1 + patterns.shape[1], items.shape[1])
    variances = pad(items.new_ones(factors.shape[1]), (1, 0), value=START_VARIANCE)
    return PublicModel(items, torch.zeros_like(items), patterns, weights, variances, START_NOISE)


class _Learner:
    """The model so far, and the pooled estimate of each item that the model shrinks.

    After each step, the users' factors have mean 0 and are white, and the items' are uncorrelated. So every
    column of the items can be shrunk by itself.
    """

    def __init__(self, users: ProtectedRatings, items: ItemWeights, rank: int) -> None:
        self._users = users
        self._items = items
        self.tracer = Tracer()
        n_items = len(items.counts)
        widest = min(items.affordable_rank, min(n_items, items.n_users) / ROWS_PER_PATTERN)
        width = int(widest) if rank else 0
        start = gaussian(users.rng, (n_items, max(rank, width)), users.device)
        if width:
            start[:, :width] = _patterns(users, items, start[:, :width], self.tracer)
        patterns = start[:, :width]
        # One rating is added to each count, or the regression would extrapolate far for an unrated item.
        logs = (items.counts + items.mean_weight).log()
        logs -= logs @ items.counts / items.counts.sum()
        self._features = torch.column_stack([torch.ones_like(logs), logs, patterns / max(width, 1) ** 0.5])
        # At first, all the factors together are taken to vary as much as the bias.
        guesses = pad(logs.new_ones(rank) / max(rank, 1), (1, 0), value=1.0)
        self._guesses = START_VARIANCE * guesses
        self.model = model_of(start[:, :rank] * self._guesses[1:].sqrt(), patterns)
        self._pooled = torch.zeros_like(self.model.items)
        self._pooled_noise = logs.new_zeros(rank + 1, rank + 1)

    def run(self, total: float, n_steps: int, show: bool) -> None:
        """Spend the share `total` on Newton steps, and pool them with more weight on the later ones."""
        has_factors = len(self._guesses) > 1
        shares = _rising_shares(total, n_steps)
        weights = [share ** (2 if has_factors else 1) for share in shares]
        for step, share in enumerate(track(shares, n_steps, "Fitting", show)):
            solved = self._users.solved(self.model)
            self.refit_variances(solved, share * 2 * NUMBER_SHARE)
            root = self._refit_prior_mean(solved, share * COUNTS_SHARE)
            rest = share * (1 - 2 * NUMBER_SHARE - COUNTS_SHARE)
            scale = self._pool_step(solved, root, weights[step] / sum(weights[: step + 1]), rest)
            self._whiten(root)
            # The fit settles in its last step, and in the later half of any steps beyond the usual number.
            self._shrink(is_settling=2 * (step + 1) >= n_steps + SETTINGS.steps)
            self.tracer.note("factors" if has_factors else "biases", self.model.items, scale)

    def refit_variances(self, solved: ProtectedRatings, share: float) -> None:
        """Take an EM step on the variances of the users' prior and of the noise."""
        model = self.model
        cap = math.sqrt(len(model.prior_variances) + 1)
        changes = solved.variance_changes(cap, share)
        ratios = _mean_of(changes, self._items.n_users, 1, SETTINGS.variance_change).exp()
        noise = max(model.noise * float(ratios[-1]), SETTINGS.min_noise)
        self.model = replace(model, prior_variances=model.prior_variances * ratios[:-1], noise=noise)

    def _refit_prior_mean(self, solved: ProtectedRatings, share: float) -> Tensor:
        """Regress the users on their features. Return the Cholesky factor of the items' damped curvature.

        That curvature is the users' mean of ddᵀ, for d = [1, factors].
        """
        weights = self.model.prior_weights
        n, size = weights.shape
        # The features have the squared length 2, and a deviation about `size`. Each gets half of length 1.
        scales = torch.cat([weights.new_full((n,), 2.0), weights.new_full((size,), size)]).mul(2).rsqrt()
        gram, scale = solved.user_moments(scales, share)
        n_users = max(float(gram[0, 0] / scales[0] ** 2), self._items.n_users / 2)
        moments = gram / scales.outer(scales) / n_users
        ridge = (1 + 2 * noise_edge(scale, n) / float(scales[0] * scales[-1])) / n_users
        covariance = _positive_part(moments[:n, :n])
        covariance.diagonal().add_(ridge)
        refitted = weights + torch.linalg.solve(covariance, moments[:n, n:])
        self.model = replace(self.model, prior_weights=refitted)

        mean = pad(moments[0, :n] @ refitted[:, 1:], (1, 0), value=1.0)
        to_factors = torch.cat([weights, torch.eye(size, dtype=gram.dtype, device=gram.device)])[:, 1:]
        spread = _positive_part(to_factors.T @ moments @ to_factors - mean[1:].outer(mean[1:]))
        spread.diagonal().add_(SETTINGS.damping * self.model.prior_variances[1:])
        return torch.column_stack([mean, pad(torch.linalg.cholesky(spread), (0, 0, 1, 0))])

    def _pool_step(self, solved: ProtectedRatings, root: Tensor, weight: float, share: float) -> float:
        """Release the items' gradients, and give the step's result this `weight`. Return the noise scale."""
        # Divide a user's squared length among the columns. An error in the bias costs most, so it gets more.
        parts = pad(root.new_ones(len(root) - 1), (1, 0), value=math.sqrt(len(root)))
        scales = (parts / parts.sum()).sqrt() / root.norm(dim=1)
        cap = SETTINGS.clip * math.sqrt(self.model.noise)
        sums, scale = solved.item_gradients(self._items.weights, scales, cap, share)
        # The clip shortens nearly every user's term by the same fraction, which is undone.
        newton = torch.cholesky_inverse(root) / scales[:, None] / SETTINGS.clip
        estimate = self.model.items + sums @ newton / self._items.totals[:, None]
        # Pooling averages privacy noise away. Without that noise, the past counts half as much.
        privacy = float(self._pooled_noise.diagonal().mean())
        sampling = self.model.noise * self._items.mean_weight * float(self._items.totals.mean())
        weight += (1 - weight) / 2 * sampling / (sampling + privacy)
        self._pooled = self._pooled.lerp(estimate, weight)
        self._pooled_noise *= (1 - weight) ** 2
        self._pooled_noise += (weight * scale) ** 2 * newton.T @ newton
        return scale

    def _whiten(self, root: Tensor) -> None:
        """Change coordinates so that the curvature is I and the items' factors are uncorrelated."""
        model = self.model
        noise = self._items.variances(self._pooled_noise.diagonal().mean(), model.noise)
        weighted = self._pooled @ root[:, 1:] / (noise + START_VARIANCE)
        rotation = torch.linalg.eigh(weighted.T @ weighted).eigenvectors.flip(1)
        signs = fix_signs(rotation) if len(rotation) else 1
        change = torch.column_stack([root[:, 0], root[:, 1:] @ (rotation * signs)])
        self._pooled = self._pooled @ change
        self._pooled_noise = change.T @ self._pooled_noise @ change
        # The users change by the inverse. Their mean factors have moved into the items' biases.
        inverse = torch.block_diag(change[:1, :1], torch.linalg.inv(change[1:, 1:]))
        weights = model.prior_weights.clone()
        weights[0, 1:] -= root[1:, 0]
        variances = inverse.square() @ model.prior_variances
        self.model = replace(model, prior_weights=weights @ inverse.T, prior_variances=variances)

    def _shrink(self, is_settling: bool) -> None:
        """Shrink each column toward its regression on the items' features, by empirical Bayes.

        An item's noise is that of privacy plus that of having few raters. A column with no more variance than
        its noise shrinks wholly, so the rank is only a cap.
        """
        features = self._features
        noise = self._items.variances(self._pooled_noise.diagonal(), self.model.noise)
        guesses = signal = self._guesses
        is_bias = torch.arange(len(guesses), device=guesses.device) == 0
        # Until the fit settles, a factor keeps at least its first variance, so that it can still grow.
        floors = torch.where(is_bias | is_settling, 0, guesses)
        # The second pass weighs the items by the variance that the first has found.
        for _ in range(2):
            precisions = 1 / (noise + signal)
            grams = torch.stack([features.T * column @ features for column in precisions.T])
            grams.diagonal(dim1=1, dim2=2).add_(1 / guesses[:, None])
            fitted = features @ torch.linalg.solve(grams, (precisions * self._pooled).T @ features).T
            # A weighted moment estimate, under a prior of guess ± guess for the bias and 0 ± guess otherwise.
            information = precisions.square() / 2
            excess = (information * ((self._pooled - fitted).square() - noise)).sum(dim=0)
            excess[0] += 1 / guesses[0]
            signal = (excess / (information.sum(dim=0) + guesses**-2)).clamp(min=floors)
        kept = signal / (signal + noise)
        sampling = kept * self._items.variances(0, self.model.noise)
        self.model = replace(self.model, items=fitted.lerp(self._pooled, kept), item_variances=sampling)
        self.bias_variances = kept[:, 0] * noise[:, 0]

    def add_item_item_factors(self, rank: int, share: float) -> None:
        """Release the items' correlations once, and take as factors those that stand above the noise."""
        items = self._items
        solved = self._users.solved(self.model)
        products = solved.error_gram(items.weights, share * (1 - COUNTS_SHARE))
        weights = solved.weight_gram(items.weights, share * COUNTS_SHARE)

        # Symmetric noise has half the variance off the diagonal.
        denominators = weights.value.clamp(min=CLEAR * weights.scale / math.sqrt(2))
        correlations = (products.value / denominators).fill_diagonal_(SETTINGS.common_variance)
        variances = (products.scale**2 / 2 + denominators * items.mean_weight**2) / denominators**2
        # Well-measured items count for more, or the noisiest would supply the leading eigenvectors.
        weighting = denominators.mean(dim=1).sqrt()
        edge = 2 * (variances * weighting.outer(weighting) ** 2).sum(dim=1).mean().sqrt()
        values, vectors = (
            each.flip(-1)[..., :rank] for each in torch.linalg.eigh(correlations * weighting.outer(weighting))
        )
        # The least-squares estimate of a spike in symmetric noise: 0 up to the edge, then √(λ² − edge²).
        values = (values.clamp(min=edge) ** 2 - edge**2).clamp(min=0).sqrt()
        factors = vectors * fix_signs(vectors) * values.sqrt() / weighting[:, None]
        self.tracer.note("item-item", vectors, products.scale)
        model = model_of(factors, self.model.patterns)
        model.items[:, :1] = self.model.items
        self.model = model


def _positive_part(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=0) @ vectors.T


def as_fit(method: str, users: ProtectedUsers, model: PublicModel, scale: Scale) -> Fit:
    """Return `model` in the form that is saved, with a row of zeros for an unknown item."""
    means, variances, patterns = (
        to_numpy(pad(rows, (0, 0, 0, 1))) for rows in (model.items, model.item_variances, model.patterns)
    )
    # A stored prior has a weight for the user's log count too, which gains a private model nothing.
    weights = np.insert(to_numpy(model.prior_weights), 1, 0, axis=0)
    prior = Prior(weights, to_numpy(model.prior_variances.diag()), patterns, np.zeros(2))
    first, second = np.triu_indices(means.shape[1])
    items = Posterior(means, np.where(first == second, variances[:, first], 0))
    unknown_user = Posterior(weights[:1], prior.covariance[None, first, second])
    return Fit(method, users.catalogue, items, unknown_user, prior, model.noise, scale, ())
