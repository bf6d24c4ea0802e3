"""The principal components of estimated moments, with their errors. All of it is post-processing."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.subspaces import torch_product, varimax
from npm_toolkit.svd.covariance import ReleasedMatrix, decreasing_eigenpairs
from npm_toolkit.svd.public import Prior
from npm_toolkit.svd.solution import Solution, reconcile
from npm_toolkit.tables.moments import CLEAR, Errors, Marginals, Moments, categories
from npm_toolkit.tables.preparation import Preparation

# The prior deviation of a correlation, in the Wiener filter that shrinks the noisier entries.
_USUAL_CORRELATION = 0.15
# The bootstrap for intervals has _INTERVAL_ENTRIES / d² replicates, within _INTERVAL_REPLICATES.
_INTERVAL_ENTRIES = 400_000
_INTERVAL_REPLICATES = 12, 300


@dataclass(frozen=True, eq=False)
class Components:
    """Unit `vectors` as columns, largest variance first, and for each how far it can be trusted.

    Attributes
    ----------
    variances, variance_errors : arrays of shape (k,)
        Estimates of the table's own leading eigenvalues, and their standard errors.
    alignment, component_alignment : arrays of shape (k,)
        The squared cosine with the span of the true leading k, and with the true component of the same rank.
    noise_floor : float
        A component with less variance than this is mostly noise.
    total_variance : float
    """

    vectors: np.ndarray
    variances: np.ndarray
    variance_errors: np.ndarray
    alignment: np.ndarray
    component_alignment: np.ndarray
    noise_floor: float
    total_variance: float
    trace: Trace

    def first(self, k: int) -> "Components":
        arrays = {name: value[..., :k] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def judged(self, marginals: Marginals, standardize: bool) -> "Components":
        """Allow for columns that were not measured, and make the floor agree with the alignments."""
        d, k = self.vectors.shape
        # An unmeasured column may hold anything, and so may change every component.
        missed = marginals.unmeasured
        trust = (1 - missed @ self.vectors**2 / 2) * (1 - missed.mean() / 2)
        # The mean's noise adds the variance ‖noise‖² in an unknown direction. A standardized release is
        # exempt, since it measured each column's variance separately.
        if not marginals.standardized:
            offset = np.square(marginals.mean_noise / marginals.units(standardize)).sum()
            trust *= 1 - (offset / np.maximum(self.variances, offset or 1.0)) ** 2
        alignment = k / d + trust * (self.alignment - k / d)
        noisy = (self.variances < self.noise_floor) & (alignment < 0.5 + k / d)
        tensor = torch.from_numpy
        floor, _, agreed = reconcile(
            tensor(self.variances), self.noise_floor, tensor(noisy), tensor(alignment), d
        )
        own = np.clip(trust * self.component_alignment, 1 / d, agreed.numpy())
        return replace(self, alignment=agreed.numpy(), component_alignment=own, noise_floor=floor)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Estimated `moments` in the units of an analysis. `weights` shrinks the noisier columns' covariances."""

    moments: Moments
    standardize: bool
    weights: np.ndarray
    released: ReleasedMatrix

    @classmethod
    def of(cls, moments: Moments, standardize: bool) -> "Spectrum":
        # The noise is taken out in the units of the release, where it is about even.
        units = moments.units(moments.standardized)
        noise = moments.noise / np.outer(units, units)
        weights = np.ones_like(noise)
        matrix = moments.matrix / np.outer(units, units)
        prior = None
        if moments.public is not None and moments.n_public:
            sizes = np.linalg.norm(moments.public, axis=0)
            prior = Prior(
                torch.from_numpy(moments.public / sizes), torch.from_numpy(sizes**2), moments.n_public
            )
        if moments.standardized:
            # A Wiener filter, scaled to 1 at the median noise. The separately measured variances stay.
            expected, spread = _expected(moments, matrix, noise)
            usual = np.median(noise.diagonal())
            weights = np.minimum((spread**2 + usual**2) / (spread**2 + noise**2), 1)
            # A column that was not measured may be constant. Its correlations count if they stand out.
            squares = (
                np.divide(matrix, noise, where=~moments.same_variable & (noise > 0), out=np.ones_like(noise))
                ** 2
            )
            varies = ~moments.unmeasured | (squares.mean(axis=1) > 1 + CLEAR * math.sqrt(2 / len(units)))
            weights *= np.outer(varies, varies) | np.eye(len(units), dtype=bool)
            matrix = np.where(
                np.eye(len(units), dtype=bool), matrix, expected + weights * (matrix - expected)
            )
        # Two levels of one category have their covariance from their shares, and not from the release.
        measured = (weights * noise)[~moments.same_variable | np.eye(len(units), dtype=bool)]
        released = ReleasedMatrix.of(torch.from_numpy(matrix), math.sqrt(np.mean(measured**2)), prior)
        found = cls(moments, moments.standardized, weights, released)
        if standardize == moments.standardized:
            return found
        units = moments.units(standardize)
        matrix = torch.from_numpy(found.in_own_units() / np.outer(units, units))
        return cls(moments, standardize, weights, ReleasedMatrix.of(matrix, 0.0))

    @property
    def values(self) -> np.ndarray:
        return self.released.values.numpy()

    @property
    def total_variance(self) -> float:
        return float(self.values.sum()) or 1.0

    @cached_property
    def denoised(self) -> np.ndarray:
        """The best guess at the table's own matrix. It is positive semidefinite."""
        axes = self.released.axes.numpy()
        return torch_product(axes * self.values, axes.T)

    def in_own_units(self) -> np.ndarray:
        """Return `denoised` with each column's own variance, which is known better than its covariances."""
        # Without pairs, as in format 3, the matrix is that of values filled with their means.
        variance = self.moments.variance * (self.moments.present if self.moments.pairs is None else 1)
        units = self.moments.units(self.standardize)
        matrix = self.denoised * np.outer(units, units)
        least = self.released.noise * units**2
        # A category's 0/1 columns add up to 1, so their covariances add up to 0. Restore that constraint.
        for levels in categories(len(units), self.moments.n_levels):
            if math.isclose(self.moments.mean[levels].sum(), 1):
                least[levels] = least[levels].min() * np.finfo(float).eps
                parts = variance[levels] / variance[levels].sum()
                for side in matrix, matrix.T:
                    side[levels] -= np.outer(parts, side[levels].sum(axis=0))
        factors = np.sqrt(variance / np.maximum(matrix.diagonal(), least))
        matrix *= np.outer(factors, factors)
        np.fill_diagonal(matrix, variance)
        return matrix

    @cached_property
    def noise_floor(self) -> float:
        """The typical ‖Ev‖, for the noise matrix E and a random unit vector v."""
        units = self.moments.units(self.standardize)
        return float(
            np.linalg.norm(self.weights * self.moments.noise / np.outer(units, units), axis=1).mean()
        )

    def components(self, k: int) -> Components:
        """Return the first `k` components."""

        def errors(truth: torch.Tensor, count: int) -> torch.Tensor:
            return torch.from_numpy(self._drawn(truth.numpy(), count, sampling=False))

        found = self.released.eigenvectors(k, errors)
        vectors, values, own = found.vectors.numpy(), self.values[:k], found.own_alignment.numpy()
        # An error E moves an eigenvalue by vᵀEv, and mixing with other components by up to their gap.
        variance = (
            self._errors(self.released.matrix.numpy(), sampling=False).variance(vectors, vectors).clip(min=0)
        )
        variance += (values * (0 if self.standardize else self.moments.total_error)) ** 2
        variance += (1 - own) * (values - found.quotients.numpy()) ** 2
        parts = vectors, values, np.sqrt(variance), found.alignment.numpy(), own
        return Components(*parts, self.noise_floor, self.total_variance, found.trace).judged(
            self.moments, self.standardize
        )

    def n_significant(self) -> int:
        """Count the components that stand above privacy noise and sampling noise, by parallel analysis.

        Eigenvalue j must exceed the 95th percentile of eigenvalue j for independent columns (Horn, 1965).
        """
        matrix = self.released.matrix.numpy()
        independent = matrix * self.moments.same_variable
        sampled = independent + self._drawn(independent, self._n_replicates, sampling=True)
        # Gaussian errors lack the second-order term of the Marchenko–Pastur edge.
        limits = np.quantile(np.linalg.eigvalsh(sampled), 0.95, axis=0) + matrix.trace() / self.moments.count
        clear = (np.linalg.eigvalsh(matrix) > limits)[::-1] & (self.values > self.noise_floor)
        return int(clear.cumprod().sum())

    def loading_errors(self, vectors: np.ndarray, rotated: bool, sampling: bool) -> np.ndarray:
        """Return the standard error of each entry of the leading `vectors`, up to their signs."""
        target, replicates = self._matched(vectors, rotated, sampling)
        return np.sqrt(np.mean((replicates - target) ** 2, axis=0) + (vectors - target) ** 2)

    def rotated(self, found: Components) -> Components:
        """Turn the components within their span by varimax, and bootstrap how well each is then known."""
        vectors = varimax(found.vectors)
        squares = np.square(found.vectors.T @ vectors)
        order = np.argsort(-found.variances @ squares)
        vectors = vectors[:, order]
        squares = squares[:, order]
        target, replicates = self._matched(vectors, rotated=True, sampling=False)
        alignment = found.alignment @ squares
        own = np.minimum(np.square((replicates * target).sum(axis=1)).mean(axis=0), alignment)
        # An uncertain rotation mixes the components' variances, which adds to their errors.
        errors = np.hypot(found.variance_errors @ squares, np.sqrt(1 - own) * found.variances.std())
        return replace(
            found,
            vectors=vectors,
            variances=found.variances @ squares,
            variance_errors=errors,
            alignment=alignment,
            component_alignment=own,
        )

    @property
    def _n_replicates(self) -> int:
        return int(np.clip(_INTERVAL_ENTRIES // len(self.values) ** 2, *_INTERVAL_REPLICATES))

    def _errors(self, truth: np.ndarray, sampling: bool) -> Errors:
        errors = self.moments.errors(truth, self.moments.units(self.standardize), sampling)
        return replace(errors, noise=errors.noise * self.weights)

    def _drawn(self, truth: np.ndarray, count: int, sampling: bool) -> np.ndarray:
        """Draw `count` error matrices, taking `truth` as the table's exact matrix."""
        errors = self._errors(truth, sampling).drawn(count)
        if not self.standardize:
            return errors
        # Standardizing turns relative errors r of the variances into the error −Cᵢⱼ(rᵢ + rⱼ)/2 of entry i, j.
        diagonal = truth.diagonal().clip(min=np.finfo(float).tiny)
        relative = np.clip(errors.diagonal(axis1=1, axis2=2), -diagonal, diagonal) / diagonal
        errors -= truth * (relative[:, :, None] + relative[:, None]) / 2
        errors[:, self.moments.same_variable] = 0
        return errors

    def _matched(self, vectors: np.ndarray, rotated: bool, sampling: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the bootstrap's true components and their replicates, ordered and signed like `vectors`."""
        k = vectors.shape[1]
        matrices = torch.from_numpy(self.denoised + self._drawn(self.denoised, self._n_replicates, sampling))
        # float32 is accurate enough, and these decompositions take most of the time.
        found = decreasing_eigenpairs((matrices / self.total_variance).float())[1][..., :k]
        bases = torch.cat([self.released.axes[None, :, :k], found]).numpy()
        if rotated:
            # Start varimax from the Procrustes rotation toward `vectors`, so it finds the matching optimum.
            left, _, right = np.linalg.svd(bases.mT @ vectors)
            bases = varimax((bases @ left @ right).astype(np.float32))
        bases = bases * np.where((bases * vectors).sum(axis=1, keepdims=True) < 0, -1, 1)
        return bases[0], bases[1:]


def _expected(moments: Moments, matrix: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray | float, float]:
    """Return what each correlation is expected to be before its release, and how far it usually is from that.

    That is 0, or else the multiple of the public rows' correlations which fits the released ones best.
    """
    if moments.public is None or not moments.n_public:
        return 0.0, _USUAL_CORRELATION
    public = moments.public @ moments.public.T * matrix.trace()
    precision = ~moments.same_variable / (noise**2 + 1 / moments.n_public)
    slope = np.clip((precision * public * matrix).sum() / ((precision * public**2).sum() + 1), 0, 1)
    misfit = (precision**2 * ((matrix - slope * public) ** 2 - noise**2)).sum() / ((precision**2).sum() or 1)
    return slope * public, math.sqrt(max(misfit, 1 / moments.n_public))


def iterated_components(solution: Solution, prepared: Preparation, marginals: Marginals) -> Components:
    """Add the errors of the preparation to those of a mechanism that released no covariance."""
    lengths, radius = prepared.lengths, prepared.radius
    vectors, values, noise, alignment = (
        part.cpu().numpy()
        for part in (solution.right, solution.values, solution.value_noise, solution.alignment)
    )
    total = float(
        (marginals.variance * marginals.present / marginals.units(prepared.standardized) ** 2).sum()
    )
    divisor = prepared.count * lengths.kept_fraction(radius)
    variances = values**2 / divisor
    # Clipping divided a direction's variance by 1 + 2ηp, for its share p: see `Lengths.flattening`.
    parts = variances / max(total, variances.sum())
    flattening = lengths.flattening(radius, float(parts @ parts))
    variances *= (1 + 2 * flattening * parts) / (1 + 2 * flattening * parts @ parts)
    # The centre's error adds the variance ‖error‖², in an unknown direction.
    offset = prepared.centre_error**2 * lengths.mean_square()
    # As in `moments.py`, a component's removed or unseen fraction f is modelled as Wishart, so its relative
    # variance is 2f² / degrees of freedom.
    doubted = ((marginals.removed + marginals.unseen) / marginals.variance).clip(max=1) @ vectors**2
    turn = doubted**2 * 2 / min(marginals.freedom, total / variances.mean() + 1 if variances.any() else 1)
    relative = np.sqrt(marginals.total_error**2 + turn)
    errors = np.sqrt((noise * (2 * values + noise) / divisor) ** 2 + (relative * variances) ** 2 + offset**2)
    alignment = alignment / (1 + turn) * (1 - offset / np.maximum(variances, offset or 1.0))
    # Components i and j mix by the angle Eᵢⱼ / (λᵢ − λⱼ), to first order in the error E.
    spread = errors[:, None] ** 2 / 2
    gaps = np.subtract.outer(variances, variances) ** 2
    mixing = np.divide(spread, gaps, out=np.ones_like(gaps), where=gaps > spread)
    np.fill_diagonal(mixing, 0)
    own = alignment / (1 + mixing.sum(axis=1))
    floor = max(solution.noise_floor**2 / divisor, offset)
    total = max(total, float(variances.sum()))
    return Components(vectors, variances, errors, alignment, own, floor, total, solution.trace).judged(
        marginals, prepared.standardized
    )
