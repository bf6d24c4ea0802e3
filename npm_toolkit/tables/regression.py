"""Linear regression and discriminant analysis from a released covariance. All of it is post-processing."""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from npm_toolkit.data.frames import column_names
from npm_toolkit.data.schema import Schema
from npm_toolkit.pickling import Pickled
from npm_toolkit.tables.spectrum import Z_95, Spectrum
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Matrix

if TYPE_CHECKING:
    from npm_toolkit.tables.covariance import PrivateCovariance

# ruff: noqa: SLF001


@dataclass(frozen=True)
class RegressionSettings:
    # A predictor's ridge is this many times the length of the error in its row of correlations.
    ridge: float = 0.7
    # A predictor with no effect gets 1 + 1 / this times the ridge of a usual one.
    evenness: float = 0.5
    # The ridge for a predictor whose variance lay mostly beyond the clipping grows with this factor.
    tail_ridge: float = 2.0
    # Clipping moves a column's scale by about this fraction of its distortion.
    scale_error: float = 0.5
    # Levels whose frequencies add up to this are taken to be all that there are.
    exhaustive: float = 0.95


SETTINGS = RegressionSettings()


class Regression(Pickled):
    """A linear model from `PrivateCovariance.regression`. It may be published with the release.

    It estimates least squares on the table, with a ridge that the known noise sets. The intervals cover
    privacy noise, clipping and the ridge. They are about this table, and leave out sampling error.

    Attributes
    ----------
    target
        The column that is predicted. If the release took its logarithm, so does the model.
    column_names_ : list
        The predictors. Where a category's levels cover everyone, the first is the reference and is left out.
    coef_, intercept_
        In the columns' own units. With a category as the target, there is a row for each of `classes_`: its
        discriminant function, whose softmax gives the class probabilities.
    classes_ : array or None
    receipt_ : Receipt
        That of the release.

    References
    ----------
    Wang. Revisiting differentially private linear regression: optimal and adaptive prediction and estimation
    in unbounded domain. UAI 2018.
    """

    def __init__(
        self, release: "PrivateCovariance", target: Hashable, columns: Iterable[Hashable] | None
    ) -> None:
        places = release._places()
        names = _predictors(list(places), target, columns)
        moments = release._released
        levels = release.schema_.levels
        used = []
        for name in names:
            exhaustive = name in levels and moments.mean[places[name]].sum() > SETTINGS.exhaustive
            used += places[name][1:] if exhaustive and len(places[name]) > 1 else places[name]
        self.target = target
        self.column_names_ = [release.column_names_[at] for at in used]
        self.classes_ = np.array(levels[target], dtype=object) if target in levels else None
        self.receipt_ = release.receipt_
        if self.classes_ is not None and len(self.classes_) < 2:
            raise ValueError(f"The category {target!r} has one level. Declare two or more to predict it.")
        fit = _least_squares if self.classes_ is None else _discriminants
        coef, intercept, errors = fit(Spectrum.of(moments, standardize=True), used, places[target])
        single = 0 if self.classes_ is None else slice(None)
        self.coef_ = coef[single]
        self.intercept_ = intercept[single]
        self._errors = errors[single]

        # New rows need the predictors alone, which a narrowed copy of the release reads.
        self._reader = copy.copy(release)
        self._read = [at for name in places if name in names for at in places[name]]
        self._used = used
        numeric = tuple(name for name in places if name in names and name not in levels)
        categories = {name: levels[name] for name in levels if name in names}
        self._reader.schema_ = Schema(numeric, categories, release.schema_.allows_missing)
        if release._logs:
            shifts, least = np.array(release._logs)[:, self._read].tolist()
            self._reader._logs = shifts, least

    def __repr__(self) -> str:
        return f"<Regression of {self.target!r} on {len(self._used)} columns; {self.receipt_.headline}>"

    def predict(self, X: Matrix) -> Any:
        """Predict the target. The result is not private: each value is for its own row's person alone.

        Parameters
        ----------
        X : frame or matrix
            A frame needs the predictors alone. An array has those in the table's order, or all its columns.

        Returns
        -------
        array of shape (n,)
            Numbers, or the likeliest of `classes_`.
        """
        reader = copy.copy(self._reader)
        width = getattr(X, "shape", (0,))[-1] if column_names(X) is None else None
        # An array cannot be searched for the table's names, so its columns go by position.
        if width == len(reader.location_) and hasattr(reader, "feature_names_in_") and not reader.categories:
            X = cast("Any", X)[:, self._read]
            width = len(self._read)
        reader._selects = width != len(self._read) or bool(reader.schema_.levels)
        weights = np.zeros((len(reader.location_), np.size(self.intercept_)))
        weights[self._used] = np.atleast_2d(self.coef_).T
        mean = reader.location_[self._read]
        scores = reader._times(X, mean, np.ones_like(mean), weights[self._read])
        scores += scores.new_tensor(self.intercept_ + reader.location_ @ weights)
        if self.classes_ is None:
            return like_input(scores[:, 0], X)
        return self.classes_[scores.argmax(dim=1).cpu().numpy()]

    def summary(self) -> pd.DataFrame:
        """Return the coefficients with 95% intervals.

        Returns
        -------
        DataFrame
            ``coef``, ``low`` and ``high``, indexed by column, or by class and column.
        """
        index = pd.Index(self.column_names_, name="column", tupleize_cols=False)
        if self.classes_ is not None:
            index = pd.MultiIndex.from_product([self.classes_, index], names=["class", "column"])
        coef = self.coef_.ravel()
        reach = Z_95 * self._errors.ravel()
        return pd.DataFrame({"coef": coef, "low": coef - reach, "high": coef + reach}, index)


