"""Private principal component analysis as a scikit-learn transformer."""

import os
from typing import Any, Self, overload

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.engine.subspaces import fix_signs
from npm_toolkit.mechanisms import by_row
from npm_toolkit.mechanisms.centring import private_centring
from npm_toolkit.mechanisms.plan import Request
from npm_toolkit.privacy.handle import Grant
from npm_toolkit.privacy.ledger import Ledger
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import Row
from npm_toolkit.runtime.checks import check_count
from npm_toolkit.runtime.devices import Device, like_input
from npm_toolkit.runtime.executor import is_dask
from npm_toolkit.runtime.randomness import Seed
from npm_toolkit.runtime.types import Array, Matrix, Table
from npm_toolkit.svd.private import Method, warn_if_mostly_noise


class PrivatePCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components that protect each row. The mean, count and clipping radius are paid for too.

    The fitted attributes may be published. What `transform` returns for a row is for that row alone.

    Parameters
    ----------
    n_components : int
    epsilon, delta : float
        The cost of each call to `fit`.
    bounds : (low, high), optional
        The range of the values: scalars, or one for each column. Loose bounds cost little.
    max_norm : float, optional
        Instead of `bounds`: a bound on the length of a row, before centring.
    method : {"auto", "power", "covariance", "exponential"}
        As in `private_svd`.
    ledger : Ledger, optional
    random_state : int, optional
        For tests only: a seeded fit is not private.
    device, progress
        ``"cpu"`` or ``"cuda"``; whether to show a progress bar.

    Attributes
    ----------
    components_, mean_, singular_values_, explained_variance_, explained_variance_ratio_
        As in scikit-learn's ``PCA``, with noise, for the rows after clipping.
    radius_ : float
        The distance from the mean that rows were clipped to.
    method_, trace_, receipt_
        As in the result of `private_svd`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> pixels = load_digits().data
    >>> PrivatePCA(2, epsilon=2, delta=1e-6, bounds=(0, 16)).fit_transform(pixels).shape
    (1797, 2)
    """

    def __init__(
        self,
        n_components: int,
        *,
        epsilon: float,
        delta: float,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        max_norm: float | None = None,
        method: Method = "auto",
        ledger: Ledger | None = None,
        random_state: Seed = None,
        device: Device = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.epsilon = epsilon
        self.delta = delta
        self.bounds = bounds
        self.max_norm = max_norm
        self.method = method
        self.ledger = ledger
        self.random_state = random_state
        self.device = device
        self.progress = progress

    def fit(self, X: Matrix, y: object = None) -> Self:
        """Spend the budget on the components of `X`, which may be any matrix that `private_svd` takes."""
        if (self.bounds is None) == (self.max_norm is None):
            raise ValueError(
                "Pass either bounds=(low, high), the range that the values can take, or max_norm, a bound on "
                "the length of a row. Reading it from the data would not be private."
            )
        grant = Grant(self.epsilon, self.delta, self.ledger, self.random_state)
        by_row.check_method(self.method, grant.pure)
        # Every query below goes through a view with a radius of its own.
        rows = ProtectedRows(self._checked(X, reset=True), Row(1), grant, self.device)
        self._check_width(X, rows.n_columns, reset=True)
        k = check_count("n_components", self.n_components, 1, rows.n_columns, "the number of columns")
        self.method_ = by_row.choose(self.method, rows, k)

        centring = private_centring(rows, *self._ball(rows.n_columns, rows.device))
        rows = rows.centred(centring.mean, centring.radius)
        solution = by_row.MECHANISMS[self.method_](rows, Request(k, progress=self.progress))
        warn_if_mostly_noise(solution, rows.receipt())

        energies = solution.values**2
        total = max(centring.energy, float(energies.sum())) or 1.0
        self.components_ = like_input((solution.right * fix_signs(solution.right)).T, X)
        self.mean_ = like_input(centring.mean, X)
        self.singular_values_ = like_input(solution.values, X)
        self.explained_variance_ = like_input(energies / max(centring.count - 1, 1), X)
        self.explained_variance_ratio_ = like_input(energies / total, X)
        self.n_components_ = self._n_features_out = k
        self.radius_ = centring.radius
        self.trace_ = solution.trace
        self.receipt_ = rows.receipt()
        return self

    @overload
    def transform(self, X: Tensor) -> Tensor: ...
    @overload
    def transform(self, X: Table) -> Array: ...
    def transform(self, X: Matrix) -> Any:
        """Return each row's coordinates. They are not private: each is for its own row alone."""
        check_is_fitted(self)
        rows = as_rows(self._checked(X, reset=False), self.device)
        self._check_width(X, rows.n_columns, reset=False)
        components, mean = self._fitted(rows.device)
        return like_input(rows.times(components.T) - components @ mean, X)

    @overload
    def inverse_transform(self, X: Tensor) -> Tensor: ...
    @overload
    def inverse_transform(self, X: Table) -> Array: ...
    def inverse_transform(self, X: Matrix) -> Any:
        """Return the points that have these coordinates."""
        check_is_fitted(self)
        rows = as_rows(X, self.device)
        if rows.n_columns != self.n_components_:
            raise ValueError(
                f"X has {rows.n_columns} columns, and there are {self.n_components_} components."
            )
        components, mean = self._fitted(rows.device)
        return like_input(rows.times(components) + mean, X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _checked(self, X: Any, *, reset: bool) -> Any:
        if _is_streamed(X):
            return X
        checked = validate_data(
            self, X, reset=reset, accept_sparse=True, ensure_all_finite=False, ensure_min_samples=0
        )
        return X if np.ma.is_masked(X) else checked

    def _check_width(self, X: Any, n_columns: int, *, reset: bool) -> None:
        if _is_streamed(X):
            header = (
                pd.DataFrame(columns=X.columns)
                if is_dask(X) and hasattr(X, "columns")
                else np.empty((0, n_columns))
            )
            validate_data(self, header, reset=reset, skip_check_array=True)

    def _ball(self, d: int, device: torch.device) -> tuple[Tensor, float]:
        """Return the centre and radius of a public ball that holds the rows."""
        if self.max_norm is not None:
            return torch.zeros(d, dtype=torch.float64, device=device), Row(self.max_norm).max_norm
        try:
            sides: Any = self.bounds
            low, high = (np.broadcast_to(np.asarray(side, dtype=np.float64), d) for side in sides)
        except (TypeError, ValueError):
            raise ValueError(f"bounds must be (low, high): two numbers, or two lists of {d}.") from None
        if not (np.isfinite([low, high]).all() and (low <= high).all() and (low < high).any()):
            raise ValueError(f"bounds must be finite with low below high, not {self.bounds}.")
        radius = Row(float(np.linalg.norm(high - low)) / 2).max_norm
        return torch.from_numpy((low + high) / 2).to(device), radius

    def _fitted(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.asarray(self.components_, device=device, copy=True), torch.asarray(
            self.mean_, device=device, copy=True
        )


def _is_streamed(X: Any) -> bool:
    """Say whether scikit-learn would load this input into one array. If so it sees only the width."""
    return isinstance(X, Tensor | str | os.PathLike) or is_dask(X) or hasattr(X, "get_fragments")
