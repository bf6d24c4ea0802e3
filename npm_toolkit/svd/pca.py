"""Private principal component analysis as a scikit-learn transformer."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from npm_toolkit.data.matrix.inputs import as_rows, like_input
from npm_toolkit.data.matrix.rows import Rows
from npm_toolkit.engine.subspaces import fix_signs
from npm_toolkit.mechanisms.centring import private_centring
from npm_toolkit.mechanisms.plan import Request
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.ledger import Ledger
from npm_toolkit.privacy.units import Row
from npm_toolkit.runtime.checks import check_count
from npm_toolkit.runtime.devices import Device
from npm_toolkit.runtime.distributed import is_dask
from npm_toolkit.runtime.randomness import Seed, public_rng
from npm_toolkit.svd import by_row
from npm_toolkit.svd.private import warn_if_mostly_noise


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
        bounds: Any = None,
        max_norm: float | None = None,
        method: str = "auto",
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

    def fit(self, X: Any, y: Any = None) -> "PrivatePCA":
        """Spend the budget on the components of `X`, which may be any matrix that `private_svd` takes."""
        if (self.bounds is None) == (self.max_norm is None):
            raise ValueError(
                "Pass either bounds=(low, high), the range that the values can take, or max_norm, a bound on "
                "the length of a row. Reading it from the data would not be private."
            )
        # A ledger compares neighbours, which do not depend on the radius that is found below.
        budget = Budget(Row(1), self.epsilon, self.delta, seed=self.random_state, ledger=self.ledger)
        by_row.check_method(self.method, budget.pure)
        rows = self._rows(X, reset=True)
        k = check_count("n_components", self.n_components, 1, rows.n_columns, "the number of columns")
        self.method_ = by_row.choose(self.method, rows, k, budget.pure)

        rng = public_rng(self.random_state)
        centring = private_centring(rows, *self._ball(rows), budget, rng)
        unit = Row(centring.radius)
        request = Request(k, budget, rng, progress=self.progress)
        solution = by_row.MECHANISMS[self.method_](
            unit, rows.centred_on(centring.mean, centring.radius), request
        )
        warn_if_mostly_noise(solution, budget.receipt())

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
        self.receipt_ = replace(budget.receipt(), unit=unit)
        return self

    def transform(self, X: Any) -> Any:
        """Return each row's coordinates. They are not private: each is for its own row alone."""
        check_is_fitted(self)
        rows = self._rows(X, reset=False)
        components, mean = self._fitted(rows.device)
        return like_input(rows.times(components.T) - components @ mean, X)

    def inverse_transform(self, X: Any) -> Any:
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

    def _rows(self, X: Any, *, reset: bool) -> Rows:
        if not (isinstance(X, Tensor | str | os.PathLike) or is_dask(X) or hasattr(X, "get_fragments")):
            checked = validate_data(
                self, X, reset=reset, accept_sparse=True, ensure_all_finite=False, ensure_min_samples=0
            )
            return as_rows(X if np.ma.is_masked(X) else checked, self.device)
        # scikit-learn would load these into one array, so it sees only their width.
        rows = as_rows(X, self.device)
        header = X._meta if is_dask(X) and hasattr(X, "columns") else np.empty((0, rows.n_columns))
        validate_data(self, header, reset=reset, skip_check_array=True)
        return rows

    def _ball(self, rows: Rows) -> tuple[Tensor, float]:
        """Return the centre and radius of a public ball that holds the rows."""
        d = rows.n_columns
        if self.max_norm is not None:
            return torch.zeros(d, dtype=torch.float64, device=rows.device), Row(self.max_norm).max_norm
        try:
            low, high = (np.broadcast_to(np.asarray(side, dtype=np.float64), d) for side in self.bounds)
        except (TypeError, ValueError):
            raise ValueError(f"bounds must be (low, high): two numbers, or two lists of {d}.") from None
        if not (np.isfinite([low, high]).all() and (low <= high).all() and (low < high).any()):
            raise ValueError(f"bounds must be finite with low below high, not {self.bounds}.")
        radius = Row(float(np.linalg.norm(high - low)) / 2).max_norm
        return torch.from_numpy((low + high) / 2).to(rows.device), radius

    def _fitted(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.asarray(self.components_, device=device, copy=True), torch.asarray(
            self.mean_, device=device, copy=True
        )