def _predictors(names: list[Hashable], target: Hashable, columns: Any) -> list[Hashable]:
    if columns is None:
        columns = [name for name in names if name != target]
    chosen = [columns] if isinstance(columns, str) else list(columns)
    for name in [target, *chosen]:
        if name not in names:
            shown = ", ".join(map(repr, names[:12])) + (", ..." if names[12:] else "")
            raise ValueError(f"The release has no column {name!r}. Its columns are {shown}.")
    if target in chosen or len(set(chosen)) < len(chosen) or not chosen:
        raise ValueError(f"The predictors must be one or more distinct columns other than {target!r}.")
    return chosen


def _least_squares(spectrum: Spectrum, used: list[int], target: list[int]) -> tuple[np.ndarray, ...]:
    """Return the coefficients, the intercept and the coefficients' standard errors, with one row."""
    moments = spectrum.moments
    units = moments.units(standardize=True)
    weights, errors = _ridge(spectrum, used, target, explained=0.0)
    errors = np.hypot(
        errors, weights * np.hypot(_scale_errors(spectrum)[used], _scale_errors(spectrum)[target])
    )
    to_own_units = units[target] / units[used]
    coef = weights * to_own_units
    return coef, moments.mean[target] - coef @ moments.mean[used], errors * to_own_units


def _discriminants(spectrum: Spectrum, used: list[int], target: list[int]) -> tuple[np.ndarray, ...]:
    """Return the same with a row for each class c: W⁻¹(μ_c − μ), where W is the covariance within classes.

    A level's unit is the root of its frequency p, so its covariances b are √p·(μ_c − μ), and W lacks Σ bbᵀ.
    """
    moments = spectrum.moments
    units = moments.units(standardize=True)
    weights, errors = _ridge(spectrum, used, target, explained=1.0)
    errors = np.hypot(errors, weights * _scale_errors(spectrum)[used])
    to_own_units = 1 / np.outer(units[target], units[used])
    coef = weights * to_own_units
    offsets = spectrum.denoised[np.ix_(target, used)] * units[used] / units[target, None]
    intercept = 2 * np.log(units[target]) - (coef * (moments.mean[used] + offsets / 2)).sum(axis=1)
    return coef, intercept, errors * to_own_units


def _ridge(
    spectrum: Spectrum, used: list[int], target: list[int], explained: float
) -> tuple[np.ndarray, ...]:
    """Solve (R − `explained`·BBᵀ + Λ)β = B, for the predictors' correlations R and theirs with the target, B.

    Returns βᵀ and its standard errors: from a parametric bootstrap, and from what the ridge Λ may hide.
    """
    truth = spectrum.denoised
    deviations = spectrum.moments.errors(True, truth)[0]
    lengths = np.linalg.norm(deviations[np.ix_(used, used + target)], axis=1)
    # A column that lost more to clipping than the others has values far beyond those that the slope is from.
    lost = (spectrum.moments.distortion - spectrum.moments.distortion.min())[used]
    for_tails = SETTINGS.tail_ridge * lost**2 / (1 - spectrum.moments.distortion[used]).clip(min=0.01)

    def solve(matrices: np.ndarray, ridge: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
        cross = matrices[..., used, :][..., target]
        left = matrices[..., used, :][..., used] - explained * cross @ cross.mT
        # Noise can make the matrix indefinite, so its negative eigenvalues are dropped.
        values, axes = np.linalg.eigh(left)
        left = axes * values.clip(min=0)[..., None, :] @ axes.mT
        return np.linalg.solve(left + ridge, cross if right is None else right)

    # Strong predictors are shrunk less than weak ones, as in the adaptive ridge.
    sizes = np.square(solve(truth, np.diag(SETTINGS.ridge * lengths + for_tails))).sum(axis=1)
    relief = (1 + SETTINGS.evenness) / (sizes / (sizes.mean() or 1.0) + SETTINGS.evenness)
    ridge = np.diag(SETTINGS.ridge * lengths * relief + for_tails)
    weights = solve(truth, ridge)
    variance = solve(spectrum.simulated(spectrum.n_for_intervals), ridge).var(axis=0)
    # The ridge takes (R + Λ)⁻¹Λβ off the true β, which is itself in doubt where that matters.
    shrinkage = solve(truth, ridge, ridge)
    variance += np.square(shrinkage @ weights)
    hidden = np.mean(weights**2, axis=0)
    variance += np.square(shrinkage).sum(axis=1, keepdims=True) * hidden
    return weights.T, np.sqrt(variance).T


def _scale_errors(spectrum: Spectrum) -> np.ndarray:
    moments = spectrum.moments
    return np.hypot(moments.scale_error, SETTINGS.scale_error * moments.distortion)
