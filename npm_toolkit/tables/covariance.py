"""One private release of a table's mean and covariance, from which many analyses follow."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

import npm_toolkit
from npm_toolkit.data.devices import Device
from npm_toolkit.data.randomness import Seed
from npm_toolkit.storage.ledger import Ledger
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import resolve
from npm_toolkit.tables.bounds import Bounds
from npm_toolkit.tables.moments import Moments
from npm_toolkit.tables.regression import Regression
from npm_toolkit.tables.spectrum import Spectrum
from npm_toolkit.tables.table_estimator import TableEstimator
from npm_toolkit.types import GroupIds, Matrix

if TYPE_CHECKING:
    from npm_toolkit.tables.pca import PrivatePCA


class PrivateCovariance(TableEstimator):
    """A table's means and covariances, released once so that each person is protected.

    `correlation`, `pca` and `regression` are post-processing: they need no data, spend no budget, and work on
    a loaded file. A missing value counts as its column's mean in all of them.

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

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        bounds: Bounds | None = None,
        max_norm: float | None = None,
        categories: Mapping[Any, Iterable[Any]] | None = None,
        log: Iterable[Any] | None = None,
        standardize: bool = True,
        missing: Literal["mean"] | None = None,
        allow_unusable: bool = False,
        ledger: Ledger | None = None,
        random_state: Seed = None,
        device: Device = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.bounds = bounds
        self.max_norm = max_norm
        self.categories = categories
        self.log = log
        self.standardize = standardize
        self.missing = missing
        self.allow_unusable = allow_unusable
        self.ledger = ledger
        self.random_state = random_state
        self.device = device

    def fit(self, X: Matrix, y: object = None, groups: GroupIds = None) -> Self:
        """Spend the budget on the means and covariances of `X`.

        Parameters
        ----------
        X, y, groups
            As in `PrivatePCA.fit`.

        Returns
        -------
        self
        """
        rows, ranges = self._opened(X, y, groups)
        resolve(rows, Request(1, method="covariance"))
        prepared = self._release_moments(X, rows, ranges)
        self._keep_moments(self._released)
        self._warn_of_preparation(prepared)
        return self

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
        standardize: bool = False,
        rotation: Literal["varimax"] | None = None,
        whiten: bool = False,
    ) -> "PrivatePCA":
        """Return principal components of the release.

        Parameters
        ----------
        n_components, standardize, rotation, whiten
            As in `PrivatePCA`.

        Returns
        -------
        PrivatePCA
            Fitted, with this release's receipt.
        """
        check_is_fitted(self)
        pca = self._shared_with(npm_toolkit.PrivatePCA, n_components=n_components, standardize=standardize)
        pca.set_params(rotation=rotation, whiten=whiten, method="covariance")
        return pca._analysed(None)  # noqa: SLF001

    def regression(self, target: Hashable, columns: Iterable[Hashable] | None = None) -> Regression:
        """Regress one column on others. A category as the target gives linear discriminant analysis.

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
