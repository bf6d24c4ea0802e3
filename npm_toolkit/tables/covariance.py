"""One private release of a table's mean and covariance, from which many analyses follow."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

import npm_toolkit
from npm_toolkit.svd.by_row import require_square
from npm_toolkit.tables.description import described, described_by
from npm_toolkit.tables.moments import Moments
from npm_toolkit.tables.regression import Regression
from npm_toolkit.tables.spectrum import Spectrum
from npm_toolkit.tables.table_estimator import TableEstimator
from npm_toolkit.types import GroupIds, Matrix


@dataclass(eq=False, repr=False, kw_only=True)
class PrivateCovariance(TableEstimator):
    """A table's means and covariances, released once so that each person is protected.

    `describe`, `correlation`, `pca` and `regression` are post-processing: they need no data, spend no budget,
    and work on a loaded file.

    Parameters
    ----------
    epsilon, delta : float
        The cost of each call to `fit`.
    bounds, max_norm, categories, log, missing, allow_unusable, ledger, random_state, device
        As in `PrivatePCA`.
    standardize : bool
        Bring the columns to one scale before the noise is added, so that each is measured equally well.
        False is more accurate if all have one unit, as pixels do. Either answers every question.

    Attributes
    ----------
    location_, covariance_ : arrays of shape (d,) and (d, d)
        In the columns' own units, or their logarithms'. The covariance is positive semidefinite.
    n_samples_ : float
        The number of people, with noise.
    column_names_, unmeasured_, clipped_share_, receipt_
        As in `PrivatePCA`.

    References
    ----------
    Dwork, Talwar, Thakurta and Zhang. Analyze Gauss: optimal bounds for privacy-preserving principal
    component analysis. STOC 2014.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> x, error = np.random.default_rng(0).normal(size=(2, 50_000))
    >>> table = pd.DataFrame({"x": x, "y": 2 * x + error})
    >>> release = PrivateCovariance(epsilon=1, delta=1e-6).fit(table)
    >>> round(float(release.correlation().loc["x", "y"]), 1), release.regression("y").coef_.round()
    (0.9, array([2.]))
    """

    _KIND = "covariance"
    _SHAPES: ClassVar[dict[str, str]] = {"location_": "d", "covariance_": "dd"}

    standardize: bool = True

    def fit(self, X: Matrix, y: object = None, groups: GroupIds = None, public: Matrix | None = None) -> Self:
        """Spend the budget on the means and covariances of `X`.

        Parameters
        ----------
        X, y, groups, public
            As in `PrivatePCA.fit`.

        Returns
        -------
        self
        """
        rows, ranges = self._opened(X, y, groups)
        require_square(rows, 'Use fewer columns, or PrivatePCA with method="power".')
        prepared = self._release_moments(X, rows, ranges, self._sample(public, X, rows, ranges))
        self._keep_moments(self._released)
        self._warn_of_preparation(prepared)
        return self

    def describe(self, by: Hashable | None = None, *, sampling: bool = True) -> pd.DataFrame:
        """Return each column's mean with a 95% interval, its deviation, and the share that is missing.

        Parameters
        ----------
        by : a category's name, optional
            Describe the people at each of its levels. The deviation is then the pooled one within the levels.
        sampling : bool
            True gives intervals for the population that the people sample, and False for this table alone.

        Returns
        -------
        DataFrame
            ``missing``, ``mean``, ``low``, ``high`` and ``std``, indexed by column, or by level and column. A
            level's mean is its share among those who answered. A column that was not found has no limits but
            its bounds.
        """
        check_is_fitted(self)
        limits = np.array(self._limits)
        if by is None:
            return described(self._released, limits, sampling).set_axis(self._labels())
        if len(levels := self.schema_.levels.get(by, ())) < 2:
            shown = ", ".join(repr(name) for name, each in self.schema_.levels.items() if len(each) > 1)
            raise ValueError(
                f"by must name a category with two or more levels ({shown or 'none'}), not {by!r}."
            )
        places = self._places()[by]
        frames = described_by(self._released, places, limits, sampling)
        others = [frame.set_axis(self._labels()).drop(self._labels()[places]) for frame in frames]
        return pd.concat(others, keys=levels, names=[by, "column"])

    def correlation(self) -> pd.DataFrame:
        """Return the correlations of the columns.

        Returns
        -------
        DataFrame
            Labelled on both sides, and positive semidefinite.
        """
        check_is_fitted(self)
        spreads = np.sqrt(self.covariance_.diagonal()).clip(min=np.finfo(float).tiny)
        matrix = np.clip(self.covariance_ / spreads / spreads[:, None], -1, 1)
        np.fill_diagonal(matrix, 1)
        return pd.DataFrame((matrix + matrix.T) / 2, self._labels(), self._labels())

    def pca(
        self,
        n_components: int | float | Literal["auto"] = "auto",
        *,
        standardize: bool | None = None,
        rotation: Literal["varimax"] | None = None,
        whiten: bool = False,
    ) -> "npm_toolkit.PrivatePCA":
        """Return principal components of the release.

        Parameters
        ----------
        n_components, standardize, rotation, whiten
            As in `PrivatePCA`. By default the columns are standardized if the release's were.

        Returns
        -------
        PrivatePCA
            Fitted, with this release's receipt.
        """
        check_is_fitted(self)
        standardize = self.standardize if standardize is None else standardize
        pca = self._shared_with(npm_toolkit.PrivatePCA, n_components=n_components, standardize=standardize)
        pca.set_params(rotation=rotation, whiten=whiten, method="covariance")
        return pca._analysed(None)  # noqa: SLF001

    def regression(self, target: Hashable, columns: Iterable[Hashable] | None = None) -> Regression:
        """Regress one column on others. A category as the target gives differences in its shares.

        Parameters
        ----------
        target : a column's name
        columns : list of names, optional
            The predictors, which are all other columns by default. A category stands for its levels.

        Returns
        -------
        Regression
        """
        check_is_fitted(self)
        return Regression(self, target, columns)

    def _keep_moments(self, moments: Moments) -> Self:
        self._moments = dict(vars(moments))
        self.location_ = moments.mean
        matrix = Spectrum.of(moments, moments.standardized).in_own_units()
        self.covariance_ = (matrix + matrix.T) / 2
        self.n_samples_ = moments.count
        self.unmeasured_ = [self.column_names_[at] for at in np.flatnonzero(moments.unmeasured)]
        self.trace_ = ()
        return self
