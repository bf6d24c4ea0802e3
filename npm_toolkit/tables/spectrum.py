"""The principal components of released moments, with errors from a parametric bootstrap.

The bootstrap takes the release, less its noise, for the table's own matrix. It releases that again many times
under the error model of `Moments`, and sees how far the components move. All of it is post-processing.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.shrinkage import denoised_spectrum
from npm_toolkit.linalg.subspaces import torch_product, varimax
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd.by_row import denoised_iterates
from npm_toolkit.svd.solution import Request, Solution, reconcile
from npm_toolkit.tables.moments import SETTINGS, Marginals, Moments
from npm_toolkit.tables.preparation import Preparation

# A 95% interval reaches this many standard errors to either side.
Z_95 = 1.96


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

    def judged(self, marginals: Marginals) -> "Components":
        """Allow for columns that were not measured, and make the floor agree with the alignments."""
        d, k = self.vectors.shape
        # Such a column may hold anything, and so may change every component.
        missed = marginals.unmeasured
        trust = (1 - missed @ self.vectors**2 / 2) * (1 - missed.mean() / 2)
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
    """Released `moments` in the units of an analysis, and a best guess at the table's own eigenpairs.

    `weights` shrinks the covariances of the noisier columns. `noise` is that of a typical entry of `matrix`,
    or 0 if it has been taken out already.
    """

    moments: Moments
    standardize: bool
    weights: np.ndarray
    matrix: np.ndarray
    noise: float
    values: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, moments: Moments, standardize: bool) -> "Spectrum":
        # The noise is taken out in the units of the release, where it is about even.
        units = moments.units(moments.standardized)
        noise = moments.noise / units
        usual = np.median(noise if moments.is_level.all() else noise[~moments.is_level])
        weights = np.ones(len(units))
        if moments.standardized:
            # A Wiener filter, relative to the usual column's.
            ratios = (SETTINGS.usual_correlation**2 + usual**4) / (
                SETTINGS.usual_correlation**2 + (usual * noise) ** 2
            )
            weights = np.sqrt(np.minimum(ratios, 1))
        matrix = _shrunk(moments.matrix / np.outer(units, units), weights)
        typical = math.sqrt(np.mean(np.outer(weights * noise, weights * noise) ** 2 * moments.is_noisy))
        released, axes = _eigenpairs(matrix)
        values = denoised_spectrum(torch.from_numpy(released), typical).numpy()
        # Noise spreads eigenvalues, so denoising must not raise a large one, as it would beside many ties.
        values = np.minimum(values, np.maximum(released, max(released.mean(), 0)))
        found = cls(moments, standardize, weights, matrix, typical, values, axes)
        if standardize == moments.standardized:
            return found
        units = moments.units(standardize)
        matrix = found.in_own_units() / np.outer(units, units)
        values, axes = _eigenpairs(matrix)
        return cls(moments, standardize, weights, matrix, 0.0, np.maximum(values, 0), axes)

    @cached_property
    def denoised(self) -> np.ndarray:
        """The matrix that the bootstrap takes for the truth. It is positive semidefinite."""
        return torch_product(self.axes * self.values, self.axes.T)

    def in_own_units(self) -> np.ndarray:
        """Return `denoised` with each column's own variance, which is known better than its covariances."""
        moments = self.moments
        matrix = self.denoised.copy()
        factors = np.sqrt(moments.variance * moments.present / np.maximum(matrix.diagonal(), self.noise))
        matrix *= np.outer(factors, factors)
        np.fill_diagonal(matrix, moments.variance * moments.present)
        return matrix

    @property
    def n_for_intervals(self) -> int:
        return int(np.clip(SETTINGS.interval_entries // len(self.matrix) ** 2, *SETTINGS.interval_replicates))

    def n_significant(self) -> int:
        """Count the components that stand above privacy noise and sampling noise, by parallel analysis.

        Each eigenvalue is compared with the same one of independent columns, released alike (Horn, 1965).
        """
        d = len(self.matrix)
        n = self.moments.count
        count = self.n_for_intervals
        between = self.moments.is_noisy & ~np.eye(d, dtype=bool)
        independent = np.where(between, 0, self.matrix)
        spreads = np.sqrt(independent.diagonal().clip(min=0))
        halves = np.random.default_rng(1).normal(size=(count, d, d)) * np.outer(spreads, spreads) * between
        errors = self.moments.simulated(self.standardize, independent, count) - independent
        sampled = independent + _shrunk(errors, self.weights) + (halves + halves.mT) / math.sqrt(2 * n)
        # Gaussian errors lack the second-order term of the Marchenko–Pastur edge.
        limits = np.quantile(np.linalg.eigvalsh(sampled), 0.95, axis=0) + np.sum(spreads**2) / n
        clear = (np.linalg.eigvalsh(self.matrix) > limits)[::-1] & (self.values > self.noise_floor)
        return int(clear.cumprod().sum())

    def loading_errors(self, vectors: np.ndarray, rotated: bool) -> np.ndarray:
        """Return the standard error of each entry of the leading `vectors`, up to their signs."""
        target, replicates = self._matched(vectors, self.n_for_intervals, rotated)
        return np.sqrt(np.mean((replicates - target) ** 2, axis=0) + (vectors - target) ** 2)

    def rotated(self, found: Components) -> Components:
        """Turn the components within their span by varimax, and bootstrap how well each is then known."""
        vectors = varimax(found.vectors)
        squares = np.square(found.vectors.T @ vectors)
        order = np.argsort(-found.variances @ squares)
        vectors = vectors[:, order]
        squares = squares[:, order]
        target, replicates = self._matched(vectors, self.n_for_intervals, rotated=True)
        cosines = _typical(np.square((replicates * target).sum(axis=1)))
        alignment = found.alignment @ squares
        own = np.minimum(cosines, alignment)
        variances = found.variances @ squares
        # A rotation that is in doubt mixes the variances.
        errors = np.hypot(found.variance_errors @ squares, np.sqrt(1 - own) * found.variances.std())
        return replace(
            found,
            vectors=vectors,
            variances=variances,
            variance_errors=errors,
            alignment=alignment,
            component_alignment=own,
        )

    def _matched(self, vectors: np.ndarray, count: int, rotated: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the bootstrap's true components and their replicates, ordered and signed like `vectors`."""
        k = vectors.shape[1]
        bases = np.concatenate([self.axes[None, :, :k], self.replicates(count)[1][..., :k]])
        if rotated:
            # The orthogonal Procrustes solution starts each at the optimum that corresponds to ours.
            left, _, right = np.linalg.svd(bases.mT @ vectors)
            bases = varimax(bases @ left @ right)
        bases = bases * np.where((bases * vectors).sum(axis=1, keepdims=True) < 0, -1, 1)
        return bases[0], bases[1:]

    def simulated(self, count: int) -> np.ndarray:
        """Return `count` matrices that could have been found, if `denoised` were the table's own."""
        truth = self.denoised
        return truth + _shrunk(self.moments.simulated(self.standardize, truth, count) - truth, self.weights)

    def replicates(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and eigenvectors of `simulated`, largest first."""
        matrices = self.simulated(count)
        size = abs(matrices).max() or 1.0
        # A few digits will do, and this is most of the time.
        values, vectors = _eigenpairs((matrices / size).astype(np.float32))
        return size * values.astype(np.float64), vectors

    def components(self, k: int) -> Components:
        """Run the power method on the release, and bootstrap the errors of its first `k` vectors."""
        d = len(self.matrix)
        released = Noisy(torch.from_numpy(self.matrix), math.sqrt(2) * self.noise)
        iterates = denoised_iterates(released, torch.from_numpy(self.axes), Request(k, refine=self.noise > 0))
        values, vectors = self.replicates(
            min(1 + SETTINGS.bootstrap_entries // d**2, SETTINGS.most_replicates)
        )
        overlaps = np.square(self.axes[:, :k].T @ vectors[..., :k])
        own = _typical(overlaps.diagonal(axis1=1, axis2=2))
        errors, floor = self._eigenvalue_errors(k)
        # Where noise mixes a component with others, the bias that was taken off its value is in doubt too.
        bias = values[:, :k].mean(axis=0) - self.values[:k]
        found = Components(
            iterates[-1].basis[:, :k].numpy(),
            self.values[:k],
            np.hypot(errors, (1 - own) * bias / 2),
            _typical(overlaps.sum(axis=1)),
            own,
            floor,
            self.total_variance,
            tuple(iterate.record("covariance") for iterate in iterates),
        )
        return found.judged(self.moments)

    @property
    def total_variance(self) -> float:
        return float(self.values.sum()) or 1.0

    @property
    def noise_floor(self) -> float:
        return self._eigenvalue_errors(1)[1]

    def _eigenvalue_errors(self, k: int) -> tuple[np.ndarray, float]:
        """An error E moves an eigenvalue by vᵀEv, to first order. Also return ‖Ev‖ for a random v."""
        deviations, by_column, overall = self.moments.errors(self.standardize, self.denoised)
        squares = self.axes[:, :k] ** 2
        # Standardizing fixes the diagonal, so that only the rest of an eigenvalue can move.
        movable = squares * (self.values[:k] - self.standardize * self.matrix.diagonal()[:, None])
        variance = 2 * (squares * (deviations**2 @ squares)).sum(axis=0)
        variance += np.square(2 * movable * by_column[:, None]).sum(axis=0)
        variance += np.square(SETTINGS.eigenvalue_error * self.moments.distortion @ abs(movable))
        variance += np.square(overall * self.values[:k])
        floor = np.linalg.norm(_shrunk(deviations, self.weights), axis=1).mean()
        return np.sqrt(variance), float(floor)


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
    # Clipping takes most from the strongest directions.
    parts = variances / max(total, variances.sum())
    flattening = lengths.flattening(radius, float(parts @ parts))
    variances *= (1 + 2 * flattening * parts) / (1 + 2 * flattening * parts @ parts)
    # The centre's error adds up to this variance, in a direction that is not known.
    offset = prepared.centre_error**2 * lengths.mean_square()
    turn = np.hypot(marginals.distortion / 2, prepared.standardized * marginals.scale_error) ** 2 @ vectors**2
    relative = np.hypot(marginals.total_error, SETTINGS.eigenvalue_error * lengths.distortion(radius))
    errors = np.sqrt((noise * (2 * values + noise) / divisor) ** 2 + (relative * variances) ** 2 + offset**2)
    alignment = alignment / (1 + turn) * (1 - offset / np.maximum(variances, offset or 1.0))
    # Two components mix by about the error of an entry between them, over their gap.
    spread = (errors**2 + turn * variances**2)[:, None] / 2
    gaps = np.subtract.outer(variances, variances) ** 2
    mixing = np.divide(spread, gaps, out=np.ones_like(gaps), where=gaps > spread)
    np.fill_diagonal(mixing, 0)
    own = alignment / (1 + mixing.sum(axis=1))
    floor = max(solution.noise_floor**2 / divisor, offset)
    total = max(total, float(variances.sum()))
    return Components(vectors, variances, errors, alignment, own, floor, total, solution.trace).judged(
        marginals
    )


def _typical(replicates: np.ndarray) -> np.ndarray:
    """The median errs least on average. The mean keeps it from vouching for what often goes wrong."""
    return np.minimum(np.median(replicates, axis=0), replicates.mean(axis=0) + 0.05)


def _eigenpairs(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrices))
    return values.flip(-1).numpy(), vectors.flip(-1).numpy()


def _shrunk(matrices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    factors = np.outer(weights, weights)
    np.fill_diagonal(factors, 1)
    return matrices * factors
