"""Linear regression and discriminant analysis from a released covariance. All of it is post-processing."""

import copy
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from npm_toolkit.data.frames import column_names
from npm_toolkit.notices import UnmeasuredColumnWarning
from npm_toolkit.pickling import Pickled
from npm_toolkit.tables.description import widening
from npm_toolkit.tables.moments import Z_95, Moments
from npm_toolkit.tables.spectrum import Spectrum
from npm_toolkit.tables.table_estimator import TableEstimator
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Matrix

# ruff: noqa: SLF001

# If the declared levels' shares add up to at least this, assume that everybody has one of them.
_EXHAUSTIVE = 0.95


class Regression(Pickled):
    """A linear model from `PrivateCovariance.regression`. It may be published with the release.

    It estimates least squares on the table. The coefficients are shrunk according to the known noise, and
    their intervals come from the unshrunk estimate.

    Attributes
    ----------
    target
        The column that is predicted. If the release took its logarithm, so does the model.
    column_names_ : list
        The predictors. A category's first level is its reference, and has no term.
    left_out_ : list
        The predictors whose variance is lost in the noise. Their coefficient is 0, with unbounded intervals.
    coef_, intercept_
        In the columns' own units. With a category as the target, there is a row for each of `classes_`: its
        linear discriminant function, by which `predict` chooses. Those are scores, and not log-odds.
    classes_ : array or None
    receipt_ : Receipt
        The receipt of the release.

    References
    ----------
    Fieller. Some problems in interval estimation. Journal of the Royal Statistical Society B, 1954.
    """

    def __init__(self, release: TableEstimator, target: Hashable, columns: Iterable[Hashable] | None) -> None:
        places = release._places()
        names = _predictors(list(places), target, columns)
        moments = release._released
        levels = release.schema_.levels
        used = []
        for name in names:
            # In a release of version 0.3, people with none of the levels form the reference group.
            has_rest = (
                not release.schema_.unlisted_is_missing and moments.mean[places[name]].sum() < _EXHAUSTIVE
            )
            used += places[name] if has_rest or len(places[name]) == 1 else places[name][1:]
        self.target = target
        self.column_names_ = [release.column_names_[at] for at in used]
        self.classes_ = np.array(levels[target], dtype=object) if target in levels else None
        self.receipt_ = release.receipt_
        if self.classes_ is not None and len(self.classes_) < 2:
            raise ValueError(f"The category {target!r} has one level. Declare two or more to predict it.")
        varies = ~(moments.unmeasured | (moments.noise.diagonal() > moments.variance / Z_95))[used]
        self.left_out_ = [name for name, kept in zip(self.column_names_, varies, strict=True) if not kept]
        if self.left_out_:
            message = (
                f"These predictors are left out, as they are constant or were not measured: {self.left_out_}."
            )
            warnings.warn(message, UnmeasuredColumnWarning, stacklevel=3)
        fit = _LeastSquares(moments, np.array(used)[varies].tolist(), places[target])
        shape = len(places[target]), len(used)
        self._tables = {}
        for sampling in False, True:
            table = self._tables[sampling] = np.multiply.outer([0, -np.inf, np.inf], np.ones(shape))
            table[..., varies] = fit.intervals(sampling)
        coef = table[0].copy()
        intercept = moments.mean[places[target]] - coef @ moments.mean[used]
        if self.classes_ is not None:
            coef[:, varies], intercept = fit.discriminants()
        single = 0 if self.classes_ is None else slice(None)
        self.coef_ = coef[single]
        self.intercept_ = intercept[single]

        # New rows need the predictors alone, which a narrowed copy of the release reads.
        self._reader: Any = copy.copy(release)
        self._read = [at for name in places if name in names for at in places[name]]
        self._used = used
        numeric = tuple(name for name in places if name in names and name not in levels)
        categories = {name: levels[name] for name in levels if name in names}
        self._reader.schema_ = replace(release.schema_, numeric=numeric, levels=categories)
        if release._logs:
            shifts, least = np.array(release._logs)[:, self._read].tolist()
            self._reader._logs = shifts, least

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model of version 0.3 kept one standard error for each coefficient."""
        super().__setstate__(state)
        if (errors := vars(self).pop("_errors", None)) is not None:
            self._tables = dict.fromkeys(
                (False, True), self.coef_ + np.multiply.outer([0, -Z_95, Z_95], errors)
            )
            self.left_out_ = []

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
        scores = reader._times(X, mean, np.ones_like(mean), weights[self._read], self._read)
        scores += scores.new_tensor(self.intercept_ + reader.location_ @ weights)
        if self.classes_ is None:
            return like_input(scores[:, 0], X)
        return self.classes_[scores.argmax(dim=1).cpu().numpy()]

    def summary(self, sampling: bool = True) -> pd.DataFrame:
        """Return the coefficients with 95% intervals, which are unbounded where the noise hides a direction.

        With a category as the target, a coefficient is the difference that one unit of its predictor makes to
        a class's share. That is least squares on the class's 0/1 column.

        Parameters
        ----------
        sampling : bool
            True gives intervals for the population that the people sample, and False for this table alone.

        Returns
        -------
        DataFrame
            ``coef``, ``low`` and ``high``, indexed by column, or by class and column.
        """
        index = pd.Index(self.column_names_, name="column", tupleize_cols=False)
        if self.classes_ is not None:
            index = pd.MultiIndex.from_product([self.classes_, index], names=["class", "column"])
        return pd.DataFrame(self._tables[bool(sampling)].reshape(3, -1).T, index, ["coef", "low", "high"])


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


class _LeastSquares:
    """The regression of the `targets` on the `used` columns, in standard units."""

    def __init__(self, moments: Moments, used: list[int], targets: list[int]) -> None:
        self.moments = moments
        self.used = used
        self.targets = targets
        self.units = np.sqrt(moments.variance)
        self.matrix = moments.matrix / np.outer(self.units, self.units)
        self.truth = Spectrum.of(moments, moments.standardized).in_own_units() / np.outer(
            self.units, self.units
        )
        self.to_own_units = np.outer(self.units[targets], 1 / self.units[used])

    def intervals(self, sampling: bool) -> np.ndarray:
        """Return the coefficients and their limits, each with a row for each target.

        An error E of the matrix moves coefficient j by aᵀEb, where a is row j of the predictors' inverse
        covariance and b = (−β, 1). It moves Fieller's divisor aⱼ by aᵀEa, which widens the interval.
        """
        k = len(self.used)
        square, cross = self._parts(self.matrix)
        values, axes = np.linalg.eigh(square)
        # An eigenvalue that noise made negative is set to nearly 0, which makes its intervals unbounded.
        inverse = axes / values.clip(min=np.finfo(float).eps) @ axes.T
        plain = inverse @ cross
        shrunk = self._shrunk(square, cross)
        rows = np.r_[inverse, np.zeros((len(self.targets), k))]
        places = self.used + self.targets
        errors, for_table = (
            self.moments.errors(self.truth, self.units, each).of_columns(places) for each in (sampling, False)
        )
        growth = widening(np.sqrt(for_table.variance(rows, rows).clip(min=0)) / inverse.diagonal())
        residuals = np.r_[-plain, np.eye(len(self.targets))].T[..., None]
        reach = Z_95 * np.sqrt([errors.variance(rows, residual).clip(min=0) for residual in residuals])
        reach = np.where(
            np.isinf(growth) | self.moments.unmeasured[self.targets, None],
            np.inf,
            reach * growth.clip(max=1e150),
        )
        limits = np.minimum(plain.T - reach, shrunk.T), np.maximum(plain.T + reach, shrunk.T)
        return np.stack([shrunk.T, *limits]) * self.to_own_units

    def discriminants(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's W⁻¹(μ_c − μ) and its intercept, for the covariance W within the classes."""
        mean = self.moments.mean
        shares = np.maximum(mean[self.targets], self.moments.variance[self.targets])
        square, cross = self._parts(self.truth)
        offsets = cross * self.units[self.targets] / shares
        coef = self._shrunk(square - offsets * shares @ offsets.T, offsets).T / self.units[self.used]
        centres = mean[self.used] + offsets.T * self.units[self.used] / 2
        return coef, np.log(shares) - (coef * centres).sum(axis=1)

    def _parts(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return matrix[np.ix_(self.used, self.used)], matrix[np.ix_(self.used, self.targets)]

    def _shrunk(self, square: np.ndarray, cross: np.ndarray) -> np.ndarray:
        """Return the posterior mean of β in cross = square·β + noise, under a prior with ‖β‖² ≈ ½."""
        values, axes = np.linalg.eigh(square)
        square = axes * values.clip(min=0) @ axes.T
        noise = self._parts(self.moments.noise / np.outer(self.units, self.units))[0]
        ridge = np.diag(2 * np.square(noise).sum(axis=1) + np.finfo(float).eps)
        return square @ np.linalg.solve(square @ square + ridge, cross)
