"""Private principal component analysis as a scikit-learn transformer."""

import math
import warnings
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from npm_toolkit.data.checks import check_choice, check_count
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.data.schema import Schema
from npm_toolkit.linalg.subspaces import fix_signs
from npm_toolkit.notices import MostlyNoiseWarning, UnlikeUnitsWarning
from npm_toolkit.svd.private import Method, warn_if_mostly_noise
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import resolve, solve
from npm_toolkit.tables.covariance import PrivateCovariance
from npm_toolkit.tables.estimation import estimate_marginals, recentred
from npm_toolkit.tables.measurements import measure, pca_method
from npm_toolkit.tables.moments import Z_95, Marginals
from npm_toolkit.tables.preparation import prepare
from npm_toolkit.tables.spectrum import Components, Spectrum, iterated_components
from npm_toolkit.tables.table_estimator import MOST_SOUGHT, TableEstimator
from npm_toolkit.tensors import array_like_input, like_input, to_numpy
from npm_toolkit.types import Array, GroupIds, Matrix, Table

# A column dominates if it holds over half of the variance, and this many times the mean of the others.
_DOMINANT = 4.0
# Ranges this far apart are not in one unit, however loosely they were chosen.
UNLIKE_RANGES = 1000.0


@dataclass(eq=False, repr=False, kw_only=True)
class PrivatePCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, TableEstimator):
    """Principal components that protect each person. Means, scales and the clipping radius are paid for too.

    The fitted attributes may be published. What `transform` returns for a row is for that row alone.

    Parameters
    ----------
    n_components : int, float or "auto"
        A count, or the fraction of the variance to reach, between 0 and 1. "auto" keeps those that stand
        above both privacy noise and sampling noise, by parallel analysis, and at least one.
    epsilon, delta : float
        The cost of each call to `fit`.
    bounds : mapping or (low, high), optional
        The public range that values are clamped to. Without it, the search for their size is paid for. A
        mapping from column to (low, high), or to None, also selects the columns. Otherwise each side is a
        number, a list, a Series with the columns' labels, or None.
    max_norm : float, optional
        Instead of `bounds`: a bound on the length of a row, before centring.
    categories : mapping, optional
        From column to its public levels. Each level becomes a 0/1 column. Any other value counts as missing,
        unless there is just one level.
    log : list, optional
        Columns to take the logarithm of: log x if the lower bound is above 0, and otherwise log(1 + x − low),
        where low is 0 by default. `mean_` and `scale_` are those of the logarithm.
    standardize : bool
        Bring each column to variance 1, and each category to at most 1 in any direction, as factor analysis
        of mixed data does. Use this, and not a scaler in a pipeline, which would leak.
    missing : {None, "pairwise", "mean", "drop"}
        With "pairwise" and "mean", each covariance is estimated from the people who have both values.
        `transform` then fills a cell with its conditional mean, or with its column's mean. "drop" leaves
        incomplete rows out of the fit, and fills as "pairwise" does. None refuses a missing number.
    rotation : {None, "varimax"}
        Turn the components within their span, so that each has few large loadings. They stay orthonormal, and
        their coordinates become correlated. This and "auto" take the covariance method.
    whiten : bool
        `transform` gives each coordinate variance 1.
    method : {"auto", "power", "covariance", "exponential"}
        As in `private_svd`.
    allow_unusable : bool
        Run even if over 99% of a column is missing or none of its levels, which otherwise stops the fit.
    ledger : Ledger, optional
    random_state : int, optional
        For tests only: a seeded fit is not private.
    device, progress
        ``"cpu"`` or ``"cuda"``; whether to show a progress bar.

    Attributes
    ----------
    components_, mean_, singular_values_, explained_variance_, explained_variance_ratio_
        As in scikit-learn's ``PCA``, with noise. They estimate those of the table, clamped to `bounds`.
    column_names_ : list
        What the columns of `components_` are: those of `bounds`, and then "column=level" for each level.
    scale_ : array
        What each column is divided by: its standard deviation, a level's root frequency, or else 1.
    alignment_, component_alignment_ : arrays
        Each component's estimated squared cosine with the span of the true leading ones, and with the true
        component of the same rank. The second falls when neighbours mix.
    unmeasured_ : list
        The columns whose scale was not found.
    explained_variance_noise_, noise_floor_
        The standard deviation of each variance's error, and the variance that noise alone could show.
    radius_, clipped_share_ : float
        The distance from the mean that rows were clipped to, and the estimated share of the variance that
        this removed before it was restored.
    release_ : PrivateCovariance or None
        With the covariance method, the release that the components come from. It answers more questions.
    method_, trace_, receipt_
        As in the result of `private_svd`.

    References
    ----------
    Dwork, Talwar, Thakurta and Zhang. Analyze Gauss: optimal bounds for privacy-preserving principal
    component analysis. STOC 2014.

    Horn. A rationale and test for the number of factors in factor analysis. Psychometrika, 1965.

    Kaiser. The varimax criterion for analytic rotation in factor analysis. Psychometrika, 1958.

    Pagès. Analyse factorielle de données mixtes. Revue de Statistique Appliquée, 2004.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> pixels = load_digits().data
    >>> PrivatePCA(2, epsilon=2, delta=1e-6, bounds=(0, 16)).fit_transform(pixels).shape
    (1797, 2)
    """

    _KIND = "pca"
    _HIDDEN = (*TableEstimator._HIDDEN, "_n_features_out", "_analysis")  # noqa: SLF001
    _SHAPES: ClassVar[dict[str, str]] = {
        "components_": "kd",
        "mean_": "d",
        "scale_": "d",
        "explained_variance_": "k",
        "singular_values_": "k",
    }

    n_components: int | float | Literal["auto"] = field(kw_only=False)
    rotation: Literal["varimax"] | None = None
    whiten: bool = False
    method: Method = "auto"
    progress: bool = False

    def fit(self, X: Matrix, y: object = None, groups: GroupIds = None, public: Matrix | None = None) -> Self:
        """Spend the budget on the principal components of `X`.

        Parameters
        ----------
        X : matrix of shape (n, d)
            Anything that `private_svd` takes.
        y : ignored
        groups : sequence, str or False, optional
            Each row's person, or the column that holds them. All of a person's rows are then protected.
            False says that each row is its own person.
        public : matrix with the columns of `X`, optional
            Rows that need no protection. They give the centre, the scales and a prior for the components,
            each only as far as released values agree with it. The receipt says that they were used.

        Returns
        -------
        self
        """
        rows, ranges = self._opened(X, y, groups)
        d = rows.n_columns
        k = self._sought(d)
        method: str = self.method
        if self.n_components == "auto" or self.rotation:
            check_choice('With n_components="auto" or a rotation, method', method, ("auto", "covariance"))
            method = "covariance"
        elif method == "auto":
            method = pca_method(d, k, rows.pure)
        sample = self._sample(public, X, rows, ranges, k)
        prior = sample.prior if sample else None
        request = resolve(rows, Request(k, progress=self.progress, method=method, public=prior))

        if method == "covariance":
            prepared = self._release_moments(X, rows, ranges, sample)
            self._analysed(X)
        else:
            prepared = prepare(rows, ranges, standardize=self.standardize, method=method, sample=sample)
            measured = measure(rows, prepared)
            marginals = estimate_marginals(measured)
            prepared = recentred(measured.prepared, marginals)
            if self.standardize:
                guess = math.sqrt((marginals.variance / prepared.scale**2).sum())
                prepared = prepared.with_lengths(rows, guess, 0.5).with_best_radius(rows)
            found = iterated_components(solve(prepared.view(rows), request), prepared, marginals)
            if fraction := _fraction(self.n_components):
                found = found.first(
                    _reaching(fraction, found.variances, found.total_variance, found.noise_floor)
                )
            self.method_ = method
            self._keep_table(X, rows, prepared, marginals)
            self._keep(found, marginals, X)
            warn_if_mostly_noise(found.variances < found.noise_floor, self.receipt_)
        self._warn_of_preparation(prepared)
        if not self.standardize:
            self._warn_of_units(ranges.high - ranges.low)
        return self

    @overload
    def transform(self, X: Tensor) -> Tensor: ...
    @overload
    def transform(self, X: Table) -> Array: ...
    def transform(self, X: Matrix) -> Any:
        """Project rows onto the components.

        Parameters
        ----------
        X : matrix with the columns of the fitted table

        Returns
        -------
        array of shape (n, k)
            These coordinates are not private: each row of them is for its own person alone.
        """
        check_is_fitted(self)
        axes = to_numpy(self.components_).T / self._divisors()
        return like_input(self._times(X, self.mean_, self.scale_, axes), X)

    @overload
    def inverse_transform(self, X: Tensor) -> Tensor: ...
    @overload
    def inverse_transform(self, X: Table) -> Array: ...
    def inverse_transform(self, X: Matrix) -> Any:
        """Map coordinates back to the table's own units.

        Parameters
        ----------
        X : matrix of shape (n, k)

        Returns
        -------
        array of shape (n, d)
            In the columns of `column_names_`.
        """
        check_is_fitted(self)
        rows = as_rows(X, self.device)
        if rows.n_columns != self.n_components_:
            raise ValueError(
                f"X has {rows.n_columns} columns, and there are {self.n_components_} components."
            )
        axes = self._divisors()[:, None] * to_numpy(self.components_) * to_numpy(self.scale_)
        points = rows.times(torch.tensor(axes, device=rows.device))
        points += points.new_tensor(to_numpy(self.mean_))
        if self._logs:
            shifts = points.new_tensor(self._logs[0])
            points = torch.where(shifts.isnan(), points, points.exp() - shifts)
        return like_input(points, X)

    def loadings(self) -> pd.DataFrame:
        """Label `components_`.

        Returns
        -------
        DataFrame
            A row for each column, and a column for each component.
        """
        check_is_fitted(self)
        labels = [f"PC{number}" for number in range(1, self.n_components_ + 1)]
        return pd.DataFrame(to_numpy(self.components_).T, self._labels(), labels)

    def loading_intervals(self, sampling: bool = True) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Give a 95% interval for each loading of the exact components, taken with the nearer sign.

        They come from a parametric bootstrap of the release, and are wide where components mix. Without a
        released covariance they follow from the alignments, are rougher, and leave out sampling error.

        Parameters
        ----------
        sampling : bool
            True gives intervals for the population that the people sample, and False for this table alone.

        Returns
        -------
        low, high : DataFrame
            Each shaped like `loadings`.
        """
        loadings = self.loadings()
        vectors = loadings.to_numpy()
        if self._moments is not None:
            spectrum = Spectrum.of(self._released, self._analysis[0])
            errors = spectrum.loading_errors(vectors, self._analysis[1], sampling)
        elif self.component_alignment_ is not None:
            errors = _errors_from_alignment(
                vectors, *map(to_numpy, (self.alignment_, self.component_alignment_))
            )
        else:
            raise ValueError("This PCA was saved before version 0.3, without what the intervals need.")
        return (loadings - Z_95 * errors).clip(-1, 1), (loadings + Z_95 * errors).clip(-1, 1)

    @property
    def release_(self) -> PrivateCovariance | None:
        check_is_fitted(self)
        if self._moments is None:
            return None
        moments = self._released
        release = self._shared_with(PrivateCovariance, standardize=moments.standardized)
        return release._keep_moments(moments)  # noqa: SLF001

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of what `transform` returns.

        Parameters
        ----------
        input_features : sequence of str, optional
            Checked against the fitted names, unless the columns are selected by name.

        Returns
        -------
        array of str
        """
        check_is_fitted(self)
        return super().get_feature_names_out(None if self._selects else input_features)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give an estimator that an earlier release stored the attributes that it lacks."""
        earlier = {}
        if "mean_" in state:
            earlier = {
                "schema_": Schema(),
                "_selects": False,
                "scale_": state["mean_"] * 0 + 1,
                "column_names_": list(state.get("feature_names_in_", range(len(state["mean_"])))),
                "alignment_": None,
                "component_alignment_": None,
                "unmeasured_": [],
                "explained_variance_noise_": None,
                "noise_floor_": 0.0,
                "clipped_share_": None,
            }
        super().__setstate__(earlier | state)

    def _sought(self, d: int) -> int:
        """Check the arguments of the analysis, and return the most components that it needs."""
        check_choice("rotation", self.rotation, (None, "varimax"))
        if isinstance(self.n_components, str):
            check_choice("As text, n_components", self.n_components, ("auto",))
        elif not _fraction(self.n_components):
            return check_count("n_components", self.n_components, 1, d, "the columns")
        return min(d, MOST_SOUGHT)

    def _analysed(self, X: Matrix | None) -> Self:
        """Find the components of the released covariance. They are tensors if `X` is one."""
        moments = self._released
        k = self._sought(len(moments.mean))
        spectrum = Spectrum.of(moments, self.standardize)
        if self.n_components == "auto":
            k = _at_least_one(spectrum.n_significant())
        elif fraction := _fraction(self.n_components):
            k = _reaching(fraction, spectrum.values, spectrum.total_variance, spectrum.noise_floor)
        found = spectrum.components(k)
        warn_if_mostly_noise(found.variances < found.noise_floor, self.receipt_)
        self.method_ = "covariance"
        self._keep(spectrum.rotated(found) if self.rotation else found, moments, X)
        return self

    def _keep(self, found: Components, marginals: Marginals, X: Matrix | None) -> None:
        def like(values: np.ndarray) -> Any:
            return array_like_input(np.array(values, dtype=np.float64, order="C"), X)

        n = max(marginals.count, 2)
        # scikit-learn divides by n − 1.
        unbiased = n / (n - 1)
        self.components_ = like((found.vectors * fix_signs(torch.from_numpy(found.vectors)).numpy()).T)
        self.mean_ = like(marginals.mean)
        self.scale_ = like(marginals.units(self.standardize))
        self.singular_values_ = like(np.sqrt(n * found.variances))
        self.explained_variance_ = like(unbiased * found.variances)
        self.explained_variance_noise_ = like(unbiased * found.variance_errors)
        self.explained_variance_ratio_ = like(found.variances / found.total_variance)
        self.alignment_ = like(found.alignment)
        self.component_alignment_ = like(found.component_alignment)
        self.noise_floor_ = unbiased * found.noise_floor
        self.n_components_ = self._n_features_out = len(found.variances)
        self.trace_ = found.trace
        self._analysis = bool(self.standardize), bool(self.rotation)

    def _warn_of_units(self, widths: np.ndarray) -> None:
        fractions = to_numpy(self.explained_variance_ratio_) @ to_numpy(self.components_) ** 2
        top = fractions.max()
        n_others = len(fractions) - 1
        is_found = self.component_alignment_[0] > 0.5
        dominates = top > 0.5 and top * n_others > _DOMINANT * (1 - top) and n_others and is_found
        widths = widths[np.isfinite(widths) & (widths > 0)]
        if dominates or widths.max(initial=0) > UNLIKE_RANGES * widths.min(initial=np.inf):
            warnings.warn(
                f"Column {self.column_names_[fractions.argmax()]!r} alone holds about {top:.0%} of the "
                "variance, so the largest unit dominates the result. "
                "If the columns' units differ, pass standardize=True (--standardize).",
                UnlikeUnitsWarning,
                stacklevel=3,
            )

    def _divisors(self) -> np.ndarray:
        """Return what each coordinate is divided by: 1, or with `whiten` its standard deviation."""
        variances = to_numpy(self.explained_variance_)
        if not self.whiten:
            return np.ones_like(variances)
        # A variance that noise has brought to 0 would blow its coordinate up.
        least = to_numpy(self.explained_variance_noise_) if self.noise_floor_ else 1e-300
        return np.sqrt(np.maximum(variances, least))


def _fraction(n_components: Any) -> float | None:
    """Return the fraction of the variance that is asked for, or None for a count."""
    if not isinstance(n_components, Real) or isinstance(n_components, Integral):
        return None
    if not 0 < float(n_components) < 1:
        raise ValueError(
            f"n_components must be a whole number, or a share between 0 and 1, not {n_components}."
        )
    return float(n_components)


def _at_least_one(n_significant: int) -> int:
    if not n_significant:
        message = (
            "No component stands above privacy noise and sampling noise. The first is kept all the same."
        )
        warnings.warn(message, MostlyNoiseWarning, stacklevel=4)
    return max(n_significant, 1)


def _errors_from_alignment(vectors: np.ndarray, alignment: np.ndarray, own: np.ndarray) -> np.ndarray:
    """What a component lacks lies along the other components, or else anywhere."""
    d, k = vectors.shape
    squares = vectors**2
    others = (squares.sum(axis=1, keepdims=True) - squares) / max(k - 1, 1)
    return np.sqrt((1 - np.sqrt(own)) ** 2 * squares + (alignment - own) * others + (1 - alignment) / d)


def _reaching(fraction: float, variances: np.ndarray, total: float, noise_floor: float) -> int:
    """Return the fewest components that hold this fraction of the variance, but none that is only noise."""
    reached = variances.cumsum() / total
    needed = int((reached < fraction).sum()) + 1
    k = min(needed, max(int((variances > noise_floor).sum()), 1))
    if k < needed:
        limit = "were sought" if k == len(reached) else "stand out from the noise"
        warnings.warn(
            f"Only {k} components {limit}. They hold {reached[k - 1]:.0%} of the variance, not "
            f"{fraction:.0%}. Pass a whole number as n_components= (-k) to get more.",
            MostlyNoiseWarning,
            stacklevel=3,
        )
    return k
